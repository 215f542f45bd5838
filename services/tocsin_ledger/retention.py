"""Retention and erasure. Deleted entries are also subtracted from the counts."""

from datetime import UTC, datetime
from typing import Any

from tocsin_events import ids
from tocsin_events.control import Erasure
from tocsin_ledger.audit.store import delete_expired_audit_entries, erase_audit_entries
from tocsin_ledger.failure_queue.store import NOT_INTERNAL_LOSS, emit_failure_action
from tocsin_ledger.tables import ENTRY_COLUMNS, LedgerEntry
from tocsin_ledger.write.counters import update_counts
from tocsin_ledger.write.fold import STATUS_WEBHOOK_WORKFLOW, UNFINISHED_STATUSES
from tocsin_ledger.write.recorder import lock_recipients
from tocsin_ledger.write.status_publisher import cancel_webhook_message, hash_recipient
from tocsin_runtime.background.cleaner import DELETE_BATCH_SIZE, delete_batch
from tocsin_runtime.database.queries import transpose_rows
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.messaging.deduplication import get_redelivery_horizon
from tocsin_runtime.privacy.erasure import erase_rows
from tocsin_runtime.privacy.retention import RetentionCleanup

_INSERT_TOMBSTONES = """
INSERT INTO tombstones (id, sequence, at) SELECT * FROM unnest($1::text[], $2::int[], $3::timestamptz[])
ON CONFLICT (id) DO UPDATE SET (sequence, at) = (excluded.sequence, excluded.at)
"""
_SELECT_LATE_RESENDS = """
SELECT id FROM resends WHERE tenant = $1 AND recipient = $2 AND original_id < $3 AND id >= $3
"""
_SELECT_WEBHOOK_MESSAGES = f"""
SELECT id, status FROM entries
WHERE tenant = $1 AND idempotency_key = $2 AND id < $3 AND workflow = '{STATUS_WEBHOOK_WORKFLOW}'
"""


def _get_redelivery_cutoff(tx: Transaction) -> datetime:
    return datetime.now(UTC) - get_redelivery_horizon(tx.runtime.settings)


async def _delete_returning(tx: Transaction, table: str, returning: str, where: str, *args: Any) -> list[Any]:
    return await tx.fetch(
        f"""DELETE FROM {table} WHERE ctid = ANY(ARRAY(
                SELECT ctid FROM {table} WHERE {where} LIMIT {DELETE_BATCH_SIZE} FOR UPDATE SKIP LOCKED))
            RETURNING {returning}""",
        *args,
    )


async def _delete_entries(tx: Transaction, where: str, *args: Any) -> list[LedgerEntry]:
    await lock_recipients(tx)
    entries = [
        LedgerEntry._make(row) for row in await _delete_returning(tx, "entries", ENTRY_COLUMNS, where, *args)
    ]
    await update_counts(tx, entries, [])
    return entries


async def _discard_failures(tx: Transaction, where: str, *args: Any) -> int:
    failures = await _delete_returning(tx, "failures", "tenant, id, service", where, *args)
    for failure in failures:
        emit_failure_action(tx, "discard", failure["tenant"], failure["id"], failure["service"])
    return len(failures)


class _EntryRetention(RetentionCleanup):
    async def delete_rows(self, tx: Transaction, where: str, *args: Any) -> int:
        entries = await _delete_entries(tx, where, *args)
        since = _get_redelivery_cutoff(tx)
        if tombstones := [
            (entry.id, entry.sequence, entry.recorded_at) for entry in entries if entry.recorded_at > since
        ]:
            await tx.execute(_INSERT_TOMBSTONES, *transpose_rows(tombstones))
        return len(entries)


class _FailureRetention(RetentionCleanup):
    async def delete_rows(self, tx: Transaction, where: str, *args: Any) -> int:
        return await _discard_failures(tx, where, *args)


async def _delete_expired_tombstones(tx: Transaction) -> int:
    return await delete_batch(tx, "tombstones", "at < $1", _get_redelivery_cutoff(tx))


def _build_pending_check(table: str, entry_id: str) -> str:
    """Return SQL that is true if the entry `entry_id`, in the tenant of a row of `table`, is pending."""
    lookup = f"SELECT e.status FROM entries AS e WHERE e.tenant = {table}.tenant AND e.id = {entry_id}"
    return f"coalesce(({lookup}) IN {_PENDING_STATUSES}, FALSE)"


_PENDING_STATUSES = tuple(sorted(UNFINISHED_STATUSES))
_DIGEST_ID = """substring(encode(entries.history, 'escape') FROM '"digest_id":"([0-9a-f-]+)"')"""
_ENTRY_IS_FINISHED = f"""CASE WHEN status = 'digested' THEN NOT {_build_pending_check("entries", _DIGEST_ID)}
                         ELSE status NOT IN {_PENDING_STATUSES} END"""

CLEANUPS = (
    _FailureRetention("failures", since="at", finished=NOT_INTERNAL_LOSS),
    _EntryRetention("entries", since="updated_at", finished=_ENTRY_IS_FINISHED),
    RetentionCleanup("pending_engagements", since="least(opened_at, clicked_at, read_at)", workspace="NULL"),
    RetentionCleanup(
        "audit", since="at", finished=f"NOT {_build_pending_check('audit', 'audit.failure_id')}"
    ),
    RetentionCleanup("resends", since="at"),
    _delete_expired_tombstones,
    delete_expired_audit_entries,
)


async def erase_recipient(tx: Transaction, erasure: Erasure) -> None:
    tenant, max_id = erasure.tenant, ids.build_min_id(erasure.erased_at)
    while await _delete_entries(
        tx, "tenant = $1 AND recipient = $2 AND id < $3", tenant, erasure.recipient, max_id
    ):
        pass
    # The ledger can accept a resend between an erasure and its event. Policy drops such a resend.
    late_resend_ids = [
        id for (id,) in await tx.fetch(_SELECT_LATE_RESENDS, tenant, erasure.recipient, max_id)
    ]
    while late_resend_ids and await _delete_entries(
        tx, "tenant = $1 AND id = ANY($2)", tenant, late_resend_ids
    ):
        pass
    await erase_rows(tx, erasure, "pending_engagements", "failures", "overdue_checks")
    await erase_rows(tx, erasure, "audit", id_column="failure_id")
    await erase_rows(tx, erasure, "resends", id_column="original_id")
    await erase_audit_entries(tx, erasure)
    # A status webhook message about the recipient contains their id, but its `recipient` is the webhook's
    # endpoint, so the deletions above miss it. Cancel it if it is pending, and discard it if it has failed.
    webhooks = await tx.fetch(
        _SELECT_WEBHOOK_MESSAGES, tenant, hash_recipient(tx, tenant, erasure.recipient or ""), max_id
    )
    for id, status in webhooks:
        if status in UNFINISHED_STATUSES:
            cancel_webhook_message(tx, tenant, id)
    failed_ids = [id for id, status in webhooks if status == "failed"]
    while await _discard_failures(tx, "tenant = $1 AND id = ANY($2)", tenant, failed_ids):
        pass
