"""Microsoft Teams, through an Adaptive Card that is posted to a Workflows trigger URL."""

from tocsin.models.base import Json
from tocsin.models.content import Content
from tocsin.models.provider_settings import ProviderSettings
from tocsin_sender.providers.base import Call, Provider
from tocsin_sender.providers.replies import classify_endpoint_failure, describe, post_json, text_field
from tocsin_sender.providers.results import Accepted, DeadAddress, Result


class TeamsProvider(Provider[ProviderSettings]):
    channels = ("teams",)
    concurrency = 4

    def get_endpoint(self, address: str) -> str:
        return address

    async def deliver(self, call: Call) -> Result:
        attachment = {
            "contentType": "application/vnd.microsoft.card.adaptive",
            "contentUrl": None,
            "content": _build_card(call.delivery.content),
        }
        reply = await post_json(
            self.outbound, call, call.address, {"type": "message", "attachments": [attachment]}
        )
        if reply.ok:
            return Accepted()
        error = describe(reply, text_field(reply, "error", "code"))
        return DeadAddress(error) if reply.status == 410 else classify_endpoint_failure(reply, error)


def _build_card(content: Content) -> Json:
    text = [{"type": "TextBlock", "text": content.text, "wrap": True}] if content.text else []
    return {"type": "AdaptiveCard", "version": "1.4", "body": text + (content.blocks or [])}
