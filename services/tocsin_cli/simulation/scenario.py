"""Replaying events against one set of definitions. This is ingestion's part of a simulation."""

import math
import sqlite3
from collections.abc import Iterator, Sequence
from datetime import datetime
from itertools import batched, count
from typing import Literal, override

from tocsin.models.base import Json
from tocsin.models.simulation import MAX_POLICY_DATA_KEYS
from tocsin.models.sources import RecipientRule
from tocsin_cli.simulation.definitions import TENANT, DefinitionSet
from tocsin_cli.simulation.event_log import LoggedEvent
from tocsin_cli.simulation.messages import (
    MessageSimulator,
    PendingMessages,
    StepUpdate,
    WorkspaceSubscription,
    build_recipient_tag,
)
from tocsin_cli.simulation.recipients import RecipientStore, merge_sorted_ids
from tocsin_cli.simulation.results import Results, build_trigger_id
from tocsin_cli.simulation.runs import BatchTimer, RunSimulator, RunTimer
from tocsin_cli.simulation.server_data import ServerData
from tocsin_cli.simulation.storage import DiskMap, TaskQueue, to_microseconds
from tocsin_events import ids
from tocsin_events.control import ProfileChange
from tocsin_events.segments import SegmentFilter
from tocsin_ingestion.events.accept import IncomingEvent, apply_recipient_rules, apply_workflow_rules
from tocsin_ingestion.events.rules import group_rules_by_type
from tocsin_ingestion.segments.store import build_match_audience
from tocsin_ingestion.triggers import idempotency
from tocsin_ingestion.triggers.cancellation import CancellableTrigger, CancellationIndex
from tocsin_ingestion.triggers.commands import CancelCommand, IdempotencyKey, RequestContext, TriggerCommand
from tocsin_ingestion.triggers.workflow_lookup import CommandBuilder
from tocsin_runtime.definitions.compiled_workflow import CompiledWorkflow
from tocsin_runtime.http.problems import build_field_error

_IDEMPOTENCY_SECONDS = idempotency.RETENTION.total_seconds()


class _LocalCommandBuilder(CommandBuilder):
    def __init__(self, definitions: DefinitionSet) -> None:
        self._definitions = definitions

    @override
    async def get_workflow(self, tenant: str, key: str) -> CompiledWorkflow:
        return self._definitions.workflows[key]

    @override
    async def get_audience_size(self, tenant: str, key: str, field: str) -> int:
        return 0  # The size selects only the lane.

    @override
    async def get_segment(self, tenant: str, key: str, field: str) -> SegmentFilter:
        if not (segment := self._definitions.models["segment"].get(key)):
            raise build_field_error(field, f"there is no segment {key!r}")
        return SegmentFilter(key=key, version=1, expression=segment.filter)


class Scenario:
    def __init__(
        self,
        database: sqlite3.Connection,
        server: ServerData,
        definitions: DefinitionSet,
        recipient_rules: Sequence[RecipientRule],
        started_at: datetime,
    ) -> None:
        self.results = Results(database)
        self._tasks = TaskQueue(database, started_at)
        self._recipients = RecipientStore(database, server, definitions)
        shared = database, definitions, self._recipients, self._tasks, self.results
        self._messages = MessageSimulator(*shared, server.url)
        self._runs = RunSimulator(*shared, self._messages)
        self._builder = _LocalCommandBuilder(definitions)
        self._recipient_rules = recipient_rules
        self._workflow_rules = group_rules_by_type([*definitions.workflows.values()])
        self._claims: DiskMap[tuple[str], tuple[float, bool]] = DiskMap(database)
        """The time of each idempotency key's claim, and whether a rule of its event failed."""
        self._cancellables: DiskMap[tuple[str, str], CancellableTrigger] = DiskMap(database)
        self._trigger_numbers = count(1)

    async def replay(self, events: Sequence[LoggedEvent]) -> None:
        """Replay `events`, which follow the earlier ones in time. Rules run first, to fetch data in bulk."""
        evaluated = [(logged, await self._apply_rules(logged)) for logged in events]
        self._prefetch([incoming for _, incoming in evaluated if incoming])
        for logged, incoming in evaluated:
            self._run_tasks(logged.accepted_at)
            if incoming:
                self._accept_event(incoming, logged.number)
            else:
                self.results.other_errors.add("unreadable record", logged.error or "", logged.number)

    def finish(self) -> None:
        """Let time pass until every delay, batch and hold has ended."""
        self._run_tasks(None)
        self._messages.renderer.flush()
        self.results.flush()

    def _run_tasks(self, until: datetime | None) -> None:
        for task in self._tasks.advance_to(until):
            match task:
                case PendingMessages():
                    self._messages.decide(task)
                case WorkspaceSubscription():
                    self._messages.relay_result(task)
                case StepUpdate():
                    self._runs.apply_update(task)
                case RunTimer(run_id):
                    self._runs.resume(run_id)
                case BatchTimer(batch_id):
                    self._runs.close_batch(batch_id)

    async def _apply_rules(self, logged: LoggedEvent) -> IncomingEvent | None:
        if not logged.event:
            return None
        incoming = IncomingEvent(logged.event, occurred_at=to_microseconds(logged.accepted_at))
        context = RequestContext(TENANT, logged.accepted_at, self._recipients.addresses)
        if self._recipient_rules:
            apply_recipient_rules(incoming, self._recipient_rules, context)
        if rules := self._workflow_rules.get(logged.event.type):
            await apply_workflow_rules(incoming, rules, self._builder, context)
        return incoming

    def _prefetch(self, events: Sequence[IncomingEvent]) -> None:
        commands = [command for incoming in events for command in incoming.commands.values()]
        triggers = [command for command in commands if isinstance(command, TriggerCommand)]
        changes = [pending.change for incoming in events for pending in incoming.changes]
        recipients = [item for trigger in triggers for item in trigger.recipients.items()]
        recipients += [
            (change.recipient, change.fields) for change in changes if isinstance(change, ProfileChange)
        ]
        self._recipients.prefetch(recipients, [trigger.run.workspace for trigger in triggers])

    def _claim_key(
        self, key_hash: bytes, *, has_errors: bool = False
    ) -> Literal["new", "retry", "duplicate"]:
        """Claim an idempotency key. A `retry` of an event applies only the rules that failed before."""
        key, now = (key_hash.hex(),), self._tasks.now.timestamp()
        claimed_at, had_errors = self._claims.get(key, (-math.inf, False))
        if now - claimed_at > _IDEMPOTENCY_SECONDS:
            self._claims[key] = now, has_errors
            return "new"
        if had_errors:
            self._claims[key] = claimed_at, has_errors
        return "retry" if had_errors else "duplicate"

    def _is_duplicate(self, key: IdempotencyKey | None) -> bool:
        return bool(key and self._claim_key(key.key_hash) != "new")

    def _accept_event(self, incoming: IncomingEvent, number: int) -> None:
        claim = self._claim_key(incoming.compute_key_hash(TENANT), has_errors=bool(incoming.errors))
        if claim == "duplicate":
            return
        if claim == "retry" or incoming.errors:
            incoming.assign_rule_keys(TENANT)
        for pending in incoming.changes:
            if self._is_duplicate(pending.idempotency_key):
                continue
            if isinstance(pending.change, ProfileChange):
                with incoming.capture_error(pending.path):
                    self._change_profile(pending.change)
            else:
                self._recipients.apply_membership_change(pending.change)
        for path, errors in incoming.errors.items():
            self.results.other_errors.add(path, errors[0], number)
        for command in incoming.commands.values():
            if self._is_duplicate(command.idempotency_key):
                continue
            if isinstance(command, CancelCommand):
                self._apply_cancellation(command)
                continue
            targets = self._iter_targets(command, build_match_audience(command.run.id))
            command.run.id = build_trigger_id(next(self._trigger_numbers), number)
            self._apply_cancellation(command)
            for recipient, inline in targets:
                self._start_run(command, recipient, inline)

    def _change_profile(self, change: ProfileChange) -> None:
        if self._recipients.apply_profile_change(change):
            self._tasks.wake(build_recipient_tag(change.recipient))

    def _apply_cancellation(self, command: TriggerCommand | CancelCommand) -> None:
        if not command.cancellation_hash:
            return
        key, index = command.cancellation_hash.hex(), CancellationIndex(self._tasks.now, self._runs.stop)
        if isinstance(command, CancelCommand) or command.replace:
            for _, trigger in self._cancellables.iter_items(key):
                index.add_to_index(trigger)
        if isinstance(command, CancelCommand):
            index.apply_cancel(command)
        else:
            index.apply_trigger(command)
        for trigger in index.added:
            self._cancellables[key, trigger.trigger_id] = trigger
        for trigger_id, _ in index.stopped:
            del self._cancellables[key, trigger_id]

    def _iter_targets(
        self, command: TriggerCommand, match_audience: str
    ) -> Iterator[tuple[str, Json | None]]:
        """Yield each recipient once, with their inline fields. `match_audience` stands for the segments."""
        excluded, recipients = set(command.exclude), self._recipients
        yield from (item for item in command.recipients.items() if item[0] not in excluded)
        if not command.audiences:
            return
        groups = [recipients.iter_audience(key) for key in command.audiences if key != match_audience]
        groups += [
            recipients.iter_segment(segment.expression, self._tasks.now) for segment in command.segments
        ]
        members = (
            id for id in merge_sorted_ids(groups) if id not in excluded and id not in command.recipients
        )
        for page in batched(members, MAX_POLICY_DATA_KEYS, strict=False):
            recipients.prefetch(targets := [(id, None) for id in page])
            yield from targets

    def _start_run(self, command: TriggerCommand, recipient: str, inline: Json | None) -> None:
        run, now = command.run, self._tasks.now
        if inline is not None:
            self._change_profile(
                ProfileChange(
                    id=run.id,
                    tenant=TENANT,
                    recipient=recipient,
                    action="create",
                    fields=inline,
                    changed_at=to_microseconds(now),
                )
            )
        self._runs.start(
            run.replace(id=ids.build_run_id(run.id, recipient), recipient=recipient, inline=inline)
        )
        self._run_tasks(now)
