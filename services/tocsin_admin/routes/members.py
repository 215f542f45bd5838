"""Routes for members: the people and groups that may sign in to a tenant's console."""

from datetime import UTC, datetime
from typing import Annotated

from fastapi import Query
from sqlmodel import select

from tocsin.models.admin import Member, SavedMember
from tocsin.models.base import Json, Key, Page
from tocsin_admin.members import end_member_sessions
from tocsin_admin.routes.keys import confine_to_tenant, lock_tenant, publish_revocation
from tocsin_admin.tables import MemberRow
from tocsin_events import ids
from tocsin_runtime.audit.recording import ExplicitAuthor, record_change
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.http.auth import Caller, TenantAdminCaller
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.preconditions import Etag, Preconditions
from tocsin_runtime.http.problems import build_field_error, build_not_found_error
from tocsin_runtime.http.routing import create_service_router

router = create_service_router("admin", "Members")

TenantQuery = Annotated[Key | None, Query(description="Required if there is more than one tenant.")]

_SELECT_DUPLICATE = """
SELECT key FROM members WHERE tenant = $1 AND key <> $2 AND (email = $3 OR group_name = $4)
"""


def _build_response(row: MemberRow) -> SavedMember:
    fields = row.model_dump(include={"tenant", "key", "email", "role", "created_at"})
    return SavedMember(**fields, group=row.group_name)


def _get_state(row: MemberRow | None) -> Json | None:
    return {"email": row.email, "group": row.group_name, "role": row.role} if row else None


async def _resolve_tenant(caller: Caller, requested_tenant: str | None) -> str:
    if tenant := confine_to_tenant(caller, requested_tenant):
        return tenant
    rows = await caller.runtime.db.fetch("SELECT id FROM tenants WHERE NOT deleted LIMIT 2")
    if len(rows) != 1:
        raise build_field_error("tenant", "required, unless there is exactly one tenant")
    return str(rows[0]["id"])


async def _find_row(db: Queries, tenant: str, key: str) -> MemberRow | None:
    return await db.fetch_first(select(MemberRow).where(MemberRow.tenant == tenant, MemberRow.key == key))


@router.put("/members/{key}")
async def put_member(
    caller: TenantAdminCaller, key: Key, body: Member, preconditions: Preconditions
) -> SavedMember:
    """Give a person or a group a role. A changed role applies to open console sessions within 5 seconds."""
    tenant = await _resolve_tenant(caller, body.tenant)
    async with caller.runtime.transaction(wait_for_publish=True) as tx:
        await lock_tenant(tx, tenant)
        if duplicate_key := await tx.fetchval(_SELECT_DUPLICATE, tenant, key, body.email, body.group):
            message = f"is already the member {duplicate_key!r}; change that member's role"
            raise build_field_error("email" if body.email else "group", message, 409)
        previous = await _find_row(tx, tenant, key)
        before, after = _get_state(previous), body.model_dump(exclude={"tenant"})
        preconditions.check(before, after)
        if previous:
            if before == after:
                return _build_response(previous)
            await publish_revocation(tx, tenant, previous.credential_id)
            if (previous.email, previous.group_name) != (body.email, body.group):
                await end_member_sessions(tx, previous)
        row = MemberRow(
            tenant=tenant,
            key=key,
            email=body.email,
            group_name=body.group,
            role=body.role,
            credential_id=ids.generate_id(),
            created_at=previous.created_at if previous else datetime.now(UTC),
        )
        await tx.upsert(row)
        record_change(tx, ExplicitAuthor(tenant, caller.actor), f"members/{key}", before, after)
    return _build_response(row)


@router.get("/members")
async def list_tenant_members(
    caller: TenantAdminCaller, pagination: Pagination, tenant: TenantQuery = None
) -> Page[SavedMember]:
    members = select(MemberRow).where(MemberRow.tenant == await _resolve_tenant(caller, tenant))
    return await pagination.fetch_page(caller.runtime.db, members, MemberRow.key, _build_response)


@router.get("/members/{key}")
async def get_member(
    caller: TenantAdminCaller, key: Key, etag: Etag, tenant: TenantQuery = None
) -> SavedMember:
    if row := await _find_row(caller.runtime.db, await _resolve_tenant(caller, tenant), key):
        etag.set(_get_state(row))
        return _build_response(row)
    raise build_not_found_error("member", key)


@router.delete("/members/{key}", status_code=204)
async def delete_member(
    caller: TenantAdminCaller, key: Key, preconditions: Preconditions, tenant: TenantQuery = None
) -> None:
    """Remove a member, and end their console sessions. API keys that they created remain valid."""
    tenant = await _resolve_tenant(caller, tenant)
    async with caller.runtime.transaction(wait_for_publish=True) as tx:
        await lock_tenant(tx, tenant)
        if not (row := await _find_row(tx, tenant, key)):
            raise build_not_found_error("member", key)
        preconditions.check(_get_state(row), None)
        await tx.execute("DELETE FROM members WHERE tenant = $1 AND key = $2", tenant, key)
        await end_member_sessions(tx, row)
        await publish_revocation(tx, tenant, row.credential_id)
        record_change(tx, ExplicitAuthor(tenant, caller.actor), f"members/{key}", _get_state(row), None)
