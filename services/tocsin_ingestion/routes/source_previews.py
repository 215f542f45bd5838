"""The route that reads a source's past events, for `tocsin simulate`."""

from typing import Annotated

from fastapi import Path
from sqlmodel import select

from tocsin.models.base import format_suggestion
from tocsin.models.simulation import SourcePreview, SourcePreviewQuery
from tocsin.models.sources import Source
from tocsin_ingestion.sources.preview import read_preview_page
from tocsin_ingestion.tables import SourceRow
from tocsin_ingestion.validation.definitions import validate_source
from tocsin_runtime.errors import TransientError
from tocsin_runtime.http.auth import Caller, ManageCaller
from tocsin_runtime.http.problems import HttpProblemError, build_unavailable_error, build_validation_error
from tocsin_runtime.http.routing import create_service_router

router = create_service_router("ingestion", "Sources")

_KeyOrTopic = Annotated[
    str, Path(pattern=r"^[A-Za-z0-9._-]{1,249}$", description="The key of a source, or its topic.")
]


async def _require_source(caller: Caller, key: str) -> SourceRow:
    rows = await caller.runtime.db.fetch_all(select(SourceRow).filter_by(tenant=caller.tenant))
    matches = [row for row in rows if row.name == key] or [row for row in rows if row.topic == key]
    if not matches:
        hint = format_suggestion(key, {name for row in rows for name in (row.name, row.topic)})
        raise HttpProblemError(404, f"this tenant has no saved source with the key or topic {key!r}{hint}")
    if len(matches) > 1:
        keys = ", ".join(sorted(row.name for row in matches))
        raise HttpProblemError(409, f"several sources read the topic {key}; use one of the keys {keys}")
    return matches[0]


@router.post("/sources/{key}/preview")
async def preview_source(caller: ManageCaller, key: _KeyOrTopic, body: SourcePreviewQuery) -> SourcePreview:
    """Return one page of the events in the topic of one of the tenant's sources. No offset moves."""
    if body.format and (errors := validate_source(Source(tenant=caller.tenant, **dict(body.format)))):
        raise build_validation_error({f"format.{field}": messages for field, messages in errors.items()})
    row = await _require_source(caller, key)
    try:
        return await read_preview_page(caller.runtime, row, body)
    except TransientError as error:
        raise build_unavailable_error(f"cannot read the source {row.name}: {error}") from None
