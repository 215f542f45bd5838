"""The sender service: its routes, event handlers and background tasks."""

from tocsin.models.channels import SENDER_CHANNELS
from tocsin_events.control import AddressReport, PolicyChanged
from tocsin_events.engagement import MessageEngaged
from tocsin_events.messages import (
    Delivery,
    Hold,
    HoldReleased,
    PolicyRecheckRequest,
    PolicyRecheckResponse,
    RenderRequest,
)
from tocsin_events.outcomes import Outcome, StepProgress
from tocsin_runtime.service import EventHandler, Service
from tocsin_sender import handlers
from tocsin_sender.accounts.startup_check import ProviderStartupCheck
from tocsin_sender.deliveries.dead_letters import DELIVERIES, RECHECKS, REROUTES
from tocsin_sender.deliveries.receipts import delete_expired_pending_receipts
from tocsin_sender.deliveries.sandbox import delete_expired_sandbox_items
from tocsin_sender.deliveries.timers import DeliveryTimerTask
from tocsin_sender.dispatch.dispatcher import Dispatcher
from tocsin_sender.receipts.nonces import delete_expired_nonces
from tocsin_sender.receipts.polling import RECEIPT_POLLS, ReceiptPollTask, delete_expired_receipt_polls
from tocsin_sender.routes import callbacks, endpoints, provider_types, providers, sandbox
from tocsin_sender.tables import SenderTable

service = Service(
    name="sender",
    tables=SenderTable,
    routers=[providers.router, provider_types.router, callbacks.router, endpoints.router, sandbox.router],
    handlers=[
        EventHandler(Delivery, handlers.handle_deliveries),
        EventHandler(HoldReleased, handlers.handle_hold_releases, consumer="wakes"),
        EventHandler(PolicyRecheckResponse, handlers.handle_recheck_responses, consumer="verdicts"),
        EventHandler(PolicyChanged, handlers.handle_policy_changes),
    ],
    publishes=[
        PolicyRecheckRequest,
        RenderRequest,
        Hold,
        AddressReport,
        Outcome,
        StepProgress,
        MessageEngaged,
    ],
    background_tasks=[Dispatcher, DeliveryTimerTask, ProviderStartupCheck, ReceiptPollTask],
    isolated_tables=[DELIVERIES, RECHECKS, REROUTES, RECEIPT_POLLS],
    event_columns=[("deliveries", "delivery")],
    channels=SENDER_CHANNELS,
    definition_kinds=["workflow"],
    erase_recipient=handlers.handle_erasure,
    cleanups=[
        delete_expired_pending_receipts,
        delete_expired_sandbox_items,
        delete_expired_receipt_polls,
        delete_expired_nonces,
    ],
)
