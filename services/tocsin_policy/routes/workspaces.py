"""Routes for workspaces. They are replicated to other services, which read their retention periods."""

from typing import Annotated

from pydantic import SecretStr
from sqlmodel import select

from tocsin.models.base import Id, Json, Page
from tocsin.models.channels import WORKSPACE_CHANNELS
from tocsin.models.recipients import SavedWorkspace, Workspace
from tocsin_events import ids
from tocsin_events.control import DefinitionChanged
from tocsin_policy.invalidation import emit_policy_changes, list_workspace_and_children
from tocsin_policy.preferences import store
from tocsin_policy.recipients.profiles import create_address_normalizer
from tocsin_policy.tables import WorkspaceRow
from tocsin_runtime.audit.recording import record_change
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.definitions.cache import publish_definition
from tocsin_runtime.definitions.read_only import ignore_read_only_fields
from tocsin_runtime.http.auth import ManageCaller, ReadCaller
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.preconditions import Etag, Preconditions
from tocsin_runtime.http.problems import build_field_error, build_not_found_error, build_validation_error
from tocsin_runtime.http.routing import create_service_router

router = create_service_router("policy", "Workspaces")


async def _fetch_body(db: Queries, tenant: str, id: str) -> Json | None:
    body: Json | None = await db.fetchval(
        "SELECT body FROM workspaces WHERE tenant = $1 AND id = $2", tenant, id
    )
    return body


def _hide_addresses(body: Json | None) -> Json | None:
    """Mark the addresses in `body` as secrets. A Slack channel id, for example, would not be masked."""
    return body and {
        name: SecretStr(value) if name in WORKSPACE_CHANNELS else value for name, value in body.items()
    }


async def _publish_workspace(tx: Transaction, tenant: str, id: str, body: Json | None) -> None:
    definition = DefinitionChanged(
        tenant=tenant, kind="workspace", name=id, version=ids.get_current_timestamp(), body=body
    )
    await publish_definition(tx, definition)


@router.put("/workspaces/{id}")
async def put_workspace(
    caller: ManageCaller,
    id: Id,
    body: Annotated[Workspace, ignore_read_only_fields(Workspace, SavedWorkspace)],
    preconditions: Preconditions,
) -> SavedWorkspace:
    if body.parent == id:
        raise build_field_error("parent", "a workspace cannot be its own parent")
    tenant = caller.tenant
    normalizer = await create_address_normalizer(caller.runtime, caller.runtime.db, tenant)
    fields, errors = normalizer.normalize_profile(body.model_dump(mode="json"))
    if errors:
        raise build_validation_error(errors)
    after = {name: value for name, value in fields.items() if value is not None}
    async with caller.runtime.transaction(wait_for_publish=True) as tx:
        await tx.acquire_locks(f"workspace/{tenant}/{id}")
        before = await _fetch_body(tx, tenant, id)
        preconditions.check(before, after)
        if before != after:
            record_change(tx, caller, f"workspaces/{id}", _hide_addresses(before), _hide_addresses(after))
            await tx.upsert(WorkspaceRow(tenant=tenant, id=id, parent=body.parent, body=after))
            # Other services retain every version, so the addresses are not replicated.
            replicated = {name: value for name, value in after.items() if name not in WORKSPACE_CHANNELS}
            await _publish_workspace(tx, tenant, id, replicated)
        if any((before or {}).get(name) != after.get(name) for name in ("parent", "time_zone")):
            await emit_policy_changes(tx, [(tenant, {"workspaces": [id]})])
    return SavedWorkspace(id=id, **after)


@router.get("/workspaces/{id}")
async def get_workspace(caller: ReadCaller, id: Id, etag: Etag) -> SavedWorkspace:
    if (body := await _fetch_body(caller.runtime.db, caller.tenant, id)) is None:
        raise build_not_found_error("workspace", id)
    etag.set(body)
    return SavedWorkspace.from_stored({**body, "id": id})


@router.get("/workspaces")
async def list_workspaces(caller: ReadCaller, pagination: Pagination) -> Page[SavedWorkspace]:
    query = select(WorkspaceRow).where(WorkspaceRow.tenant == caller.tenant)
    return await pagination.fetch_page(
        caller.runtime.db,
        query,
        WorkspaceRow.id,
        lambda row: SavedWorkspace.from_stored({**row.body, "id": row.id}),
    )


@router.delete("/workspaces/{id}", status_code=204)
async def delete_workspace(caller: ManageCaller, id: Id, preconditions: Preconditions) -> None:
    """Delete the workspace, its addresses and its default preferences. Its recipients are retained."""
    tenant = caller.tenant
    async with caller.runtime.transaction(wait_for_publish=True) as tx:
        await tx.acquire_locks(f"workspace/{tenant}/{id}")
        if (before := await _fetch_body(tx, tenant, id)) is None:
            raise build_not_found_error("workspace", id)
        preconditions.check(before, None)
        await tx.execute("DELETE FROM workspaces WHERE tenant = $1 AND id = $2", tenant, id)
        record_change(tx, caller, f"workspaces/{id}", _hide_addresses(before), None)
        # An empty document keeps the row's version, so that a redelivered change cannot restore the defaults.
        scope = store.PreferenceScope(workspace=id)
        defaults = (await store.lock_documents(tx, tenant, [scope]))[scope]
        await store.save_documents(tx, caller, [store.PreferenceEdit(scope, defaults, {}, "api", tx.now)])
        await _publish_workspace(tx, tenant, id, None)
        await emit_policy_changes(
            tx, [(tenant, {"workspaces": await list_workspace_and_children(tx, tenant, id)})]
        )
