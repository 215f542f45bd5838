"""The route that describes the installed provider types. The console builds its forms from it."""

import asyncio
from functools import cache

import structlog

from tocsin.models.base import Page
from tocsin.models.provider_types import ProviderType
from tocsin_runtime.errors import format_unexpected_error
from tocsin_runtime.http.auth import ReadCaller
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.routing import create_service_router
from tocsin_sender.providers.registry import load_provider_class, load_provider_types

router = create_service_router("sender", "Providers")

log = structlog.get_logger(service="sender")


@cache
def _describe_provider_type(name: str) -> ProviderType:
    provider = load_provider_class(name)
    schema = provider.settings_model.model_json_schema()
    return ProviderType(type=name, channels=list(provider.channels), settings_schema=schema)


def _describe_provider_types() -> list[ProviderType]:
    descriptions = []
    for name in sorted(load_provider_types()):
        try:
            descriptions.append(_describe_provider_type(name))
        except Exception as error:  # A broken plug-in must not hide the other types.
            log.warning("provider_type.unusable", type=name, error=format_unexpected_error(error))
    return descriptions


@router.get("/provider-types")
async def list_provider_types(caller: ReadCaller, pagination: Pagination) -> Page[ProviderType]:
    """List the built-in provider types and the plug-ins, with the JSON Schema of each one's settings."""
    # The first call imports every provider's module, which would block the event loop.
    descriptions = await asyncio.to_thread(_describe_provider_types)
    remaining = [entry for entry in descriptions if entry.type > (pagination.after or "")]
    return pagination.build_page(remaining, lambda entry: entry.type, lambda entry: entry)
