"""Marketing consent: withdrawal in every workspace, and bulk changes that cannot override an opt-out."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from enum import Enum, auto
from typing import NamedTuple

from tocsin.models.base import Json
from tocsin.models.recipients import RecipientChange
from tocsin_policy.preferences import store
from tocsin_policy.preferences.store import PreferenceEdit, PreferenceScope
from tocsin_runtime.audit.recording import Author
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.validation.merge_patch import apply_merge_patch

_BULK_SOURCE = "bulk upsert"
_SELECT_WITHDRAWALS = """
SELECT recipient_id, channel, bulk, at FROM unnest($2::text[]) AS recipient_id, LATERAL (
    SELECT DISTINCT ON (channel) channel, granted, bulk, at FROM consents
    WHERE (tenant, recipient, workspace) = ($1, recipient_id, '') ORDER BY channel, id DESC) AS latest
WHERE NOT granted
"""


class WorkspaceWithdrawal(Enum):
    """How a withdrawal edits `marketing.CHANNEL` in the recipient's workspace-specific documents."""

    DENY_GRANT = auto()
    """Replace `true` with `false`, which also overrides a later grant in the general document."""
    REMOVE_GRANT = auto()
    """Remove `true`, so that the workspace inherits from the general document."""
    REMOVE_ENTRY = auto()
    """Remove the entry, whether it is `true` or `false`."""


class RecordedWithdrawal(NamedTuple):
    is_bulk: bool
    at: datetime


async def withdraw_consent(
    tx: Transaction,
    author: Author,
    recipient: str,
    channels: Collection[str],
    source: str,
    mode: WorkspaceWithdrawal,
) -> None:
    """Withdraw the consent of `recipient` for `channels`, in the general document and in every workspace."""
    scope = PreferenceScope(recipient)
    before = (await store.lock_documents(tx, author.tenant, [scope]))[scope]
    after = _patch_marketing(before, dict.fromkeys(channels, False))
    await store.save_documents(tx, author, [PreferenceEdit(scope, before, after, source, tx.now)])
    await _withdraw_in_workspaces(tx, author, {recipient: channels}, source, mode)


async def _withdraw_in_workspaces(
    tx: Transaction,
    author: Author,
    channels_by_recipient: Mapping[str, Collection[str]],
    source: str,
    mode: WorkspaceWithdrawal,
    *,
    is_bulk: bool = False,
) -> None:
    """Withdraw the workspace-specific grants, which would take precedence over the general document."""
    if not (scopes := await store.list_workspace_scopes(tx, author.tenant, [*channels_by_recipient])):
        return
    replacement = False if mode is WorkspaceWithdrawal.DENY_GRANT else None
    edits = []
    for scope, before in (await store.lock_documents(tx, author.tenant, scopes)).items():
        patch = {
            channel: replacement
            for channel in channels_by_recipient[scope.recipient]
            if mode is WorkspaceWithdrawal.REMOVE_ENTRY or before.get("marketing", {}).get(channel)
        }
        edits.append(PreferenceEdit(scope, before, _patch_marketing(before, patch), source, tx.now, is_bulk))
    await store.save_documents(tx, author, edits)


def _patch_marketing(document: Json, patch: Json) -> Json:
    return store.prune_document(apply_merge_patch(document, {"marketing": patch}))


def _can_grant(withdrawal: RecordedWithdrawal | None, consent_at: datetime | None) -> bool:
    """Return whether a bulk upsert may grant consent, given the recipient's latest `withdrawal`, if any.

    The grant overrides only a withdrawal that a bulk upsert made before `consent_at`.
    """
    return not withdrawal or (withdrawal.is_bulk and consent_at is not None and consent_at > withdrawal.at)


async def apply_bulk_consent(tx: Transaction, author: Author, rows: Sequence[RecipientChange]) -> None:
    """Apply the `marketing` field of each of `rows`, in order."""
    rows = [row for row in rows if row.marketing]
    if not rows:
        return
    tenant = author.tenant
    documents = await store.lock_documents(tx, tenant, [PreferenceScope(row.id) for row in rows])
    recorded = await tx.fetch(_SELECT_WITHDRAWALS, tenant, {row.id for row in rows})
    withdrawals = {
        (recipient, channel): RecordedWithdrawal(is_bulk, at) for recipient, channel, is_bulk, at in recorded
    }
    edits: dict[PreferenceScope, PreferenceEdit] = {}
    withdrawn_channels: defaultdict[str, set[str]] = defaultdict(set)
    for row in rows:
        scope, at = PreferenceScope(row.id), min(row.consent_at or tx.now, tx.now)
        document = edits[scope].after if scope in edits else documents[scope]
        marketing = dict(document.get("marketing", {}))
        for channel, is_granted in (row.marketing or {}).items():
            if not is_granted:
                withdrawals.setdefault((row.id, channel), RecordedWithdrawal(is_bulk=True, at=at))
                withdrawn_channels[row.id].add(channel)
            if not is_granted or _can_grant(withdrawals.get((row.id, channel)), row.consent_at):
                marketing[channel] = is_granted
        after, source = (
            store.prune_document(document | {"marketing": marketing}),
            row.consent_source or _BULK_SOURCE,
        )
        edits[scope] = PreferenceEdit(scope, documents[scope], after, source, at, is_bulk=True)
    await store.save_documents(tx, author, [*edits.values()])
    if withdrawn_channels:
        await _withdraw_in_workspaces(
            tx, author, withdrawn_channels, _BULK_SOURCE, WorkspaceWithdrawal.REMOVE_GRANT, is_bulk=True
        )
