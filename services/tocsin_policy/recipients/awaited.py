"""Release of the messages that are held for an unknown recipient when that recipient is created."""

from collections.abc import Collection
from datetime import datetime
from typing import NamedTuple

from tocsin_policy.invalidation import emit_policy_changes
from tocsin_policy.recipients.profiles import TenantKey
from tocsin_runtime.background.cleaner import delete_batch
from tocsin_runtime.database.queries import transpose_rows
from tocsin_runtime.database.transaction import Transaction

_INSERT = """
INSERT INTO awaited_recipients AS stored (tenant, recipient, id, expires_at)
SELECT tenant, recipient, max(id COLLATE "C"), max(expires_at)
FROM unnest($1::text[], $2::text[], $3::text[], $4::timestamptz[]) AS held (tenant, recipient, id, expires_at)
GROUP BY tenant, recipient
ON CONFLICT (tenant, recipient) DO UPDATE
SET id = greatest(stored.id, excluded.id), expires_at = greatest(stored.expires_at, excluded.expires_at)
"""
# OFFSET 0 forces index lookups, so the cost depends on the batch size and not on the size of either table.
_DELETE_CREATED = """
DELETE FROM awaited_recipients WHERE ctid = ANY(ARRAY(
    SELECT awaited.ctid FROM unnest($1::text[], $2::text[]) AS candidate (tenant_id, recipient_id), LATERAL (
        SELECT ctid FROM awaited_recipients WHERE (tenant, recipient) = (tenant_id, recipient_id)
        AND EXISTS (SELECT FROM recipients WHERE (tenant, recipient) = (tenant_id, recipient_id) OFFSET 0)
        OFFSET 0) AS awaited))
RETURNING tenant, recipient
"""


class HeldMessage(NamedTuple):
    tenant: str
    recipient: str
    id: str
    expires_at: datetime | None


async def update_awaited_recipients(
    tx: Transaction, *, created: Collection[TenantKey] = (), held: Collection[HeldMessage] = ()
) -> None:
    """Record the recipients of `held` as awaited, and release the messages of awaited recipients that exist.

    Only the recipients in `created` and `held` are checked. A per-tenant lock serializes the creation of a
    recipient and a concurrent hold, so the transaction that commits second reads the other's row. The lock is
    held until the commit, so call this function after every other write and before `emit_policy_changes`.
    """
    keys = {*created, *((message.tenant, message.recipient) for message in held)}
    if not keys:
        return
    await tx.acquire_locks(*{f"awaited_recipients/{tenant}" for tenant, _ in keys})
    if held:
        await tx.execute(_INSERT, *transpose_rows([*held]))
    released = await tx.fetch(_DELETE_CREATED, *transpose_rows([*keys]))
    await emit_policy_changes(tx, [(tenant, {"recipient": recipient}) for tenant, recipient in released])


async def delete_expired_awaited_recipients(tx: Transaction) -> int:
    return await delete_batch(tx, "awaited_recipients", "expires_at < $1", tx.now)
