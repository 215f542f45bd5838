"""The keys used with `POST /v1/send`. Preferences refer to such a key as if it were a workflow."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from tocsin.models.base import Channel
from tocsin_policy.evaluation.context import EvaluationContext
from tocsin_runtime.database.queries import Queries, transpose_rows
from tocsin_runtime.database.transaction import Transaction

_MAX_KEYS_PER_TENANT = 1000
_INSERT_KEY = f"""
WITH existing AS (SELECT FROM direct_send_keys WHERE (tenant, name, category) = ($1, $2, $3)),
inserted AS (
    INSERT INTO direct_send_keys (tenant, name, category, channels) SELECT $1, $2, $3, $4
    WHERE NOT EXISTS (SELECT FROM existing)
    AND (SELECT count(*) FROM direct_send_keys WHERE tenant = $1) < {_MAX_KEYS_PER_TENANT}
    ON CONFLICT (tenant, name, category) DO UPDATE SET channels = direct_send_keys.channels RETURNING name)
INSERT INTO recipient_direct_send_keys (tenant, name, category, recipient, workspace, created_id)
SELECT $1, $2, $3, * FROM unnest($5::text[], $6::text[], $7::text[])
WHERE EXISTS (SELECT FROM inserted) OR EXISTS (SELECT FROM existing)
ON CONFLICT DO NOTHING
"""
_SELECT_TENANT_KEYS = (
    "SELECT name, category, channels, true FROM direct_send_keys WHERE tenant = $1 ORDER BY name"
)
# Selects the keys that were used for the recipient, and the keys that the recipient's stored preferences
# refer to, so that those preferences stay editable. The second group includes keys that version 0.1.0
# recorded without their recipients.
_SELECT_RECIPIENT_KEYS = """
WITH sent AS MATERIALIZED (
    SELECT name, category FROM recipient_direct_send_keys
    WHERE (tenant, recipient) = ($1, $2) AND ($3::text IS NULL OR workspace IN ('', $3))
), referenced AS MATERIALIZED (
    SELECT level, jsonb_object_keys(document -> level) COLLATE "C" AS name
    FROM preferences, unnest(ARRAY['workflows', 'categories']) AS level
    WHERE (tenant, recipient) = ($1, $2) AND ($3::text IS NULL OR workspace IN ('', $3))
)
SELECT * FROM (
    SELECT name, category, channels, (name, category) IN (SELECT name, category FROM sent)
        OR name IN (SELECT name FROM referenced WHERE level = 'workflows') AS is_listed
    FROM direct_send_keys WHERE tenant = $1) AS keys
WHERE is_listed OR category IN (SELECT name FROM referenced WHERE level = 'categories') ORDER BY name
"""


class DirectSendKey(NamedTuple):
    name: str
    category: str
    channels: list[Channel]
    is_listed: bool


async def list_direct_send_keys(
    db: Queries, tenant: str, recipient: str | None, workspace: str | None
) -> list[DirectSendKey]:
    """Return the tenant's keys. With `recipient`, omit the keys of other recipients and other workspaces."""
    if recipient:
        rows = await db.fetch(_SELECT_RECIPIENT_KEYS, tenant, recipient, workspace)
    else:
        rows = await db.fetch(_SELECT_TENANT_KEYS, tenant)
    return [DirectSendKey._make(row) for row in rows]


async def record_direct_send_keys(tx: Transaction, contexts: Iterable[EvaluationContext]) -> None:
    """Record the key of each direct send in `contexts` for its tenant, and for its recipient if known."""
    channels: dict[tuple[str, str, str], list[Channel]] = {}
    message_ids: defaultdict[tuple[str, str, str], dict[tuple[str, str], str]] = defaultdict(dict)
    for context in contexts:
        if context.request and (raw_content := context.request.run.raw_content):
            envelope = context.envelope
            key = envelope.tenant, envelope.workflow, raw_content.category
            channels[key] = raw_content.channels
            if context.recipient.is_known:
                message_ids[key][envelope.recipient, envelope.workspace or ""] = envelope.id
    arguments = []
    for key in sorted(channels):  # Insert in key order, so that concurrent batches cannot deadlock.
        rows = sorted((*scope, message_id) for scope, message_id in message_ids[key].items())
        arguments.append((*key, channels[key], *(transpose_rows(rows) or [[], [], []])))
    if arguments:
        await tx.connection.executemany(_INSERT_KEY, arguments)
