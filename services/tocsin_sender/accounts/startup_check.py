"""Detects saved configuration that would make messages fail."""

from sqlmodel import col, select

from tocsin_runtime.background.task import BackgroundTask
from tocsin_runtime.definitions.cache import list_tenants
from tocsin_runtime.runtime import Runtime
from tocsin_sender.accounts.cache import BUILT_IN_CHANNELS, ProviderCache, UnusableProvider, read_definition
from tocsin_sender.tables import ProviderRow


async def find_configuration_errors(runtime: Runtime) -> list[str]:
    """Return a message for each configuration error. Each message names the affected tenant.

    `runtime` must be open, but need not be started.
    """
    db, provider_cache = runtime.db, runtime.get_component(ProviderCache)
    errors, covered_channels = [], set()
    for row in await db.fetch_all(
        select(ProviderRow).order_by(col(ProviderRow.tenant), col(ProviderRow.key))
    ):
        channel = read_definition(row).channel
        covered_channels.add((row.tenant, channel))
        if channel in (*runtime.channels, "in_app") and isinstance(
            provider := provider_cache.build_provider(row), UnusableProvider
        ):
            errors.append(f"tenant {row.tenant}, provider {row.key}: {provider.error}")
    if runtime.settings.development:
        return errors
    provider_channels = set(runtime.channels).difference(BUILT_IN_CHANNELS)
    for tenant in await list_tenants(db, "workflow"):
        for workflow in await runtime.definitions.list_current_workflows(db, tenant):
            for channel in sorted(
                provider_channels.intersection(step.channel for step in workflow.channel_steps.values())
            ):
                if (tenant, channel) not in covered_channels:
                    covered_channels.add((tenant, channel))
                    errors.append(
                        f"tenant {tenant}: the workflow {workflow.key} sends {channel}, which has no "
                        f"provider; save one with `channel: {channel}`, or with `type: disabled` to skip "
                        "those messages"
                    )
    return errors


class ProviderStartupCheck(BackgroundTask):
    """Logs configuration errors.

    The check does not abort startup, because that would also stop the other tenants' messages and the API
    that is needed to fix the errors.
    """

    async def run_once(self) -> float:
        for error in await find_configuration_errors(self.runtime):
            self.runtime.log.error("configuration.fault", fault=error)
        self.stop()
        return 0
