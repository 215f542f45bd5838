"""Counting of a recipient's messages against the frequency cap of their category."""

from collections.abc import Sequence
from datetime import datetime

from tocsin.models.policy import Cap
from tocsin_policy.evaluation.context import EvaluationContext
from tocsin_runtime.background.cleaner import delete_batch
from tocsin_runtime.database.queries import transpose_rows
from tocsin_runtime.database.transaction import Transaction

# Without this lock, two replicas could read the same count and together exceed the limit.
_LOCK_RECIPIENTS = """
SELECT FROM (
    SELECT DISTINCT * FROM unnest($1::text[], $2::text[]) ORDER BY 1, 2
) AS requested (tenant_id, recipient_id), LATERAL (
    SELECT FROM recipients WHERE (tenant, recipient) = (tenant_id, recipient_id) FOR UPDATE) AS locked
"""
_SELECT_USAGE = """
SELECT stored.*
FROM unnest($1::text[], $2::text[], $3::text[]) AS requested (tenant_id, recipient_id, name), LATERAL (
    SELECT tenant, recipient, category, id, channel, at FROM cap_usages
    WHERE (tenant, recipient, category) = (tenant_id, recipient_id, name) OFFSET 0) AS stored
"""
_INSERT_USAGE = """
INSERT INTO cap_usages (tenant, recipient, category, id, channel, expires_at, at)
SELECT *, $7 FROM unnest($1::text[], $2::text[], $3::text[], $4::text[], $5::text[], $6::timestamptz[])
ON CONFLICT DO NOTHING
"""


def is_applicable(cap: Cap | None, context: EvaluationContext) -> bool:
    envelope = context.envelope
    if not cap or not context.request or context.in_digest or envelope.urgent:
        return False
    return not cap.channels or envelope.channel in cap.channels


def _get_usage_key(context: EvaluationContext) -> tuple[str, str, str]:
    return context.envelope.tenant, context.envelope.recipient, context.envelope.category


async def load_usage(tx: Transaction, contexts: Sequence[EvaluationContext], *, lock: bool) -> None:
    """Set `cap_usage` on each of `contexts`. With `lock`, first lock their recipients until the commit."""
    if not contexts:
        return
    capped_channels = {_get_usage_key(context): context.cap and context.cap.channels for context in contexts}
    usage: dict[tuple[str, str, str], dict[str, datetime]] = {key: {} for key in capped_channels}
    tenants, recipients, categories = transpose_rows([*usage])
    if lock:
        await tx.execute(_LOCK_RECIPIENTS, tenants, recipients)
    rows = await tx.fetch(_SELECT_USAGE, tenants, recipients, categories)
    for tenant, recipient, category, message_id, channel, approved_at in rows:
        if channel in (capped_channels[tenant, recipient, category] or [channel]):
            usage[tenant, recipient, category][message_id] = approved_at
    for context in contexts:
        context.cap_usage = usage[_get_usage_key(context)]


def count_message(context: EvaluationContext, now: datetime) -> None:
    """Count the message in memory, for the later evaluations of this batch. `store_usage` persists it."""
    if context.cap_usage is not None:
        context.cap_usage.setdefault(context.envelope.id, now)


async def store_usage(tx: Transaction, approved: Sequence[EvaluationContext]) -> None:
    rows = [
        (*_get_usage_key(context), context.envelope.id, context.envelope.channel, tx.now + context.cap.window)
        for context in approved
        if context.cap
    ]
    if rows:
        await tx.execute(_INSERT_USAGE, *transpose_rows(rows), tx.now)


async def delete_expired_cap_usages(tx: Transaction) -> int:
    return await delete_batch(tx, "cap_usages", "expires_at < $1", tx.now)
