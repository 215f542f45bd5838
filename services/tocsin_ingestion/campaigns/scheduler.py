"""Launching campaigns when they are due."""

from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import asyncpg
from cronsim import CronSim, CronSimError

from tocsin.models.audiences import Campaign
from tocsin.models.base import parse_rate_per_second
from tocsin.models.triggers import AudienceRef, SegmentRef, Trigger
from tocsin_events import ids
from tocsin_events.control import DefinitionChanged, RecordDeadLettered
from tocsin_ingestion.tables import CampaignRow
from tocsin_ingestion.triggers.accept import accept_commands
from tocsin_ingestion.triggers.commands import TriggerCommand, compute_hash
from tocsin_ingestion.triggers.workflow_lookup import WorkflowLookup
from tocsin_runtime.background.task import BackgroundTask
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.failures.row_isolation import IsolatedTable, dead_letter_row, run_isolated
from tocsin_runtime.http.problems import HttpProblemError

_KEY = "tenant || '/' || name"
_DUE = "next_at <= $1 AND NOT paused"
_NEXT = f"""
SELECT * FROM campaigns WHERE {_DUE} AND ($2::text[] IS NULL OR {_KEY} = ANY($2)) ORDER BY next_at LIMIT 1
"""
_RESCHEDULE = """
UPDATE campaigns SET status = 'scheduled', next_at = $3
WHERE tenant = $1 AND name = $2 AND status <> 'cancelled'
"""
# CASE ensures that `topic` is compared before the cast, because the records of other topics may not be JSON.
_DELETE_DEAD_LETTERS = """
DELETE FROM dead_letters WHERE tenant = $1 AND recipient IS NULL
AND CASE WHEN topic = $2 THEN convert_from(record, 'utf8')::jsonb ->> 'name' = $3 END
RETURNING id, tenant, topic
"""


def compute_campaign_hash(row: CampaignRow) -> bytes:
    """Return the cancellation key hash that all launches of the campaign share."""
    return compute_hash(row.tenant, "campaign", row.name)


def publish_campaign(tx: Transaction, row: CampaignRow, *, is_deleted: bool = False) -> None:
    """Publish the fields from which the preference page learns which workflows need marketing consent."""
    body = (
        None if is_deleted else Campaign.from_stored(row.body).model_dump(include={"workflow", "marketing"})
    )
    version = ids.get_current_timestamp()
    tx.emit(DefinitionChanged(tenant=row.tenant, kind="campaign", name=row.name, version=version, body=body))


async def get_next_cron_time(tx: Transaction, row: CampaignRow, after: datetime) -> datetime | None:
    campaign = Campaign.from_stored(row.body)
    if not campaign.cron:
        return None
    zone = campaign.time_zone or (await tx.runtime.definitions.get_settings(tx, row.tenant)).time_zone
    return next(CronSim(campaign.cron, after.astimezone(ZoneInfo(zone)))).astimezone(UTC)


async def build_launch_command(tx: Transaction, row: CampaignRow) -> tuple[TriggerCommand, int]:
    """Return the campaign's command and audience size. Raise HttpProblemError if it cannot be sent now."""
    campaign, lookup = Campaign.from_stored(row.body), WorkflowLookup(tx)
    to: AudienceRef | SegmentRef
    if campaign.audience:
        size = await lookup.get_audience_size(row.tenant, campaign.audience, "audience")
        to = AudienceRef(audience=campaign.audience)
    else:
        segment = await lookup.get_segment(row.tenant, campaign.segment or "", "segment")
        size, to = 0, SegmentRef(segment=segment.key)
    trigger = Trigger(workflow=campaign.workflow, to=[to], data=campaign.data, workspace=campaign.workspace)
    command = await lookup.build_trigger_command(trigger, await lookup.build_request_context(row.tenant))
    command.cancellation_hash = compute_campaign_hash(row)
    command.rate = parse_rate_per_second(campaign.rate) if campaign.rate else None
    run = command.run
    run.lane, run.campaign, run.local_time = "bulk", row.name, campaign.local_time
    run.marketing = campaign.marketing or None
    return command, size


async def launch_campaign(tx: Transaction, row: CampaignRow) -> None:
    """Launch the campaign once, even if several cron occurrences were missed.

    Raise HttpProblemError if `build_launch_command` does.
    """
    command, size = await build_launch_command(tx, row)
    await accept_commands(tx, [command])
    publish_campaign(tx, row)  # Version 0.1.0 saved campaigns without publishing them.
    await clear_failure(tx, row)
    row.status, row.next_at = "running", await get_next_cron_time(tx, row, tx.now)
    row.trigger_id, row.recipients, row.started = command.run.id, size, 0


async def clear_failure(tx: Transaction, row: CampaignRow) -> None:
    """Remove the campaign's failed launch from the failure queue, so that a retry cannot repeat it."""
    if row.error is not None:
        row.error = None
        for dead_letter in await tx.fetch(_DELETE_DEAD_LETTERS, row.tenant, CAMPAIGNS.topic, row.name):
            tx.emit(
                RecordDeadLettered(
                    **dead_letter, service=tx.runtime.service.name, error="", at=tx.now, erased=True
                )
            )


async def _restore_failed_campaign(tx: Transaction, stored: asyncpg.Record, error: str) -> None:
    """Restore the campaign's row after its launch was dead-lettered.

    The campaign stays visible, and later cron occurrences stay scheduled.
    """
    row = CampaignRow(**{name: stored[name] for name in CampaignRow.model_fields})
    await clear_failure(tx, row)
    try:
        row.next_at = await get_next_cron_time(tx, row, tx.now)
    except ValueError, LookupError, CronSimError:
        row.next_at = None
    row.status, row.error = "scheduled" if row.next_at else "failed", error
    await tx.upsert(row)


async def _retry_launch(tx: Transaction, row: asyncpg.Record) -> None:
    await tx.execute(_RESCHEDULE, row["tenant"], row["name"], tx.now)


async def _discard_launch(tx: Transaction, row: asyncpg.Record) -> None:
    sql = "UPDATE campaigns SET status = 'cancelled' WHERE tenant = $1 AND name = $2 AND status = 'failed'"
    await tx.execute(sql, row["tenant"], row["name"])


CAMPAIGNS = IsolatedTable(
    "campaigns",
    key=_KEY,
    source_id_column=None,
    suspend="next_at = NULL",
    on_dead_letter=_restore_failed_campaign,
    on_retry=_retry_launch,
    on_discard=_discard_launch,
)


async def _launch_next(tx: Transaction, keys: list[str] | None) -> int:
    if not (due := await tx.fetchrow(f"{_NEXT} FOR UPDATE SKIP LOCKED", tx.now, keys)):
        return 0
    row = CampaignRow(**due)
    try:
        await launch_campaign(tx, row)
    except HttpProblemError as error:
        await dead_letter_row(
            tx, CAMPAIGNS, f"{row.tenant}/{row.name}", f"campaign {row.name}: {error.detail}"
        )
    else:
        await tx.upsert(row)
    return 1


class CampaignScheduler(BackgroundTask):
    async def run_once(self) -> float:
        now = self.runtime.clock.now()
        if not await self.runtime.db.fetchval(f"SELECT true FROM campaigns WHERE {_DUE} LIMIT 1", now):
            return 1
        await run_isolated(self.runtime, CAMPAIGNS, _launch_next, _DUE, now, order_by="next_at")
        return 0.01

    async def has_scheduled_work(self) -> bool:
        return bool(
            await self.runtime.db.fetchval("SELECT true FROM campaigns WHERE next_at IS NOT NULL LIMIT 1")
        )
