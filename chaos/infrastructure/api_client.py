"""An API client that balances requests across replicas and retries until it gets a conclusive response."""

import asyncio
import json
import random
import time
from collections import Counter
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import aiohttp

from chaos.infrastructure.deployment import Deployment
from tocsin_cli.routes import ROUTES
from tocsin_local.ports import HOST

RESPONSE_TIMEOUT_SECONDS = 5
_MAX_RETRY_SECONDS = 300
_SERVICE_BY_PATH = {
    prefix.split("/")[-1]: service for service, paths in ROUTES.items() for prefix in paths[::-1]
}
_SERVICE_BY_PATH["preferences"] = "policy"


@dataclass(frozen=True)
class ApiResponse:
    status: int
    """The HTTP status code, or 0 if there was no response."""
    seconds: float
    body: bytes = b""
    retry_after: str | None = None

    @property
    def is_retryable(self) -> bool:
        """Whether this is a well-formed 429 or 503, with a Retry-After header."""
        return self.status in (429, 503) and self.retry_after is not None

    def parse_json(self) -> Any:
        return json.loads(self.body or "null")


class RetryingApiClient:
    def __init__(self, deployment: Deployment, http: aiohttp.ClientSession) -> None:
        self.deployment = deployment
        self.unexpected_responses: Counter[str] = Counter()
        """Counts of responses that no injected fault explains, such as a 500."""
        self._http = http
        self._excluded_until: dict[int, float] = {}

    async def send_request(
        self, key: str, method: str, path: str, body: Any = None, timeout: float = 10
    ) -> ApiResponse:
        """Send one request without retrying. `body` is sent as JSON if it is a dict, otherwise unchanged."""
        started_at = time.monotonic()
        ports = [*self.deployment.ports[_SERVICE_BY_PATH[path.partition("?")[0].split("/")[2]]].values()]
        port = random.choice(
            [port for port in ports if self._excluded_until.get(port, 0) < started_at] or ports
        )
        try:
            async with self._http.request(
                method,
                f"http://{HOST}:{port}{path}",
                data=json.dumps(body) if isinstance(body, dict) else body,
                headers={"Authorization": f"Bearer {key}", "Content-Type": "application/json"},
                timeout=aiohttp.ClientTimeout(timeout),
            ) as response:
                content, retry_after = await response.read(), response.headers.get("Retry-After")
        except aiohttp.ClientError, TimeoutError:
            self._excluded_until[port] = time.monotonic() + 2
            return ApiResponse(0, time.monotonic() - started_at)
        return ApiResponse(response.status, time.monotonic() - started_at, content, retry_after)

    async def get_probe(self, port: int, path: str) -> tuple[int, str]:
        """Return the status and the body of `/healthz` or `/readyz`. The status is 0 without a response."""
        timeout = aiohttp.ClientTimeout(RESPONSE_TIMEOUT_SECONDS)
        try:
            async with self._http.get(f"http://{HOST}:{port}{path}", timeout=timeout) as response:
                return response.status, await response.text()
        except aiohttp.ClientError, TimeoutError:
            return 0, ""

    async def get_probe_statuses(self, path: str) -> dict[str, int]:
        """Return the status of `path` by process name."""
        ports = {name: port for replicas in self.deployment.ports.values() for name, port in replicas.items()}
        responses = await asyncio.gather(*(self.get_probe(port, path) for port in ports.values()))
        return {name: status for name, (status, _) in zip(ports, responses, strict=True)}

    async def call(self, key: str, method: str, path: str, body: Any = None, timeout: float = 6) -> Any:
        """Retry a request until it succeeds, and return its JSON body."""
        deadline = time.monotonic() + _MAX_RETRY_SECONDS
        while True:
            response = await self.send_request(key, method, path, body, timeout)
            if 200 <= response.status < 300:
                return response.parse_json()
            if response.status and not response.is_retryable:
                self.unexpected_responses[
                    f"{method} {path} returned {response.status}: {response.body[:300]!r}"
                ] += 1
                if response.status < 500:
                    raise RuntimeError(f"{method} {path} returned {response.status}: {response.body!r}")
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"{method} {path} still returns {response.status} after {_MAX_RETRY_SECONDS} s"
                )
            await asyncio.sleep(0.3)

    async def resolve_failure(self, key: str, failure_id: str, action: str) -> None:
        """Repeat `action` on the failure `failure_id` until it is removed from the failure queue.

        A 404 counts as success: it means that an earlier request succeeded and its response was lost.
        """
        deadline = time.monotonic() + _MAX_RETRY_SECONDS
        path = f"/v1/failures/{failure_id}/{action}"
        while (response := await self.send_request(key, "POST", path)).status != 404:
            if 200 <= response.status < 300:
                if not (response.parse_json() or {}).get("more"):
                    return
            elif (response.status and not response.is_retryable) or time.monotonic() > deadline:
                raise RuntimeError(f"POST {path} returned {response.status}: {response.body!r}")
            await asyncio.sleep(0.3)

    async def iterate_items(self, key: str, path: str, query: str = "") -> AsyncIterator[Any]:
        cursor = ""
        while True:
            page = await self.call(key, "GET", f"{path}?limit=1000{query}{cursor}", timeout=60)
            for item in page["items"]:
                yield item
            if not page["next"]:
                return
            cursor = f"&cursor={page['next']}"
