"""Accepting domain events, from HTTP requests and from sources."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import override

from pydantic import ValidationError

from tocsin.models.base import Json
from tocsin.models.sources import RecipientRule
from tocsin.models.triggers import MAX_RECIPIENTS_PER_REQUEST, Accepted, EventResult
from tocsin_events import ids
from tocsin_events.control import ProfileChange
from tocsin_events.runs import RunOrigin
from tocsin_ingestion.admission.group_commit import GroupCommitter, QueuedSubmission
from tocsin_ingestion.audiences.changes import MembershipChange, apply_membership_changes
from tocsin_ingestion.events.cloudevents import DomainEvent
from tocsin_ingestion.events.rules import (
    WorkflowRule,
    build_recipient,
    build_request,
    evaluate_membership,
    group_rules_by_type,
    is_condition_met,
)
from tocsin_ingestion.triggers import idempotency
from tocsin_ingestion.triggers.accept import accept_commands
from tocsin_ingestion.triggers.commands import (
    CancelCommand,
    IdempotencyKey,
    RequestContext,
    TriggerCommand,
    compute_hash,
    normalize_recipient,
)
from tocsin_ingestion.triggers.workflow_lookup import CommandBuilder, WorkflowLookup
from tocsin_ingestion.waits.store import KeyedEvent, compute_event_keys, store_events
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.errors import format_error, format_field_errors
from tocsin_runtime.flow.batching import iterate_cooperatively
from tocsin_runtime.http.auth import Caller, parse_traceparent
from tocsin_runtime.http.problems import HttpProblemError, build_validation_error

_UNFINISHED = b"unfinished"
_TOO_MANY_RECIPIENTS = (
    f"the earlier events of this request reached the limit of {MAX_RECIPIENTS_PER_REQUEST:,} recipients; "
    "send this event in another request"
)


@dataclass(slots=True)
class RecipientCounter:
    """The number of recipients that the events of one HTTP request have named so far."""

    count: int = 0


@dataclass(slots=True)
class PendingRecipientChange:
    path: str
    change: ProfileChange | MembershipChange
    idempotency_key: IdempotencyKey | None = None


@dataclass(slots=True)
class IncomingEvent:
    event: DomainEvent
    traceparent: str | None = None
    occurred_at: int | None = None
    """The timestamp in microseconds to use if the event has no `time`."""
    recipient_counter: RecipientCounter | None = None
    commands: dict[str, TriggerCommand | CancelCommand] = field(default_factory=dict)
    """The command that each matching rule produced. Like `errors`, it is keyed by the rule's path."""
    changes: list[PendingRecipientChange] = field(default_factory=list)
    errors: dict[str, list[str]] = field(default_factory=dict)
    wait_keys: set[str] | None = None
    """The keys under which wait_for steps can match the event."""

    def compute_key_hash(self, tenant: str, *rule: str) -> bytes:
        return compute_hash(tenant, "event", self.event.source, self.event.id, *rule)

    @contextmanager
    def capture_error(self, path: str) -> Iterator[None]:
        """Record a ValueError as the error of the rule at `path`."""
        try:
            yield
        except ValueError as error:
            self.errors[path] = [format_event_error(error)]

    def format_trigger_ids(self) -> str:
        """Return the event's trigger ids, separated by spaces, assuming that no trigger is a duplicate."""
        return " ".join(
            [command.run.id for command in self.commands.values() if isinstance(command, TriggerCommand)]
        )

    def assign_rule_keys(self, tenant: str) -> None:
        """Give each rule's command or recipient change an idempotency key, unless it has one."""
        for path, command in self.commands.items():
            command.idempotency_key = command.idempotency_key or IdempotencyKey(
                self.compute_key_hash(tenant, path)
            )
        for change in self.changes:
            change.idempotency_key = IdempotencyKey(self.compute_key_hash(tenant, change.path))


class _EventWorkflowLookup(WorkflowLookup):
    @override
    async def get_audience_size(self, tenant: str, key: str, field: str) -> int:
        """An event can name an audience that never had members, such as the followers of a new task."""
        try:
            return await super().get_audience_size(tenant, key, field)
        except HttpProblemError:
            return 0


def format_event_error(error: Exception) -> str:
    if isinstance(error, HttpProblemError):
        return error.detail
    return format_error(error) if isinstance(error, ValidationError) else str(error)


def _apply_profile_rule(
    incoming: IncomingEvent, path: str, rule: RecipientRule, variables: Json, context: RequestContext
) -> None:
    recipient = build_recipient(rule, variables)
    fields, errors = normalize_recipient(recipient, context.addresses)
    if errors:
        raise ValueError(format_field_errors(errors))
    event, now = incoming.event, ids.get_current_timestamp()
    occurred_at = int(event.time.timestamp() * 1e6) if event.time else incoming.occurred_at or now
    change = ProfileChange(
        id=ids.generate_id(),
        tenant=context.tenant,
        recipient=recipient.id,
        action="erase" if rule.erase else "upsert",
        fields=fields,
        changed_at=min(occurred_at, now),  # A future timestamp would block later updates.
    )
    incoming.changes.append(PendingRecipientChange(path, change))


def _apply_audience_rules(incoming: IncomingEvent, path: str, rule: RecipientRule, variables: Json) -> None:
    for name, membership, added_at in (
        ("remove_from_audience", rule.remove_from_audience, None),
        ("add_to_audience", rule.add_to_audience, ids.get_current_timestamp()),
    ):
        with incoming.capture_error(f"{path}.{name}"):
            if membership and (evaluated := evaluate_membership(membership, variables)):
                change = MembershipChange(evaluated.audience, evaluated.id, added_at)
                incoming.changes.append(PendingRecipientChange(f"{path}.{name}", change))


def apply_recipient_rules(
    incoming: IncomingEvent, rules: Sequence[RecipientRule], context: RequestContext
) -> None:
    variables = incoming.event.build_variables()
    for index, rule in enumerate(rules):
        if rule.type != incoming.event.type:
            continue
        with incoming.capture_error(path := f"recipients.{index}"):
            if not is_condition_met(rule, variables):
                continue
            if rule.add_to_audience or rule.remove_from_audience:
                _apply_audience_rules(incoming, path, rule, variables)
            if rule.upsert or rule.erase:
                _apply_profile_rule(incoming, path, rule, variables, context)


async def apply_workflow_rules(
    incoming: IncomingEvent, rules: Sequence[WorkflowRule], lookup: CommandBuilder, context: RequestContext
) -> None:
    # Checked once per event, so that a request with a single event can always succeed.
    counter = incoming.recipient_counter
    if rules and counter and counter.count >= MAX_RECIPIENTS_PER_REQUEST:
        incoming.errors["body"] = [_TOO_MANY_RECIPIENTS]
        return
    variables = incoming.event.build_variables()
    context.traceparent = parse_traceparent(variables["event"].get("traceparent")) or incoming.traceparent
    for workflow, path, rule in rules:
        try:
            if not (request := build_request(workflow, rule, variables)):
                continue
            if counter:
                counter.count += len(request.to or ())
            command = incoming.commands[path] = await lookup.build_command(request, context)
        except (ValueError, HttpProblemError) as error:
            incoming.errors[path] = [format_event_error(error)]
            continue
        if request.idempotency_key:
            command.idempotency_key = IdempotencyKey(
                compute_hash(context.tenant, "rule", workflow, request.idempotency_key)
            )


async def accept_events(
    tx: Transaction, tenant: str, events: list[IncomingEvent], rules: Sequence[RecipientRule] = ()
) -> list[EventResult | HttpProblemError]:
    """Apply the matching rules to each of `events`, and return a result or an error for each.

    An event whose rules all succeed has one idempotency key, so a replay of it does not apply rules that were
    added later. If a rule fails, the other rules still apply and each gets a separate key, so a retry applies
    only the rules that failed.
    """
    lookup = _EventWorkflowLookup(tx)
    context = await lookup.build_request_context(tenant)
    workflows, subscriptions = await lookup.find_by_event_types(
        tenant, {incoming.event.type for incoming in events}
    )
    workflow_rules = group_rules_by_type(workflows)
    async for incoming in iterate_cooperatively(events):
        if rules:
            apply_recipient_rules(incoming, rules, context)
        await apply_workflow_rules(incoming, workflow_rules.get(incoming.event.type, ()), lookup, context)
        if event_subscriptions := subscriptions.get(incoming.event.type):
            incoming.wait_keys, errors = compute_event_keys(tenant, incoming.event, event_subscriptions)
            incoming.errors |= errors

    keys = [
        IdempotencyKey(incoming.compute_key_hash(tenant), _UNFINISHED if incoming.errors else None)
        for incoming in events
    ]
    expected_ids = [incoming.format_trigger_ids() for incoming in events]
    records = await idempotency.claim_keys(tx, list(zip(keys, expected_ids, strict=True)))
    unprocessed = []
    for incoming, record in zip(events, records, strict=True):
        if not record or record.fingerprint == _UNFINISHED:
            unprocessed.append(incoming)
            if record or incoming.errors:
                incoming.assign_rule_keys(tenant)
    await _apply_recipient_changes(tx, tenant, unprocessed)
    await _record_for_waits(tx, tenant, unprocessed)
    command_results = iter(
        await accept_commands(
            tx, [command for incoming in unprocessed for command in incoming.commands.values()]
        )
    )

    results: list[EventResult | HttpProblemError] = []
    updated_ids: dict[bytes, str] = {}
    for incoming, key, claimed_ids, record in zip(events, keys, expected_ids, records, strict=True):
        if record and record.fingerprint != _UNFINISHED:
            trigger_ids = updated_ids.get(key.key_hash, record.trigger_id).split()
            results.append(EventResult(trigger_ids=trigger_ids, duplicate=True))
            continue
        event_results = [next(command_results) for _ in incoming.commands]
        trigger_ids = [result.trigger_id for result in event_results if isinstance(result, Accepted)]
        if incoming.errors:
            results.append(build_validation_error(incoming.errors))
            continue
        results.append(EventResult(trigger_ids=trigger_ids, duplicate=False))
        if record or trigger_ids != claimed_ids.split():
            updated_ids[key.key_hash] = " ".join(trigger_ids)
    await idempotency.update_trigger_ids(tx, updated_ids)
    return results


async def _apply_recipient_changes(tx: Transaction, tenant: str, events: list[IncomingEvent]) -> None:
    """Apply the changes of `events` in order. An event's changes precede its triggers."""
    claims = [(pending.idempotency_key, "") for incoming in events for pending in incoming.changes]
    if not claims:
        return
    records = iter(await idempotency.claim_keys(tx, claims))
    operations: list[MembershipChange | TriggerCommand] = []
    for incoming in events:
        for change in [pending.change for pending in incoming.changes if not next(records)]:
            if isinstance(change, ProfileChange):
                tx.emit(change)
            else:
                operations.append(change)
        operations += [
            command for command in incoming.commands.values() if isinstance(command, TriggerCommand)
        ]
    await apply_membership_changes(tx, tenant, operations)


async def _record_for_waits(tx: Transaction, tenant: str, events: list[IncomingEvent]) -> None:
    """Store the awaited `events`, and set the origin of each triggered run that can wait for an event."""
    awaited = []
    for incoming in events:
        if incoming.wait_keys:
            awaited.append(
                KeyedEvent(incoming.compute_key_hash(tenant).hex(), incoming.event, incoming.wait_keys)
            )
        for command in incoming.commands.values():
            if isinstance(command, TriggerCommand) and command.compiled.waits:
                origin = command.run.origin = RunOrigin(event_id=incoming.compute_key_hash(tenant).hex())
                if incoming.occurred_at:
                    lag = ids.get_current_timestamp() - incoming.occurred_at
                    origin.published_at = tx.now - timedelta(microseconds=max(0, lag))
    if awaited:
        await store_events(tx, tenant, awaited)


class EventCommitter(GroupCommitter[DomainEvent, EventResult | HttpProblemError]):
    async def submit(self, caller: Caller, events: list[DomainEvent]) -> list[EventResult | HttpProblemError]:
        return await self.enqueue(caller, events, len(events), len(events))

    async def process_submissions(
        self,
        tx: Transaction,
        submissions: list[QueuedSubmission[DomainEvent, EventResult | HttpProblemError]],
    ) -> list[EventResult | HttpProblemError]:
        by_tenant: defaultdict[str, list[IncomingEvent]] = defaultdict(list)
        for submission in submissions:
            caller, counter = submission.caller, RecipientCounter()
            by_tenant[caller.tenant] += [
                IncomingEvent(event, caller.traceparent, recipient_counter=counter)
                for event in submission.items
            ]
        # Sorted by tenant, so that two replicas cannot deadlock on idempotency keys.
        results = {
            tenant: iter(await accept_events(tx, tenant, by_tenant[tenant])) for tenant in sorted(by_tenant)
        }
        return [
            next(results[submission.caller.tenant]) for submission in submissions for _ in submission.items
        ]
