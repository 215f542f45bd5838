"""The route class of every service: authorization, input limits, timeouts and error mapping."""

from collections.abc import Callable, Coroutine
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeIs

from fastapi import APIRouter, Request, Response
from fastapi.dependencies.models import Dependant
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from starlette.requests import ClientDisconnect

from tocsin.models.base import Problem, format_suggestion
from tocsin_runtime.errors import format_error, is_transient_error
from tocsin_runtime.http.auth import AccessRule
from tocsin_runtime.http.bodies import RequestBodyReader
from tocsin_runtime.http.problems import (
    PROBLEM_MEDIA_TYPE,
    HttpProblemError,
    build_field_error,
    build_model_error,
    build_unavailable_error,
)
from tocsin_runtime.http.timeouts import RequestTimeoutWatchdog
from tocsin_runtime.runtime import Runtime
from tocsin_runtime.telemetry.logs import current_trace
from tocsin_runtime.validation.json_input import parse_json

RequestHandler = Callable[[Request], Coroutine[Any, Any, Response]]

_direct_endpoints: set[Callable[..., Any]] = set()


def _is_model(annotation: object) -> TypeIs[type[BaseModel]]:
    return isinstance(annotation, type) and issubclass(annotation, BaseModel)


def skip_dependency_solver[F: Callable[..., Any]](endpoint: F) -> F:
    """Mark `endpoint` to be called without FastAPI's dependency solver. Apply it below the route decorator.

    For a trigger, the solver and the middleware take more CPU time than accepting the trigger does.
    `endpoint` must take only `caller` and `body`, and both the body and the return value must be Pydantic
    models. `DirectRouter` also skips the middleware, so the route must not accept recipient tokens.
    """
    hints = endpoint.__annotations__
    if set(hints) != {"caller", "body", "return"} or not (
        _is_model(hints["body"]) and _is_model(hints["return"])
    ):
        raise TypeError(f"{endpoint.__name__} must take only `caller` and a model `body`, and return a model")
    _direct_endpoints.add(endpoint)
    return endpoint


def parse_json_body(body: bytes) -> Any:
    try:
        return parse_json(body)
    except ValueError as error:
        raise build_field_error("body", str(error)) from None


class _BufferedRequest(Request):
    """A request whose body has already been read within the size limits."""

    def __init__(self, request: Request, body: bytes) -> None:
        super().__init__(request.scope, request.receive)
        self._body = body

    async def json(self) -> Any:
        return parse_json_body(self._body)


def _collect_query_names(dependant: Dependant) -> set[str]:
    names = set()
    for field in dependant.query_params:
        model = field.field_info.annotation
        names |= set(model.model_fields) if _is_model(model) else {field.alias}
    return names.union(*map(_collect_query_names, dependant.dependencies))


class ServiceRoute(APIRoute):
    service: str

    @cached_property
    def access(self) -> AccessRule:
        for dependency in self.dependant.dependencies:
            if isinstance(dependency.call, AccessRule):
                return dependency.call
        raise TypeError(f"{self.path} has no `caller` parameter to declare its access rule")

    @property
    def is_direct(self) -> bool:
        return self.endpoint in _direct_endpoints

    def get_route_handler(self) -> RequestHandler:
        self._drop_body_alias()
        handle = self._build_direct_handler() if self.is_direct else super().get_route_handler()
        access, query_names = self.access, _collect_query_names(self.dependant)
        has_json_body = self.body_field and self.body_field.field_info.media_type == "application/json"  # type: ignore[attr-defined]
        sets_content_type = has_json_body and not self.is_direct

        async def handle_request(request: Request) -> Response:
            scope = request.scope
            runtime: Runtime = scope["app"].state.runtimes[self.service]
            try:
                scope["caller"] = await access.authorize(runtime, request)
                current_trace.set(scope["caller"].traceparent)
                if "\0" in scope["path"] or b"%00" in scope["query_string"]:
                    raise build_field_error("url", "the URL contains a NUL character (%00); remove it")
                # Reject unknown parameters, because a misspelled filter would return every row.
                # Public routes are exempt: third parties append tracking parameters to links.
                for name in request.query_params if scope["query_string"] and not access.public else ():
                    if name not in query_names:
                        raise build_field_error(
                            name, f"unknown parameter{format_suggestion(name, query_names)}"
                        )
                if sets_content_type:  # Ignore Content-Type, because `curl -d` sends JSON as form data.
                    other_headers = [header for header in scope["headers"] if header[0] != b"content-type"]
                    scope["headers"] = [*other_headers, (b"content-type", b"application/json")]
                with RequestBodyReader(scope["caller"].tenant) as body:
                    buffered = _BufferedRequest(request, await body.read(request))
                    return await runtime.get_component(RequestTimeoutWatchdog).wait_for(handle(buffered))
            except ClientDisconnect:
                raise HttpProblemError(
                    400, "the client disconnected before sending the complete body"
                ) from None
            except Exception as error:
                if not is_transient_error(error):
                    raise
                runtime.log.warning("outage", error=format_error(error))
                raise build_unavailable_error(
                    "Tocsin cannot reach its database or Kafka; try again shortly"
                ) from None

        return handle_request

    def _drop_body_alias(self) -> None:
        """Remove the unused alias that FastAPI sets on the body field, which triggers a Pydantic warning.

        FastAPI suppresses the warning while it declares a route, but Tocsin's models are built on first use.
        """
        if self.body_field and self.body_field in self.dependant.body_params:
            info = copy(self.body_field.field_info)
            info.alias = info.validation_alias = info.serialization_alias = None
            self.body_field = replace(self.body_field, field_info=info)
            self.dependant.body_params[:] = [self.body_field]

    def _build_direct_handler(self) -> RequestHandler:
        """Return a handler that validates the body and calls the endpoint without the dependency solver."""
        endpoint, body_model = self.endpoint, self.endpoint.__annotations__["body"]

        async def handle_directly(request: Request) -> Response:
            try:
                body = body_model.model_validate(await request.json())
            except ValidationError as error:
                raise build_model_error(error) from None
            result = await endpoint(caller=request.scope["caller"], body=body)
            content = result.model_dump_json(exclude_none=self.response_model_exclude_none)
            return Response(content, self.status_code or 200, media_type="application/json")

        return handle_directly


def create_service_router(service: str, tag: str, prefix: str = "/v1") -> APIRouter:
    problem = {"description": "An error", "content": {PROBLEM_MEDIA_TYPE: {"schema": _PROBLEM_SCHEMA}}}
    return APIRouter(
        prefix=prefix,
        tags=[tag],
        route_class=type("Route", (ServiceRoute,), {"service": service}),
        responses={"4XX": problem, "503": problem},
        generate_unique_id_function=lambda route: route.name,
    )


_PROBLEM_SCHEMA = Problem.model_json_schema()
