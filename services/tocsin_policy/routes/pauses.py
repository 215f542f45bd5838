"""Routes for creating, resuming and discarding pauses."""

from typing import Annotated, Literal

from sqlmodel import col, select
from sqlmodel.sql.expression import SelectOfScalar

from tocsin.models.base import Key, Page, parse_rate_per_second
from tocsin.models.policy import Pause, Resume, SavedPause
from tocsin_events import ids
from tocsin_policy.restrictions import pauses
from tocsin_policy.tables import PauseRow
from tocsin_runtime.audit.recording import record_change
from tocsin_runtime.definitions.read_only import ignore_read_only_fields
from tocsin_runtime.http.auth import Caller, ManageCaller, ReadCaller
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.preconditions import Etag, Preconditions, WriteConditions
from tocsin_runtime.http.problems import build_field_error, build_not_found_error
from tocsin_runtime.http.routing import create_service_router

router = create_service_router("policy", "Pauses")

_MAX_PAUSES = 1000
"""Bounds the cost of an evaluation, which checks every active pause of the tenant."""
_COUNT_ACTIVE = "SELECT count(*) FROM pauses WHERE tenant = $1 AND state = 'paused'"
_DELETE_PAUSE = "DELETE FROM pauses WHERE tenant = $1 AND name = $2 RETURNING *"


def _select_pauses(caller: Caller) -> SelectOfScalar[PauseRow]:
    """Select the pauses created through the API, excluding campaign pauses and discarded pauses."""
    return select(PauseRow).where(PauseRow.tenant == caller.tenant, col(PauseRow.name).not_like("%/%"))


def _build_response(row: PauseRow) -> SavedPause:
    return SavedPause.from_stored({**row.body, "key": row.name, "created_at": row.created_at})


@router.put("/pauses/{key}")
async def put_pause(
    caller: ManageCaller,
    key: Key,
    body: Annotated[Pause, ignore_read_only_fields(Pause, SavedPause)],
    preconditions: Preconditions,
) -> SavedPause:
    """Hold the matching messages. A message that is already approved can be sent for 10 more seconds."""
    tenant, scope = caller.tenant, body.model_dump(exclude_none=True)
    async with caller.runtime.transaction() as tx:
        await tx.acquire_locks(f"pauses/{tenant}")
        previous = await tx.fetchrow(_DELETE_PAUSE, tenant, key)
        before = previous["body"] if previous else None
        preconditions.check(before, scope)
        record_change(tx, caller, f"pauses/{key}", before, scope)
        if await tx.fetchval(_COUNT_ACTIVE, tenant) >= _MAX_PAUSES:
            raise build_field_error("key", f"a tenant has at most {_MAX_PAUSES} pauses; delete one first")
        created_at = previous["created_at"] if previous else tx.now
        row = PauseRow(
            tenant=tenant,
            name=key,
            body=scope,
            state="paused",
            version=ids.get_current_timestamp(),
            created_at=created_at,
        )
        await tx.upsert(row)
        if previous and previous["body"] != scope:
            await pauses.end_pause(tx, PauseRow(**previous))
    return _build_response(row)


@router.post("/pauses")
async def add_pause(caller: ManageCaller, body: Pause, etag: Etag) -> SavedPause:
    """Create a pause with a generated key."""
    return await put_pause(caller, ids.generate_id(), body, WriteConditions(etag))


@router.get("/pauses/{key}")
async def get_pause(caller: ReadCaller, key: Key, etag: Etag) -> SavedPause:
    if not (row := await caller.runtime.db.fetch_first(_select_pauses(caller).where(PauseRow.name == key))):
        raise build_not_found_error("pause", key)
    etag.set(row.body)
    return _build_response(row)


@router.get("/pauses")
async def list_pauses(caller: ReadCaller, pagination: Pagination) -> Page[SavedPause]:
    return await pagination.fetch_page(
        caller.runtime.db, _select_pauses(caller), PauseRow.name, _build_response
    )


async def _remove_pause(
    caller: Caller,
    key: str,
    preconditions: WriteConditions,
    action: Literal["resume", "discard"],
    rate: str | None = None,
) -> None:
    async with caller.runtime.transaction(wait_for_publish=True) as tx:
        if not (row := await tx.fetchrow(_DELETE_PAUSE, caller.tenant, key)):
            raise build_not_found_error("pause", key)
        preconditions.check(row["body"], None)
        record_change(tx, caller, f"pauses/{key}", row["body"], None, action=action)
        await pauses.end_pause(
            tx,
            PauseRow(**row),
            rate=parse_rate_per_second(rate) if rate else None,
            discard=action == "discard",
        )


@router.delete("/pauses/{key}", status_code=204)
async def delete_pause(caller: ManageCaller, key: Key, preconditions: Preconditions) -> None:
    """Delete the pause and release its held messages immediately."""
    await _remove_pause(caller, key, preconditions, "resume")


@router.post("/pauses/{key}/resume", status_code=204)
async def resume_pause(
    caller: ManageCaller, key: Key, preconditions: Preconditions, body: Resume | None = None
) -> None:
    await _remove_pause(caller, key, preconditions, "resume", body.rate if body else None)


@router.post("/pauses/{key}/discard", status_code=204)
async def discard_pause(caller: ManageCaller, key: Key, preconditions: Preconditions) -> None:
    """Delete the pause and cancel every pending message that it matches."""
    await _remove_pause(caller, key, preconditions, "discard")
