"""Looking up workflows, audience sizes, segments and settings once per batch of requests."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection

from tocsin.models.base import format_suggestion
from tocsin.models.triggers import AudienceRef, Cancel, SegmentRef, Send, Trigger
from tocsin_events.segments import SegmentFilter
from tocsin_ingestion.segments.store import fetch_filter
from tocsin_ingestion.triggers.commands import (
    CancelCommand,
    RequestContext,
    TriggerCommand,
    build_cancel_command,
    build_send_command,
    build_trigger_command,
)
from tocsin_ingestion.waits.store import Subscription
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.definitions.compiled_workflow import CompiledWorkflow
from tocsin_runtime.http.problems import build_field_error
from tocsin_runtime.validation.addresses import AddressNormalizer

LARGE_AUDIENCE = 1000
MAX_SEGMENTS = 10

_BY_EVENT_TYPES = """
SELECT name, version, NULL AS awaited_type, TRUE FROM workflows WHERE tenant = $1 AND event_types && $2
UNION ALL
SELECT workflow, version, event_type, expires_at IS NULL FROM wait_subscriptions
WHERE tenant = $1 AND ARRAY[event_type] && $2 AND (expires_at IS NULL OR expires_at > now())
ORDER BY 1
"""


class CommandBuilder(ABC):
    """Converts requests to commands. A subclass supplies the definitions that they name.

    Each getter raises HttpProblemError if the tenant has no such definition.
    """

    @abstractmethod
    async def get_workflow(self, tenant: str, key: str) -> CompiledWorkflow: ...

    @abstractmethod
    async def get_audience_size(self, tenant: str, key: str, field: str) -> int: ...

    @abstractmethod
    async def get_segment(self, tenant: str, key: str, field: str) -> SegmentFilter: ...

    async def build_command(
        self, request: Trigger | Send | Cancel, context: RequestContext
    ) -> TriggerCommand | CancelCommand:
        """Validate `request` and return its command. Raise HttpProblemError with the errors by field."""
        if isinstance(request, Cancel):
            return build_cancel_command(request, context.tenant)
        return await self.build_trigger_command(request, context)

    async def build_trigger_command(self, request: Trigger | Send, context: RequestContext) -> TriggerCommand:
        if isinstance(request, Send):
            command = build_send_command(request, context)
        else:
            command = build_trigger_command(
                request, await self.get_workflow(context.tenant, request.workflow), context
            )
        if command.audiences:
            sizes = [
                await self.get_audience_size(context.tenant, target.audience, f"to.{index}.audience")
                for index, target in enumerate(request.to)
                if isinstance(target, AudienceRef)
            ]
            indexes = {
                target.segment: index
                for index, target in enumerate(request.to)
                if isinstance(target, SegmentRef)
            }
            if len(indexes) > MAX_SEGMENTS:
                raise build_field_error("to", f"the limit is {MAX_SEGMENTS} segments")
            command.segments = [
                await self.get_segment(context.tenant, key, f"to.{index}.segment")
                for key, index in indexes.items()
            ]
            # The size of a segment is unknown until its scan ends.
            if command.segments or sum(sizes) > LARGE_AUDIENCE:
                command.run.lane = "bulk"
        return command


class WorkflowLookup(CommandBuilder):
    """A cache that lasts one transaction, so a saved workflow applies to the next trigger on any replica."""

    def __init__(self, tx: Transaction) -> None:
        self._tx = tx
        self._workflows: dict[tuple[str, str], CompiledWorkflow | None] = {}
        self._audience_sizes: dict[tuple[str, str], int | None] = {}
        self._segments: dict[tuple[str, str], SegmentFilter | None] = {}
        self._has_suggested = False

    async def build_request_context(self, tenant: str, traceparent: str | None = None) -> RequestContext:
        runtime = self._tx.runtime
        region = (await runtime.definitions.get_settings(self._tx, tenant)).phone_region
        return RequestContext(
            tenant, self._tx.now, AddressNormalizer(region, runtime.settings.development), traceparent
        )

    async def get_workflow(self, tenant: str, key: str) -> CompiledWorkflow:
        tx = self._tx
        if (tenant, key) not in self._workflows:
            version = await tx.fetchval(
                "SELECT version FROM workflows WHERE tenant = $1 AND name = $2 AND NOT deleted", tenant, key
            )
            self._workflows[tenant, key] = version and await tx.runtime.definitions.get_workflow(
                tx, tenant, key, version
            )
        if compiled := self._workflows[tenant, key]:
            return compiled
        hint = ""
        if not self._has_suggested:  # Fuzzy matching is slow, so do it once per transaction.
            rows = await tx.fetch(
                "SELECT name FROM workflows WHERE tenant = $1 AND NOT deleted LIMIT 500", tenant
            )
            hint, self._has_suggested = format_suggestion(key, (row[0] for row in rows)), True
        raise build_field_error("workflow", f"there is no workflow {key!r}{hint}")

    async def find_by_event_types(
        self, tenant: str, event_types: Collection[str]
    ) -> tuple[list[CompiledWorkflow], dict[str, list[Subscription]]]:
        """Return the workflows that have a rule for any of `event_types`, and the subscriptions by type."""
        tx, workflows, subscriptions = self._tx, [], defaultdict(list)
        for key, version, awaited_type, is_current in await tx.fetch(_BY_EVENT_TYPES, tenant, [*event_types]):
            compiled = await tx.runtime.definitions.get_workflow(tx, tenant, key, version)
            if awaited_type is None:
                self._workflows[tenant, key] = compiled
                workflows.append(compiled)
            else:
                subscriptions[awaited_type].append(Subscription(compiled, is_current))
        return workflows, subscriptions

    async def get_audience_size(self, tenant: str, key: str, field: str) -> int:
        if (tenant, key) not in self._audience_sizes:
            self._audience_sizes[tenant, key] = await self._tx.fetchval(
                "SELECT size FROM audiences WHERE tenant = $1 AND name = $2", tenant, key
            )
        if (size := self._audience_sizes[tenant, key]) is None:
            raise build_field_error(field, f"there is no audience {key!r}; adding members creates it")
        return size

    async def get_segment(self, tenant: str, key: str, field: str) -> SegmentFilter:
        if (tenant, key) not in self._segments:
            self._segments[tenant, key] = await fetch_filter(self._tx, tenant, key)
        if (segment := self._segments[tenant, key]) is None:
            raise build_field_error(field, f"there is no segment {key!r}")
        return segment
