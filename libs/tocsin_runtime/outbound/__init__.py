"""The only network client for URLs and hosts that tenants or recipients supply. It prevents SSRF."""

from tocsin_runtime.outbound.client import MAX_RESPONSE_BYTES, OutboundHttpClient, OutboundResponse
from tocsin_runtime.outbound.errors import ConnectError, NoResponseError, OutboundError, RequestBlockedError
from tocsin_runtime.outbound.request_validation import parse_url
from tocsin_runtime.outbound.ssrf_guard import LOOPBACK_NETWORKS, is_address_allowed

__all__ = [
    "LOOPBACK_NETWORKS",
    "MAX_RESPONSE_BYTES",
    "ConnectError",
    "NoResponseError",
    "OutboundError",
    "OutboundHttpClient",
    "OutboundResponse",
    "RequestBlockedError",
    "is_address_allowed",
    "parse_url",
]
