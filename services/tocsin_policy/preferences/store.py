"""Storage of preference documents, with a record of each change and each consent."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from tocsin.models.base import Json
from tocsin_events import ids
from tocsin_events.opt_outs import ConsentChange, PreferencesSaved
from tocsin_policy.invalidation import emit_policy_changes, list_workspace_and_children
from tocsin_policy.recipients.profiles import fetch_profile
from tocsin_runtime.audit.recording import Author, record_change
from tocsin_runtime.database.queries import transpose_rows
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.http.auth import Caller
from tocsin_runtime.http.problems import HttpProblemError, build_not_found_error
from tocsin_runtime.privacy.erasure import fetch_erasure_timestamps

LINK_SOURCE = "unsubscribe link"

# A missing row is inserted, so that concurrent first writes also serialize on the row lock.
_LOCK_DOCUMENTS = """
INSERT INTO preferences (tenant, recipient, workspace, document, created_id)
SELECT $1, recipient, workspace, '{}', created_id
FROM unnest($2::text[], $3::text[], $4::text[]) AS requested (recipient, workspace, created_id)
ON CONFLICT (tenant, recipient, workspace) DO UPDATE SET created_id = preferences.created_id
RETURNING recipient, workspace, document
"""
_UPSERT_DOCUMENTS = """
INSERT INTO preferences AS stored (tenant, recipient, workspace, document, created_id, version)
SELECT $1, *, $5, $6 FROM unnest($2::text[], $3::text[], $4::jsonb[])
ON CONFLICT (tenant, recipient, workspace) DO UPDATE
SET document = excluded.document, version = greatest(excluded.version, stored.version + 1)
RETURNING recipient, workspace, created_id, version
"""
_INSERT_CONSENTS = """
INSERT INTO consents (tenant, recipient, workspace, id, channel, granted, source, at, bulk)
SELECT $1, * FROM unnest(
    $2::text[], $3::text[], $4::text[], $5::text[], $6::bool[], $7::text[], $8::timestamptz[], $9::bool[])
"""
_SELECT_WORKSPACE_SCOPES = """
SELECT recipient_id, workspace FROM unnest($2::text[]) AS recipient_id, LATERAL (
    SELECT workspace FROM preferences WHERE (tenant, recipient) = ($1, recipient_id) OFFSET 0) AS stored
WHERE workspace <> ''
"""


class PreferenceScope(NamedTuple):
    """The key of a document within a tenant. Both fields are empty for the tenant's defaults."""

    recipient: str = ""
    workspace: str = ""

    def get_resource(self) -> str:
        """Return the document's name in the audit log."""
        if self.recipient:
            return f"recipients/{self.recipient}/preferences/{self.workspace}".removesuffix("/")
        return f"workspaces/{self.workspace}/preferences" if self.workspace else "preferences"


class PreferenceEdit(NamedTuple):
    """A change of one document. `source`, `at` and `is_bulk` are stored with any consent change."""

    scope: PreferenceScope
    before: Json
    after: Json
    source: str
    at: datetime
    is_bulk: bool = False


def prune_document(document: Json) -> Json:
    """Return `document` without nulls and empty objects, at any depth."""
    pruned = {
        name: prune_document(value) if isinstance(value, dict) else value for name, value in document.items()
    }
    return {name: value for name, value in pruned.items() if value is not None and value != {}}


def iter_leaves(
    document: Mapping[str, Any], path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the path and the value of each field in `document` that is not an object."""
    for name, value in document.items():
        if isinstance(value, dict):
            yield from iter_leaves(value, (*path, name))
        else:
            yield (*path, name), value


async def list_workspace_scopes(
    tx: Transaction, tenant: str, recipients: Collection[str]
) -> list[PreferenceScope]:
    """Return the scopes of the workspace-specific documents of `recipients`."""
    rows = await tx.fetch(_SELECT_WORKSPACE_SCOPES, tenant, recipients)
    return [PreferenceScope(recipient, workspace) for recipient, workspace in rows]


async def reject_erased_recipient(tx: Transaction, caller: Caller, recipient: str) -> None:
    """Raise a 404 error if a write would store the id of an erased recipient again.

    A key may save choices before the profile exists, but a token remains valid after its recipient is erased.
    """
    if await fetch_profile(tx, caller.tenant, recipient, block_erasure=True) is not None:
        return
    if caller.credential.recipient is not None:
        raise build_not_found_error("recipient", recipient)
    if await fetch_erasure_timestamps(tx, {(caller.tenant, recipient)}):
        raise HttpProblemError(404, f"the recipient {recipient!r} was erased; create their profile first")


async def lock_documents(
    tx: Transaction, tenant: str, scopes: Sequence[PreferenceScope]
) -> dict[PreferenceScope, Json]:
    """Lock and return the documents of `scopes`. Rows are locked in key order to prevent deadlocks."""
    keys = [(scope.recipient, scope.workspace, ids.generate_id()) for scope in sorted(set(scopes))]
    rows = await tx.fetch(_LOCK_DOCUMENTS, tenant, *transpose_rows(keys))
    return {PreferenceScope(recipient, workspace): document for recipient, workspace, document in rows}


def _list_consent_changes(edit: PreferenceEdit) -> list[ConsentChange]:
    before, after = edit.before.get("marketing", {}), edit.after.get("marketing", {})
    return [
        ConsentChange(
            id=ids.generate_id(),
            channel=channel,
            granted=after.get(channel, False),
            source=edit.source,
            at=edit.at,
            is_bulk=edit.is_bulk,
        )
        for channel in sorted(before.keys() | after.keys())
        # Removing a `false` entry is not a consent change, because a missing entry also means no consent.
        if before.get(channel) != after.get(channel) and (channel in after or before[channel])
    ]


def _emit_saved_documents(
    tx: Transaction,
    tenant: str,
    edits: Sequence[PreferenceEdit],
    saved_rows: Iterable[Any],
    consents_by_scope: Mapping[PreferenceScope, list[ConsentChange]],
) -> None:
    """Record `edits` outside the database, so that a restore cannot undo an opt-out."""
    edits_by_scope = {edit.scope: edit for edit in edits}
    for recipient, workspace, created_id, version in saved_rows:
        edit = edits_by_scope[PreferenceScope(recipient, workspace)]
        consents = consents_by_scope[edit.scope]
        # An import can grant consent for millions of recipients, and can be repeated after a restore.
        if not (edit.is_bulk and all(change.granted for change in consents)):
            tx.emit(
                PreferencesSaved(
                    tenant=tenant,
                    recipient=recipient or None,
                    workspace=workspace or None,
                    document=edit.after,
                    version=version,
                    created_id=created_id,
                    consents=consents,
                )
            )


def _extract_timing_fields(document: Json) -> Json:
    """Return the digest, quiet hours and zone fields, which determine when held messages are released."""
    return {
        ".".join(path): value
        for path, value in iter_leaves(document)
        if path[-1] in ("digest", "start", "end", "time_zone")
    }


def _record_edits(tx: Transaction, author: Author, edits: Sequence[PreferenceEdit]) -> None:
    """Add `edits` to the audit log. An import changes only consent, and its equal changes share one event."""
    imported: defaultdict[bytes, list[str]] = defaultdict(list)
    for scope, before, after, source, _, is_bulk in edits:
        if is_bulk:
            change = scope.workspace, before.get("marketing"), after.get("marketing")
            imported[to_json(change)].append(scope.recipient)
        else:
            action = "unsubscribe" if source == LINK_SOURCE else None
            record_change(tx, author, scope.get_resource(), before, after, action=action)
    for encoded, recipients in imported.items():
        workspace, old, new = from_json(encoded)
        resource = f"preferences/{workspace}".removesuffix("/")
        record_change(tx, author, resource, {"marketing": old}, {"marketing": new}, recipients=recipients)


async def save_documents(tx: Transaction, author: Author, edits: Sequence[PreferenceEdit]) -> None:
    """Store `edits` and invalidate the affected holds. The caller must first call `lock_documents`."""
    tenant, edits = author.tenant, [edit for edit in edits if edit.after != edit.before]
    if not edits:
        return
    _record_edits(tx, author, edits)
    rows = [(edit.scope.recipient, edit.scope.workspace, edit.after) for edit in edits]
    saved_rows = await tx.fetch(
        _UPSERT_DOCUMENTS, tenant, *transpose_rows(rows), ids.generate_id(), ids.get_current_timestamp()
    )
    consents_by_scope = {edit.scope: _list_consent_changes(edit) for edit in edits}
    if tx.runtime.settings.kafka.bootstrap_servers:  # The in-process bus retains no records.
        _emit_saved_documents(tx, tenant, edits, saved_rows, consents_by_scope)
    if consents := [
        (*scope, change.id, change.channel, change.granted, change.source, change.at, change.is_bulk)
        for scope, consent_changes in consents_by_scope.items()
        for change in consent_changes
    ]:
        await tx.execute(_INSERT_CONSENTS, tenant, *transpose_rows(consents))
    changes: list[tuple[str, Json]] = []
    for edit in edits:
        if _extract_timing_fields(edit.before) != _extract_timing_fields(edit.after):
            workspaces = None
            if edit.scope.workspace and not edit.scope.recipient:
                workspaces = await list_workspace_and_children(tx, tenant, edit.scope.workspace)
            changes.append((tenant, {"recipient": edit.scope.recipient or None, "workspaces": workspaces}))
    await emit_policy_changes(tx, changes)
