"""Routes for campaigns."""

from typing import Annotated

from sqlmodel import select

from tocsin.models.audiences import Campaign, SavedCampaign
from tocsin.models.base import Key, Page
from tocsin_ingestion.campaigns import lifecycle
from tocsin_ingestion.segments.store import wait_for_segments
from tocsin_ingestion.tables import CampaignRow
from tocsin_ingestion.validation.definitions import validate_campaign
from tocsin_runtime.definitions.read_only import ignore_read_only_fields
from tocsin_runtime.http.auth import Caller, ManageCaller, ReadCaller
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.preconditions import Etag, Preconditions
from tocsin_runtime.http.problems import (
    build_not_found_error,
    build_validation_error,
)
from tocsin_runtime.http.routing import create_service_router

router = create_service_router("ingestion", "Campaigns")

_PAUSABLE_STATUSES = ("scheduled", "running", "dispatched")


def _build_response(row: CampaignRow) -> SavedCampaign:
    progress = row.model_dump(include={"next_at", "trigger_id", "recipients", "started", "error"})
    status = lifecycle.get_status(row)
    return SavedCampaign.from_stored({**row.body, **progress, "key": row.name, "status": status})


async def _require_row(caller: Caller, key: str) -> CampaignRow:
    if row := await caller.runtime.db.fetch_first(lifecycle.build_campaign_query(caller.tenant, key)):
        return row
    raise build_not_found_error("campaign", key)


@router.put("/campaigns/{key}")
async def put_campaign(
    caller: ManageCaller,
    key: Key,
    body: Annotated[Campaign, ignore_read_only_fields(Campaign, SavedCampaign)],
    preconditions: Preconditions,
) -> SavedCampaign:
    """Save a draft. A scheduled campaign can be changed too, and stays scheduled."""
    if errors := validate_campaign(body):
        raise build_validation_error(errors)
    async with caller.runtime.transaction() as tx:
        row = await lifecycle.save_campaign(tx, caller, key, body, preconditions)
    return _build_response(row)


@router.post("/campaigns/{key}/start")
async def start_campaign(caller: ManageCaller, key: Key) -> SavedCampaign:
    """Launch the campaign, or schedule it. Repeating the request has no effect."""
    if segment := _build_response(await _require_row(caller, key)).segment:
        await wait_for_segments(caller.runtime, caller.tenant, [segment])
    async with lifecycle.update_campaign(
        caller, key, "start", "draft", "failed", "scheduled", "running", "dispatched"
    ) as (tx, row):
        await lifecycle.start_campaign(tx, row)
    return _build_response(row)


@router.post("/campaigns/{key}/pause")
async def pause_campaign(caller: ManageCaller, key: Key) -> SavedCampaign:
    async with lifecycle.update_campaign(caller, key, "pause", *_PAUSABLE_STATUSES) as (tx, row):
        await lifecycle.set_paused(tx, row, True)
    return _build_response(row)


@router.post("/campaigns/{key}/resume")
async def resume_campaign(caller: ManageCaller, key: Key) -> SavedCampaign:
    async with lifecycle.update_campaign(caller, key, "resume", *_PAUSABLE_STATUSES) as (tx, row):
        await lifecycle.set_paused(tx, row, False)
    return _build_response(row)


@router.post("/campaigns/{key}/cancel")
async def cancel_campaign(caller: ManageCaller, key: Key) -> SavedCampaign:
    """Cancel the campaign's unsent messages and its schedule."""
    async with lifecycle.update_campaign(caller, key, "cancel") as (tx, row):
        await lifecycle.cancel_campaign(tx, row)
    return _build_response(row)


@router.get("/campaigns/{key}")
async def get_campaign(caller: ReadCaller, key: Key, etag: Etag) -> SavedCampaign:
    row = await _require_row(caller, key)
    etag.set(row.body)
    return _build_response(row)


@router.get("/campaigns")
async def list_campaigns(caller: ReadCaller, paging: Pagination) -> Page[SavedCampaign]:
    campaigns = select(CampaignRow).where(CampaignRow.tenant == caller.tenant)
    return await paging.fetch_page(caller.runtime.db, campaigns, CampaignRow.name, _build_response)


@router.delete("/campaigns/{key}", status_code=204)
async def delete_campaign(caller: ManageCaller, key: Key, preconditions: Preconditions) -> None:
    """Cancel the campaign and delete it."""
    async with caller.runtime.transaction(wait_for_publish=True) as tx:
        await lifecycle.delete_campaign(tx, caller, key, preconditions)
