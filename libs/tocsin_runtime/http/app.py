"""The ASGI application of one process."""

from collections.abc import Callable, Iterable
from typing import Any

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from tocsin_runtime.http.cors import CorsMiddleware
from tocsin_runtime.http.openapi import build_openapi_document, build_swagger_routes
from tocsin_runtime.http.probes import HealthProbes
from tocsin_runtime.http.problems import build_problem_response
from tocsin_runtime.service import Service
lazy from tocsin_runtime.host import Host


def _list_routes(services: Iterable[Service]) -> list[Any]:
    return [route for service in services for router in service.routers for route in router.routes]


def build_services_openapi(services: Iterable[Service]) -> dict[str, Any]:
    return build_openapi_document(_list_routes(services))


def build_app(host: Host, get_openapi_document: Callable[[], dict[str, Any]]) -> FastAPI:
    app = FastAPI(
        routes=[
            *_list_routes(runtime.service for runtime in host.runtimes.values()),
            *build_swagger_routes(),
        ],
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
        exception_handlers=dict.fromkeys(
            [HTTPException, RequestValidationError, Exception], build_problem_response
        ),
    )
    app.state.runtimes = host.runtimes
    app.add_middleware(CorsMiddleware, routes=app.routes, runtimes=host.runtimes)
    app.openapi = get_openapi_document  # type: ignore[method-assign]

    probes = HealthProbes(host)
    checks = {
        "/livez": probes.check_liveness,
        "/readyz": probes.check_readiness,
        "/healthz": probes.check_health,
    }
    for path, check in checks.items():
        app.add_route(path, check, include_in_schema=False)
    return app
