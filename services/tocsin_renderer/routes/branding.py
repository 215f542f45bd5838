"""Routes for the branding of the tenant and its workspaces."""

from typing import Annotated

from fastapi import Query, Request

from tocsin.models.base import Id, Page
from tocsin.models.templates import Branding, SavedBranding
from tocsin_renderer.definitions import store
from tocsin_renderer.definitions.template_set import TENANT_BRANDING_KEY
from tocsin_renderer.definitions.validation import validate_branding
from tocsin_renderer.engine.compiler import LayoutSet
from tocsin_renderer.routes.definitions import serialize_definition, validate_size
from tocsin_renderer.tables import DefinitionRow
from tocsin_renderer.workers.pool import call_with_limits
from tocsin_runtime.audit.recording import record_change
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.definitions.read_only import ignore_read_only_fields
from tocsin_runtime.http.auth import Caller, ManageCaller, ReadCaller
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.preconditions import Etag, Preconditions, WriteConditions
from tocsin_runtime.http.problems import build_field_error, build_validation_error
from tocsin_runtime.http.routing import create_service_router

router = create_service_router("renderer", "branding")

Workspace = Annotated[Id | None, Query(description="Default: the tenant itself.")]
BrandingBody = Annotated[Branding, ignore_read_only_fields(Branding, SavedBranding)]


def _build_response(workspace: str | None, version: int, branding: Branding | None) -> SavedBranding:
    return SavedBranding(**dict(branding or {}), workspace=workspace, version=version)


def _parse_row(row: DefinitionRow) -> Branding:
    return Branding.from_stored_json(row.body or "")


async def _load_branding(db: Queries, tenant: str, workspace: str | None) -> tuple[int, Branding | None]:
    query = store.select_definitions(tenant, "branding").filter_by(name=workspace or TENANT_BRANDING_KEY)
    row = await db.fetch_first(query)
    return (row.version, _parse_row(row)) if row else (0, None)


async def _write_branding(
    tx: Transaction, caller: Caller, workspace: str | None, body: Branding | None, conditions: WriteConditions
) -> int:
    _, before = await _load_branding(tx, caller.tenant, workspace)
    conditions.check(before or Branding(), body)
    record_change(tx, caller, f"branding/{workspace}" if workspace else "branding", before, body)
    text = serialize_definition(body) if body else None
    return await store.save_definition(tx, caller, "branding", workspace or TENANT_BRANDING_KEY, text)


@router.put("/branding")
async def put_branding(
    caller: ManageCaller,
    body: BrandingBody,
    request: Request,
    preconditions: Preconditions,
    workspace: Workspace = None,
) -> SavedBranding:
    """Validate and save branding, replacing the previous branding. It applies to the next message."""
    if not workspace and (await request.json()).get("workspace"):
        raise build_field_error(
            "workspace", "add ?workspace= to the URL, or remove this field to save the tenant's branding"
        )
    validate_size(body)
    async with caller.runtime.transaction() as tx:
        await tx.acquire_locks(caller.tenant)
        layouts = LayoutSet(await store.read_layouts(tx, caller.tenant))
        if errors := await call_with_limits(caller.tenant, validate_branding, body, layouts):
            raise build_validation_error(errors)
        return _build_response(
            workspace, await _write_branding(tx, caller, workspace, body, preconditions), body
        )


@router.get("/branding")
async def get_branding(caller: ReadCaller, etag: Etag, workspace: Workspace = None) -> SavedBranding:
    """Return the branding saved for the tenant or `workspace`, without inherited values."""
    version, branding = await _load_branding(caller.runtime.db, caller.tenant, workspace)
    etag.set(branding or Branding())
    return _build_response(workspace, version, branding)


@router.get("/branding/workspaces")
async def list_branding(caller: ReadCaller, page_request: Pagination) -> Page[SavedBranding]:
    """List the branding of every workspace that has saved branding."""
    return await page_request.fetch_page(
        caller.runtime.db,
        store.select_definitions(caller.tenant, "branding").where(DefinitionRow.name != TENANT_BRANDING_KEY),
        DefinitionRow.name,
        lambda row: _build_response(row.name, row.version, _parse_row(row)),
    )


@router.delete("/branding", status_code=204)
async def delete_branding(
    caller: ManageCaller, preconditions: Preconditions, workspace: Workspace = None
) -> None:
    async with caller.runtime.transaction() as tx:
        await tx.acquire_locks(caller.tenant)
        await _write_branding(tx, caller, workspace, None, preconditions)
