"""Routes for audiences and their members."""

from sqlmodel import col, select

from tocsin.models.audiences import Audience, Member, Members
from tocsin.models.base import Key, Page
from tocsin_ingestion.audiences import store
from tocsin_ingestion.tables import AudienceRow, MemberRow
from tocsin_runtime.http.auth import ReadProfilesCaller, WriteProfilesCaller
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.problems import build_not_found_error
from tocsin_runtime.http.routing import create_service_router

router = create_service_router("ingestion", "Audiences")


@router.post("/audiences/{key}/members")
async def add_members(caller: WriteProfilesCaller, key: Key, body: Members) -> Audience:
    """Add recipients by id, creating the audience if it is new."""
    async with caller.runtime.transaction() as tx:
        return await store.add_members(tx, caller.tenant, key, body.recipients)


@router.delete("/audiences/{key}/members")
async def remove_members(caller: WriteProfilesCaller, key: Key, body: Members) -> Audience:
    async with caller.runtime.transaction() as tx:
        return await store.remove_members(tx, caller.tenant, key, body.recipients)


@router.get("/audiences/{key}/members")
async def list_members(caller: ReadProfilesCaller, key: Key, paging: Pagination) -> Page[Member]:
    await get_audience(caller, key)
    members = select(MemberRow).where(MemberRow.tenant == caller.tenant, MemberRow.audience == key)
    return await paging.fetch_page(
        caller.runtime.db, members, MemberRow.recipient, lambda row: Member(id=row.recipient)
    )


def _build_response(row: AudienceRow) -> Audience:
    return Audience(key=row.name, size=row.size)


@router.get("/audiences/{key}")
async def get_audience(caller: ReadProfilesCaller, key: Key) -> Audience:
    query = select(AudienceRow).where(AudienceRow.tenant == caller.tenant, AudienceRow.name == key)
    if row := await caller.runtime.db.fetch_first(query):
        return _build_response(row)
    raise build_not_found_error("audience", key)


@router.get("/audiences")
async def list_audiences(
    caller: ReadProfilesCaller, paging: Pagination, recipient: str | None = None
) -> Page[Audience]:
    """List all audiences, or only those that contain `recipient`."""
    audiences = select(AudienceRow).where(AudienceRow.tenant == caller.tenant)
    if recipient is not None:
        memberships = select(MemberRow.audience).where(
            MemberRow.tenant == caller.tenant, MemberRow.recipient == recipient
        )
        audiences = audiences.where(col(AudienceRow.name).in_(memberships))
    return await paging.fetch_page(caller.runtime.db, audiences, AudienceRow.name, _build_response)


@router.delete("/audiences/{key}", status_code=204)
async def delete_audience(caller: WriteProfilesCaller, key: Key) -> None:
    async with caller.runtime.transaction() as tx:
        await store.delete_audience(tx, caller.tenant, key)
