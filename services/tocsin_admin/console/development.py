"""Console pages for the sandbox and the test clock."""

from datetime import UTC, datetime

from fastapi import Response

from tocsin.models.base import parse_duration, parse_timestamp
from tocsin_admin.api_client import build_path
from tocsin_admin.console.confirmations import needs_confirmation, render_clock_confirmation
from tocsin_admin.console.request_context import ConsoleRequest
from tocsin_admin.routes.clock import get_clock_disabled_reason
from tocsin_admin.web import html
from tocsin_admin.web.routing import create_page_router
from tocsin_runtime.http.problems import HttpProblemError, build_field_error

router = create_page_router("/console")


@router.get("/sandbox")
async def render_sandbox(console: ConsoleRequest, id: str = "") -> Response:
    page = await console.api.get(
        "/sandbox", **console.get_query_params("recipient", "channel"), **console.pagination
    )
    selected = await console.api.get(build_path("sandbox", id)) if id else next(iter(page["items"]), None)
    return await console.render_page("sandbox.html", page=page, selected=selected)


@router.get("/sandbox/{id}/mail")
async def render_sandbox_email(console: ConsoleRequest, id: str) -> Response:
    return html.render_email((await console.api.get(build_path("sandbox", id)))["content"].get("html") or "")


@router.get("/clock")
async def render_clock(console: ConsoleRequest) -> Response:
    await console.admin_api.get("/clock")
    if reason := get_clock_disabled_reason(console.runtime):
        raise HttpProblemError(403, reason)
    return await console.render_page("clock.html")


async def _parse_requested_time(console: ConsoleRequest) -> datetime:
    if console.form.get_text("reset"):
        return datetime.now(UTC)
    duration = console.form.get_text("by")
    try:
        if duration:
            return console.runtime.clock.now() + parse_duration(duration)
        return parse_timestamp(await console.parse_local_time("now", console.form.get_text("now")))
    except ValueError as error:
        raise build_field_error("by" if duration else "now", str(error)) from None


@router.post("/clock")
async def set_clock(console: ConsoleRequest) -> Response:
    api, target = console.admin_api, await _parse_requested_time(console)
    if needs_confirmation(console) and (confirmation := await render_clock_confirmation(console, target)):
        return confirmation
    await api.request("PUT", "/clock", {"now": target.isoformat()})
    return console.redirect_with_notice(
        "The clock is set, and due messages are released.", html.build_url("clock")
    )
