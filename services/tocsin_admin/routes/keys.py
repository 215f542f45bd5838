"""Routes for API keys and recipient tokens."""

import math
import time
from datetime import UTC, datetime

from sqlmodel import select
from sqlmodel.sql.expression import SelectOfScalar

from tocsin.models.admin import SCOPES, ApiKey, KeyRequest, NewKey, Token, TokenRequest
from tocsin.models.base import Json, Key, Page
from tocsin_admin.tables import KeyRow
from tocsin_events import ids
from tocsin_events.control import DefinitionChanged
from tocsin_runtime.audit.recording import ExplicitAuthor, record_change
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.definitions.cache import publish_definition
from tocsin_runtime.http.auth import Caller, TenantAdminCaller, TokensCaller
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.problems import build_field_error, build_not_found_error
from tocsin_runtime.http.routing import create_service_router

router = create_service_router("admin", "Keys")


def _build_response(row: KeyRow) -> ApiKey:
    return ApiKey(**row.model_dump())


def _get_state(row: KeyRow) -> Json:
    return {"name": row.name, "scopes": row.scopes}


async def publish_revocation(tx: Transaction, tenant: str, key_id: str) -> None:
    await publish_definition(
        tx, DefinitionChanged(tenant=tenant, kind="revoked_key", name=key_id, version=1, body={})
    )


def confine_to_tenant(caller: Caller, requested_tenant: str | None) -> str | None:
    """Return a member's own tenant, or `requested_tenant` for the admin key."""
    if caller.tenant and requested_tenant not in (None, caller.tenant):
        raise build_field_error("tenant", f"you can manage only the tenant {caller.tenant!r}", 403)
    return caller.tenant or requested_tenant


async def lock_tenant(tx: Transaction, tenant: str) -> None:
    """Serialize changes to the keys and members of `tenant`.

    The lock also blocks the tenant's deletion until `tx` commits, so that its erasure deletes the new rows.
    """
    if not await tx.fetch("SELECT FROM tenants WHERE id = $1 AND NOT deleted FOR UPDATE", tenant):
        raise build_field_error("tenant", f"there is no tenant {tenant!r}; create it with PUT /v1/tenants/ID")


def _select_keys(caller: Caller, requested_tenant: str | None = None) -> SelectOfScalar[KeyRow]:
    tenant = confine_to_tenant(caller, requested_tenant)
    return select(KeyRow).where(KeyRow.tenant == tenant) if tenant else select(KeyRow)


@router.post("/keys", status_code=201)
async def create_key(caller: TenantAdminCaller, body: KeyRequest) -> NewKey:
    """Create an API key. It is valid immediately, and is returned only in this response."""
    confine_to_tenant(caller, body.tenant)
    scopes = [scope for scope in SCOPES if scope in body.scopes]
    row = KeyRow(
        id=ids.generate_id(), tenant=body.tenant, name=body.name, scopes=scopes, created_at=datetime.now(UTC)
    )
    async with caller.runtime.transaction() as tx:
        await lock_tenant(tx, body.tenant)
        await tx.upsert(row)
        record_change(tx, ExplicitAuthor(row.tenant, caller.actor), f"keys/{row.id}", None, _get_state(row))
    return NewKey(**row.model_dump(), key=caller.runtime.keys.issue_api_key(row.id, row.tenant, scopes))


@router.get("/keys")
async def list_keys(
    caller: TenantAdminCaller, pagination: Pagination, tenant: Key | None = None
) -> Page[ApiKey]:
    keys = _select_keys(caller, tenant)
    return await pagination.fetch_page(caller.runtime.db, keys, KeyRow.id, _build_response)


@router.get("/keys/{id}")
async def get_key(caller: TenantAdminCaller, id: Key) -> ApiKey:
    if row := await caller.runtime.db.fetch_first(_select_keys(caller).where(KeyRow.id == id)):
        return _build_response(row)
    raise build_not_found_error("key", id)


@router.delete("/keys/{id}", status_code=204)
async def revoke_key(caller: TenantAdminCaller, id: Key) -> None:
    """Revoke a key. Every service rejects it, and the tokens created with it, within 5 seconds."""
    async with caller.runtime.transaction(wait_for_publish=True) as tx:
        if not (row := await tx.fetch_first(_select_keys(caller).where(KeyRow.id == id).with_for_update())):
            raise build_not_found_error("key", id)
        await tx.execute("DELETE FROM keys WHERE id = $1", id)
        await publish_revocation(tx, row.tenant, id)
        record_change(tx, ExplicitAuthor(row.tenant, caller.actor), f"keys/{id}", _get_state(row), None)


@router.post("/tokens", status_code=201)
async def create_token(caller: TokensCaller, body: TokenRequest) -> Token:
    """Create a token for one recipient's browser or app.

    The token can read the recipient's inbox, and change their devices, mutes and preferences.
    """
    expires_at = math.ceil(time.time() + body.expires_after.total_seconds())
    token = caller.runtime.keys.issue_recipient_token(
        caller.credential, body.recipient, body.workspace, body.manage_workspace, expires_at
    )
    return Token(token=token, expires_at=datetime.fromtimestamp(expires_at, UTC))
