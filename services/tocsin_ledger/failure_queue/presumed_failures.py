"""Marks entries as failed when no further report is expected for them.

The failure reuses the entry's `sequence`, and nothing is published to the service that processes the message.
A message that was not lost is therefore still sent once, and its next report replaces the failure.
"""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any

from tocsin_events.envelope import Envelope
from tocsin_events.outcomes import RECORDS_LOST, Outcome, StepProgress
from tocsin_events.runs import RunReport
from tocsin_ledger.handlers import handle_outcomes, handle_run_reports
from tocsin_ledger.tables import ENTRY_COLUMNS, LedgerEntry
from tocsin_ledger.write.fold import RUN_CHANNEL, parse_history
from tocsin_runtime.background.task import BackgroundTask
from tocsin_runtime.database.queries import transpose_rows
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.failures.row_isolation import IsolatedTable, run_isolated

OVERDUE_CHECKS = IsolatedTable("overdue_checks")
PAGE_SIZE = 1000
OVERDUE_TIMEOUT = timedelta(minutes=10)
"""The time after `release_at` at which an unchanged entry is presumed lost."""

_SCHEDULE_CHECKS = """
INSERT INTO overdue_checks (tenant, id, recipient, sequence, reason, due_at)
SELECT * FROM unnest($1::text[], $2::text[], $3::text[], $4::int[], $5::text[], $6::timestamptz[])
ON CONFLICT (tenant, id) DO UPDATE
SET (sequence, reason, due_at) = (excluded.sequence, excluded.reason, excluded.due_at)
"""
_DELETE_DUE_CHECKS = f"""
DELETE FROM overdue_checks WHERE ctid = ANY(ARRAY(
    SELECT ctid FROM overdue_checks WHERE due_at <= $1 AND ($2::text[] IS NULL OR id = ANY($2))
    ORDER BY due_at LIMIT {PAGE_SIZE} FOR UPDATE SKIP LOCKED))
RETURNING tenant, id, sequence, reason
"""
_SELECT_UNCHANGED_ENTRIES = f"""
SELECT {ENTRY_COLUMNS}
FROM unnest($1::text[], $2::text[], $3::int[]) AS due (due_tenant, due_id, due_sequence),
LATERAL (SELECT * FROM entries WHERE tenant = due_tenant AND id = due_id OFFSET 0) AS entries
WHERE sequence = due_sequence AND status <> 'failed'
"""


def _get_common_fields(entry: LedgerEntry) -> dict[str, Any]:
    names = "id", "tenant", "recipient", "workspace", "workflow", "version", "accepted_at", "idempotency_key"
    lane = "bulk" if entry.bulk else "urgent" if entry.urgent_lane else "normal"
    return {name: getattr(entry, name) for name in names} | {"lane": lane}


def build_envelope(entry: LedgerEntry) -> Envelope:
    """Return an envelope with the fields that `entry` stores."""
    message_fields = {name: getattr(entry, name) for name in ("category", "step", "channel")}
    return Envelope(**_get_common_fields(entry), **message_fields)


async def fail_entries(tx: Transaction, entries: Sequence[LedgerEntry], reason: str) -> None:
    """Mark `entries` as failed with `reason`, except those that have changed since they were read."""
    outcomes, run_reports = [], []
    for entry in entries:
        fields: dict[str, Any] = {
            "sequence": entry.sequence,
            "at": tx.now,
            "status": "failed",
            "reason": reason,
        }
        if entry.channel == RUN_CHANNEL:
            run_reports.append(RunReport(**_get_common_fields(entry), **fields))
            continue
        envelope = build_envelope(entry)
        outcomes.append(Outcome(envelope=envelope, **fields))
        # With STATUS_LOST only the ledger's report was lost, and the scheduler already has the message's
        # status.
        if reason == RECORDS_LOST:
            tx.emit(StepProgress(envelope=envelope, **fields))
    if outcomes:
        await handle_outcomes(tx, outcomes)
    if run_reports:
        await handle_run_reports(tx, run_reports)


async def fail_or_defer(
    tx: Transaction, entries: Sequence[LedgerEntry], reason: str, lost_before: datetime
) -> tuple[int, int]:
    """Fail `entries`, or schedule an overdue check for those that may still be released on time.

    Return the failed count and the deferred count.
    """
    overdue, checks = [], []
    for entry in entries:
        text = parse_history(entry.history)[-1].get("release_at")
        release_at = datetime.fromisoformat(text) if text else None
        if release_at and release_at > lost_before and (due_at := release_at + OVERDUE_TIMEOUT) > tx.now:
            checks.append((entry.tenant, entry.id, entry.recipient, entry.sequence, reason, due_at))
        else:
            overdue.append(entry)
    await fail_entries(tx, overdue, reason)
    if checks:
        await tx.execute(_SCHEDULE_CHECKS, *transpose_rows(checks))
    return len(overdue), len(checks)


async def _fail_overdue_entries(tx: Transaction, check_ids: list[str] | None) -> int:
    """Delete due checks, fail their entries if unchanged, and return the number of checks."""
    checks = await tx.fetch(_DELETE_DUE_CHECKS, tx.now, check_ids)
    for reason in {check["reason"] for check in checks}:
        keys = transpose_rows(
            [(row["tenant"], row["id"], row["sequence"]) for row in checks if row["reason"] == reason]
        )
        await fail_entries(
            tx, [LedgerEntry._make(row) for row in await tx.fetch(_SELECT_UNCHANGED_ENTRIES, *keys)], reason
        )
    return len(checks)


class OverdueChecker(BackgroundTask):
    """Runs the checks in `overdue_checks` when they are due."""

    async def run_once(self) -> float:
        runtime = self.runtime
        row_count = await run_isolated(
            runtime,
            OVERDUE_CHECKS,
            _fail_overdue_entries,
            "due_at <= $1",
            runtime.clock.now(),
            order_by="due_at",
        )
        return 0.05 if row_count else 60
