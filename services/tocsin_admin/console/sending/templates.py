"""Console pages for templates."""

from fastapi import Response

from tocsin.models.base import Key
from tocsin_admin.console.editors.template import TemplateEditor
from tocsin_admin.console.editors.versions import add_version_routes
from tocsin_admin.console.request_context import ConsoleRequest
from tocsin_admin.web.routing import create_page_router

router = create_page_router("/console/templates")
TemplateEditor.add_routes(router)
add_version_routes(router, TemplateEditor)


@router.get("")
async def render_templates(console: ConsoleRequest) -> Response:
    page = await console.api.get("/templates", **console.pagination)
    return await console.render_page(
        "templates.html", page=page, built_in=await console.api.list_items("/templates", built_in=True)
    )


@router.get("/{key}")
async def render_template(console: ConsoleRequest, key: Key) -> Response:
    """A template's page is its editor."""
    return await TemplateEditor(console, key).handle_request()
