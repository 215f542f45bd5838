"""Console pages for provider health and test messages."""

import asyncio
from collections import Counter
from collections.abc import Sequence

from fastapi import Response

from tocsin.models.base import Json
from tocsin_admin.api_client import InternalApiClient, build_path
from tocsin_admin.console.editors.provider import ProviderEditor
from tocsin_admin.console.request_context import ConsoleRequest
from tocsin_admin.web.html import build_url
from tocsin_admin.web.routing import create_page_router
from tocsin_runtime.http.problems import HttpProblemError

router = create_page_router("/console/providers")
ProviderEditor.add_routes(router)

_SAMPLE_SIZE = 100
_FAILURE_THRESHOLD = 3


def compute_health(attempts: Sequence[Json]) -> Json:
    """Summarize the health of a provider from its `attempts`, which are ordered oldest first."""
    latest = [attempt["outcome"] for attempt in attempts[-_FAILURE_THRESHOLD:]]
    return {
        "state": "idle" if not latest else "healthy" if "accepted" in latest else "failing",
        "outcomes": dict(Counter(attempt["outcome"] for attempt in attempts)),
        "attempt_count": len(attempts),
        "last_error": next((attempt for attempt in reversed(attempts) if attempt["error"]), None),
    }


async def load_providers_with_health(api: InternalApiClient) -> list[Json]:
    providers = await api.list_items("/providers")
    channels = {provider["channel"] for provider in providers}
    # Query each status separately. Otherwise, a backlog of messages without attempts could fill the
    # _SAMPLE_SIZE results.
    pages = await asyncio.gather(
        *(
            api.get("/messages", channel=channel, status=status, limit=_SAMPLE_SIZE)
            for channel in channels
            for status in ("sent", "delivered", "retrying", "failed")
        )
    )
    attempts = [attempt for page in pages for message in page["items"] for attempt in message["attempts"]]
    attempts.sort(key=lambda attempt: attempt["at"])
    return [
        provider
        | compute_health(
            [attempt for attempt in attempts if attempt["provider"] == provider["key"]][-_SAMPLE_SIZE:]
        )
        for provider in sorted(providers, key=lambda provider: (provider["channel"], provider["priority"]))
    ]


async def _render_providers(console: ConsoleRequest, tested_key: str | None = None) -> Response:
    providers = await load_providers_with_health(console.api)
    return await console.render_page("providers.html", providers=providers, tested_key=tested_key)


@router.get("")
async def render_providers(console: ConsoleRequest) -> Response:
    return await _render_providers(console)


@router.get("/-/types")
async def render_provider_types(console: ConsoleRequest) -> Response:
    types = await console.api.list_items("/provider-types")
    return await console.render_page("provider_types.html", types=types)


@router.post("/{key}/test")
async def send_test_message(console: ConsoleRequest, key: str) -> Response:
    with console.capture_errors():
        result = await console.api.request(
            "POST", build_path("providers", key, "test"), console.form.get_filled_fields("to")
        )
        if result["outcome"] != "accepted":
            raise HttpProblemError(400, f"{key} did not accept the test message: {result['error']}")
        return console.redirect_with_notice(f"{key} accepted the test message.", build_url("providers"))
    return await _render_providers(console, key)
