"""Routes for segments. They are replicated to ingestion, which checks that a trigger's segments exist."""

from typing import Annotated

from sqlmodel import select

from tocsin.models.audiences import SavedSegment, Segment, SegmentWithSize
from tocsin.models.base import Json, Key, Page
from tocsin_events import ids
from tocsin_events.control import DefinitionChanged
from tocsin_policy.segments.size import SegmentCounter
from tocsin_policy.segments.validation import validate_segment
from tocsin_policy.tables import SegmentRow
from tocsin_runtime.audit.recording import record_change
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.definitions.cache import publish_definition
from tocsin_runtime.definitions.read_only import ignore_read_only_fields
from tocsin_runtime.http.auth import ManageCaller, ReadCaller
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.preconditions import Etag, Preconditions
from tocsin_runtime.http.problems import build_not_found_error, build_validation_error
from tocsin_runtime.http.routing import create_service_router

router = create_service_router("policy", "Segments")

_SELECT_BODY = "SELECT body FROM segments WHERE tenant = $1 AND name = $2"
_DELETE_SEGMENT = "DELETE FROM segments WHERE tenant = $1 AND name = $2 RETURNING body"


async def _publish_segment(tx: Transaction, tenant: str, key: str, body: Json | None) -> None:
    version = ids.get_current_timestamp()
    await publish_definition(
        tx, DefinitionChanged(tenant=tenant, kind="segment", name=key, version=version, body=body)
    )


@router.put("/segments/{key}")
async def put_segment(
    caller: ManageCaller,
    key: Key,
    body: Annotated[Segment, ignore_read_only_fields(Segment, SegmentWithSize)],
    preconditions: Preconditions,
) -> SavedSegment:
    """Save a segment. Triggers that were accepted earlier keep the previous filter."""
    if errors := validate_segment(body):
        raise build_validation_error(errors)
    tenant, serialized = caller.tenant, body.model_dump(mode="json")
    async with caller.runtime.transaction(wait_for_publish=True) as tx:
        await tx.acquire_locks(f"segment/{tenant}/{key}")
        before = await tx.fetchval(_SELECT_BODY, tenant, key)
        preconditions.check(before, serialized)
        if before != serialized:
            record_change(tx, caller, f"segments/{key}", before, serialized)
            await tx.upsert(SegmentRow(tenant=tenant, name=key, body=serialized))
            await _publish_segment(tx, tenant, key, serialized)
    return SavedSegment(key=key, **serialized)


@router.get("/segments/{key}")
async def get_segment(caller: ReadCaller, key: Key, etag: Etag, size: bool = True) -> SegmentWithSize:
    """Return a segment and its current size. Counting reads every profile; `size=false` omits it."""
    if (body := await caller.runtime.db.fetchval(_SELECT_BODY, caller.tenant, key)) is None:
        raise build_not_found_error("segment", key)
    etag.set(body)
    segment = SegmentWithSize.from_stored({**body, "key": key})
    if not size:
        return segment
    counter = caller.runtime.get_component(SegmentCounter)
    return await counter.count_recipients(caller.tenant, key, segment.filter)


@router.get("/segments")
async def list_segments(caller: ReadCaller, pagination: Pagination) -> Page[SavedSegment]:
    query = select(SegmentRow).where(SegmentRow.tenant == caller.tenant)
    return await pagination.fetch_page(
        caller.runtime.db,
        query,
        SegmentRow.name,
        lambda row: SavedSegment.from_stored({**row.body, "key": row.name}),
    )


@router.delete("/segments/{key}", status_code=204)
async def delete_segment(caller: ManageCaller, key: Key, preconditions: Preconditions) -> None:
    """Delete a segment. Triggers that were accepted earlier still reach its recipients."""
    tenant = caller.tenant
    async with caller.runtime.transaction(wait_for_publish=True) as tx:
        await tx.acquire_locks(f"segment/{tenant}/{key}")
        if (before := await tx.fetchval(_DELETE_SEGMENT, tenant, key)) is None:
            raise build_not_found_error("segment", key)
        preconditions.check(before, None)
        record_change(tx, caller, f"segments/{key}", before, None)
        await _publish_segment(tx, tenant, key, None)
