"""Exports all data about one recipient, collected from the other services."""

from collections.abc import AsyncIterator

from fastapi import Request
from fastapi.responses import StreamingResponse
from pydantic_core import to_json

from tocsin.models.base import Id, Json
from tocsin.models.channels import ADDRESS_FIELDS
from tocsin_admin.api_client import ApiClientFactory, InternalApiClient, build_path
from tocsin_events.audit import RECIPIENT_COLLECTIONS
from tocsin_runtime.http.auth import ReadCaller
from tocsin_runtime.http.routing import create_service_router

router = create_service_router("admin", "Exports")


async def _iter_runs(api: InternalApiClient, recipient: str) -> AsyncIterator[Json]:
    async for run in api.iter_items("/runs", recipient=recipient):
        yield run | {"messages": [message["id"] for message in run["messages"]]}


async def _iter_suppressions(api: InternalApiClient, profile: Json) -> AsyncIterator[Json]:
    for address in filter(None, map(profile.get, ADDRESS_FIELDS)):
        async for suppression in api.iter_items("/suppressions", address=address):
            yield suppression


async def _iter_audit_entries(api: InternalApiClient, recipient: str) -> AsyncIterator[Json]:
    """Yield the entries about `recipient`, and then those of their changes to other resources."""
    for collection in RECIPIENT_COLLECTIONS:
        async for entry in api.iter_items("/audit", resource=f"{collection}/{recipient}"):
            yield entry
    async for entry in api.iter_items("/audit", actor=f"recipient:{recipient}"):
        if not entry["resource"].startswith(f"recipients/{recipient}/"):
            yield entry


async def stream_export(api: InternalApiClient, recipient: str) -> StreamingResponse:
    """Stream all data about `recipient` as one JSON document.

    If a service fails during the export, the response is truncated. A missing profile is not an error,
    because the recipient can still have preferences, audiences and history.
    """
    path = build_path("recipients", recipient)
    profile = await api.find(path)
    resolved_preferences = profile and await api.find(f"{path}/preferences")
    lists = {
        "preferences": api.iter_items(f"{path}/choices"),
        "consents": api.iter_items(f"{path}/consents"),
        "mutes": api.iter_items(f"{path}/mutes"),
        "devices": api.iter_items(f"{path}/devices"),
        "suppressions": _iter_suppressions(api, profile or {}),
        "audiences": api.iter_items("/audiences", recipient=recipient),
        "inbox": api.iter_items(build_path("inbox", recipient)),
        "runs": _iter_runs(api, recipient),
        # Use small pages, because stored content can be large.
        "messages": api.iter_items("/messages", 100, recipient=recipient, detail=True),
        "audit": _iter_audit_entries(api, recipient),
    }

    async def generate_document() -> AsyncIterator[bytes]:
        yield b'{"recipient":' + to_json(profile)
        yield b',\n"resolved_preferences":' + to_json(resolved_preferences)
        for name, items in lists.items():
            yield f',\n"{name}":['.encode()
            separator = b"\n"
            async for item in items:
                yield separator + to_json(item)
                separator = b",\n"
            yield b"]"
        yield b"}\n"

    headers = {"Content-Disposition": 'attachment; filename="recipient.json"', "Cache-Control": "no-store"}
    return StreamingResponse(generate_document(), headers=headers, media_type="application/json")


@router.get("/exports/{recipient}")
async def export_recipient(caller: ReadCaller, request: Request, recipient: Id) -> StreamingResponse:
    """Export a recipient's profile, preferences, consents, devices, suppressions, audiences and history.

    Mutes, inbox items and audit entries are included.
    """
    key = caller.runtime.keys.issue_internal_key(caller.credential)
    return await stream_export(
        caller.runtime.get_component(ApiClientFactory).create_client(request, key), recipient
    )
