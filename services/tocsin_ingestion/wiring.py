"""Ingestion's routes, event handlers, background tasks and cleanups."""

from tocsin_events.control import CreditReturned, DefinitionChanged, PauseChange, ProfileChange, StopRequest
from tocsin_events.outcomes import Outcome, StepProgress
from tocsin_events.runs import PolicyRequest, ScheduleRunRequest, SharedData
from tocsin_events.segments import SegmentPage, SegmentPageRequest
from tocsin_events.waits import AwaitedEventsInUse, EventAccepted, EventLookup, EventLookupResult
from tocsin_ingestion.admission.trigger_committer import TriggerCommitter
from tocsin_ingestion.backlog.dead_letters import FAN_OUTS
from tocsin_ingestion.backlog.release import FanOutTask
from tocsin_ingestion.campaigns.scheduler import CAMPAIGNS, CampaignScheduler
from tocsin_ingestion.events.accept import EventCommitter
from tocsin_ingestion.handlers import erase_recipient, handle_returned_credits, handle_source_records
from tocsin_ingestion.routes import (
    audiences,
    campaigns,
    events,
    source_previews,
    sources,
    triggers,
    workflows,
)
from tocsin_ingestion.segments.scans import SegmentScanTask, handle_segment_pages
from tocsin_ingestion.segments.store import delete_obsolete_scans
from tocsin_ingestion.sources.consumers import SourceReaderManager
from tocsin_ingestion.sources.source_record import SourceRecord
from tocsin_ingestion.tables import IngestionTable
from tocsin_ingestion.triggers.cancellation import delete_expired_cancellables
from tocsin_ingestion.triggers.idempotency import delete_expired_keys
from tocsin_ingestion.waits.retention import delete_expired_events
from tocsin_ingestion.waits.store import handle_lookups
from tocsin_ingestion.waits.subscriptions import handle_usage_reports
from tocsin_runtime.flow.window import delete_expired_credits
from tocsin_runtime.service import EventHandler, Service

service = Service(
    name="ingestion",
    tables=IngestionTable,
    routers=[
        module.router
        for module in (triggers, events, workflows, sources, source_previews, audiences, campaigns)
    ],
    handlers=[
        EventHandler(SourceRecord, handle_source_records),
        EventHandler(SegmentPage, handle_segment_pages, consumer="segments"),
        EventHandler(CreditReturned, handle_returned_credits),
        EventHandler(EventLookup, handle_lookups, consumer="waits"),
        EventHandler(AwaitedEventsInUse, handle_usage_reports),
    ],
    publishes=[
        PolicyRequest,
        ScheduleRunRequest,
        SharedData,
        SegmentPageRequest,
        StopRequest,
        ProfileChange,
        PauseChange,
        DefinitionChanged,
        Outcome,
        StepProgress,
        EventAccepted,
        EventLookupResult,
    ],
    background_tasks=[
        TriggerCommitter,
        EventCommitter,
        FanOutTask,
        SegmentScanTask,
        CampaignScheduler,
        SourceReaderManager,
    ],
    isolated_tables=[FAN_OUTS, CAMPAIGNS],
    definition_kinds=["workflow", "segment"],
    event_columns=[("fan_outs", "cursors")],
    erase_recipient=erase_recipient,
    cleanups=[
        delete_expired_keys,
        delete_expired_cancellables,
        delete_obsolete_scans,
        delete_expired_credits,
        delete_expired_events,
    ],
)
