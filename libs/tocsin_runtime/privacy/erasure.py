"""Erasure of a recipient or a tenant from one service.

An erasure stores a keyed hash and a timestamp, so that events accepted earlier and still on the bus are
dropped. Its transaction is `exclusive`, so a concurrent transaction cannot insert a row after the deletion.
"""

import asyncpg
from pydantic_core import to_json

from tocsin_events import ids
from tocsin_events.base import Event
from tocsin_events.control import Erasure, RecordDeadLettered
from tocsin_runtime.background.cleaner import DELETE_BATCH_SIZE, Cleaner, delete_batch
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.failures.dead_letter_rows import remove_recipient
from tocsin_runtime.security.encryption import Vault

Subject = tuple[str, str | None]
"""A tenant and a recipient. The recipient is None for the entire tenant."""

_MARK_UNFINISHED = "INSERT INTO copies (tenant, kind, name, version) VALUES ('', 'erasing', $1, $2)"
_UNFINISHED = "tenant = '' AND kind = 'erasing'"
_MARKER_TTL_MICROSECONDS = 600_000_000


def hash_subjects(vault: Vault, subjects: set[Subject]) -> dict[Subject, bytes]:
    """Return the keyed hashes of `subjects` and of their tenants."""
    tenants = {(tenant, None) for tenant in dict(subjects)}
    return {subject: vault.hash(subject[0], subject[1] or "") for subject in subjects | tenants}


async def fetch_erasure_timestamps(tx: Transaction, subjects: set[Subject]) -> dict[Subject, int]:
    """Return the latest erasure time of each subject or its tenant. Omit subjects never erased."""
    hashes = hash_subjects(tx.runtime.vault, subjects)
    rows = await tx.fetch(
        "SELECT subject_hash, erased_at FROM erasures WHERE subject_hash = ANY($1)", [*hashes.values()]
    )
    timestamps = {row["subject_hash"]: row["erased_at"] for row in rows}
    return {
        subject: timestamp
        for subject in (subjects if timestamps else ())
        if (timestamp := max(timestamps.get(hashes[subject], 0), timestamps.get(hashes[subject[0], None], 0)))
    }


async def filter_erased[E: Event](tx: Transaction, events: list[E]) -> list[E]:
    if events[0].get_source_id() is None:
        return events
    erased = await fetch_erasure_timestamps(tx, {event.get_subject() for event in events})
    if not erased:
        return events
    return [
        event
        for event in events
        if (event.get_source_id() or "") >= ids.build_min_id(erased.get(event.get_subject(), 0))
    ]


async def erase_rows(tx: Transaction, erasure: Erasure, *tables: str, id_column: str = "id") -> None:
    """Delete the recipient's rows whose `id_column` predates `erasure`. Newer rows are retained."""
    for table in tables:
        await tx.execute(
            f"DELETE FROM {table} WHERE tenant = $1 AND recipient = $2 AND {id_column} < $3",
            erasure.tenant,
            erasure.recipient,
            ids.build_min_id(erasure.erased_at),
        )


async def record_erasure(tx: Transaction, erasure: Erasure, recipient: str) -> None:
    await tx.execute(
        """INSERT INTO erasures (subject_hash, erased_at) VALUES ($1, $2)
           ON CONFLICT (subject_hash) DO UPDATE SET erased_at = greatest(erasures.erased_at, $2)""",
        tx.runtime.vault.hash(erasure.tenant, recipient),
        erasure.erased_at,
    )


async def _erase_unreadable(tx: Transaction, erasure: Erasure) -> None:
    """Delete dead letters with no known recipient that contain the recipient id as a JSON string."""
    quoted = to_json(erasure.recipient)
    rows = await tx.fetch(
        """SELECT id, tenant, topic, record FROM dead_letters WHERE tenant = $1 AND recipient IS NULL
           AND (position($2 IN record) > 0 OR position($3 IN record) > 0 OR position($4 IN record) > 0)""",
        erasure.tenant,
        quoted,
        to_json(quoted.decode())[1:-1],  # Escaped, for JSON nested in a JSON string.
        quoted.hex().encode(),  # Hex-encoded, for a bytea column of a dead-lettered row.
    )
    for row in rows:
        if await remove_recipient(tx, row, erasure.recipient or ""):
            continue
        await tx.execute("DELETE FROM dead_letters WHERE id = $1", row["id"])
        await record_erasure(tx, erasure, f"/{row['id']}")
        fields = {name: row[name] for name in ("id", "tenant", "topic")}
        tx.emit(
            RecordDeadLettered(**fields, service=tx.runtime.service.name, error="", at=tx.now, erased=True)
        )


async def is_dead_letter_erased(tx: Transaction, tenant: str, id: str) -> bool:
    """Return whether an erasure deleted the dead letter `id`.

    The deletion is recorded as an erasure of the recipient `/<id>`. Real recipient ids contain no slash.
    """
    return bool(await fetch_erasure_timestamps(tx, {(tenant, f"/{id}")}))


async def _delete_tenant_batch(tx: Transaction, tenant: str) -> int:
    tables = [table.name for table in tx.runtime.service.tables.metadata.sorted_tables if "tenant" in table.c]
    deleted_count = sum(
        [
            await delete_batch(tx, table, "tenant = $1", tenant)
            for table in (*tables, "dead_letters", "deferred", "shared_data")
        ]
    )
    # Delete the definitions last: a waiting run whose workflow is missing would block the timers.
    if deleted_count < DELETE_BATCH_SIZE:
        await tx.execute("DELETE FROM copies WHERE tenant = $1 AND kind <> 'revoked_key'", tenant)
    return deleted_count


async def _erase_tenant(tx: Transaction, tenant: str) -> None:
    """Delete one batch of `tenant`'s rows, and leave any remaining rows to the cleaner.

    `tx` is exclusive, so it must be short: it blocks the transactions of all tenants.
    """
    if await _delete_tenant_batch(tx, tenant) >= DELETE_BATCH_SIZE:
        await tx.execute(_MARK_UNFINISHED, tenant, ids.get_current_timestamp())
        tx.after_commit(tx.runtime.get_component(Cleaner).wake)


async def finish_tenant_erasures(tx: Transaction) -> int:
    """Delete the next batch of a partly erased tenant, and return the row count.

    The tenant's `erasing` marker row remains for at least _MARKER_TTL_MICROSECONDS after its creation,
    because a batch skips locked rows, which a later call must delete.
    """
    failure = None
    for tenant, marked_at in await tx.fetch(f"SELECT name, version FROM copies WHERE {_UNFINISHED}"):
        try:
            async with tx.savepoint():
                deleted_count = await _delete_tenant_batch(tx, tenant)
        except asyncpg.PostgresError as error:
            # Raise the error only after the other tenants' rows are deleted.
            failure = error
            continue
        if deleted_count:
            return deleted_count
        if ids.get_current_timestamp() - marked_at > _MARKER_TTL_MICROSECONDS:
            await tx.execute(f"DELETE FROM copies WHERE {_UNFINISHED} AND name = $1", tenant)
    if failure:
        raise failure
    return 0


async def handle_erasures(tx: Transaction, erasures: list[Erasure]) -> None:
    service = tx.runtime.service
    for erasure in erasures:
        await record_erasure(tx, erasure, erasure.recipient or "")
        if erasure.recipient is None:
            await _erase_tenant(tx, erasure.tenant)
            continue
        await erase_rows(tx, erasure, "dead_letters", "deferred")
        await _erase_unreadable(tx, erasure)
        if service.erase_recipient:
            await service.erase_recipient(tx, erasure)
