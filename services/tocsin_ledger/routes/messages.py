"""Routes for messages, runs and statistics."""

from typing import Annotated

from fastapi import Depends

from tocsin.models.base import Page
from tocsin.models.messages import (
    STATUS_GROUPS,
    Message,
    MessageDetail,
    MessageFilter,
    Run,
    RunFilter,
    Stats,
    StatsFilter,
)
from tocsin_events.outcomes import MessageRead
from tocsin_ledger.query import messages, runs
from tocsin_ledger.query.search import EntrySearch, load_entries, resolve_filters
from tocsin_ledger.query.stats import compute_stats
from tocsin_ledger.routes.filters import from_query
from tocsin_ledger.tables import LedgerEntry
from tocsin_ledger.write.engagement import record_engagements
from tocsin_ledger.write.fold import RUN_CHANNEL
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.http.auth import BearerAccessRule, Caller, ReadCaller
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.problems import build_not_found_error
from tocsin_runtime.http.routing import create_service_router
from tocsin_runtime.privacy.erasure import filter_erased
from tocsin_runtime.security.link_redaction import redact_link_tokens

router = create_service_router("ledger", "history")

ReadReportCaller = Annotated[Caller, Depends(BearerAccessRule("trigger", "manage"))]


async def find_message(caller: Caller, id: str, db: Queries | None = None) -> LedgerEntry:
    for entry in await load_entries(db or caller.runtime.db, caller.tenant, [id]):
        if entry.channel != RUN_CHANNEL:
            return entry
    raise build_not_found_error("message", id)


async def _load_details(caller: Caller, entries: list[LedgerEntry]) -> list[MessageDetail]:
    details = await messages.load_message_details(caller.runtime.db, entries)
    for detail in details:
        detail.content = detail.content and redact_link_tokens(caller.credential, detail.content)
    return details


@router.get("/messages")
async def list_messages(
    caller: ReadCaller,
    filters: Annotated[MessageFilter, from_query(MessageFilter)],
    pagination: Pagination,
    detail: bool = False,
) -> Page[Message | MessageDetail]:
    """List messages, newest first.

    `since` and `until` filter by the time at which the trigger was accepted. `detail` adds timelines.
    """
    db, tenant = caller.runtime.db, caller.tenant
    search = EntrySearch(db, tenant, await resolve_filters(caller.runtime, tenant, filters))
    id_page = pagination.build_page(
        await search.find_newest_ids(pagination.limit + 1, pagination.after), str, str
    )
    # An entry's status can change between the search and this query.
    entries = [
        entry
        for entry in await load_entries(db, tenant, id_page.items)
        if filters.status in (None, entry.status)
        and (not filters.status_group or entry.status in STATUS_GROUPS[filters.status_group])
    ]
    items = await _load_details(caller, entries) if detail else map(messages.build_message, entries)
    return Page(items=[*items], next=id_page.next)


@router.get("/messages/{id}")
async def get_message(caller: ReadCaller, id: str) -> MessageDetail:
    """Return a message with its timeline."""
    return (await _load_details(caller, [await find_message(caller, id)]))[0]


@router.post("/messages/{id}/read")
async def read_message(caller: ReadReportCaller, id: str) -> Message:
    """Mark a message as read. With `stop_on_read`, this cancels the rest of its run."""
    entry = await find_message(caller, id)
    async with caller.runtime.transaction(wait_for_publish=True) as tx:
        subject = {"tenant": entry.tenant, "recipient": entry.recipient, "message_id": id}
        read = MessageRead(**subject, workflow=entry.workflow, version=entry.version, at=tx.now)
        if await filter_erased(tx, [read]):
            await record_engagements(tx, [read])
            tx.emit(read)
    return messages.build_message(await find_message(caller, id))


@router.get("/runs")
async def list_runs(
    caller: ReadCaller, filters: Annotated[RunFilter, from_query(RunFilter)], pagination: Pagination
) -> Page[Run]:
    """List runs, newest first. With `status`, a page that is not the last can be shorter than `limit`."""
    return await runs.search_runs(caller.runtime.db, caller.tenant, filters, pagination)


@router.get("/runs/{id}")
async def get_run(caller: ReadCaller, id: str) -> Run:
    for run in await runs.load_runs(caller.runtime.db, caller.tenant, [id]):
        if run.id == id:
            return run
    raise build_not_found_error("run", id)


@router.get("/stats", response_model_exclude_unset=True)  # A group has only the `group_by` dimensions.
async def get_stats(caller: ReadCaller, filters: Annotated[StatsFilter, from_query(StatsFilter)]) -> Stats:
    """Count the messages that `/v1/messages` lists for the same filters."""
    db, tenant = caller.runtime.db, caller.tenant
    return await compute_stats(db, tenant, await resolve_filters(caller.runtime, tenant, filters))
