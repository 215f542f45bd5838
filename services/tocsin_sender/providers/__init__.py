"""The provider plug-in API. A provider sends one delivery to one address and classifies the response."""

from tocsin_sender.providers.base import Call, Callback, Provider
from tocsin_sender.providers.registry import build_provider, load_provider_class, load_provider_types
from tocsin_sender.providers.results import (
    Accepted,
    AccountFault,
    BadCallback,
    BadSignature,
    DeadAddress,
    Failure,
    Receipt,
    Rejected,
    Result,
    Retry,
    SenderRejected,
    Skipped,
    Unknown,
)

__all__ = [
    "Accepted",
    "AccountFault",
    "BadCallback",
    "BadSignature",
    "Call",
    "Callback",
    "DeadAddress",
    "Failure",
    "Provider",
    "Receipt",
    "Rejected",
    "Result",
    "Retry",
    "SenderRejected",
    "Skipped",
    "Unknown",
    "build_provider",
    "load_provider_class",
    "load_provider_types",
]
