"""CORS for the routes that accept recipient tokens, so that a tenant's web pages can call them.

A preflight request has no token, so its tenant is unknown and every origin is allowed. The actual request is
rejected before it has any effect unless its origin is in the tenant's `origins`. Cookies are not used.
Requests with an API key get no CORS headers, because API keys must not be used in a browser.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from fastapi import Request, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tocsin_runtime.errors import is_transient_error
from tocsin_runtime.http.problems import HttpProblemError, build_problem_response, build_unavailable_error
from tocsin_runtime.http.routing import ServiceRoute
from tocsin_runtime.runtime import Runtime

_PREFLIGHT_HEADERS = {
    "Access-Control-Allow-Methods": "GET, POST, PUT, PATCH, DELETE",
    "Access-Control-Allow-Headers": "Authorization, Content-Type, If-Match, If-None-Match, Last-Event-ID",
    "Access-Control-Max-Age": "7200",
}


def _normalize_origin(url: str) -> str:
    """Return the origin of `url` as a browser sends it: in lowercase and without the default port."""
    origin = "/".join(url.lower().split("/")[:3])
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


class CorsMiddleware:
    def __init__(self, app: ASGIApp, routes: Iterable[Any], runtimes: Mapping[str, Runtime]) -> None:
        self._app = app
        self._routes = [
            route for route in routes if isinstance(route, ServiceRoute) and route.access.recipient
        ]
        self._runtimes = runtimes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        for name, value in scope["headers"]:
            if name == b"origin":
                return await self._handle_cors_request(Request(scope), value, receive, send)
        return await self._app(scope, receive, send)

    async def _handle_cors_request(
        self, request: Request, origin: bytes, receive: Receive, send: Send
    ) -> None:
        async def send_with_cors_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                cors_headers = [
                    (b"access-control-allow-origin", origin),
                    (b"access-control-expose-headers", b"ETag"),
                    (b"vary", b"Origin"),
                ]
                message = {**message, "headers": [*message["headers"], *cors_headers]}
            await send(message)

        responder = await self._select_responder(request)
        await (responder or self._app)(request.scope, receive, send_with_cors_headers if responder else send)

    async def _select_responder(self, request: Request) -> ASGIApp | None:
        """Return the ASGI app that responds with CORS headers, or None if `request` must get none."""
        preflight_method = (
            request.headers.get("access-control-request-method") if request.method == "OPTIONS" else None
        )
        method, path = preflight_method or request.method, request.scope["path"]
        route = next(
            (r for r in self._routes if method in (r.methods or ()) and r.path_regex.match(path)), None
        )
        if not route:
            return None
        if preflight_method:
            return Response(status_code=204, headers=_PREFLIGHT_HEADERS)
        runtime = self._runtimes[route.service]
        credential = runtime.keys.verify(request.headers.get("authorization", "").partition(" ")[2].strip())
        if not credential:  # The page must be able to read the 401, so that it can fetch a new token.
            return self._app
        if credential.recipient is None:
            return None
        origin_error = await self._check_origin(runtime, credential.tenant, request)
        return await build_problem_response(request, origin_error) if origin_error else self._app

    @staticmethod
    async def _check_origin(runtime: Runtime, tenant: str, request: Request) -> HttpProblemError | None:
        try:
            settings = await runtime.definitions.get_settings(runtime.db, tenant)
        except Exception as error:
            if is_transient_error(error):
                return build_unavailable_error("Tocsin cannot reach its database; try again shortly")
            raise
        origin = request.headers["origin"]
        allowed_origins = map(_normalize_origin, [runtime.settings.public_url, *settings.origins])
        if origin in allowed_origins or request.headers.get("sec-fetch-site") == "same-origin":
            return None
        return HttpProblemError(
            403, f"origin {origin} is not allowed; add it to `origins` with PATCH /v1/settings"
        )
