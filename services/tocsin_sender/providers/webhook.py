"""Webhooks, signed according to the Standard Webhooks specification."""

from datetime import UTC, datetime

from pydantic_core import to_json

from tocsin.models.provider_settings import ProviderSettings
from tocsin_runtime.security.webhook_signing import build_signed_headers
from tocsin_sender.providers.base import Call, Provider
from tocsin_sender.providers.replies import describe, is_inconclusive, parse_retry_after
from tocsin_sender.providers.results import Accepted, DeadAddress, Rejected, Result, Retry, Unknown


class WebhookProvider(Provider[ProviderSettings]):
    channels = ("webhook",)
    enforces_deadline = True

    def get_endpoint(self, address: str) -> str:
        return address

    async def deliver(self, call: Call) -> Result:
        if not call.secrets:
            return Rejected("the endpoint has no signing secret")
        envelope, content = call.delivery.envelope, call.delivery.content
        body = to_json(
            {"type": envelope.workflow, "timestamp": envelope.accepted_at, "data": content.payload},
            inf_nan_mode="null",
        )
        headers = build_signed_headers(envelope.id, datetime.now(UTC), body, call.secrets)
        reply = await self.outbound.request(
            "POST", call.address, headers=headers, body=body, timeout=call.remaining_seconds
        )
        if reply.ok:
            return Accepted()
        if reply.status == 410:
            return DeadAddress("HTTP 410: the endpoint is gone")
        if is_inconclusive(reply.status):
            return Unknown(describe(reply), parse_retry_after(reply))
        # Standard Webhooks also requires a retry after a 4xx status, which a faulty deployment of the
        # endpoint often causes. The response body is not stored, because endpoints may echo the message
        # content.
        return Retry(describe(reply), parse_retry_after(reply), throttled=reply.status == 429)
