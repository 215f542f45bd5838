"""Saving and deleting workflows. Each change is a new version, which is published to the other services."""

from sqlmodel import select

from tocsin.diff import dump_fields, list_changes
from tocsin.models.base import Page
from tocsin.models.workflows import SavedWorkflow, Workflow
from tocsin_events.control import DefinitionChanged
from tocsin_ingestion.tables import WorkflowRow, WorkflowVersionRow
from tocsin_ingestion.waits.subscriptions import update_subscriptions
from tocsin_runtime.audit.recording import record_change
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.definitions.cache import publish_definition
from tocsin_runtime.definitions.history import VersionHistory
from tocsin_runtime.http.auth import Caller
from tocsin_runtime.http.pagination import PageRequest
from tocsin_runtime.http.preconditions import WriteConditions
from tocsin_runtime.http.problems import build_not_found_error

_SELECT_PAGE = """
SELECT name, version, body FROM workflows JOIN copies USING (tenant, name, version)
WHERE tenant = $1 AND kind = 'workflow' AND NOT deleted AND name > $2 ORDER BY name LIMIT $3
"""
_HISTORY_SOURCE = "copies LEFT JOIN workflow_versions USING (tenant, name, version)"


def get_history(caller: Caller, key: str) -> VersionHistory[Workflow]:
    return VersionHistory(
        caller.runtime.db, caller.tenant, "workflow", key, _HISTORY_SOURCE, Workflow.from_stored
    )


async def load_current(db: Queries, caller: Caller, key: str) -> tuple[int, Workflow | None]:
    """Return the version number and the workflow, which is None if it does not exist or was deleted."""
    row = await db.fetch_first(select(WorkflowRow).filter_by(tenant=caller.tenant, name=key))
    if not row or row.deleted:
        return row.version if row else 0, None
    compiled = await caller.runtime.definitions.get_workflow(db, caller.tenant, key, row.version)
    return row.version, compiled.workflow


async def list_workflows(db: Queries, tenant: str, page_request: PageRequest) -> Page[SavedWorkflow]:
    rows = await db.fetch(_SELECT_PAGE, tenant, page_request.after or "", page_request.limit + 1)
    return page_request.build_page(
        rows,
        lambda row: row["name"],
        lambda row: SavedWorkflow.from_stored(row["body"] | {"key": row["name"], "version": row["version"]}),
    )


async def _fetch_latest_version(db: Queries, tenant: str, key: str) -> int:
    """Return the highest published version, or 0.

    After a database restore, the versions that are consumed again can be higher than the row's version.
    """
    sql = "SELECT max(version) FROM copies WHERE (tenant, kind, name) = ($1, 'workflow', $2)"
    return await db.fetchval(sql, tenant, key) or 0


async def _publish_version(
    tx: Transaction, tenant: str, key: str, version: int, workflow: Workflow | None
) -> None:
    """Store and publish `version` of the workflow `key`. If `workflow` is None, the version is a deletion."""
    event_types = (
        [rule.type for rules in (workflow.events, workflow.cancel_events) for rule in rules]
        if workflow
        else []
    )
    await tx.upsert(
        WorkflowRow(tenant=tenant, name=key, version=version, deleted=not workflow, event_types=event_types)
    )
    await update_subscriptions(tx, tenant, key, version, workflow)
    body = dump_fields(workflow) if workflow else None
    await publish_definition(
        tx, DefinitionChanged(tenant=tenant, kind="workflow", name=key, version=version, body=body)
    )


async def save_workflow(
    caller: Caller,
    key: str,
    workflow: Workflow | None,
    preconditions: WriteConditions,
    restored_from: int | None = None,
) -> int:
    """Publish `workflow` as a new version unless it equals the current one, and return the version.

    If `workflow` is None, delete the workflow.
    """
    tenant = caller.tenant
    async with caller.runtime.transaction(wait_for_publish=True) as tx:
        await tx.acquire_locks(f"workflow/{tenant}/{key}")
        version, current = await load_current(tx, caller, key)
        if not (current or workflow):
            raise build_not_found_error("workflow", key)
        preconditions.check(current, workflow)
        latest_version = max(version, await _fetch_latest_version(tx, tenant, key))
        is_unchanged = current and workflow and not list_changes(dump_fields(current), dump_fields(workflow))
        # After a restore, the other services can have a later version, which only a new one replaces.
        if is_unchanged and version == latest_version:
            return version
        version = latest_version + 1
        await _publish_version(tx, tenant, key, version, workflow)
        await tx.upsert(
            WorkflowVersionRow(
                tenant=tenant,
                name=key,
                version=version,
                created_at=tx.now,
                actor=caller.actor,
                restored_from=restored_from,
            )
        )
        record_change(
            tx, caller, f"workflows/{key}", current, workflow, action="rollback" if restored_from else None
        )
    return version
