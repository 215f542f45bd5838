"""The console's audit log."""

from fastapi import Response

from tocsin.models.audit import AuditLogEntry
from tocsin_admin.console.actors import fetch_actor_labels
from tocsin_admin.console.request_context import ConsoleRequest
from tocsin_admin.web.routing import create_page_router
from tocsin_runtime.audit.export import stream_audit_csv

router = create_page_router("/console/audit")


async def _parse_filters(console: ConsoleRequest) -> dict[str, str]:
    filters = console.get_query_params("resource", "actor")
    if "@" in filters.get("actor", "") and ":" not in filters["actor"]:
        filters["actor"] = f"member:{filters['actor'].lower()}"
    for name, text in console.get_query_params("since", "until").items():
        filters[name] = await console.parse_local_time(name, text)
    return filters


@router.get("")
async def render_audit_log(console: ConsoleRequest) -> Response:
    page = None
    with console.capture_errors():
        page = await console.api.get("/audit", **await _parse_filters(console), **console.pagination)
    actors = {entry["actor"] for entry in page["items"]} if page else set()
    return await console.render_page(
        "audit.html",
        page=page,
        filters=console.get_query_params("resource", "actor", "since", "until"),
        actor_labels=await fetch_actor_labels(console, actors),
    )


@router.get("/export")
async def download_audit_log(console: ConsoleRequest) -> Response:
    items = console.api.iter_items("/audit", 200, **await _parse_filters(console))
    return await stream_audit_csv(AuditLogEntry.from_stored(item) async for item in items)
