"""The response to a console URL that no other route matches. This router must be registered last."""

from fastapi import Response
from fastapi.responses import RedirectResponse

from tocsin_admin.console.request_context import ConsoleRequest
from tocsin_admin.web.routing import create_page_router
from tocsin_runtime.http.problems import HttpProblemError

router = create_page_router("/console")


@router.api_route("/{path:path}", methods=["GET", "POST"])
async def reject_unknown_path(console: ConsoleRequest, path: str) -> Response:
    if console.request.method == "GET" and console.request.url.path.endswith("/"):
        return RedirectResponse(console.page_url.partition("?")[0].rstrip("/"), 303)
    raise HttpProblemError(404, f"there is no page at /console/{path}")
