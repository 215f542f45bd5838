"""Serves the routes that have `skip_dependency_solver` without FastAPI's middleware and route matching."""

from fastapi import FastAPI, Request
from starlette.types import Receive, Scope, Send

from tocsin_runtime.http.problems import HttpProblemError, build_problem_response
from tocsin_runtime.http.routing import ServiceRoute


class DirectRouter:
    """An ASGI application that passes every other request to `app`."""

    def __init__(self, app: FastAPI) -> None:
        self._app = app
        self._handlers = {
            (method, route.path): route.get_route_handler()
            for route in app.routes
            if isinstance(route, ServiceRoute) and route.is_direct
            for method in route.methods or ()
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (handle := self._handlers.get((scope["method"], scope["path"]))):
            await self._app(scope, receive, send)
            return
        scope["app"] = self._app
        request = Request(scope, receive)
        try:
            response = await handle(request)
        except Exception as error:
            response = await build_problem_response(request, error)
            if not isinstance(error, HttpProblemError):
                await response(scope, receive, send)
                raise  # The server logs it.
        await response(scope, receive, send)
