"""Console pages for suppressed addresses."""

from fastapi import Response

from tocsin_admin.api_client import build_path
from tocsin_admin.console.request_context import ConsoleRequest
from tocsin_admin.web.html import build_url
from tocsin_admin.web.routing import create_page_router

router = create_page_router("/console/suppressions")


@router.get("")
async def render_suppressions(console: ConsoleRequest) -> Response:
    page = None
    with console.capture_errors():
        page = await console.api.get(
            "/suppressions", **console.get_query_params("address"), **console.pagination
        )
    return await console.render_page("suppressions.html", page=page)


@router.post("")
async def create_suppression(console: ConsoleRequest) -> Response:
    with console.capture_errors():
        await console.api.request(
            "POST", "/suppressions", console.form.get_filled_fields("channel", "address")
        )
        return console.redirect_with_notice("The address is suppressed.", build_url("suppressions"))
    return await render_suppressions(console)


@router.post("/{id}/lift")
async def delete_suppression(console: ConsoleRequest, id: str) -> Response:
    path = build_path("suppressions", id)
    if not await console.api.find(path):
        return console.redirect_with_notice("That suppression had already been lifted.", console.page_url)
    await console.api.request("DELETE", path)
    return console.redirect_with_notice("The suppression is lifted.", console.page_url)
