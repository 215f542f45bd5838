"""The OpenAPI document and its Swagger UI page."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from fastapi import Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.openapi.utils import get_openapi
from starlette.routing import BaseRoute, Mount
from starlette.routing import Route as PlainRoute
from starlette.staticfiles import StaticFiles

from tocsin.models.base import Problem
from tocsin_runtime.http.auth import AccessRule
from tocsin_runtime.http.openapi.simplification import simplify_document
from tocsin_runtime.http.problems import PROBLEM_MEDIA_TYPE
from tocsin_runtime.http.routing import ServiceRoute

_DESCRIPTION = """\
Send a key as `Authorization: Bearer ...`. Timestamps are RFC 3339, and durations are written `30s`, `10m`, \
`2h` or `7d`. Lists take `limit` and `cursor`. Errors are RFC 9457 problems, whose `errors` name each \
invalid field."""
_STREAM_EVENT_SCHEMA = {
    "description": "Each event of the stream.",
    "type": "object",
    "properties": {name: {"type": "string"} for name in ("id", "event", "data")},
}
# The user enters an API key on this page, so it may connect only to its own origin.
_CONTENT_SECURITY_POLICY = (
    "default-src 'self'; script-src 'self' 'unsafe-inline'; style-src 'self' 'unsafe-inline'; "
    "img-src 'self' data:; frame-ancestors 'none'"
)


def _format_access_rule(access: AccessRule) -> str:
    keys = [
        access.scopes
        and f"a tenant's key with the scope {' or '.join(f'`{s}`' for s in sorted(access.scopes))}",
        access.admin and "the admin key",
        access.recipient and "the recipient's token",
    ]
    return f"Needs {', or '.join(key for key in keys if isinstance(key, str)) or 'no key'}."


def build_openapi_document(routes: Sequence[ServiceRoute]) -> dict[str, Any]:
    api = get_openapi(title="Tocsin", version=version("tocsin"), description=_DESCRIPTION, routes=routes)
    components = api["components"]
    components["schemas"].setdefault("Problem", Problem.model_json_schema())
    content = {PROBLEM_MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    components["responses"] = {"Problem": {"description": "An error", "content": content}}
    for route in routes:
        for method in route.methods or () if route.include_in_schema else ():
            operation = api["paths"][route.path_format][method.lower()]
            operation["description"] = (
                f"{operation.get('description', '')}\n\n{_format_access_rule(route.access)}".strip()
            )
            if stream := operation["responses"].get("200", {}).get("content", {}).get("text/event-stream"):
                stream["schema"] = _STREAM_EVENT_SCHEMA
            for status in ("4XX", "503"):
                operation["responses"][status] = {"$ref": "#/components/responses/Problem"}
    simplify_document(api)
    return api


async def _serve_swagger_page(_: Request) -> Response:
    page = get_swagger_ui_html(
        openapi_url="/openapi.json",
        title="Tocsin's API",
        swagger_js_url="/docs/swagger-ui-bundle.js",
        swagger_css_url="/docs/swagger-ui.css",
        swagger_favicon_url="/docs/favicon-32x32.png",
        swagger_ui_parameters={"validatorUrl": None, "docExpansion": "none", "filter": True},
    )
    page.headers["Content-Security-Policy"] = _CONTENT_SECURITY_POLICY
    return page


def build_swagger_routes() -> list[BaseRoute]:
    files = StaticFiles(packages=[("fastapi_swagger", "resources")])
    return [PlainRoute("/docs", _serve_swagger_page), Mount("/docs", files)]
