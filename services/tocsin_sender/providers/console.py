"""The `console` provider, which writes each notification to the log."""

import structlog

from tocsin.models.provider_settings import ProviderSettings
from tocsin_sender.providers.base import Call, Provider
from tocsin_sender.providers.results import Accepted, Result

log = structlog.get_logger()


class ConsoleProvider(Provider[ProviderSettings]):
    channels = ("console",)
    concurrency = 512

    async def deliver(self, call: Call) -> Result:
        envelope, content = call.delivery.envelope, call.delivery.content
        log.info(
            "transactional.notification",
            message_id=envelope.id,
            workflow=envelope.workflow,
            step=envelope.step,
            recipient=envelope.recipient,
            tenant=envelope.tenant,
            subject=content.subject or content.title,
            body=content.text,
        )
        return Accepted()
