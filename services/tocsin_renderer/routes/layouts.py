"""Routes for layouts and partials."""

from typing import Annotated

from tocsin.models.base import Key, Page
from tocsin.models.templates import Layout, SavedLayout
from tocsin.models.versions import DefinitionVersion, Rollback, VersionDiff
from tocsin_renderer.built_in import load_built_in_layouts
from tocsin_renderer.definitions import store
from tocsin_renderer.definitions.validation import iter_sources, validate_layout
from tocsin_renderer.engine.compiler import LayoutSet
from tocsin_renderer.engine.layouts import list_required_layouts
from tocsin_renderer.routes.definitions import (
    BuiltIn,
    DefinitionRepository,
    Listing,
    validate_size,
)
from tocsin_renderer.workers.pool import call_with_limits
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.definitions.history import FromQuery, ToQuery, VersionQuery
from tocsin_runtime.definitions.read_only import ignore_read_only_fields
from tocsin_runtime.http.auth import Caller, ManageCaller, ReadCaller
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.preconditions import Etag, Preconditions, WriteConditions
from tocsin_runtime.http.problems import HttpProblemError, build_field_error, build_validation_error
from tocsin_runtime.http.routing import create_service_router

router = create_service_router("renderer", "layouts")

MAX_TOTAL_LAYOUT_BYTES = 4 * 1024 * 1024
_SELECT_BY_SUBSTRING = "SELECT kind, name, body FROM definitions WHERE tenant = $1 AND strpos(body, $2) > 0"

LayoutBody = Annotated[Layout, ignore_read_only_fields(Layout, SavedLayout)]


def _create_repository(caller: Caller) -> DefinitionRepository[Layout, SavedLayout]:
    return DefinitionRepository(caller, "layout", Layout, SavedLayout, load_built_in_layouts())


async def _validate_and_save(
    caller: Caller, key: str, body: Layout, preconditions: WriteConditions, restored_from: int | None = None
) -> SavedLayout:
    validate_size(body)
    async with caller.runtime.transaction() as tx:
        await tx.acquire_locks(caller.tenant)
        layouts = LayoutSet(
            await store.read_layouts(tx, caller.tenant) | {key: store.merge_with_built_in(key, body)}
        )
        if layouts.size > MAX_TOTAL_LAYOUT_BYTES:
            raise build_field_error(
                "body", "a tenant's layouts are limited to 4 MiB in total; delete some", 413
            )
        if errors := await call_with_limits(caller.tenant, validate_layout, body, layouts):
            raise build_validation_error(errors)
        await _check_dependents(tx, caller.tenant, key, body)
        return await _create_repository(caller).save_definition(tx, key, body, preconditions, restored_from)


@router.put("/layouts/{key}", response_model_exclude_none=True)
async def put_layout(
    caller: ManageCaller, key: Key, body: LayoutBody, preconditions: Preconditions
) -> SavedLayout:
    """Validate and save a layout. It applies to the next message of every template that references it."""
    return await _validate_and_save(caller, key, body, preconditions)


@router.get("/layouts/{key}", response_model_exclude_none=True)
async def get_layout(caller: ReadCaller, key: Key, etag: Etag, version: VersionQuery = None) -> SavedLayout:
    """Return the tenant's layout, or the built-in layout if the tenant has none with this key."""
    return await _create_repository(caller).get_definition(key, version, etag)


@router.get("/layouts", response_model=Listing[SavedLayout], response_model_exclude_none=True)
async def list_layouts(
    caller: ReadCaller, page_request: Pagination, built_in: BuiltIn = False
) -> Page[SavedLayout]:
    return await _create_repository(caller).list_definitions(page_request, built_in)


@router.get("/layouts/{key}/versions")
async def list_layout_versions(
    caller: ReadCaller, key: Key, page_request: Pagination
) -> Page[DefinitionVersion]:
    """List the last 50 versions of a layout, even a deleted one, newest first."""
    return await _create_repository(caller).list_versions(key, page_request)


@router.get("/layouts/{key}/diff")
async def diff_layout(
    caller: ReadCaller, key: Key, from_version: FromQuery = None, to: ToQuery = None
) -> VersionDiff:
    """Compare two versions of a layout."""
    return await _create_repository(caller).get_history(key).compare_versions(from_version, to)


@router.post("/layouts/{key}/rollback", response_model_exclude_none=True)
async def rollback_layout(
    caller: ManageCaller, key: Key, body: Rollback, preconditions: Preconditions
) -> SavedLayout:
    """Validate an earlier version, and save it as a new version. This also restores a deleted layout."""
    layout = await _create_repository(caller).get_history(key).load_version(body.version)
    return await _validate_and_save(caller, key, layout, preconditions, body.version)


@router.delete("/layouts/{key}", status_code=204)
async def delete_layout(caller: ManageCaller, key: Key, preconditions: Preconditions) -> None:
    """Delete a layout. Rejected while a template, another layout or branding requires it."""
    await _create_repository(caller).require_saved(key)
    async with caller.runtime.transaction() as tx:
        await tx.acquire_locks(caller.tenant)
        await _check_dependents(tx, caller.tenant, key, None)
        await _create_repository(caller).delete_definition(tx, key, preconditions)


async def _check_dependents(db: Queries, tenant: str, key: str, layout: Layout | None) -> None:
    """Raise a 409 error if another definition requires a field of the layout `key` that `layout` lacks.

    `layout` is the new content of the layout, or None if the layout is being deleted.
    """
    effective_layout = store.merge_with_built_in(key, layout) if layout else load_built_in_layouts().get(key)
    for kind, name, body in await db.fetch(_SELECT_BY_SUBSTRING, tenant, key):
        if (kind, name) == ("layout", key):
            continue
        for markup, source in iter_sources(kind, body):
            if key in list_required_layouts(source) and getattr(effective_layout, markup, None) is None:
                dependent = f"the {kind} {name!r}" if name else "the tenant's branding"
                raise HttpProblemError(
                    409, f"{dependent} needs the `{markup}` of this layout; change that first"
                )
