"""Routes for a recipient's inbox. They accept the recipient's token or the tenant's API key."""

import re
from dataclasses import replace
from typing import Annotated

from fastapi import Depends, Header, Query, Request
from sse_starlette import EventSourceResponse

from tocsin.models.base import Id, Key
from tocsin.models.inbox import InboxCounts, InboxItem, InboxPage
from tocsin_inbox.items import commands
from tocsin_inbox.items.commands import ItemMark
from tocsin_inbox.items.queries import MAX_POSITION, InboxQuery, ItemFilter, to_inbox_item
from tocsin_inbox.items.stream import stream_events
from tocsin_runtime.http.auth import Caller, ManageOrRecipientCaller, ReadOrRecipientCaller
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.problems import HttpProblemError, build_field_error, build_not_found_error
from tocsin_runtime.http.routing import create_service_router
from tocsin_runtime.security.link_redaction import redact_link_tokens

router = create_service_router("inbox", "Inbox", "/v1/inbox/{recipient}")

_BATCH_SIZE = 1000


async def _authorize_inbox(
    request: Request,
    recipient: Id,
    workspace: Annotated[
        Id | None, Query(description="Only this workspace's items, and items without a workspace.")
    ] = None,
) -> InboxQuery:
    caller: Caller = request.scope["caller"]
    caller.authorize_recipient(recipient)
    token_workspace = caller.credential.workspace
    if token_workspace and workspace not in (None, token_workspace):
        raise HttpProblemError(403, "this token is for another workspace")
    return InboxQuery(caller.tenant, recipient, token_workspace or workspace)


AuthorizedInbox = Annotated[InboxQuery, Depends(_authorize_inbox)]


async def _filter_by_category(
    inbox: AuthorizedInbox,
    category: Annotated[
        Key | None, Query(description="Only this category's items. The counts still cover every category.")
    ] = None,
) -> InboxQuery:
    return replace(inbox, category=category)


FilteredInbox = Annotated[InboxQuery, Depends(_filter_by_category)]


def _parse_position(text: str, field: str, error_message: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", text):
        raise build_field_error(field, error_message)
    return int(text)


@router.get("")
async def list_inbox(
    caller: ReadOrRecipientCaller, inbox: FilteredInbox, pagination: Pagination, unread: bool = False
) -> InboxPage:
    """List inbox items, newest first."""
    db, error_message = caller.runtime.db, "not a cursor; pass the `next` value of the previous page"
    max_position = (
        _parse_position(pagination.after, "cursor", error_message) - 1 if pagination.after else MAX_POSITION
    )
    item_filter: ItemFilter = "read_at IS NULL" if unread else "true"
    rows, state = await inbox.fetch_page(db, pagination.limit + 1, max_position, item_filter)
    page = pagination.build_page(rows, lambda row: str(row["position"]), to_inbox_item)
    return InboxPage(
        items=[redact_link_tokens(caller.credential, item) for item in page.items],
        next=page.next,
        last_event_id=str(state.position),
        stream_key=inbox.stream_key,
        **dict(state.counts),
    )


@router.get("/counts")
async def count_inbox(caller: ReadOrRecipientCaller, inbox: AuthorizedInbox) -> InboxCounts:
    return (await inbox.fetch_state(caller.runtime.db)).counts


@router.get("/stream", response_class=EventSourceResponse)
async def stream_inbox(
    caller: ReadOrRecipientCaller, inbox: AuthorizedInbox, last_event_id: Annotated[str, Header()] = ""
) -> EventSourceResponse:
    """Stream server-sent events: `item` for each new or replaced item, and `counts` after every change."""
    if last_event_id:
        after = _parse_position(last_event_id, "Last-Event-ID", "send the `id` of the last event received")
    else:  # Read the position before sending the headers, so that the stream includes every later item.
        after = (await inbox.fetch_state(caller.runtime.db)).position
    return EventSourceResponse(
        stream_events(caller.runtime, caller.credential, inbox, after), send_timeout=30
    )


async def _mark_all(
    caller: Caller, inbox: InboxQuery, mark: ItemMark, item_filter: ItemFilter
) -> InboxCounts:
    """Apply `mark` to the items that match `item_filter`, except items that arrive during the request.

    Each batch is a separate transaction, so that a large inbox is not locked for long.
    """
    runtime = caller.runtime
    max_position = (await inbox.fetch_state(runtime.db)).position
    while rows := await inbox.list_items(
        runtime.db, _BATCH_SIZE, max_position=max_position, item_filter=item_filter
    ):
        async with runtime.transaction(wait_for_publish=True) as tx:
            await commands.mark_items(tx, inbox, [row["id"] for row in rows], mark)
        max_position = rows[-1]["position"] - 1
    return (await inbox.fetch_state(runtime.db)).counts


@router.post("/read-all", name="read_all")
async def mark_all_read(caller: ManageOrRecipientCaller, inbox: FilteredInbox) -> InboxCounts:
    return await _mark_all(caller, inbox, "read", "read_at IS NULL")


@router.post("/seen-all", name="see_all")
async def mark_all_seen(caller: ManageOrRecipientCaller, inbox: FilteredInbox) -> InboxCounts:
    """Mark all items as seen but not as read. Call it when the recipient opens the list."""
    return await _mark_all(caller, inbox, "seen", "seen_at IS NULL")


async def _mark_item(caller: Caller, inbox: InboxQuery, id: str, mark: ItemMark) -> InboxItem:
    async with caller.runtime.transaction(wait_for_publish=True) as tx:
        for row in await commands.mark_items(tx, inbox, [id], mark):
            return to_inbox_item(row)
        raise build_not_found_error("inbox item", id)


@router.post("/{id}/read", name="read_item")
async def mark_item_read(caller: ManageOrRecipientCaller, inbox: AuthorizedInbox, id: str) -> InboxItem:
    """Mark an item as read. With `stop_on_read`, this cancels the rest of its run.

    If a later message has replaced the item `id`, only the messages up to `id` are read.
    """
    return await _mark_item(caller, inbox, id, "read")


@router.post("/{id}/unread", name="unread_item")
async def mark_item_unread(caller: ManageOrRecipientCaller, inbox: AuthorizedInbox, id: str) -> InboxItem:
    return await _mark_item(caller, inbox, id, "unread")


@router.post("/{id}/seen", name="see_item")
async def mark_item_seen(caller: ManageOrRecipientCaller, inbox: AuthorizedInbox, id: str) -> InboxItem:
    return await _mark_item(caller, inbox, id, "seen")


@router.delete("/{id}", status_code=204)
async def delete_item(caller: ManageOrRecipientCaller, inbox: AuthorizedInbox, id: str) -> None:
    async with caller.runtime.transaction() as tx:
        if not await commands.delete_item(tx, inbox, id):
            raise build_not_found_error("inbox item", id)
