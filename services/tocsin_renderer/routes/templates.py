"""Routes for templates and previews."""

from typing import Annotated

from tocsin.models.base import Key, Page
from tocsin.models.templates import Preview, PreviewRequest, SavedTemplate, Template
from tocsin.models.versions import DefinitionVersion, Rollback, VersionDiff
from tocsin_renderer.built_in import load_built_in_templates
from tocsin_renderer.definitions import store
from tocsin_renderer.definitions.validation import validate_template
from tocsin_renderer.engine.compiler import LayoutSet
from tocsin_renderer.pipeline.preview import render_preview
from tocsin_renderer.routes.definitions import (
    BuiltIn,
    DefinitionRepository,
    Listing,
    validate_size,
)
from tocsin_renderer.workers.pool import call_with_limits
from tocsin_runtime.definitions.history import FromQuery, ToQuery, VersionQuery
from tocsin_runtime.definitions.read_only import ignore_read_only_fields
from tocsin_runtime.definitions.replication import wait_for_replication
from tocsin_runtime.http.auth import Caller, ManageCaller, ReadCaller
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.preconditions import Etag, Preconditions, WriteConditions
from tocsin_runtime.http.problems import HttpProblemError, build_validation_error
from tocsin_runtime.http.routing import create_service_router

router = create_service_router("renderer", "templates")

_DEFAULT_PREVIEW_REQUEST = PreviewRequest()

TemplateBody = Annotated[Template, ignore_read_only_fields(Template, SavedTemplate)]


def _create_repository(caller: Caller) -> DefinitionRepository[Template, SavedTemplate]:
    return DefinitionRepository(caller, "template", Template, SavedTemplate, load_built_in_templates())


async def _validate_and_save(
    caller: Caller, key: str, body: Template, preconditions: WriteConditions, restored_from: int | None = None
) -> SavedTemplate:
    validate_size(body)
    async with caller.runtime.transaction() as tx:
        # The lock prevents a layout from being deleted between validation and the save.
        await tx.acquire_locks(caller.tenant)
        layouts = LayoutSet(await store.read_layouts(tx, caller.tenant))
        if errors := await call_with_limits(caller.tenant, validate_template, body, layouts):
            raise build_validation_error(errors)
        await store.retire_removed_channels(tx, caller.tenant, key, body, tx.now)
        return await _create_repository(caller).save_definition(tx, key, body, preconditions, restored_from)


@router.put("/templates/{key}", response_model_exclude_none=True)
async def put_template(
    caller: ManageCaller, key: Key, body: TemplateBody, preconditions: Preconditions
) -> SavedTemplate:
    """Validate and save a template. It applies to the next message."""
    return await _validate_and_save(caller, key, body, preconditions)


@router.get("/templates/{key}", response_model_exclude_none=True)
async def get_template(
    caller: ReadCaller, key: Key, etag: Etag, version: VersionQuery = None
) -> SavedTemplate:
    """Return the tenant's template, or the built-in template if the tenant has none with this key."""
    return await _create_repository(caller).get_definition(key, version, etag)


@router.get("/templates", response_model=Listing[SavedTemplate], response_model_exclude_none=True)
async def list_templates(
    caller: ReadCaller, page_request: Pagination, built_in: BuiltIn = False
) -> Page[SavedTemplate]:
    return await _create_repository(caller).list_definitions(page_request, built_in)


@router.get("/templates/{key}/versions")
async def list_template_versions(
    caller: ReadCaller, key: Key, page_request: Pagination
) -> Page[DefinitionVersion]:
    """List the last 50 versions of a template, even a deleted one, newest first."""
    return await _create_repository(caller).list_versions(key, page_request)


@router.get("/templates/{key}/diff")
async def diff_template(
    caller: ReadCaller, key: Key, from_version: FromQuery = None, to: ToQuery = None
) -> VersionDiff:
    """Compare two versions of a template."""
    return await _create_repository(caller).get_history(key).compare_versions(from_version, to)


@router.post("/templates/{key}/rollback", response_model_exclude_none=True)
async def rollback_template(
    caller: ManageCaller, key: Key, body: Rollback, preconditions: Preconditions
) -> SavedTemplate:
    """Validate an earlier version, and save it as a new version. This also restores a deleted template."""
    template = await _create_repository(caller).get_history(key).load_version(body.version)
    return await _validate_and_save(caller, key, template, preconditions, body.version)


@router.delete("/templates/{key}", status_code=204)
async def delete_template(caller: ManageCaller, key: Key, preconditions: Preconditions) -> None:
    """Delete a template, restoring any built-in one with this key. Rejected while a workflow needs it."""
    await _create_repository(caller).require_saved(key)
    await _require_unused(caller, key)
    async with caller.runtime.transaction() as tx:
        await tx.acquire_locks(caller.tenant)
        await store.retire_removed_channels(tx, caller.tenant, key, None, tx.now)
        await _create_repository(caller).delete_definition(tx, key, preconditions)


async def _require_unused(caller: Caller, key: str) -> None:
    runtime, built_in = caller.runtime, load_built_in_templates().get(key)

    async def list_dependent_workflows() -> list[str]:
        return [
            workflow.key
            for workflow in await runtime.definitions.list_current_workflows(runtime.db, caller.tenant)
            for step in workflow.channel_steps.values()
            if step.get_template_key(workflow.key) == key
            and not (built_in and built_in.resolve_content_channel(step.channel))
        ]

    if workflows := await wait_for_replication(runtime, list_dependent_workflows, lambda keys: not keys):
        raise HttpProblemError(
            409, f"the workflow {workflows[0]!r} uses this template; change or delete that first"
        )


@router.post("/templates/{key}/preview", response_model_exclude_none=True)
async def preview_template(
    caller: ReadCaller, key: Key, body: PreviewRequest = _DEFAULT_PREVIEW_REQUEST
) -> Preview:
    """Render a template with sample data, without sending a message."""
    return await render_preview(caller, key, body)
