"""Console pages for the failure queue."""

from datetime import datetime, timedelta
from typing import Literal

from fastapi import Response

from tocsin.models.base import Json
from tocsin_admin.api_client import build_path
from tocsin_admin.console.request_context import PAGE_SIZE, ConsoleRequest
from tocsin_admin.web.html import build_url
from tocsin_admin.web.routing import create_page_router
from tocsin_runtime.http.problems import HttpProblemError

router = create_page_router("/console/failures")

Action = Literal["retry", "discard"]
_FILTERS = ("error", "workflow", "channel", "recipient", "kind")
_RESULT_TEXTS = {"retry": "queued for retry", "discard": "discarded"}


@router.get("")
async def render_failures(console: ConsoleRequest) -> Response:
    api, filters = console.api, console.get_query_params(*_FILTERS)
    context: Json = {"page": None, "filters": filters, "until": None}

    async def count_failures(**extra_filters: object) -> object:
        return (await api.get("/failures/count", until=context["until"], **filters | extra_filters))["count"]

    with console.capture_errors():
        page = await api.get("/failures", **filters, **console.pagination)
        # The "Retry all" and "Discard all" forms post `until`, so that they exclude later failures. It is not
        # the current time, because the test clock can be set back.
        for newest in (await api.get("/failures", **filters, limit=1))["items"]:
            context["until"] = (datetime.fromisoformat(newest["at"]) + timedelta(microseconds=1)).isoformat()
        context["page"] = page | {"count": await count_failures()}
        context["retryable_count"] = await count_failures(retryable=True)
        if filters.get("kind", "record") == "record":
            context["record_count"] = await count_failures(kind="record")
    if console.is_admin:
        internal = await console.admin_api.get("/failures", internal=True, limit=PAGE_SIZE)
        context["internal_failures"] = internal["items"]
    return await console.render_page("failures.html", **context)


@router.post("/{action}")
async def resolve_matching_failures(console: ConsoleRequest, action: Action) -> Response:
    """Retry or discard the matching failures, except those that occurred after the page was rendered."""
    filters = console.get_query_params(*_FILTERS)
    result = await console.api.request(
        "POST", build_path("failures", action), filters | console.form.get_filled_fields("until")
    )
    suffix = " More failures match; repeat the action to continue." if result["more"] else ""
    return console.redirect_with_notice(
        f"{result['count']:,} {_RESULT_TEXTS[action]}.{suffix}", build_url("failures", **filters)
    )


@router.post("/{id}/fail-messages")
async def fail_messages(console: ConsoleRequest, id: str) -> Response:
    result = await console.admin_api.request("POST", build_path("failures", id, "fail-messages"))
    notice = f"{result['count']:,} failed."
    if result["deferred_count"]:
        notice += f" {result['deferred_count']:,} still held will fail only if not released on time."
    if result["more"]:
        notice += " The scan is not finished; repeat the action to continue it."
    return console.redirect_with_notice(notice, build_url("failures"))


@router.post("/{id}/{action}")
async def resolve_failure(console: ConsoleRequest, id: str, action: Action) -> Response:
    api = console.admin_api if console.form.get_text("internal") else console.api
    notice = f"The failure was {_RESULT_TEXTS[action]}."
    try:
        await api.request("POST", build_path("failures", id, action))
    except HttpProblemError as error:
        if error.status_code != 404:
            raise
        notice = "That failure had already left the queue, so nothing was changed."
    return_url = (
        build_url("messages", id)
        if console.form.get_text("return_to_message")
        else build_url("failures", **console.get_query_params(*_FILTERS))
    )
    return console.redirect_with_notice(notice, return_url)
