"""Declares the ledger's routes, event handlers and background tasks."""

from tocsin_events.audit import ChangeRecorded
from tocsin_events.control import (
    DefinitionChanged,
    FailureActionRequest,
    RecordDeadLettered,
    StopRequest,
)
from tocsin_events.engagement import MessageEngaged
from tocsin_events.losses import RecordsLost
from tocsin_events.messages import Delivery
from tocsin_events.outcomes import MessageRead, Outcome, StepProgress, UnreportedSteps
from tocsin_events.runs import PolicyRequest, RunReport
from tocsin_events.statuses import StatusEvent
from tocsin_ledger.audit import routes as audit_routes
from tocsin_ledger.audit.store import store_entries
from tocsin_ledger.failure_queue.presumed_failures import OVERDUE_CHECKS, OverdueChecker
from tocsin_ledger.handlers import (
    handle_dead_letters,
    handle_discarded_outcome,
    handle_discarded_run_report,
    handle_losses,
    handle_outcomes,
    handle_run_reports,
)
from tocsin_ledger.retention import CLEANUPS, erase_recipient
from tocsin_ledger.routes import failures, messages, resends, status_webhooks
from tocsin_ledger.tables import LedgerTable
from tocsin_ledger.write.engagement import PENDING_ENGAGEMENTS, PendingEngagementTask, record_engagements
from tocsin_runtime.service import EventHandler, Service

service = Service(
    name="ledger",
    tables=LedgerTable,
    routers=[messages.router, failures.router, resends.router, status_webhooks.router, audit_routes.router],
    handlers=[
        EventHandler(Outcome, handle_outcomes, on_discard=handle_discarded_outcome),
        EventHandler(RunReport, handle_run_reports, on_discard=handle_discarded_run_report),
        EventHandler(MessageRead, record_engagements),
        EventHandler(MessageEngaged, record_engagements),
        EventHandler(RecordDeadLettered, handle_dead_letters),
        EventHandler(RecordsLost, handle_losses),
        EventHandler(ChangeRecorded, store_entries, consumer="audit"),
    ],
    publishes=[
        DefinitionChanged,
        Delivery,
        FailureActionRequest,
        MessageRead,
        PolicyRequest,
        StatusEvent,
        StepProgress,
        StopRequest,
        UnreportedSteps,
    ],
    definition_kinds=["workspace"],
    erase_recipient=erase_recipient,
    cleanups=CLEANUPS,
    background_tasks=[OverdueChecker, PendingEngagementTask],
    isolated_tables=[OVERDUE_CHECKS, PENDING_ENGAGEMENTS],
    # Large batches save writes: a message whose reports arrive in one batch is written once.
    min_batch_interval=0.1,
    max_batch_records=3000,
)
