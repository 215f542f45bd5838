"""Console pages for segments."""

from fastapi import Response

from tocsin_admin.api_client import build_path
from tocsin_admin.console.editors.campaign import SegmentEditor
from tocsin_admin.console.request_context import ConsoleRequest
from tocsin_admin.web.routing import create_page_router

router = create_page_router("/console/segments")
SegmentEditor.add_routes(router)


@router.get("")
async def render_segments(console: ConsoleRequest) -> Response:
    """The list has no sizes, because counting a segment reads every profile."""
    return await console.render_page(
        "segments.html", page=await console.api.get("/segments", **console.pagination)
    )


@router.get("/{key}")
async def render_segment(console: ConsoleRequest, key: str) -> Response:
    return await console.render_page(
        "segment.html", segment=await console.api.get(build_path("segments", key))
    )
