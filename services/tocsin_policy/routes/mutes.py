"""Routes for the subjects that a recipient has muted.

A token that is confined to a workspace creates mutes for that workspace, and cannot access those of others.
"""

from sqlmodel import col, select

from tocsin.models.base import Id, Key, Page
from tocsin.models.preferences import Mute
from tocsin_events import ids
from tocsin_policy.invalidation import emit_policy_changes
from tocsin_policy.preferences import store
from tocsin_policy.tables import MuteRow
from tocsin_runtime.audit.recording import record_change
from tocsin_runtime.http.auth import (
    ReadProfilesOrRecipientCaller,
    WritePreferencesOrRecipientCaller,
)
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.problems import build_field_error
from tocsin_runtime.http.routing import create_service_router

router = create_service_router("policy", "Mutes")

MAX_MUTES_PER_RECIPIENT = 10_000

_COUNT = "SELECT count(*) FROM mutes WHERE tenant = $1 AND recipient = $2"
_DELETE = """
DELETE FROM mutes
WHERE (tenant, recipient, subject) = ($1, $2, $3) AND ($4::text IS NULL OR workspace IN ('', $4))
RETURNING workspace
"""


def _build_response(row: MuteRow) -> Mute:
    return Mute(subject=row.subject, workspace=row.workspace or None, created_at=row.created_at)


@router.put("/recipients/{id}/mutes/{subject}")
async def put_mute(caller: WritePreferencesOrRecipientCaller, id: Id, subject: Key) -> Mute:
    """Skip the recipient's messages about `subject`, including pending ones. The request is idempotent."""
    caller.authorize_recipient(id)
    tenant, workspace = caller.tenant, caller.credential.workspace or ""
    query = select(MuteRow).filter_by(tenant=tenant, recipient=id, subject=subject, workspace=workspace)
    async with caller.runtime.transaction() as tx:
        await store.reject_erased_recipient(tx, caller, id)
        await tx.acquire_locks(f"mutes/{tenant}/{id}")
        if row := await tx.fetch_first(query):
            return _build_response(row)
        if await tx.fetchval(_COUNT, tenant, id) >= MAX_MUTES_PER_RECIPIENT:
            raise build_field_error(
                "subject", f"a recipient has at most {MAX_MUTES_PER_RECIPIENT:,} mutes; delete one first"
            )
        row = MuteRow(
            tenant=tenant,
            recipient=id,
            subject=subject,
            workspace=workspace,
            created_at=tx.now,
            created_id=ids.generate_id(),
        )
        await tx.upsert(row)
        record_change(tx, caller, f"recipients/{id}/mutes/{subject}", None, {"workspace": workspace or None})
        await emit_policy_changes(tx, [(tenant, {"recipient": id})])
    return _build_response(row)


@router.get("/recipients/{id}/mutes")
async def list_mutes(
    caller: ReadProfilesOrRecipientCaller, id: Id, pagination: Pagination, subject: Key | None = None
) -> Page[Mute]:
    """List the recipient's mutes, newest first, or only those of `subject`."""
    caller.authorize_recipient(id)
    query = select(MuteRow).filter_by(tenant=caller.tenant, recipient=id)
    if workspace := caller.credential.workspace:
        query = query.where(col(MuteRow.workspace).in_(["", workspace]))
    if subject:
        query = query.filter_by(subject=subject)
    return await pagination.fetch_page(
        caller.runtime.db, query, MuteRow.created_id, _build_response, newest_first=True
    )


@router.delete("/recipients/{id}/mutes/{subject}", status_code=204)
async def delete_mute(caller: WritePreferencesOrRecipientCaller, id: Id, subject: Key) -> None:
    """Unmute `subject`. The request is idempotent. Messages that were already skipped are not sent."""
    caller.authorize_recipient(id)
    async with caller.runtime.transaction() as tx:
        for (workspace,) in await tx.fetch(_DELETE, caller.tenant, id, subject, caller.credential.workspace):
            before = {"workspace": workspace or None}
            record_change(tx, caller, f"recipients/{id}/mutes/{subject}", before, None)
