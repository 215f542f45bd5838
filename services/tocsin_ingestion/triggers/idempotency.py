"""Storage of idempotency keys, so that a repeated request returns the result of the first."""

from collections.abc import Sequence
from datetime import timedelta
from typing import NamedTuple

from tocsin_ingestion.triggers.commands import IdempotencyKey
from tocsin_runtime.background.cleaner import delete_batch
from tocsin_runtime.database.queries import transpose_rows
from tocsin_runtime.database.transaction import Transaction

RETENTION = timedelta(days=7)

# A concurrent request with the same key blocks on this insert until the first request commits. `claim_keys`
# sorts the keys to prevent a deadlock.
_CLAIM = """
INSERT INTO idempotency_keys (key_hash, fingerprint, trigger_id, created_at)
SELECT *, $4 FROM unnest($1::bytea[], $2::bytea[], $3::text[]) ON CONFLICT DO NOTHING RETURNING key_hash
"""


class IdempotencyRecord(NamedTuple):
    trigger_id: str
    fingerprint: bytes | None


async def find_records(tx: Transaction, key_hashes: list[bytes]) -> dict[bytes, IdempotencyRecord]:
    if not key_hashes:
        return {}
    rows = await tx.fetch(
        "SELECT key_hash, trigger_id, fingerprint FROM idempotency_keys WHERE key_hash = ANY($1)", key_hashes
    )
    return {
        key_hash: IdempotencyRecord(trigger_id, fingerprint) for key_hash, trigger_id, fingerprint in rows
    }


async def claim_keys(
    tx: Transaction, claims: Sequence[tuple[IdempotencyKey | None, str]]
) -> list[IdempotencyRecord | None]:
    """Claim each key for its trigger id.

    Return, for each claim, None if the key is new, or else the record of the earlier request in the table or
    in `claims`.
    """
    first_claims: dict[bytes, tuple[int, IdempotencyRecord]] = {}
    for index, (key, trigger_id) in enumerate(claims):
        if key and key.key_hash not in first_claims:
            first_claims[key.key_hash] = index, IdempotencyRecord(trigger_id, key.fingerprint)
    if not first_claims:
        return [None] * len(claims)
    rows = sorted(
        (key_hash, record.fingerprint, record.trigger_id) for key_hash, (_, record) in first_claims.items()
    )
    inserted = {row[0] for row in await tx.fetch(_CLAIM, *transpose_rows(rows), tx.now)}
    stored = await find_records(tx, [key_hash for key_hash in first_claims if key_hash not in inserted])

    def find_earlier_record(index: int, key_hash: bytes) -> IdempotencyRecord | None:
        first_index, record = first_claims[key_hash]
        return stored.get(key_hash) or (None if index == first_index else record)

    return [
        find_earlier_record(index, key.key_hash) if key else None for index, (key, _) in enumerate(claims)
    ]


async def update_trigger_ids(tx: Transaction, trigger_ids: dict[bytes, str]) -> None:
    """Store the final trigger ids of events whose rules have all been applied, by key hash."""
    if trigger_ids:
        await tx.connection.executemany(
            "UPDATE idempotency_keys SET fingerprint = NULL, trigger_id = $2 WHERE key_hash = $1",
            sorted(trigger_ids.items()),
        )


async def delete_expired_keys(tx: Transaction) -> int:
    return await delete_batch(tx, "idempotency_keys", "created_at < $1", tx.now - RETENTION)
