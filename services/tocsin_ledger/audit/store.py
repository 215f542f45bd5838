"""Storage, retention and erasure of audit entries."""

from datetime import timedelta
from typing import Any

from tocsin.models.audit import ERASED_ACTOR
from tocsin_events import ids
from tocsin_events.audit import RECIPIENT_COLLECTIONS, ChangeRecorded, FieldChange
from tocsin_events.control import Erasure
from tocsin_events.structs import encode_json
from tocsin_runtime.audit.redaction import HIDDEN
from tocsin_runtime.background.cleaner import DELETE_BATCH_SIZE
from tocsin_runtime.database.queries import transpose_rows
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.privacy.erasure import Subject, fetch_erasure_timestamps, record_erasure

_RECIPIENT_ACTOR_PREFIX = "recipient:"

# `changes` is passed as text, because asyncpg would encode a list of lists as a two-dimensional array.
_INSERT_ENTRIES = """
INSERT INTO audit_entries
    (tenant, id, actor, action, resource, collection, root, changes, omitted_count, address_hash)
SELECT * FROM unnest($1::text[], $2::text[], $3::text[], $4::text[], $5::text[], $6::text[], $7::text[],
                     $8::text[]::jsonb[], $9::int[], $10::bytea[])
ON CONFLICT DO NOTHING
"""
_INSERT_IMPORTED_ENTRIES = """
INSERT INTO audit_entries (tenant, id, actor, action, resource, collection, root, changes, omitted_count)
SELECT $1, $2 || lpad(to_hex(number), 4, '0'), $3, $4, 'recipients/' || recipient || '/' || $5, 'recipients',
    'recipients/' || recipient, $6, 0
FROM unnest($7::text[]) WITH ORDINALITY AS imported (recipient, number) WHERE recipient <> ALL($8::text[])
ON CONFLICT DO NOTHING
"""
_DELETE_ROOT = """
DELETE FROM audit_entries WHERE tenant = $1 AND root = $2
    AND (id < $3 OR (action = 'resend' AND split_part(resource, '/', 4) COLLATE "C" < $3))
"""
_CLEAR_ACTOR = "UPDATE audit_entries SET actor = $4 WHERE tenant = $1 AND actor = $2 AND id < $3"
_SELECT_WITH_ADDRESS = "SELECT id, changes FROM audit_entries WHERE tenant = $1 AND address_hash = $2"
_CLEAR_ADDRESS = "UPDATE audit_entries SET changes = $3, address_hash = NULL WHERE tenant = $1 AND id = $2"
# The recursive query lists the tenants with one primary key lookup each, so retention needs no index.
_DELETE_EXPIRED = f"""
WITH RECURSIVE tenants (name) AS (
    SELECT min(tenant) FROM audit_entries
    UNION ALL
    SELECT (SELECT min(tenant) FROM audit_entries WHERE tenant > name) FROM tenants WHERE name IS NOT NULL)
DELETE FROM audit_entries WHERE ctid = ANY(ARRAY(
    SELECT expired.ctid FROM tenants, LATERAL (
        SELECT ctid FROM audit_entries WHERE tenant = name AND id < $1
        ORDER BY id LIMIT {DELETE_BATCH_SIZE} FOR UPDATE SKIP LOCKED) AS expired
    LIMIT {DELETE_BATCH_SIZE}))
"""


def split_resource(resource: str) -> tuple[str, str | None]:
    """Return the `collection` and the `root` of `resource`."""
    collection, *rest = resource.split("/", 2)
    return collection, f"{collection}/{rest[0]}" if rest else None


def _get_address_subject(tenant: str, address_hash: bytes) -> tuple[str, str]:
    """Return the subject that records the erasure of an address. Real recipient ids contain no slash."""
    return tenant, f"address/{address_hash.hex()}"


def _get_other_subject(entry: ChangeRecorded) -> Subject | None:
    """Return the address or the acting recipient in `entry`, whose erasure does not delete the entry."""
    if entry.address_hash:
        return _get_address_subject(entry.tenant, entry.address_hash)
    if entry.actor.startswith(_RECIPIENT_ACTOR_PREFIX):
        return entry.tenant, entry.actor.removeprefix(_RECIPIENT_ACTOR_PREFIX)
    return None


def _hide_address(changes: list[FieldChange]) -> list[FieldChange]:
    return [
        change.replace(before=change.before and HIDDEN, after=change.after and HIDDEN)
        if change.path == "address"
        else change
        for change in changes
    ]


def _build_row(entry: ChangeRecorded, is_other_subject_erased: bool) -> tuple[Any, ...]:
    actor, changes, address_hash = entry.actor, entry.changes, entry.address_hash
    if is_other_subject_erased and address_hash:
        changes, address_hash = _hide_address(changes), None
    elif is_other_subject_erased:
        actor = ERASED_ACTOR
    details = encode_json(changes).decode(), entry.omitted_count, address_hash
    return (
        entry.tenant,
        entry.id,
        actor,
        entry.action,
        entry.resource,
        *split_resource(entry.resource),
        *details,
    )


async def _store_import(tx: Transaction, event: ChangeRecorded) -> None:
    """Insert one entry for each recipient of `event` who has not been erased since."""
    erased_at = await fetch_erasure_timestamps(tx, {(event.tenant, id) for id in event.recipients})
    erased = [id for (_, id), timestamp in erased_at.items() if ids.get_id_timestamp(event.id) < timestamp]
    fields = event.tenant, event.id, event.actor, event.action, event.resource
    changes = [change.to_stored() for change in event.changes]
    await tx.execute(_INSERT_IMPORTED_ENTRIES, *fields, changes, event.recipients, erased)


async def store_entries(tx: Transaction, events: list[ChangeRecorded]) -> None:
    """Insert the entries of `events`. One that arrives after an erasure that covers it is redacted."""
    for event in events:
        if event.recipients:
            await _store_import(tx, event)
    if not (entries := [event for event in events if not event.recipients]):
        return
    subjects = [_get_other_subject(entry) for entry in entries]
    erased_at = await fetch_erasure_timestamps(tx, {*filter(None, subjects)}) if any(subjects) else {}
    rows = [
        _build_row(entry, subject in erased_at and ids.get_id_timestamp(entry.id) < erased_at[subject])
        for entry, subject in zip(entries, subjects, strict=True)
    ]
    await tx.execute(_INSERT_ENTRIES, *transpose_rows(rows))


async def erase_audit_entries(tx: Transaction, erasure: Erasure) -> None:
    """Delete the entries about the recipient, and remove their id and masked addresses from the others."""
    tenant, max_id = erasure.tenant, ids.build_min_id(erasure.erased_at)
    for collection in RECIPIENT_COLLECTIONS:
        await tx.execute(_DELETE_ROOT, tenant, f"{collection}/{erasure.recipient}", max_id)
    await tx.execute(
        _CLEAR_ACTOR, tenant, f"{_RECIPIENT_ACTOR_PREFIX}{erasure.recipient}", max_id, ERASED_ACTOR
    )
    for address_hash in erasure.address_hashes:
        await record_erasure(tx, erasure, _get_address_subject(tenant, address_hash)[1])
        for id, stored in await tx.fetch(_SELECT_WITH_ADDRESS, tenant, address_hash):
            changes = _hide_address([FieldChange.from_stored(change) for change in stored])
            await tx.execute(_CLEAR_ADDRESS, tenant, id, [change.to_stored() for change in changes])


async def delete_expired_audit_entries(tx: Transaction) -> int:
    """Use the real time, so that the test clock cannot delete the log."""
    retention = tx.runtime.settings.audit_retention // timedelta(microseconds=1)
    return await tx.execute(
        _DELETE_EXPIRED, ids.build_min_id(max(0, ids.get_current_timestamp() - retention))
    )
