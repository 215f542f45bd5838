"""The console's overview page: volume, outcomes, backlog and provider health."""

import asyncio

from fastapi import Response
from fastapi.responses import RedirectResponse

from tocsin_admin.console.monitoring.chart import CHART_RANGES, build_chart
from tocsin_admin.console.request_context import ConsoleRequest
from tocsin_admin.console.sending.providers import load_providers_with_health
from tocsin_admin.web.routing import create_page_router

router = create_page_router("/console")


@router.get("")
async def render_overview(console: ConsoleRequest, span: str = "24h") -> Response:
    api, span = console.api, span if span in CHART_RANGES else "24h"
    starts = CHART_RANGES[span].compute_bar_starts(console.runtime.clock.now(), await console.get_time_zone())
    since = starts[0].isoformat()
    recent, all_time, failures, providers, pauses = await asyncio.gather(
        api.get("/stats", since=since, bucket=CHART_RANGES[span].bucket),
        api.get("/stats"),
        api.get("/failures/count"),
        load_providers_with_health(api),
        api.list_items("/pauses"),
    )
    return await console.render_page(
        "overview.html",
        span=span,
        spans=[(name, chart_range.label) for name, chart_range in CHART_RANGES.items()],
        since=since,
        recent=recent,
        all_time=all_time,
        failures=failures["count"],
        providers=providers,
        pauses=pauses,
        chart=build_chart(CHART_RANGES[span], starts, recent["buckets"]),
    )


@router.get("/")
async def redirect_trailing_slash() -> Response:
    return RedirectResponse("/console", 303)
