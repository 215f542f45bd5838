"""Routes for tenants."""

from datetime import UTC, datetime

from sqlmodel import col, select

from tocsin.models.admin import SavedTenant, Tenant
from tocsin.models.base import Json, Key, Page
from tocsin_admin.routes.keys import publish_revocation
from tocsin_admin.tables import TenantRow
from tocsin_events import ids
from tocsin_events.control import DefinitionChanged, Erasure
from tocsin_runtime.audit.recording import ExplicitAuthor, record_change
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.http.auth import AdminCaller
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.preconditions import Etag, Preconditions
from tocsin_runtime.http.problems import build_field_error, build_not_found_error
from tocsin_runtime.http.routing import create_service_router
from tocsin_runtime.security.tokens import ALL_KEYS

router = create_service_router("admin", "Tenants")

_MAX_TIMESTAMP = 2**56 - 1  # The largest timestamp that fits in an id.
_ACTIVE_TENANTS = select(TenantRow).where(~col(TenantRow.deleted))
_UPSERT_TENANT = """
INSERT INTO tenants (id, name, created_at, deleted) VALUES ($1, $2, $3, false)
ON CONFLICT (id) DO UPDATE SET name = $2 WHERE NOT tenants.deleted RETURNING id, name, created_at
"""


def _build_response(row: TenantRow) -> SavedTenant:
    return SavedTenant(id=row.id, name=row.name, created_at=row.created_at)


async def _lock_state(tx: Transaction, id: str) -> Json | None:
    await tx.acquire_locks(f"tenant/{id}")
    name = await tx.fetchval("SELECT name FROM tenants WHERE id = $1 AND NOT deleted", id)
    return {"name": name} if name else None


@router.put("/tenants/{id}")
async def put_tenant(caller: AdminCaller, id: Key, body: Tenant, preconditions: Preconditions) -> SavedTenant:
    async with caller.runtime.transaction() as tx:
        before, after = await _lock_state(tx, id), {"name": body.name or id}
        preconditions.check(before, after)
        row = await tx.fetchrow(_UPSERT_TENANT, id, after["name"], datetime.now(UTC))
        if not row:
            raise build_field_error(
                "id", "this id belonged to a deleted tenant and cannot be reused; choose another", 409
            )
        record_change(tx, ExplicitAuthor(id, caller.actor), f"tenants/{id}", before, after)
    return SavedTenant(**row)


@router.get("/tenants")
async def list_tenants(caller: AdminCaller, pagination: Pagination) -> Page[SavedTenant]:
    return await pagination.fetch_page(caller.runtime.db, _ACTIVE_TENANTS, TenantRow.id, _build_response)


@router.get("/tenants/{id}")
async def get_tenant(caller: AdminCaller, id: Key, etag: Etag) -> SavedTenant:
    if row := await caller.runtime.db.fetch_first(_ACTIVE_TENANTS.where(TenantRow.id == id)):
        etag.set({"name": row.name})
        return _build_response(row)
    raise build_not_found_error("tenant", id)


@router.delete("/tenants/{id}", status_code=204)
async def delete_tenant(caller: AdminCaller, id: Key, preconditions: Preconditions) -> None:
    """Revoke the tenant's keys and tokens, and erase it from every service. Its id cannot be reused."""
    async with caller.runtime.transaction(wait_for_publish=True) as tx:
        if not (before := await _lock_state(tx, id)):
            raise build_not_found_error("tenant", id)
        preconditions.check(before, None)
        await tx.execute("UPDATE tenants SET deleted = true, name = '' WHERE id = $1", id)
        await publish_revocation(tx, id, ALL_KEYS)
        # The tenant's own audit log is erased with it.
        record_change(tx, ExplicitAuthor("", caller.actor), f"tenants/{id}", action="delete")
        tx.emit(DefinitionChanged(tenant=id, kind="settings", name="", version=ids.get_current_timestamp()))
        # Other services accept the tenant's keys for a few more seconds. With _MAX_TIMESTAMP, the erasure
        # also applies to the data that they accept after this deletion.
        tx.emit(Erasure(tenant=id, erased_at=_MAX_TIMESTAMP))
