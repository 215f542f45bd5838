"""The `disabled` provider, which reports every message of its channel as skipped instead of failed."""

from tocsin.models.channels import SENDER_CHANNELS
from tocsin.models.provider_settings import ProviderSettings
from tocsin_sender.providers.base import Call, Provider
from tocsin_sender.providers.results import Result, Skipped


class DisabledProvider(Provider[ProviderSettings]):
    channels = SENDER_CHANNELS
    concurrency = 512

    async def deliver(self, call: Call) -> Result:
        return Skipped("provider_disabled")
