"""Routes for workflows and their versions."""

from typing import Annotated

from tocsin.models.base import Key, Page
from tocsin.models.versions import DefinitionVersion, Rollback, VersionDiff
from tocsin.models.workflows import SavedWorkflow, Workflow
from tocsin_ingestion.triggers.commands import reject_reserved_key
from tocsin_ingestion.validation.definitions import validate_workflow
from tocsin_ingestion.workflows import store
from tocsin_runtime.definitions.history import FromQuery, ToQuery, VersionQuery
from tocsin_runtime.definitions.read_only import ignore_read_only_fields
from tocsin_runtime.http.auth import Caller, ManageCaller, ReadCaller
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.preconditions import Etag, Preconditions, WriteConditions
from tocsin_runtime.http.problems import build_not_found_error, build_validation_error
from tocsin_runtime.http.routing import create_service_router

router = create_service_router("ingestion", "Workflows")

WorkflowBody = Annotated[Workflow, ignore_read_only_fields(Workflow, SavedWorkflow)]


async def _validate_and_save(
    caller: Caller, key: str, body: Workflow, preconditions: WriteConditions, restored_from: int | None = None
) -> SavedWorkflow:
    reject_reserved_key(key)
    if errors := validate_workflow(body):
        raise build_validation_error(errors)
    version = await store.save_workflow(caller, key, body, preconditions, restored_from)
    return SavedWorkflow(**dict(body), key=key, version=version)


@router.put("/workflows/{key}", response_model_exclude_none=True)
async def put_workflow(
    caller: ManageCaller, key: Key, body: WorkflowBody, preconditions: Preconditions
) -> SavedWorkflow:
    """Save a workflow. Runs in progress keep the version that they started with."""
    return await _validate_and_save(caller, key, body, preconditions)


@router.get("/workflows/{key}", response_model_exclude_none=True)
async def get_workflow(
    caller: ReadCaller, key: Key, etag: Etag, version: VersionQuery = None
) -> SavedWorkflow:
    workflow: Workflow | None
    if version:
        workflow = await store.get_history(caller, key).load_version(version)
    else:
        version, workflow = await store.load_current(caller.runtime.db, caller, key)
    if not workflow:
        raise build_not_found_error("workflow", key)
    etag.set(workflow)
    return SavedWorkflow(**dict(workflow), key=key, version=version)


@router.get("/workflows")
async def list_workflows(caller: ReadCaller, paging: Pagination) -> Page[SavedWorkflow]:
    return await store.list_workflows(caller.runtime.db, caller.tenant, paging)


@router.delete("/workflows/{key}", status_code=204)
async def delete_workflow(caller: ManageCaller, key: Key, preconditions: Preconditions) -> None:
    """Delete a workflow. New triggers are rejected, and runs in progress continue."""
    await store.save_workflow(caller, key, None, preconditions)


@router.get("/workflows/{key}/versions")
async def list_workflow_versions(caller: ReadCaller, key: Key, paging: Pagination) -> Page[DefinitionVersion]:
    """List the versions of a workflow, even a deleted one, newest first."""
    return await store.get_history(caller, key).list_versions(paging)


@router.get("/workflows/{key}/diff")
async def diff_workflow(
    caller: ReadCaller, key: Key, from_version: FromQuery = None, to: ToQuery = None
) -> VersionDiff:
    """Compare two versions of a workflow."""
    return await store.get_history(caller, key).compare_versions(from_version, to)


@router.post("/workflows/{key}/rollback", response_model_exclude_none=True)
async def rollback_workflow(
    caller: ManageCaller, key: Key, body: Rollback, preconditions: Preconditions
) -> SavedWorkflow:
    """Save an earlier version as a new version. This also restores a deleted workflow."""
    workflow = await store.get_history(caller, key).load_version(body.version)
    return await _validate_and_save(caller, key, workflow, preconditions, body.version)
