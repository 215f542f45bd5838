"""Console pages for campaigns and their progress."""

import asyncio
from typing import Literal

from fastapi import Response

from tocsin.models.base import Json
from tocsin.models.statuses import PENDING_STATUSES
from tocsin_admin.api_client import InternalApiClient, build_path
from tocsin_admin.console.editors.campaign import CampaignEditor
from tocsin_admin.console.request_context import ConsoleRequest
from tocsin_admin.web.html import build_url
from tocsin_admin.web.routing import create_page_router
from tocsin_runtime.http.problems import HttpProblemError

router = create_page_router("/console/campaigns")
CampaignEditor.add_routes(router)


async def _add_progress(api: InternalApiClient, campaign: Json) -> Json:
    """Add the counts of the latest send. The status is `finished` if nothing is left to pause or cancel."""
    if not (trigger_id := campaign.get("trigger_id")):
        return campaign | {"message_counts": {}, "recipient_counts": {}}
    stats = await api.get("/stats", trigger_id=trigger_id)
    campaign = campaign | {"message_counts": stats["counts"], "recipient_counts": stats["people"]}
    has_pending_messages = any(map(stats["counts"].get, PENDING_STATUSES))
    if campaign["status"] != "dispatched" or campaign.get("next_at") or has_pending_messages:
        return campaign
    if sum(stats["people"].values()) < campaign["started"]:
        return campaign  # The ledger is behind.
    runs = await api.get("/runs", trigger_id=trigger_id, status="running", limit=1)
    return campaign if runs["items"] or runs["next"] else campaign | {"status": "finished"}


def _applies_to_campaign(pause: Json, campaign: Json) -> bool:
    scope = {
        "campaign": campaign["key"],
        "workflow": campaign["workflow"],
        "trigger_id": campaign.get("trigger_id"),
    }
    return all(pause.get(name) in (None, value) for name, value in scope.items())


@router.get("")
async def render_campaigns(console: ConsoleRequest) -> Response:
    page = await console.api.get("/campaigns", **console.pagination | {"limit": 20})
    page["items"] = await asyncio.gather(
        *(_add_progress(console.api, campaign) for campaign in page["items"])
    )
    pauses = [
        pause
        for pause in await console.api.list_items("/pauses")
        if any(_applies_to_campaign(pause, campaign) for campaign in page["items"])
    ]
    return await console.render_page("campaigns.html", page=page, pauses=pauses)


@router.post("/{key}/delete")
async def delete_campaign(console: ConsoleRequest, key: str) -> Response:
    await console.api.request("DELETE", build_path("campaigns", key))
    return console.redirect_with_notice(f"The campaign {key} is deleted.", build_url("campaigns"))


@router.post("/{key}/{action}")
async def apply_campaign_action(
    console: ConsoleRequest,
    key: str,
    action: Literal["start", "pause", "resume", "cancel"],
    target: str | None = None,
) -> Response:
    """`target` is the audience or segment that the user confirmed."""
    if target:
        saved = await console.api.get(build_path("campaigns", key))
        if (current := saved.get("segment") or saved["audience"]) != target:
            raise HttpProblemError(409, f"{key} now goes to {current}, not to {target}; it was not started")
    campaign = await console.api.request("POST", build_path("campaigns", key, action))
    return console.redirect_with_notice(f"{key} is {campaign['status']}.", build_url("campaigns"))
