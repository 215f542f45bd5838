"""The status transitions of a campaign: save, start, pause, resume and cancel."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import date, timedelta

from pydantic import SecretStr
from sqlmodel import select
from sqlmodel.sql.expression import SelectOfScalar

from tocsin.models.audiences import Campaign
from tocsin.models.base import MAX_DELAY, Json, parse_rate_per_second
from tocsin_events import ids
from tocsin_events.control import PauseChange
from tocsin_ingestion.backlog.release import FanOutTask
from tocsin_ingestion.campaigns.scheduler import (
    build_launch_command,
    clear_failure,
    compute_campaign_hash,
    get_next_cron_time,
    launch_campaign,
    publish_campaign,
)
from tocsin_ingestion.tables import CampaignRow
from tocsin_ingestion.triggers.accept import accept_commands
from tocsin_ingestion.triggers.commands import CancelCommand
from tocsin_runtime.audit.recording import record_change
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.http.auth import Caller
from tocsin_runtime.http.preconditions import WriteConditions
from tocsin_runtime.http.problems import (
    HttpProblemError,
    build_field_error,
    build_not_found_error,
)


def build_campaign_query(tenant: str, key: str) -> SelectOfScalar[CampaignRow]:
    return select(CampaignRow).where(CampaignRow.tenant == tenant, CampaignRow.name == key)


def get_status(row: CampaignRow) -> str:
    return "paused" if row.paused and row.status != "cancelled" else row.status


def _hide_data(body: Json) -> Json:
    """Mark `data` as a secret, because it is message content, which the ledger must not hold."""
    data = body.get("data")
    return body | {"data": SecretStr(json.dumps(data, sort_keys=True)) if data else None}


async def _lock_campaign(tx: Transaction, tenant: str, key: str) -> CampaignRow:
    if not (row := await tx.fetch_first(build_campaign_query(tenant, key).with_for_update())):
        raise build_not_found_error("campaign", key)
    return row


@asynccontextmanager
async def update_campaign(
    caller: Caller, key: str, action: str, *statuses: str
) -> AsyncIterator[tuple[Transaction, CampaignRow]]:
    """Lock and yield a campaign's row, and on exit save it and record a change of status as `action`.

    Raise a 409 error if `statuses` is not empty and does not include its status.
    """
    async with caller.runtime.transaction(wait_for_publish=True) as tx:
        row = await _lock_campaign(tx, caller.tenant, key)
        if statuses and row.status not in statuses:
            raise HttpProblemError(409, f"the campaign is {row.status}, but must be {' or '.join(statuses)}")
        before = {"status": get_status(row)}
        yield tx, row
        await tx.upsert(row)
        record_change(tx, caller, f"campaigns/{key}", before, {"status": get_status(row)}, action=action)


async def set_paused(tx: Transaction, row: CampaignRow, paused: bool, discard: bool = False) -> None:
    """Pause or resume the campaign's fan-outs, and tell policy to hold or release its messages in flight."""
    if row.paused == paused:
        return
    row.paused = paused
    await tx.execute(
        """UPDATE fan_outs SET due_at = CASE WHEN NOT $2 THEN now() END
           WHERE trigger_id IN (SELECT trigger_id FROM cancellables WHERE key_hash = $1)""",
        compute_campaign_hash(row),
        paused,
    )
    campaign = Campaign.from_stored(row.body)
    tx.emit(
        PauseChange(
            tenant=row.tenant,
            campaign=row.name,
            state="paused" if paused else "discarded" if discard else "resumed",
            rate=parse_rate_per_second(campaign.rate) if campaign.rate else None,
            version=ids.get_current_timestamp(),
        )
    )
    tx.after_commit(tx.runtime.get_component(FanOutTask).wake)


async def _schedule_campaign(tx: Transaction, row: CampaignRow) -> None:
    """Set `row.next_at` to the next launch time, or to None if the campaign has no future launch time.

    Raise HttpProblemError if the campaign cannot be launched as saved, so that the error is reported now.
    """
    await build_launch_command(tx, row)
    campaign = Campaign.from_stored(row.body)
    send_at = campaign.send_at
    day, has_date, _ = (campaign.local_time or "").partition("T")
    if has_date and date.fromisoformat(day) > (tx.now + MAX_DELAY).date():
        raise build_field_error("local_time", "the limit is 366 days from now")
    if send_at and send_at - tx.now > MAX_DELAY:
        raise build_field_error("send_at", "the limit is 366 days from now")
    send_at = send_at if send_at and send_at > tx.now else None
    # Search for the next cron time from just before `send_at`, which may itself match the cron expression.
    after = send_at - timedelta.resolution if send_at else tx.now
    row.next_at = await get_next_cron_time(tx, row, after) or send_at


async def save_campaign(
    tx: Transaction, caller: Caller, key: str, body: Campaign, preconditions: WriteConditions
) -> CampaignRow:
    tenant, serialized = caller.tenant, body.model_dump(mode="json", exclude_none=True)
    await tx.acquire_locks(f"campaign/{tenant}/{key}")  # A new campaign has no row to lock.
    row = await tx.fetch_first(build_campaign_query(tenant, key).with_for_update())
    before = row.body if row else None
    preconditions.check(before, serialized)
    row = row or CampaignRow(tenant=tenant, name=key, body=serialized)
    if row.body != serialized:
        if row.status not in ("draft", "failed") and not row.next_at:
            raise HttpProblemError(409, f"the campaign is {row.status}; save the change under a new key")
        row.body = serialized
        if row.next_at:
            await _schedule_campaign(tx, row)
            if row.trigger_id and not row.next_at:
                raise HttpProblemError(409, "the campaign has been sent; to end its schedule, cancel it")
            if not row.next_at:  # Only `start_campaign` launches immediately.
                row.status = "draft"
                await set_paused(tx, row, False)
    await tx.upsert(row)
    if before != serialized:
        publish_campaign(tx, row)
        record_change(tx, caller, f"campaigns/{key}", before and _hide_data(before), _hide_data(serialized))
    return row


async def delete_campaign(tx: Transaction, caller: Caller, key: str, preconditions: WriteConditions) -> None:
    row = await _lock_campaign(tx, caller.tenant, key)
    preconditions.check(row.body, None)
    await cancel_campaign(tx, row)
    await tx.execute("DELETE FROM campaigns WHERE tenant = $1 AND name = $2", caller.tenant, key)
    publish_campaign(tx, row, is_deleted=True)
    record_change(tx, caller, f"campaigns/{key}", _hide_data(row.body), None)


async def start_campaign(tx: Transaction, row: CampaignRow) -> None:
    """Schedule or launch a draft or failed campaign. Do nothing for any other status."""
    if row.status in ("draft", "failed"):
        await clear_failure(tx, row)
        row.status = "scheduled"
        await _schedule_campaign(tx, row)
        if not row.next_at:
            await launch_campaign(tx, row)


async def cancel_campaign(tx: Transaction, row: CampaignRow) -> None:
    """End the schedule, and stop the unsent messages of every launch."""
    await set_paused(tx, row, False, discard=True)
    await accept_commands(tx, [CancelCommand(row.tenant, "cancelled", compute_campaign_hash(row))])
    await clear_failure(tx, row)
    row.status, row.next_at = "cancelled", None
