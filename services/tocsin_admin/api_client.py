"""Calls the other services through their public API, with credentials that the admin service signs."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self
from urllib.parse import quote

import httpx
from fastapi import Request

from tocsin.models.base import Json
from tocsin_runtime.background.task import BackgroundTask
from tocsin_runtime.http.problems import PROBLEM_MEDIA_TYPE, HttpProblemError, build_unavailable_error
from tocsin_runtime.runtime import Runtime


def build_path(*segments: str) -> str:
    """Join `segments` into a URL path, escaped so that no segment can change the route."""
    if not all(segments) or any("/" in segment for segment in segments):
        raise HttpProblemError(400, "a name must not be empty or contain a slash")
    return "".join(
        "/" + (quote(segment, "@:") if segment.strip(".") else "%2E" * len(segment)) for segment in segments
    )


@dataclass(frozen=True)
class InternalApiClient:
    """An API client that raises error responses as HttpProblemError, and omits empty query parameters."""

    http: httpx.AsyncClient
    key: str
    headers: Mapping[str, str] = field(default_factory=dict)

    def with_headers(self, headers: Mapping[str, str]) -> Self:
        return replace(self, headers={**self.headers, **headers})

    async def request(self, method: str, route: str, body: Any = None, /, **params: Any) -> Any:
        response = await self.send(method, route, body, **params)
        return response.json() if response.content and "json" in response.headers["content-type"] else None

    async def send(self, method: str, route: str, body: Any = None, /, **params: Any) -> httpx.Response:
        query = {name: value for name, value in params.items() if value not in (None, "")}
        headers = {**self.headers, "Authorization": f"Bearer {self.key}"}
        try:
            response = await self.http.request(
                method, f"/v1{route}", json=body, params=query, headers=headers
            )
        except httpx.InvalidURL:
            raise HttpProblemError(400, "that name or filter is too long") from None
        except httpx.TransportError:
            raise build_unavailable_error(
                "admin cannot connect to the API; if this persists, check TOCSIN_INTERNAL_URL"
            ) from None
        if response.is_success:
            return response
        if response.headers.get("content-type") == PROBLEM_MEDIA_TYPE:
            problem = response.json()
            raise HttpProblemError(response.status_code, problem["detail"], problem["errors"])
        raise build_unavailable_error(
            f"the service behind /v1/{route.split('/')[1]} did not respond; try again shortly"
        )

    async def get(self, route: str, /, **params: Any) -> Json:
        body: Json = await self.request("GET", route, **params)
        return body

    async def find(self, route: str, /, **params: Any) -> Json | None:
        """Like `get`, but return None for a 404 response."""
        try:
            return await self.get(route, **params)
        except HttpProblemError as error:
            if error.status_code != 404:
                raise
            return None

    async def iter_items(self, route: str, /, limit: int = 1000, **params: Any) -> AsyncIterator[Json]:
        """Yield the items of every page of `route`, fetching `limit` items per request."""
        cursor = None
        while True:
            page = await self.get(route, limit=limit, cursor=cursor, **params)
            for item in page["items"]:
                yield item
            if not (cursor := page.get("next")):
                return

    async def list_items(self, route: str, /, **params: Any) -> list[Json]:
        return [item async for item in self.iter_items(route, **params)]


class ApiClientFactory(BackgroundTask):
    """Creates InternalApiClient instances that share one HTTP connection pool.

    This class is a BackgroundTask only so that the runtime calls `close` at shutdown.
    """

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._http: httpx.AsyncClient | None = None

    def create_client(self, request: Request, key: str) -> InternalApiClient:
        if not self._http:
            settings, in_process = self.runtime.settings, self.runtime.is_standalone
            self._http = httpx.AsyncClient(
                base_url="http://tocsin" if in_process else settings.internal_url or settings.public_url,
                transport=httpx.ASGITransport(request.app, raise_app_exceptions=False)
                if in_process
                else None,
                timeout=25,
                trust_env=False,
            )
        return InternalApiClient(self._http, key)

    async def run_once(self) -> float:
        return 3600

    async def close(self) -> None:
        if self._http:
            await self._http.aclose()
