"""Writes batches of reports to `entries`. This is the ledger's hot path.

A batch deletes its entries, folds the reports into them, and inserts the results with COPY. That costs
PostgreSQL no more than an UPDATE, and provides both versions of each entry for updating the counts.
"""

import zlib
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

from tocsin_events.outcomes import Outcome
from tocsin_events.runs import RunReport
from tocsin_ledger.tables import ENTRY_COLUMNS, LedgerEntry
from tocsin_ledger.write.counters import update_counts
from tocsin_ledger.write.fold import AppliedReport, fold_report, get_report_source
from tocsin_runtime.database.queries import transpose_rows
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.flow.batching import iterate_cooperatively
from tocsin_runtime.security.encryption import Vault

# Recipients are hashed to locks in the same way as to Kafka partitions. If the partition count divides
# _LOCK_COUNT, replicas contend for a lock only during a rebalance.
_LOCK_COUNT = 48

_DELETE_ENTRIES = f"""
DELETE FROM entries WHERE ctid = ANY(ARRAY(
    SELECT (SELECT ctid FROM entries WHERE tenant = batch.tenant AND id = batch.id)
    FROM unnest($1::text[], $2::text[]) AS batch (tenant, id)))
RETURNING {ENTRY_COLUMNS}
"""


def hash_address_digest(vault: Vault, digest: int) -> int:
    """Return the stored form of an address digest. Without the key, a guessed address cannot be verified."""
    return int.from_bytes(vault.hash(f"address/{digest}", size=8), signed=True)


def encrypt_address_digest(vault: Vault, digest: int) -> str:
    """Return the form in which a digest is stored for a resend. A plain one would reveal a phone number."""
    return vault.encrypt(str(digest).encode()).decode()


def decrypt_address_digest(vault: Vault, encrypted_digest: str) -> int:
    return int(vault.decrypt(encrypted_digest.encode()))


async def lock_recipients(tx: Transaction, recipients: Iterable[tuple[str, str]] | None = None) -> None:
    """Lock the (tenant, recipient) pairs in `recipients`, or all recipients if it is None.

    Every writer of entries holds these locks, so that two concurrent first reports are not both counted.
    """
    if recipients is None:
        await tx.acquire_locks(*map(str, range(_LOCK_COUNT)))
    else:
        await tx.acquire_locks(
            *{str(zlib.crc32("/".join(recipient).encode()) % _LOCK_COUNT) for recipient in recipients}
        )


async def _load_tombstones(tx: Transaction, entry_ids: list[str]) -> dict[str, int]:
    """Return the last sequence number of each of `entry_ids` that retention has deleted."""
    return dict(
        map(tuple, await tx.fetch("SELECT id, sequence FROM tombstones WHERE id = ANY($1)", entry_ids))
    )


async def record_reports[R: (Outcome, RunReport)](
    tx: Transaction, batch: Sequence[R]
) -> list[AppliedReport[R]]:
    """Apply the reports in `batch` to their entries and counts, and return those that were not duplicates."""
    sources = [get_report_source(report) for report in batch]
    await lock_recipients(tx, {(source.tenant, source.recipient) for source in sources})
    keys: list[tuple[str, str]] = [(source.tenant, source.id) for source in sources]
    tenants, entry_ids = transpose_rows([*dict.fromkeys(keys)])
    old_entries = [LedgerEntry._make(row) for row in await tx.fetch(_DELETE_ENTRIES, tenants, entry_ids)]
    entries = {(entry.tenant, entry.id): entry for entry in old_entries}
    tombstones = await _load_tombstones(tx, entry_ids)
    now, vault, applied_reports = datetime.now(UTC), tx.runtime.vault, []
    async for key, report in iterate_cooperatively(zip(keys, batch, strict=True)):
        _, entry_id = key
        previous = entries.get(key)
        if report.sequence <= tombstones.get(entry_id, -1):
            continue
        address_hash = encrypted_digest = None
        if type(report) is Outcome and (digest := report.address_digest):
            address_hash = hash_address_digest(vault, digest)
            if report.envelope.keep_content and report.envelope.address_source == "run":
                encrypted_digest = encrypt_address_digest(vault, digest)
        if updated := fold_report(previous, report, now, address_hash, encrypted_digest):
            entries[key] = updated
            applied_reports.append((report, previous, updated))
    new_entries = list(entries.values())
    await update_counts(tx, old_entries, new_entries)
    await tx.connection.copy_records_to_table(
        "entries", records=iterate_cooperatively(new_entries), columns=LedgerEntry._fields
    )
    return applied_reports
