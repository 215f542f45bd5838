"""Converts entries to the API's message models."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from heapq import merge
from typing import Any

from tocsin.models.base import Json
from tocsin.models.messages import Message, MessageDetail, Moment, NoContentReason
from tocsin.models.statuses import PENDING_STATUSES
from tocsin_events import ids
from tocsin_events.outcomes import DELIVERED_SEQUENCE, RECORDS_LOST, STATUS_LOST
from tocsin_ledger.tables import ENGAGEMENT_ACTIONS, LedgerEntry
from tocsin_ledger.write.fold import get_latest_value, parse_history
from tocsin_runtime.database.queries import Queries, transpose_rows

_SELECT_RETRYABLE = """
SELECT id FROM unnest($1::text[], $2::text[]) AS e (tenant, id)
WHERE (SELECT service IS NOT NULL FROM failures WHERE (tenant, id) = (e.tenant, e.id))
"""
_SELECT_ACTIONS = """
SELECT e.id, at, action, key_id, actor
FROM unnest($1::text[], $2::text[], $3::text[]) AS e (tenant, recipient, id),
LATERAL (
    SELECT * FROM audit WHERE (tenant, recipient, failure_id) = (e.tenant, e.recipient, e.id) OFFSET 0
) AS actions ORDER BY actions.id
"""
_SELECT_RESENDS = """
SELECT e.id, at, actor, resends.id
FROM unnest($1::text[], $2::text[], $3::text[]) AS e (tenant, recipient, id), LATERAL (
    SELECT * FROM resends WHERE (tenant, recipient, original_id) = (e.tenant, e.recipient, e.id) OFFSET 0
) AS resends ORDER BY resends.id
"""
_ENTRY_FIELDS = (
    *("id", "workflow", "version", "category", "step", "recipient", "workspace", "channel"),
    *("idempotency_key", "status", "accepted_at", "updated_at", "opened_at", "clicked_at", "read_at"),
)
_TIMELINE_FIELDS = ("at", "status", "reason", "rule", "release_at", "provider", "provider_message_id")


def build_message(entry: LedgerEntry) -> Message:
    history = parse_history(entry.history)
    return Message(
        **{name: getattr(entry, name) for name in _ENTRY_FIELDS},
        **{name: history[-1].get(name) for name in ("reason", "release_at")},
        **{
            name: get_latest_value(history, name)
            for name in ("provider", "provider_message_id", "digest_id", "resend_of")
        },
        address=get_latest_value(history, "to"),
        trigger_id=ids.get_trigger_id(entry.id),
        run_id=ids.get_run_id(entry.id),
        rule=_get_deciding_rule(history),
        attempts=[attempt for report in history for attempt in report.get("attempts", ())],
        warnings=list(dict.fromkeys(text for report in history for text in report.get("warnings", ()))),
    )


def _get_deciding_rule(history: list[Json]) -> Any:
    """Return the rule of the last report, or else the rule that queued the message.

    The rule of an earlier hold is ignored, because it does not explain the current status.
    """
    return history[-1].get("rule") or get_latest_value(
        [report for report in history if report["status"] == "queued"], "rule"
    )


def get_no_content_reason(entry: LedgerEntry, history: list[Json]) -> NoContentReason | None:
    """Return why `history`, the parsed history of `entry`, has no content, or None if it has."""
    if get_latest_value(history, "content") is not None:
        return None
    keeps_content = get_latest_value(history, "keep_content")
    # Version 0.1.0, whose entries lack `urgent_lane`, did not record `keep_content`.
    if not keeps_content and entry.urgent_lane is not None:
        return "not_kept"
    if entry.status in PENDING_STATUSES:
        return "pending"
    if entry.reason in (RECORDS_LOST, STATUS_LOST) or get_latest_value(history, "attempts"):
        return "not_recorded" if keeps_content else "not_kept"
    return "pending" if entry.sequence >= DELIVERED_SEQUENCE else "not_sent"


def _iter_timeline(entry: LedgerEntry) -> Iterator[Moment]:
    yield Moment(at=entry.accepted_at, event="accepted")
    address = None
    for report in parse_history(entry.history):
        for attempt in report.get("attempts", ()):
            yield Moment(at=attempt["at"], event="attempt", provider=attempt.get("provider"), attempt=attempt)
        fields = {name: report[name] for name in _TIMELINE_FIELDS if name in report}
        if report.get("to", address) != address:
            address = fields["address"] = report["to"]
        yield Moment(event="status", **fields)


async def load_message_details(db: Queries, entries: Sequence[LedgerEntry]) -> list[MessageDetail]:
    if not entries:
        return []
    tenants, recipients, entry_ids = transpose_rows([entry.recipient_key for entry in entries])
    retryable = {id for (id,) in await db.fetch(_SELECT_RETRYABLE, tenants, entry_ids)}
    actions = defaultdict(list)
    for id, at, action, key_id, actor in await db.fetch(_SELECT_ACTIONS, tenants, recipients, entry_ids):
        actions[id].append(Moment(at=at, event=action, key_id=key_id, actor=actor))
    for id, at, actor, message_id in await db.fetch(_SELECT_RESENDS, tenants, recipients, entry_ids):
        actions[id].append(Moment(at=at, event="resend", actor=actor, message_id=message_id))
    return [_build_detail(entry, actions[entry.id], entry.id in retryable) for entry in entries]


def _build_detail(entry: LedgerEntry, actions: list[Moment], retryable: bool) -> MessageDetail:
    engagements = [
        [Moment(at=at, event=action)]
        for action in ENGAGEMENT_ACTIONS
        if (at := entry.get_engagement_time(action))
    ]
    history, actions = parse_history(entry.history), sorted(actions, key=lambda action: action.at)
    return MessageDetail(
        **dict(build_message(entry)),
        timeline=list(merge(_iter_timeline(entry), actions, *engagements, key=lambda item: item.at)),
        content=get_latest_value(history, "content"),
        no_content_reason=get_no_content_reason(entry, history),
        retryable=retryable,
    )
