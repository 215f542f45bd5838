"""Routes for sources, which assign Kafka topics to tenants."""

import asyncio
from contextlib import suppress
from functools import partial
from typing import Annotated

from fastapi import Path
from pydantic import BeforeValidator
from sqlmodel import select

from tocsin.models.base import Key, Page
from tocsin.models.sources import SavedSource, Source
from tocsin.models.versions import Diff
from tocsin_ingestion.routes.source_changes import check_and_record_change, dump_state
from tocsin_ingestion.sources.clusters import NO_CLUSTER_ERROR
from tocsin_ingestion.sources.consumers import SourceReaderManager
from tocsin_ingestion.sources.definition import decrypt_secrets, load_definition
from tocsin_ingestion.sources.store import find_source, save_source
from tocsin_ingestion.tables import SourceRow
from tocsin_ingestion.validation.definitions import validate_source
from tocsin_ingestion.validation.source_secrets import (
    keep_listed_secrets,
    list_source_changes,
    resolve_kept_secrets,
)
from tocsin_runtime.definitions.read_only import ignore_read_only_fields
from tocsin_runtime.http.auth import AdminCaller
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.preconditions import Etag, Preconditions
from tocsin_runtime.http.problems import build_field_error, build_not_found_error, build_validation_error
from tocsin_runtime.http.routing import create_service_router
from tocsin_runtime.runtime import Runtime
from tocsin_runtime.settings import DEFAULT_TOPIC_PREFIX

router = create_service_router("ingestion", "Sources")

SourceKey = Annotated[
    str, Path(pattern=r"^[A-Za-z0-9._-]{1,200}$", description="The source's name, and by default its topic.")
]
# Pydantic runs the last of these validators first.
SourceBody = Annotated[
    Source, ignore_read_only_fields(Source, SavedSource), BeforeValidator(keep_listed_secrets)
]


async def _load_valid_source(runtime: Runtime, key: str) -> Source | None:
    """Return the stored source with its secrets, or None if there is none or it is invalid."""
    if row := await find_source(runtime.db, key):
        with suppress(ValueError, AttributeError):
            return load_definition(runtime.vault, row)
    return None


async def _build_response(runtime: Runtime, row: SourceRow) -> SavedSource:
    status = await runtime.get_component(SourceReaderManager).measure_status(row)
    fields = {"key": row.name, "status": status, "secrets": sorted(decrypt_secrets(runtime.vault, row))}
    try:
        return SavedSource.from_stored({**row.body, **fields})
    except TypeError, ValueError:
        status.state, status.error = "failing", "the stored definition is invalid; save the source again"
        return SavedSource.from_stored({"tenant": row.tenant, **fields})


@router.put("/sources/{key}")
async def put_source(
    caller: AdminCaller, key: SourceKey, body: SourceBody, preconditions: Preconditions
) -> SavedSource:
    """Consume a topic for a tenant. A secret is removed unless it has a value or is `${KEEP}`.

    An existing source keeps its offsets unless its topic, cluster, `tenant` or `start` changes.
    """
    runtime, kafka = caller.runtime, caller.runtime.settings.kafka
    body = resolve_kept_secrets(await _load_valid_source(runtime, key), body)
    if errors := validate_source(body):
        raise build_validation_error(errors)
    # This applies to every cluster, because `kafka` can name Tocsin's own.
    if (body.topic or key).startswith((f"{DEFAULT_TOPIC_PREFIX}.", f"{kafka.topic_prefix}.", "__")):
        raise build_field_error(
            "topic" if body.topic else "key",
            "internal Tocsin and Kafka topics contain every tenant's events, and cannot be sources",
        )
    if not (body.kafka or kafka.bootstrap_servers):
        raise build_field_error("kafka", NO_CLUSTER_ERROR)
    row = await save_source(runtime, key, body, partial(check_and_record_change, caller, preconditions))
    runtime.get_component(SourceReaderManager).wake()
    return await _build_response(runtime, row)


@router.post("/sources/{key}/diff")
async def diff_source(caller: AdminCaller, key: SourceKey, body: SourceBody) -> Diff:
    """Return what saving a source would change, including which secrets. Nothing is saved."""
    stored = await _load_valid_source(caller.runtime, key)
    return Diff(changes=list_source_changes(stored, resolve_kept_secrets(stored, body)))


@router.get("/sources/{key}")
async def get_source(caller: AdminCaller, key: SourceKey, etag: Etag) -> SavedSource:
    if row := await find_source(caller.runtime.db, key):
        etag.set(dump_state(caller, row))
        return await _build_response(caller.runtime, row)
    raise build_not_found_error("source", key)


@router.get("/sources")
async def list_sources(
    caller: AdminCaller, paging: Pagination, tenant: Key | None = None
) -> Page[SavedSource]:
    query = select(SourceRow).filter_by(tenant=tenant) if tenant else select(SourceRow)
    page = await paging.fetch_page(caller.runtime.db, query, SourceRow.name, lambda row: row)
    items = await asyncio.gather(*(_build_response(caller.runtime, row) for row in page.items))
    return Page(items=items, next=page.next)


@router.delete("/sources/{key}", status_code=204)
async def delete_source(caller: AdminCaller, key: SourceKey, preconditions: Preconditions) -> None:
    async with caller.runtime.transaction() as tx:
        await tx.acquire_locks(f"source/{key}")
        if not (row := await find_source(tx, key)):
            raise build_not_found_error("source", key)
        check_and_record_change(caller, preconditions, tx, row, None)
        await tx.execute("DELETE FROM sources WHERE name = $1", key)
    caller.runtime.get_component(SourceReaderManager).wake()
