"""Scans for the pending entries that a lost offset range affects, and fails them."""

import time
from collections.abc import Sequence

from tocsin.models.base import Json
from tocsin.models.messages import FailedMessages
from tocsin_events import ids
from tocsin_events.losses import RecordsLost
from tocsin_events.outcomes import RECORDS_LOST, STATUS_LOST, StepProgress, UnreportedSteps
from tocsin_ledger.failure_queue.loss_selection import (
    TopicEffect,
    get_latest_time,
    get_topic_effect,
    is_affected,
)
from tocsin_ledger.failure_queue.presumed_failures import PAGE_SIZE, build_envelope, fail_or_defer
from tocsin_ledger.failure_queue.store import record_failure_action
from tocsin_ledger.tables import ENTRY_COLUMNS, LedgerEntry
from tocsin_ledger.write.counters import DAY, build_scope
from tocsin_ledger.write.fold import RUN_CHANNEL, parse_history
from tocsin_runtime.database.queries import transpose_rows
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.runtime import Runtime
from tocsin_runtime.security.tokens import Credential

# The recursive query is a skip scan of the primary key, which finds the distinct tenants.
_SELECT_DIMENSION_HASHES = """
WITH RECURSIVE tenants (name) AS (
    SELECT min(tenant) FROM counts
    UNION ALL
    SELECT (SELECT min(tenant) FROM counts WHERE tenant > name) FROM tenants WHERE name IS NOT NULL)
SELECT DISTINCT dimension_hash FROM tenants, LATERAL (
    SELECT dimension_hash FROM counts
    WHERE tenant = name AND scope = $1 AND period_seconds = $2
    AND status = ANY($3) AND channel = ANY($4) OFFSET 0
) AS pending ORDER BY dimension_hash
"""
_LOCK_CURSOR = "SELECT scan_dimension_hash, scan_id FROM failures WHERE tenant = '' AND id = $1 FOR UPDATE"
_DELETE_LOSS = "DELETE FROM failures WHERE tenant = '' AND id = $1 RETURNING *"
_SAVE_CURSOR = "UPDATE failures SET (scan_dimension_hash, scan_id) = ($2, $3) WHERE tenant = '' AND id = $1"
_SELECT_PAGE = f"""
SELECT {ENTRY_COLUMNS} FROM entries WHERE dimension_hash = $1 AND id > $2 ORDER BY id LIMIT {PAGE_SIZE}
"""
_SELECT_RUN_MESSAGES = f"""
SELECT {ENTRY_COLUMNS} FROM unnest($1::text[], $2::text[]) AS run (run_tenant, run_id), LATERAL (
    SELECT * FROM entries WHERE tenant = run_tenant AND id > run_id AND id < run_id || '.' OFFSET 0
) AS entries
"""


async def _notify_scheduler(tx: Transaction, effect: TopicEffect, runs: Sequence[LedgerEntry]) -> None:
    """Unblock `runs`, which still exist in the scheduler but may be waiting for a lost StepProgress."""
    messages: dict[str, list[LedgerEntry]] = {run.id: [] for run in runs}
    for row in await tx.fetch(_SELECT_RUN_MESSAGES, *transpose_rows([(run.tenant, run.id) for run in runs])):
        messages[ids.get_run_id(row["id"])].append(LedgerEntry._make(row))
    for run in runs:
        if effect.lost == "work":
            steps = [ids.get_step_index(message.id) for message in messages[run.id]]
            tx.emit(
                UnreportedSteps(
                    tenant=run.tenant, recipient=run.recipient, run_id=run.id, reported_steps=steps
                )
            )
            continue
        for message in messages[run.id]:
            if (report := parse_history(message.history)[-1])["status"] != "queued":
                fields: Json = {
                    "sequence": report["pass_no"],
                    "status": report["status"],
                    "reason": report.get("reason"),
                }
                tx.emit(StepProgress(envelope=build_envelope(message), at=message.updated_at, **fields))


async def _process_page(
    tx: Transaction, loss: RecordsLost, effect: TopicEffect, page: Sequence[LedgerEntry]
) -> tuple[int, int]:
    """Process the entries of `page` that `loss` affects. Return how many failed and how many were deferred.

    All entries of `page` have the same dimension hash, so they are either all runs or all messages.
    """
    if not (affected := [entry for entry in page if is_affected(loss, effect, entry)]):
        return 0, 0
    if affected[0].channel == RUN_CHANNEL and effect.lost != "reports":
        await _notify_scheduler(tx, effect, affected)
        return 0, 0
    reason = STATUS_LOST if effect.lost == "reports" else RECORDS_LOST
    return await fail_or_defer(tx, affected, reason, get_latest_time(loss) + tx.runtime.clock.offset)


async def fail_lost_messages(
    runtime: Runtime, loss: RecordsLost, credential: Credential, timeout_seconds: float
) -> FailedMessages:
    """Fail the entries that `loss` affects, one page per transaction, for at most `timeout_seconds`.

    The cursor is stored in the failure's row, so the next call resumes the scan.
    """
    deadline, effect = time.monotonic() + timeout_seconds, get_topic_effect(loss.topic)
    rows = await runtime.db.fetch(
        _SELECT_DIMENSION_HASHES, build_scope("tenant"), DAY, effect.statuses, effect.channels
    )
    hashes: list[int] = [row["dimension_hash"] for row in rows]
    result = FailedMessages(count=0, deferred_count=0, more=False)
    while time.monotonic() < deadline:
        async with runtime.transaction(wait_for_publish=True) as tx:
            if not (cursor := await tx.fetchrow(_LOCK_CURSOR, loss.id)):
                return result  # A concurrent call has finished the scan.
            scan_hash, scan_id = cursor
            # A null `scan_id` means that all entries with the dimension hash `scan_hash` have been scanned.
            min_hash = None if scan_hash is None else scan_hash + (scan_id is None)
            if (
                next_hash := next((value for value in hashes if min_hash is None or value >= min_hash), None)
            ) is None:
                deleted = await tx.fetch(_DELETE_LOSS, loss.id)
                await record_failure_action(tx, "fail_messages", credential, deleted)
                return result
            after_id = scan_id if next_hash == scan_hash else ""
            page = [LedgerEntry._make(row) for row in await tx.fetch(_SELECT_PAGE, next_hash, after_id)]
            failed_count, deferred_count = await _process_page(tx, loss, effect, page)
            await tx.execute(
                _SAVE_CURSOR, loss.id, next_hash, page[-1].id if len(page) == PAGE_SIZE else None
            )
        result.count += failed_count
        result.deferred_count += deferred_count
    result.more = True
    return result
