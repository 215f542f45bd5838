"""Publishes status changes to status webhooks, and to Kafka as CloudEvents."""

import time
from collections import defaultdict
from collections.abc import Collection, Sequence

from tocsin.models.content import Content
from tocsin.models.messages import StatusChange, StatusWebhook
from tocsin.models.statuses import PENDING_STATUSES
from tocsin_events import ids
from tocsin_events.control import StopRequest
from tocsin_events.envelope import BUILT_IN_VERSION, Envelope
from tocsin_events.messages import Delivery
from tocsin_events.outcomes import Outcome
from tocsin_events.statuses import StatusEvent
from tocsin_ledger.tables import LedgerEntry
from tocsin_ledger.write.fold import STATUS_WEBHOOK_WORKFLOW, Engagement, get_sequence
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.errors import get_log_fields
from tocsin_runtime.flow.batching import iterate_cooperatively

_ENTRY_FIELDS = ("workflow", "recipient", "step", "channel", "workspace", "idempotency_key")
_OUTCOME_FIELDS = ("reason", "rule", "release_at", "provider", "provider_message_id")
_OPT_IN_EVENTS = ("opened", "clicked")
"""These events are sent only to the status webhooks that list them."""
_SELECT_WEBHOOKS = "SELECT tenant, name, body::text FROM status_webhooks WHERE tenant = ANY($1)"
_IS_ERASED_SINCE = "SELECT TRUE FROM erasures WHERE subject_hash = decode($1, 'hex') AND erased_at > $2"


def build_endpoint_id(webhook: str) -> str:
    """Return the recipient id of `webhook`, under which the sender stores its signing secret."""
    return f"{STATUS_WEBHOOK_WORKFLOW}.{webhook}"


def hash_recipient(tx: Transaction, tenant: str, recipient: str) -> str:
    """Return the idempotency key of the webhook messages about `recipient`. Erasure searches by it."""
    return tx.runtime.vault.hash(tenant, recipient).hex()


async def is_about_erased_recipient(tx: Transaction, entry: LedgerEntry) -> bool:
    """Return whether `entry` is a status webhook message about a recipient who has since been erased."""
    if entry.workflow != STATUS_WEBHOOK_WORKFLOW or not entry.idempotency_key:
        return False
    return bool(await tx.fetchval(_IS_ERASED_SINCE, entry.idempotency_key, ids.get_id_timestamp(entry.id)))


def cancel_webhook_message(tx: Transaction, tenant: str, id: str) -> None:
    tx.emit(StopRequest(tenant=tenant, trigger_id=ids.get_trigger_id(id), reason="cancelled", at=tx.now))


def _build_status_change(event: Outcome | Engagement, entry: LedgerEntry) -> StatusChange:
    id, fields = entry.id, {name: getattr(entry, name) for name in _ENTRY_FIELDS}
    if isinstance(event, Outcome):
        fields |= {name: getattr(event, name) for name in _OUTCOME_FIELDS}
        fields |= {"event": event.status, "sequence": get_sequence(entry, event)}
    else:
        fields["event"] = event.action
    return StatusChange(
        message_id=id, trigger_id=ids.get_trigger_id(id), run_id=ids.get_run_id(id), at=event.at, **fields
    )


def _is_subscribed(webhook: StatusWebhook, change: StatusChange) -> bool:
    """Return whether `change` matches the filters of `webhook`."""
    is_default = change.event not in ("queued", *_OPT_IN_EVENTS)
    return (change.event in webhook.events if webhook.events else is_default) and (
        not webhook.workflows or change.workflow in webhook.workflows
    )


def _build_cloud_event(tenant: str, change: StatusChange, traceparent: str | None) -> StatusEvent:
    return StatusEvent(
        tenant=tenant,
        specversion="1.0",
        id=f"{change.message_id}/{change.event if change.sequence is None else change.sequence}",
        source=f"/tocsin/tenants/{tenant}",
        type=f"tocsin.message.{change.event}",
        subject=change.message_id,
        time=change.at,
        datacontenttype="application/json",
        traceparent=traceparent,
        data=change,
    )


def _build_webhook_delivery(
    tx: Transaction, tenant: str, name: str, url: str, change: StatusChange, bulk: bool
) -> Delivery:
    envelope = Envelope(
        id=ids.build_message_id(ids.build_run_id(ids.generate_id(), build_endpoint_id(name)), 0),
        tenant=tenant,
        recipient=build_endpoint_id(name),
        workflow=STATUS_WEBHOOK_WORKFLOW,
        version=BUILT_IN_VERSION,
        category=STATUS_WEBHOOK_WORKFLOW,
        step="webhook",
        channel="webhook",
        lane="bulk" if bulk else "normal",
        accepted_at=tx.now,
        idempotency_key=hash_recipient(tx, tenant, change.recipient),
    )
    content = Content(payload=change.model_dump(mode="json"))
    return Delivery(envelope=envelope, sequence=1, approved_at=time.time(), to=[url], content=content)


async def _load_webhooks(tx: Transaction, tenants: Collection[str]) -> dict[str, dict[str, StatusWebhook]]:
    """Return the status webhooks of `tenants`, by tenant and name.

    An undecodable webhook is logged and skipped, because an error would dead-letter every outcome of its
    tenant. The body is fetched as text, so that a JSON error cannot fail the query either.
    """
    webhooks: defaultdict[str, dict[str, StatusWebhook]] = defaultdict(dict)
    for tenant, name, body in await tx.fetch(_SELECT_WEBHOOKS, tenants):
        try:
            webhook = StatusWebhook.from_stored_json(body)
        except Exception as error:
            tx.runtime.log.error(
                "status_webhook.undecodable", tenant=tenant, webhook=name, **get_log_fields(error)
            )
        else:
            webhooks[tenant][name] = webhook
    return webhooks


async def publish_status_changes(
    tx: Transaction, batch: Sequence[tuple[Outcome | Engagement, LedgerEntry]]
) -> None:
    """Emit a CloudEvent and webhook deliveries for each event in `batch`, if its tenant has enabled them.

    `batch` must exclude duplicates, so that no change is published twice.
    """
    tenants = {entry.tenant for _, entry in batch}
    settings = {tenant: await tx.runtime.definitions.get_settings(tx, tenant) for tenant in tenants}
    publishing_tenants = {tenant for tenant in tenants if settings[tenant].publish_statuses}
    webhooks = await _load_webhooks(tx, tenants)
    async for event, entry in iterate_cooperatively(batch if publishing_tenants or webhooks else ()):
        tenant = entry.tenant
        if tenant not in publishing_tenants and tenant not in webhooks:
            continue
        change = _build_status_change(event, entry)
        # Publishing the status of a status webhook message would cause an infinite loop.
        if change.workflow == STATUS_WEBHOOK_WORKFLOW:
            # An erasure cannot find a webhook message before the message's first report is recorded, so check
            # here whether the recipient that it describes has been erased.
            if entry.status in PENDING_STATUSES and await is_about_erased_recipient(tx, entry):
                cancel_webhook_message(tx, tenant, entry.id)
            continue
        if tenant in publishing_tenants and change.event not in _OPT_IN_EVENTS:
            traceparent = event.get_traceparent() if isinstance(event, Outcome) else None
            tx.emit(_build_cloud_event(tenant, change, traceparent))
        for name, webhook in webhooks.get(tenant, {}).items():
            if _is_subscribed(webhook, change):
                delivery = _build_webhook_delivery(tx, tenant, name, webhook.url, change, entry.bulk)
                if settings[tenant].delivery_allowlist is not None:
                    delivery.approved_at = 0.0  # Forces a recheck, in which policy applies the allowlist.
                tx.emit(delivery)
