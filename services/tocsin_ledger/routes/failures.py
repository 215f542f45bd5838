"""Routes for the failure queue.

The admin key has access to the dead letters and losses of all tenants, and to internal ones.
"""

import time
from datetime import datetime
from typing import Annotated, Any

from fastapi import Depends
from sqlmodel import select

from tocsin.models.base import Page, parse_timestamp
from tocsin.models.messages import (
    Action,
    AuditEntry,
    FailedMessages,
    Failure,
    FailureCount,
    FailureFilter,
    Resolved,
)
from tocsin_events import ids
from tocsin_events.losses import RecordsLost
from tocsin_events.outcomes import is_presumed_failure
from tocsin_ledger.failure_queue.loss_scan import fail_lost_messages
from tocsin_ledger.failure_queue.store import NOT_INTERNAL_LOSS, apply_failure_action
from tocsin_ledger.query.sql_filters import SqlParameters, join_conditions
from tocsin_ledger.routes.filters import from_query
from tocsin_ledger.routes.messages import find_message
from tocsin_ledger.tables import TIME_INDEX_PREDICATE, AuditRow
from tocsin_runtime.failures.dead_letter_rows import TOPIC_PREFIX
from tocsin_runtime.http.auth import AdminCaller, BearerAccessRule, Caller, SupportCaller
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.problems import HttpProblemError, build_field_error, build_not_found_error
from tocsin_runtime.http.routing import create_service_router

router = create_service_router("ledger", "failures")

QueueReadCaller = Annotated[Caller, Depends(BearerAccessRule("read", admin=True))]
QueueResolveCaller = Annotated[Caller, Depends(BearerAccessRule("support", admin=True))]
FailureFilterQuery = Annotated[FailureFilter, from_query(FailureFilter)]

_BATCH_SIZE = 1000
_TIME_LIMIT_SECONDS = 15
_NEWEST_FIRST = "ORDER BY at DESC, id DESC"


def _build_visibility_condition(params: SqlParameters, caller: Caller) -> str:
    return f"tenant = {params(caller.tenant)}" if caller.tenant else "kind <> 'message'"


def _build_filter_condition(
    params: SqlParameters, caller: Caller, filters: FailureFilter, after: tuple[datetime, str] | None
) -> str:
    conditions = [
        _build_visibility_condition(params, caller),
        TIME_INDEX_PREDICATE,
        *params.build_equality_conditions(
            filters, "kind", "service", "recipient", "workspace", "workflow", "channel"
        ),
    ]
    if filters.trigger_id:
        conditions.append("id >= {} AND id < {}".format(*map(params, ids.get_id_range(filters.trigger_id))))
    if filters.internal is not None:
        conditions.append("tenant = ''" if filters.internal else "tenant <> ''")
    if filters.retryable is not None:
        conditions.append("service IS NOT NULL" if filters.retryable else "service IS NULL")
    if filters.error:
        conditions.append(f'strpos(lower(error COLLATE "default"), lower({params(filters.error)})) > 0')
    if filters.since:
        conditions.append(f"at >= {params(filters.since)}")
    if filters.until:
        conditions.append(f"at < {params(filters.until)}")
    if after:
        conditions.append("(at, id) < ({}, {})".format(*map(params, after)))
    return join_conditions(*conditions)


def _parse_cursor(cursor: str) -> tuple[datetime, str]:
    at, _, id = cursor.partition("/")
    try:
        return parse_timestamp(at), id
    except ValueError:
        raise build_field_error(
            "cursor", "not a cursor; pass the `next` value of the previous page"
        ) from None


def _build_failure(row: Any) -> Failure:
    loss = RecordsLost.from_stored(row["loss"]) if row["loss"] else None
    bounds = loss.to_dict("last_offset", "earliest_time", "latest_time") if loss else {}
    is_row = (row["topic"] or "").startswith(TOPIC_PREFIX)
    origin = {"topic": None, "table": row["topic"].removeprefix(TOPIC_PREFIX)} if is_row else {}
    return Failure.from_stored({**row, **bounds, **origin})


@router.get("/failures")
async def list_failures(
    caller: QueueReadCaller, filters: FailureFilterQuery, pagination: Pagination
) -> Page[Failure]:
    """List failures, newest first. `since` and `until` filter by the time of the failure."""
    params = SqlParameters()
    where = _build_filter_condition(
        params, caller, filters, _parse_cursor(pagination.after) if pagination.after else None
    )
    query = f"SELECT * FROM failures WHERE {where} {_NEWEST_FIRST} LIMIT {params(pagination.limit + 1)}"
    rows = await caller.runtime.db.fetch(query, *params)
    return pagination.build_page(rows, lambda row: f"{row['at'].isoformat()}/{row['id']}", _build_failure)


@router.get("/failures/count")
async def count_failures(caller: QueueReadCaller, filters: FailureFilterQuery) -> FailureCount:
    params = SqlParameters()
    query = f"SELECT count(*) FROM failures WHERE {_build_filter_condition(params, caller, filters, None)}"
    return FailureCount(count=await caller.runtime.db.fetchval(query, *params))


@router.get("/failures/audit")
async def list_audit(caller: QueueReadCaller, pagination: Pagination) -> Page[AuditEntry]:
    """List the actions taken on failures, newest first."""
    is_visible = (
        AuditRow.tenant == caller.tenant if caller.tenant else AuditRow.key_id == caller.credential.id
    )

    def to_response(row: AuditRow) -> AuditEntry:
        return AuditEntry(**row.model_dump(include=set(AuditEntry.model_fields)))

    return await pagination.fetch_page(
        caller.runtime.db, select(AuditRow).where(is_visible), AuditRow.id, to_response, newest_first=True
    )


async def _find_row(caller: Caller, id: str) -> Any:
    params = SqlParameters([id])
    if row := await caller.runtime.db.fetchrow(
        f"SELECT * FROM failures WHERE id = $1 AND {_build_visibility_condition(params, caller)}", *params
    ):
        return row
    raise build_not_found_error("failure", id)


@router.get("/failures/{id}")
async def get_failure(caller: QueueReadCaller, id: str) -> Failure:
    return _build_failure(await _find_row(caller, id))


async def _apply_action_to_batch(
    caller: Caller, action: Action, where: str, params: SqlParameters
) -> list[Any]:
    if action == "discard":
        caller.require_scope("manage", "discarding a failure")
    is_applicable = "service IS NOT NULL" if action == "retry" else "TRUE"
    async with caller.runtime.transaction(wait_for_publish=True) as tx:
        where = f"{where} AND {is_applicable} {_NEWEST_FIRST} LIMIT {_BATCH_SIZE}"
        return await apply_failure_action(tx, action, caller.credential, where, *params)


@router.post("/failures/{action}", status_code=202)
async def resolve_failures(caller: QueueResolveCaller, action: Action, body: FailureFilter) -> Resolved:
    """Retry or discard all failures that match the filter; `{}` matches all.

    A message that fails again during the request stays in the queue.
    """
    deadline, count, after = time.monotonic() + _TIME_LIMIT_SECONDS, 0, None
    while True:
        params = SqlParameters()
        where = join_conditions(_build_filter_condition(params, caller, body, after), NOT_INTERNAL_LOSS)
        failures = await _apply_action_to_batch(caller, action, where, params)
        count += len(failures)
        if len(failures) < _BATCH_SIZE or time.monotonic() > deadline:
            return Resolved(count=count, more=len(failures) == _BATCH_SIZE)
        after = min((row["at"], row["id"]) for row in failures)


@router.post("/failures/{id}/fail-messages", status_code=202)
async def fail_messages(caller: AdminCaller, id: str) -> FailedMessages:
    """Fail the pending messages, in all tenants, that a loss on an internal topic can affect."""
    row = await _find_row(caller, id)
    if row["kind"] != "loss":
        raise HttpProblemError(
            409, f"failure {id} has the kind {row['kind']}; this action needs the kind loss"
        )
    if row["tenant"]:
        raise HttpProblemError(
            409, "these records were lost from a source, before any message existed; discard it"
        )
    loss = RecordsLost.from_stored(row["loss"])
    return await fail_lost_messages(caller.runtime, loss, caller.credential, _TIME_LIMIT_SECONDS)


@router.post("/failures/{id}/{action}", status_code=202)
async def resolve_failure(caller: QueueResolveCaller, id: str, action: Action) -> Resolved:
    """Retry or discard one failure.

    A retry is evaluated by policy again and gets one more attempt. A discard deletes the payload, and
    needs the scope `manage`.
    """
    params = SqlParameters([id])
    if await _apply_action_to_batch(
        caller, action, f"id = $1 AND {_build_visibility_condition(params, caller)}", params
    ):
        return Resolved(count=1)
    failure = await get_failure(caller, id)
    if failure.service or action == "discard":
        raise HttpProblemError(409, f"another request is retrying or discarding failure {id}")
    if failure.kind == "loss":
        instruction = "discard it" if failure.tenant else f"call POST /v1/failures/{id}/fail-messages"
        raise HttpProblemError(409, f"deleted records cannot be retried; {instruction}")
    if is_presumed_failure("failed", failure.error):
        raise HttpProblemError(
            409, f"message {id} cannot be retried because its records were lost; it may have been sent"
        )
    raise HttpProblemError(409, f"failure {id} has no stored payload to retry; discard it and trigger again")


@router.post("/messages/{id}/retry", status_code=202)
async def retry_message(caller: SupportCaller, id: str) -> Resolved:
    """Retry a message that is in the failure queue."""
    status = (await find_message(caller, id)).status
    if status != "failed":
        raise HttpProblemError(409, f"message {id} is {status}; only a failed message can be retried")
    try:
        return await resolve_failure(caller, id, "retry")
    except HttpProblemError as error:
        if error.status_code == 404:
            raise HttpProblemError(409, f"message {id} was already retried or discarded") from None
        raise
