"""Routes that list and export the audit log."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime, timedelta
from typing import Annotated

from fastapi import Depends
from fastapi.responses import StreamingResponse
from sqlalchemy import func
from sqlmodel import col, select
from sqlmodel.sql.expression import SelectOfScalar

from tocsin.models.audit import AuditFilter, AuditLogEntry
from tocsin.models.base import Page
from tocsin_events import ids
from tocsin_ledger.audit.store import split_resource
from tocsin_ledger.audit.tables import AuditEntryRow
from tocsin_ledger.routes.filters import from_query
from tocsin_runtime.audit.export import stream_audit_csv
from tocsin_runtime.http.auth import BearerAccessRule, Caller
from tocsin_runtime.http.pagination import PageRequest, Pagination
from tocsin_runtime.http.routing import create_service_router

router = create_service_router("ledger", "Audit")

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
_EXPORT_PAGE_SIZE = 200

ReadOrAdminCaller = Annotated[Caller, Depends(BearerAccessRule("read", admin=True))]
Filters = Annotated[AuditFilter, from_query(AuditFilter)]


def _build_min_id(at: datetime) -> str:
    return ids.build_min_id(max(0, (at - _EPOCH) // _MICROSECOND))


def select_entries(tenant: str, filters: AuditFilter) -> SelectOfScalar[AuditEntryRow]:
    query = select(AuditEntryRow).filter_by(tenant=tenant)
    if resource := (filters.resource or "").strip("/"):
        collection, root = split_resource(resource)
        query = query.filter_by(root=root) if root else query.filter_by(collection=collection)
        if root and root != resource:
            query = query.where(func.starts_with(col(AuditEntryRow.resource) + "/", f"{resource}/"))
    if filters.actor:
        query = query.filter_by(actor=filters.actor)
    if filters.since:
        query = query.where(AuditEntryRow.id >= _build_min_id(filters.since))
    if filters.until:
        query = query.where(AuditEntryRow.id < _build_min_id(filters.until))
    return query


def _build_response(row: AuditEntryRow) -> AuditLogEntry:
    fields = row.model_dump(include={"id", "actor", "action", "resource", "changes", "omitted_count"})
    at = _EPOCH + ids.get_id_timestamp(row.id) * _MICROSECOND
    return AuditLogEntry.from_stored(fields | {"at": at})


@router.get("/audit")
async def list_audit_entries(
    caller: ReadOrAdminCaller, filters: Filters, pagination: Pagination
) -> Page[AuditLogEntry]:
    """List the tenant's changes, newest first. With the admin key, list those that have no tenant."""
    query = select_entries(caller.tenant, filters)
    return await pagination.fetch_page(
        caller.runtime.db, query, AuditEntryRow.id, _build_response, newest_first=True
    )


@router.get("/audit/export", response_class=StreamingResponse, responses={200: {"content": {"text/csv": {}}}})
async def export_audit_entries(caller: ReadOrAdminCaller, filters: Filters) -> StreamingResponse:
    """Export the matching entries as CSV, with one row for each changed field."""

    async def iter_entries() -> AsyncIterator[AuditLogEntry]:
        page = await list_audit_entries(caller, filters, PageRequest(_EXPORT_PAGE_SIZE, None))
        while True:
            for entry in page.items:
                yield entry
            if not page.next:
                return
            page = await list_audit_entries(
                caller, filters, PageRequest(_EXPORT_PAGE_SIZE, page.items[-1].id)
            )

    return await stream_audit_csv(iter_entries())
