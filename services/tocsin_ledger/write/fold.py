"""Folds reports into an entry. The result is independent of the reports' order and of duplicates."""

import re
from datetime import datetime
from functools import lru_cache
from hashlib import blake2b
from typing import Any, NamedTuple

import msgspec
from pydantic_core import from_json

from tocsin.models.base import Json
from tocsin.models.statuses import PENDING_STATUSES
from tocsin_events import ids
from tocsin_events.envelope import Envelope
from tocsin_events.outcomes import RECORDS_LOST, STATUS_LOST, Outcome, is_presumed_failure
from tocsin_events.runs import RunReport
from tocsin_events.structs import encode_json
from tocsin_ledger.tables import LedgerEntry, RecipientAction

Report = Outcome | RunReport
type AppliedReport[R: Report] = tuple[R, LedgerEntry | None, LedgerEntry]
"""A report that changed an entry, with the previous and the updated entry."""

RUN_CHANNEL = ""
"""The channel of a run's entry."""
STATUS_WEBHOOK_WORKFLOW = "tocsin.status-webhook"
"""The workflow of the messages that carry status webhooks."""
MAX_ID_SKEW_SECONDS = 1
UNFINISHED_STATUSES = frozenset({"running", *PENDING_STATUSES})

_REASON_CODE = re.compile(r"[a-z][a-z_]{0,39}")
# Pairs of an attribute and its key in a stored history line. `pass_no`, the key of `sequence`, must be first,
# because `fold_report` detects a duplicate report by the start of its line.
_OUTCOME_FIELDS = tuple(
    (info.name, info.encode_name)
    for info in msgspec.structs.fields(Outcome)
    if info.name not in ("envelope", "address_digest")
)
_RUN_FIELDS = (
    ("sequence", "pass_no"),
    *((name, name) for name in ("at", "status", "step", "reason", "detail", "release_at", "merged_into")),
)


class Engagement(NamedTuple):
    """An open, a click or a read of the message `id`."""

    tenant: str
    id: str
    recipient: str | None
    action: RecipientAction
    at: datetime


@lru_cache(maxsize=10_000)
def hash_dimensions(*values: str) -> int:
    """Return the 64-bit hash of `values`, which are a tenant followed by the DIMENSIONS columns."""
    return int.from_bytes(blake2b("\0".join(values).encode(), digest_size=8).digest(), signed=True)


def get_report_source(report: Report) -> Envelope | RunReport:
    return report.envelope if isinstance(report, Outcome) else report


def classify_reason(report: Report) -> str:
    """Return a short code for `report.reason`. Free text would create a count row per distinct error."""
    if not report.reason or _REASON_CODE.fullmatch(report.reason):
        return report.reason or ""
    if isinstance(report, Outcome) and report.status == "failed":
        if report.attempts:
            return "rejected" if report.attempts[-1].outcome == "rejected" else "exhausted"
        if report.owner_service == "renderer":
            return "render_error"
    return "provider_error" if report.status == "retrying" else "other"


def _build_resend_fields(outcome: Outcome, encrypted_digest: str | None) -> Json:
    """Return what a resend needs besides the content, for a message that has `keep_content`."""
    envelope = outcome.envelope
    fields = {
        "keep_content": True,
        "resend_of": envelope.resend_of,
        "envelope": envelope if outcome.content else None,
        "to_digest": encrypted_digest,
    }
    return {key: value for key, value in fields.items() if value is not None}


def _encode_history_line(report: Report, encrypted_digest: str | None) -> bytes:
    fields = _OUTCOME_FIELDS if type(report) is Outcome else _RUN_FIELDS
    line = {key: value for name, key in fields if (value := getattr(report, name)) is not None}
    if type(report) is Outcome and report.envelope.keep_content:
        line |= _build_resend_fields(report, encrypted_digest)
    return b"\n" + encode_json(line)


def _create_entry(
    report: Report, now: datetime, address_hash: int | None, encrypted_digest: str | None
) -> LedgerEntry:
    """Return the entry of a message or run whose only report is `report`."""
    source: Envelope | RunReport
    if isinstance(report, Outcome):
        source, provider = report.envelope, report.provider or ""
        category, channel, step = source.category, str(source.channel), source.step
    else:
        source, provider = report, ""
        category, channel, step = "", RUN_CHANNEL, ""
    status, reason = str(report.status), classify_reason(report)
    id_skew_seconds = abs(source.accepted_at.timestamp() - ids.get_id_timestamp(source.id) / 1e6)
    # The values are in field order, because keyword arguments would make this hot path about 20% slower.
    return LedgerEntry._make(
        (
            source.tenant,
            source.id,
            source.recipient,
            source.workflow,
            category,
            channel,
            step,
            source.idempotency_key,
            source.lane == "bulk",
            source.lane == "urgent",
            id_skew_seconds > MAX_ID_SKEW_SECONDS,
            source.version,
            source.accepted_at,
            report.at,
            now,
            hash_dimensions(source.tenant, source.workflow, category, channel, provider, status, reason),
            report.sequence,
            source.workspace,
            provider,
            status,
            reason,
            _encode_history_line(report, encrypted_digest),
            None,
            None,
            None,
            address_hash,
        )
    )


def fold_report(
    entry: LedgerEntry | None,
    report: Report,
    now: datetime,
    address_hash: int | None,
    encrypted_digest: str | None,
) -> LedgerEntry | None:
    """Return `entry` with `report` applied, or None if `report` is a duplicate or has no effect.

    `address_hash` is the keyed hash of the address in `report`, if it has one. `encrypted_digest` is that
    address's digest, if a resend needs it.
    """
    if entry is None:
        return _create_entry(report, now, address_hash, encrypted_digest)
    is_presumed = is_presumed_failure(report.status, report.reason)
    if is_presumed:
        if report.sequence < entry.sequence or entry.status not in UNFINISHED_STATUSES:
            return None
    elif b'\n{"pass_no":%d,' % report.sequence in entry.history:
        return None
    history = entry.history + _encode_history_line(report, encrypted_digest)
    # Some services do not know the recipient's default workspace, and some reports omit the provider.
    workspace = get_report_source(report).workspace
    provider = report.provider if type(report) is Outcome else None
    if report.sequence > entry.sequence or is_presumed:
        updated_at, sequence = report.at, report.sequence
        status, reason = str(report.status), classify_reason(report)
        workspace, provider = workspace or entry.workspace, provider or entry.provider
    else:
        updated_at, sequence = entry.updated_at, entry.sequence
        status, reason = entry.status, entry.reason
        workspace = entry.workspace or workspace
        provider = get_latest_value(parse_history(history), "provider") if provider else entry.provider
        if address_hash and any(
            "to" in line and line["pass_no"] > report.sequence for line in parse_history(history)
        ):
            address_hash = None
    return LedgerEntry._make(
        (
            entry.tenant,
            entry.id,
            entry.recipient,
            entry.workflow,
            entry.category,
            entry.channel,
            entry.step,
            entry.idempotency_key,
            entry.bulk,
            entry.urgent_lane,
            entry.skewed,
            entry.version,
            entry.accepted_at,
            updated_at,
            now,
            hash_dimensions(
                entry.tenant, entry.workflow, entry.category, entry.channel, provider, status, reason
            ),
            sequence,
            workspace,
            provider,
            status,
            reason,
            history,
            entry.opened_at,
            entry.clicked_at,
            entry.read_at,
            address_hash or entry.address_hash,
        )
    )


def fold_engagement(entry: LedgerEntry, engagement: Engagement) -> LedgerEntry | None:
    """Return `entry` with the time of `engagement`, or None if it has an equal or earlier time."""
    stored_at = entry.get_engagement_time(engagement.action)
    if stored_at and stored_at <= engagement.at:
        return None
    changes: dict[str, Any] = {f"{engagement.action}_at": engagement.at}
    return entry._replace(**changes)


def parse_history(history: bytes) -> list[Json]:
    """Return the reports in `history`, ordered by sequence number."""
    return sorted(map(from_json, history.split(b"\n")[1:]), key=lambda line: line["pass_no"])


def get_sequence(entry: LedgerEntry, outcome: Outcome) -> int:
    """Return the sequence number that the status change for `outcome` is published with.

    A presumed failure reuses the previous report's `sequence`. To keep published numbers unique, each
    presumed failure adds 1 to its own number and to those of the message's later outcomes.
    """
    if RECORDS_LOST.encode() not in entry.history and STATUS_LOST.encode() not in entry.history:
        return outcome.sequence
    earlier = [report for report in parse_history(entry.history) if report["pass_no"] < outcome.sequence]
    presumed_count = sum(is_presumed_failure(report["status"], report.get("reason")) for report in earlier)
    return outcome.sequence + presumed_count + is_presumed_failure(outcome.status, outcome.reason)


def get_latest_value(history: list[Json], field: str) -> Any:
    """Return `field` from the last report in `history` that has it, or None."""
    return next((report[field] for report in reversed(history) if field in report), None)
