"""The secrets that sign each recipient's webhooks. They are derived from the salts in `endpoints`."""

import asyncpg

from tocsin_runtime.database.queries import Queries, transpose_rows
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.security.webhook_signing import SigningSecrets, generate_salt
from tocsin_sender.deliveries.models import ClaimedAttempt

EndpointKey = tuple[str, str]
"""A tenant and a recipient."""

SELECT_SALTS_TEMPLATE = """
SELECT tenant, recipient, salt, previous FROM {} AS k (tenant, recipient),
LATERAL (SELECT salt, previous FROM endpoints e
         WHERE e.tenant = k.tenant COLLATE "C" AND e.recipient = k.recipient COLLATE "C" LIMIT 1) e
"""
_SELECT_SALTS = SELECT_SALTS_TEMPLATE.format("unnest($1::text[], $2::text[])")
# The no-op update locks and returns the existing row, even if a concurrent transaction inserted it.
_UPSERT_SALTS = """
INSERT INTO endpoints (tenant, recipient, id, salt)
SELECT * FROM unnest($1::text[], $2::text[], $3::text[], $4::text[]) ORDER BY 1, 2
ON CONFLICT (tenant, recipient) DO UPDATE SET id = endpoints.id RETURNING tenant, recipient, salt, previous
"""


def _parse_salt_rows(rows: list[asyncpg.Record]) -> dict[EndpointKey, SigningSecrets]:
    return {(row["tenant"], row["recipient"]): SigningSecrets(row["salt"], row["previous"]) for row in rows}


async def lock_signing_secrets(
    db: Queries, row_ids: dict[EndpointKey, str]
) -> dict[EndpointKey, SigningSecrets]:
    """Lock and return the secrets for the keys of `row_ids`, and create those that are missing.

    A new row gets its id from `row_ids`. Erasure compares the timestamp in that id with the erasure time.
    """
    rows = [(*key, row_id, generate_salt()) for key, row_id in row_ids.items()]
    return _parse_salt_rows(await db.fetch(_UPSERT_SALTS, *transpose_rows(rows)))


async def load_signing_secrets(
    db: Queries, row_ids: dict[EndpointKey, str], salt_rows: list[asyncpg.Record] | None = None
) -> dict[EndpointKey, SigningSecrets]:
    """Return the secrets for the keys of `row_ids`, and create those that are missing.

    Unlike `lock_signing_secrets`, this function does not lock the rows that already exist.
    """
    if salt_rows is None:
        salt_rows = await db.fetch(_SELECT_SALTS, *transpose_rows([*row_ids]))
    secrets = _parse_salt_rows(salt_rows)
    if missing := {key: row_id for key, row_id in row_ids.items() if key not in secrets}:
        secrets |= await lock_signing_secrets(db, missing)
    return secrets


async def attach_webhook_secrets(
    tx: Transaction, attempts: list[ClaimedAttempt], salt_rows: list[asyncpg.Record] | None = None
) -> None:
    """Set `secrets` on each webhook in `attempts`.

    `salt_rows` is the result of SELECT_SALTS_TEMPLATE, if the caller has already run it.
    """
    webhooks = [
        (attempt, attempt.job.envelope) for attempt in attempts if attempt.job.envelope.channel == "webhook"
    ]
    if not webhooks:
        return
    row_ids = {(envelope.tenant, envelope.recipient): envelope.id for _, envelope in webhooks}
    vault, secrets = tx.runtime.vault, await load_signing_secrets(tx, row_ids, salt_rows)
    for attempt, envelope in webhooks:
        attempt.secrets = secrets[envelope.tenant, envelope.recipient].derive_secrets(vault, tx.now)
