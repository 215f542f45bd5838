"""Routes that serve HTML. Their errors are rendered as pages, and their responses are not cached."""

import asyncio
from http import HTTPStatus
from typing import Any, Protocol, get_args
from urllib.parse import unquote

import structlog
from fastapi import APIRouter, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.routing import Match
from starlette.types import Message

from tocsin_admin.web import html
from tocsin_runtime.errors import group_field_errors
from tocsin_runtime.http.auth import AnonymousCaller
from tocsin_runtime.http.problems import HttpProblemError, build_validation_error
from tocsin_runtime.http.routing import RequestHandler, ServiceRoute

PAGE_CONTEXT = "page_context"

_ERROR_PAGE_TIMEOUT_SECONDS = 10
# The URL of a recipient page contains a token, so the Referer header must not be sent to other sites.
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class RedirectError(Exception):
    """Raised in a page route to return `response` instead of the page."""

    def __init__(self, response: Response) -> None:
        self.response = response


class PageContext(Protocol):
    """A page's dependency may store one as PAGE_CONTEXT in the request's scope."""

    async def render_error(self, error: HttpProblemError) -> Response:
        """Return the page for an error that the route raised."""

    async def finish_request(self, response: Response) -> None:
        """Called with the final response."""


class PageRoute(ServiceRoute):
    service = "admin"

    def get_route_handler(self) -> RequestHandler:
        handle = super().get_route_handler()

        async def handle_page_request(request: Request) -> Response:
            try:
                response = await handle(request)
            except RedirectError as redirect:
                response = redirect.response
            except Exception as error:
                response = await self._handle_error(request, self._convert_error(error))
            if context := request.scope.get(PAGE_CONTEXT):
                await context.finish_request(response)
            for name, value in _HEADERS.items():
                response.headers.setdefault(name, value)
            return response

        return handle_page_request

    def _convert_error(self, error: Exception) -> HttpProblemError:
        match error:
            case HttpProblemError():
                return error
            case HTTPException():
                return HttpProblemError(error.status_code, error.detail)
            case RequestValidationError():
                details = ({**detail, "loc": detail["loc"][1:]} for detail in error.errors())
                return build_validation_error(group_field_errors(details))
        structlog.get_logger(service=self.service).exception("page.failed", route=self.path)
        return HttpProblemError(500, "an internal error occurred; the server log has the cause")

    def render_error(self, request: Request, status: int, detail: str) -> Response:
        """Return an error page that needs no session and no database."""
        in_console = request.url.path.startswith("/console")
        context = {"title": HTTPStatus(status).phrase, "detail": detail, "in_console": in_console}
        return html.render_page("problem.html", context, status)

    async def _handle_error(self, request: Request, error: HttpProblemError) -> Response:
        context: PageContext | None = request.scope.get(PAGE_CONTEXT)
        if context:
            try:
                async with asyncio.timeout(_ERROR_PAGE_TIMEOUT_SECONDS):
                    return await context.render_error(error)
            except Exception as page_error:  # The page needs the database, which may have caused `error`.
                log = structlog.get_logger(service=self.service)
                log.warning("error_page.failed", route=self.path, error=type(page_error).__name__)
        return self.render_error(request, error.status_code, error.detail)


async def render_other_page(request: Request, url: str, scope_items: dict[str, Any]) -> Response | None:
    """Return the response to a GET request for `url` with the cookies of `request`, if a page matches."""
    path, _, query = url.partition("?")
    scope = {name: value for name, value in request.scope.items() if name != PAGE_CONTEXT} | scope_items
    scope |= {"method": "GET", "path": unquote(path), "raw_path": path.encode(), "path_params": {}}
    scope["query_string"] = query.encode()
    scope["headers"] = [header for header in scope["headers"] if not header[0].startswith(b"content-")]

    async def receive_empty_body() -> Message:
        return {"type": "http.request", "body": b""}

    for route in request.app.routes:
        if isinstance(route, PageRoute) and (match := route.matches(scope))[0] is Match.FULL:
            return await route.get_route_handler()(Request({**scope, **match[1]}, receive_empty_body))
    return None


def create_page_router(prefix: str, route_class: type[PageRoute] = PageRoute) -> APIRouter:
    """Return a router without API authentication. Each page checks its session or link token itself."""
    return APIRouter(
        prefix=prefix,
        route_class=route_class,
        include_in_schema=False,
        dependencies=get_args(AnonymousCaller)[1:],
    )
