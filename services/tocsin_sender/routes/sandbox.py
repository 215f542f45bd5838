"""Routes that return the messages stored by the development sandbox."""

from datetime import datetime
from functools import partial

from sqlmodel import col, select, tuple_
from sqlmodel.sql.expression import SelectOfScalar

from tocsin.models.base import Channel, Id, Page, parse_timestamp
from tocsin.models.providers import SandboxItem
from tocsin_runtime.http.auth import Caller, ReadCaller
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.problems import HttpProblemError, build_field_error, build_not_found_error
from tocsin_runtime.http.routing import create_service_router
from tocsin_runtime.security.link_redaction import redact_link_tokens
from tocsin_sender.tables import SandboxRow

router = create_service_router("sender", "Sandbox")


def _select_items(caller: Caller) -> SelectOfScalar[SandboxRow]:
    if not caller.runtime.settings.development:
        raise HttpProblemError(404, "the sandbox exists only with TOCSIN_ENV=development")
    return select(SandboxRow).where(SandboxRow.tenant == caller.tenant)


def _parse_cursor(cursor: str) -> tuple[datetime, str]:
    created_at, _, id = cursor.partition("/")
    try:
        return parse_timestamp(created_at), id
    except ValueError:
        raise build_field_error(
            "cursor", "not a cursor; pass the `next` value of the previous page"
        ) from None


def _serialize_item(caller: Caller, row: SandboxRow) -> SandboxItem:
    return redact_link_tokens(caller.credential, SandboxItem.from_stored_json(row.item))


@router.get("/sandbox/{message_id}")
async def get_sandbox_item(caller: ReadCaller, message_id: Id) -> SandboxItem:
    """Return a message that the sandbox accepted. Available only in development."""
    if row := await caller.runtime.db.fetch_first(_select_items(caller).where(SandboxRow.id == message_id)):
        return _serialize_item(caller, row)
    raise build_not_found_error("message in the sandbox", message_id)


@router.get("/sandbox")
async def list_sandbox(
    caller: ReadCaller, pagination: Pagination, recipient: Id | None = None, channel: Channel | None = None
) -> Page[SandboxItem]:
    """List the messages that the sandbox accepted, latest arrival first. Available only in development."""
    statement = _select_items(caller)
    if recipient:
        statement = statement.where(SandboxRow.recipient == recipient)
    if channel:
        statement = statement.where(SandboxRow.channel == channel)
    # An id has the time of the trigger, which is long before the arrival of a digest or a held message.
    arrival = col(SandboxRow.created_at), col(SandboxRow.id)
    if pagination.after:
        statement = statement.where(tuple_(*arrival) < _parse_cursor(pagination.after))
    rows = await caller.runtime.db.fetch_all(
        statement.order_by(*(column.desc() for column in arrival)).limit(pagination.limit + 1)
    )
    return pagination.build_page(
        rows, lambda row: f"{row.created_at.isoformat()}/{row.id}", partial(_serialize_item, caller)
    )
