"""The sender's tables."""

from datetime import datetime

from sqlalchemy import Index
from sqlalchemy import text as sql
from sqlalchemy.orm import registry
from sqlmodel import Field, SQLModel

from tocsin.models.base import Json
from tocsin_runtime.database.columns import (
    bigint_column,
    bytea_column,
    jsonb_column,
    primary_key_column,
    text_column,
)

READY_SQL = "state = 'ready' AND lease_until IS NULL"
_CURRENT_XID_SQL = "pg_current_xact_id()::text::bigint"
MARK_READY_SQL = f"ready_xid = {_CURRENT_XID_SQL}"
"""Every UPDATE that can make a row ready, or move it to another queue or destination, must include this."""
# This predicate is always true, but it makes the index usable only by queries that filter on `recipient`. On
# an empty table all indexes have the same cost, and a prepared statement keeps its first plan.
_HAS_RECIPIENT = sql("recipient IS NOT NULL")


class SenderTable(SQLModel, registry=registry()):
    pass


class DeliveryRow(SenderTable, table=True):
    """A rendered message without a final status. `deliveries/transitions.py` describes its states."""

    __tablename__ = "deliveries"
    __table_args__ = (
        Index("deliveries_ready", "queue", "destination", "position", postgresql_where=sql(READY_SQL)),
        Index(
            "deliveries_newly_ready",
            "ready_xid",
            postgresql_where=sql("lease_until IS NULL AND ready_xid IS NOT NULL"),
        ),
        Index("deliveries_due", "due_at", postgresql_where=sql("due_at IS NOT NULL")),
        Index("deliveries_expiring", "expires_at", postgresql_where=sql("expires_at IS NOT NULL")),
        Index("deliveries_leased", "lease_until", postgresql_where=sql("lease_until IS NOT NULL")),
        Index("deliveries_by_recipient", "recipient", "tenant", postgresql_where=_HAS_RECIPIENT),
    )

    id: str = primary_key_column()
    tenant: str = text_column()
    recipient: str = text_column()
    queue: str = text_column()
    """The name of the delivery's queue, in the form `lane/channel/tenant`."""
    destination: str = text_column()
    """`provider/host_hash/path_hash` if the address determines the endpoint, and otherwise `provider/`."""
    position: int = bigint_column()
    """The order within its queue and destination: the insertion time in microseconds. Retries keep it."""
    state: str = text_column()
    """`ready`, `waiting` (until `due_at`) or `held` (until a HoldReleased event)."""
    ready_xid: int | None = bigint_column(sa_column_kwargs={"server_default": sql(_CURRENT_XID_SQL)})
    """The transaction that last made the row ready. `dispatch/backlog.py` finds new work with it."""
    sequence: int
    approved_at: float
    """When policy approved the delivery, or 0 if the delivery has no approval.

    This column and `requested_at` are in epoch seconds on the database's clock.
    """
    requested_at: float | None
    due_at: datetime | None
    expires_at: datetime | None
    lease_until: datetime | None
    token: int = bigint_column()
    retry_state: Json | None = jsonb_column()
    delivery: bytes = bytea_column()


class RecheckRow(SenderTable, table=True):
    """A range of delivery ids that a cancellation may affect, and that must be rechecked with policy."""

    __tablename__ = "rechecks"

    id: str = primary_key_column()
    tenant: str = text_column()
    after_id: str = text_column()
    before_id: str = text_column()
    due_at: datetime = Field(index=True)
    """When the next page of the range is rechecked, in real time and not in the test clock's time."""


class RerouteRow(SenderTable, table=True):
    """A tenant whose queued deliveries may belong to another provider group."""

    __tablename__ = "reroutes"

    tenant: str = primary_key_column()
    after_id: str = text_column()
    """The last delivery id that was checked."""
    due_at: datetime
    """When the tenant's last page was processed, in real time. The oldest `due_at` is processed next."""


class ProviderRow(SenderTable, table=True):
    __tablename__ = "providers"

    tenant: str = primary_key_column()
    key: str = primary_key_column()
    version: str = text_column()
    definition: Json = jsonb_column()
    """The definition without its secret settings, which are encrypted in `secrets`."""
    secrets: bytes = bytea_column()
    next_call_at: float
    """When the rate limit next allows a call, in epoch seconds on the database's clock."""


class ProviderVersionRow(SenderTable, table=True):
    """A version that changes with any of the tenant's providers.

    Replicas read it to validate their caches.
    """

    __tablename__ = "provider_versions"

    tenant: str = primary_key_column()
    version: str = text_column()


class EndpointRow(SenderTable, table=True):
    """The salts from which, with the service's data key, a recipient's webhook secrets are derived."""

    __tablename__ = "endpoints"

    tenant: str = primary_key_column()
    recipient: str = primary_key_column()
    id: str = text_column()
    salt: str = text_column()
    previous: Json | None = jsonb_column()
    """Maps each previous salt to the epoch second at which its secret expires."""


class PendingReceiptRow(SenderTable, table=True):
    """A message for which a provider may still send a receipt."""

    __tablename__ = "pending_receipts"
    __table_args__ = (
        Index("pending_receipts_by_recipient", "recipient", "tenant", postgresql_where=_HAS_RECIPIENT),
    )

    id: str = primary_key_column()
    tenant: str = text_column()
    recipient: str = text_column()
    envelope: Json = jsonb_column()
    provider: str | None = text_column()
    """The key of the provider that was called. NULL in rows written by version 0.1.0."""
    is_received: bool
    created_at: datetime = Field(index=True)


class ReceiptPollRow(SenderTable, table=True):
    """An accepted attempt whose receipts must be polled from the provider."""

    __tablename__ = "receipt_polls"
    __table_args__ = (
        Index("receipt_polls_by_recipient", "recipient", "tenant", postgresql_where=_HAS_RECIPIENT),
    )

    id: str = primary_key_column()
    tenant: str = text_column()
    recipient: str = text_column()
    provider: str = text_column()
    envelope: Json = jsonb_column()
    addresses: Json = jsonb_column()
    """Maps each provider message id that has no receipt yet to its address."""
    can_bounce: bool
    """False if the message may have reached an address that is not in `addresses`."""
    due_at: datetime = Field(index=True)
    created_at: datetime = Field(index=True)


class CallbackNonceRow(SenderTable, table=True):
    """Keyed hashes of a callback's signature, and of the only body that is accepted with it."""

    __tablename__ = "callback_nonces"

    id: str = primary_key_column()
    body_hash: bytes = bytea_column()
    created_at: datetime = Field(index=True)


class AppliedReportRow(SenderTable, table=True):
    """A keyed hash of a callback's report about an address. It does not expire, since a signature may not."""

    __tablename__ = "applied_reports"

    tenant: str = primary_key_column()
    report_hash: bytes = bytea_column(primary_key=True)


class SandboxRow(SenderTable, table=True):
    __tablename__ = "sandbox"

    tenant: str = primary_key_column()
    id: str = primary_key_column()
    recipient: str = text_column(index=True)
    channel: str = text_column()
    item: bytes = bytea_column()
    created_at: datetime = Field(index=True)
