"""The ledger's tables."""

from datetime import datetime
from typing import Literal, NamedTuple, get_args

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

RecipientAction = Literal["opened", "clicked", "read"]
ENGAGEMENT_ACTIONS: tuple[RecipientAction, ...] = get_args(RecipientAction)
"""The actions of a recipient. Each has a column `ACTION_at` in `entries`, and `ACTION_count` in `counts`."""


class LedgerTable(SQLModel, registry=registry()):
    pass


def _build_partial_index(name: str, *columns: str, where: str) -> Index:
    """Return an index that only a query whose conditions imply `where` can use.

    On an empty table all indexes have the same cost. The planner could therefore choose a secondary index for
    a primary key lookup, and the cached plan would scan that entire index as the table grows.
    """
    return Index(name, *columns, postgresql_where=sql(where))


class EntryRow(LedgerTable, table=True):
    """A message, or a run that the scheduler advances. A run's id sorts directly before its messages' ids."""

    __tablename__ = "entries"
    __table_args__ = (
        _build_partial_index(
            "entries_by_dimension_hash", "dimension_hash", "id", where="dimension_hash IS NOT NULL"
        ),
        _build_partial_index(
            "entries_by_recipient", "tenant", "recipient", "id", where="recipient IS NOT NULL"
        ),
        _build_partial_index("entries_by_workspace", "tenant", "workspace", "id", where="workspace <> ''"),
        _build_partial_index(
            "entries_by_key", "tenant", "idempotency_key", "id", where="idempotency_key IS NOT NULL"
        ),
        _build_partial_index(
            "entries_by_address", "tenant", "address_hash", "id", where="address_hash IS NOT NULL"
        ),
        _build_partial_index("entries_skewed", "tenant", "accepted_at", where="skewed"),
    )

    tenant: str = primary_key_column()
    id: str = primary_key_column()
    recipient: str = text_column()
    workflow: str = text_column()
    category: str = text_column()
    channel: str = text_column()
    """Empty for a run."""
    step: str = text_column()
    idempotency_key: str | None = text_column()
    bulk: bool
    urgent_lane: bool | None
    """Whether the entry is on the urgent lane. None if Tocsin 0.1.0 wrote the entry."""
    skewed: bool
    """True if the timestamp in `id` is not `accepted_at`: for a digest, or if the test clock was set."""
    version: int
    accepted_at: datetime
    updated_at: datetime
    recorded_at: datetime
    """When the last report was recorded, in real time. `accepted_at` and `updated_at` use the test clock."""
    dimension_hash: int = bigint_column()
    """A hash of `tenant` and the DIMENSIONS columns, so that one index serves any filter on them."""
    sequence: int
    workspace: str | None = text_column()
    provider: str = text_column()
    status: str = text_column()
    reason: str = text_column()
    """A short reason code to group counts by. `history` has the complete text."""
    history: bytes = bytea_column()
    """One line of JSON per report, in arrival order."""
    opened_at: datetime | None
    clicked_at: datetime | None
    read_at: datetime | None
    address_hash: int | None = bigint_column()
    """A keyed hash of the latest address. `history` has the masked address."""


class LedgerEntry(NamedTuple):
    """The columns of an EntryRow as a tuple, which is cheap enough to create for every outcome."""

    tenant: str
    id: str
    recipient: str
    workflow: str
    category: str
    channel: str
    step: str
    idempotency_key: str | None
    bulk: bool
    urgent_lane: bool | None
    skewed: bool
    version: int
    accepted_at: datetime
    updated_at: datetime
    recorded_at: datetime
    dimension_hash: int
    sequence: int
    workspace: str | None
    provider: str
    status: str
    reason: str
    history: bytes
    opened_at: datetime | None
    clicked_at: datetime | None
    read_at: datetime | None
    address_hash: int | None

    def get_engagement_time(self, action: RecipientAction) -> datetime | None:
        at: datetime | None = getattr(self, f"{action}_at")
        return at

    @property
    def recipient_key(self) -> tuple[str, str, str]:
        """The tenant, recipient and id, which identify this message in `audit`."""
        return self.tenant, self.recipient, self.id


ENTRY_COLUMNS = ", ".join(LedgerEntry._fields)
DIMENSIONS = ("workflow", "category", "channel", "provider", "status", "reason")
"""The columns by which messages are filtered. Counts are grouped by these columns and by `step`."""


class CountRow(LedgerTable, table=True):
    """The number of entries with the same dimensions and step that were accepted in one period.

    It is updated in the same transaction as the entries.
    """

    __tablename__ = "counts"

    tenant: str = primary_key_column()
    scope: str = primary_key_column()
    period_seconds: int = Field(primary_key=True)
    start: datetime = Field(primary_key=True)
    dimension_hash: int = bigint_column(primary_key=True)
    step: str = primary_key_column()
    workflow: str = text_column()
    category: str = text_column()
    channel: str = text_column()
    provider: str = text_column()
    status: str = text_column()
    reason: str = text_column()
    entry_count: int = bigint_column()
    opened_count: int = bigint_column()
    clicked_count: int = bigint_column()
    read_count: int = bigint_column()


class TombstoneRow(LedgerTable, table=True):
    """An entry that retention deleted while its reports could still be redelivered."""

    __tablename__ = "tombstones"

    id: str = primary_key_column()
    sequence: int
    at: datetime = Field(index=True)


class PendingEngagementRow(LedgerTable, table=True):
    """The opens, clicks and reads of a message that has no entry yet. They are retried at `due_at`."""

    __tablename__ = "pending_engagements"
    __table_args__ = (
        _build_partial_index(
            "pending_engagements_by_recipient", "tenant", "recipient", where="recipient IS NOT NULL"
        ),
    )

    tenant: str = primary_key_column()
    id: str = primary_key_column()
    recipient: str | None = text_column()
    opened_at: datetime | None
    clicked_at: datetime | None
    read_at: datetime | None
    created_at: datetime
    due_at: datetime = Field(index=True)


TIME_INDEX_PREDICATE = "at > '-infinity'"
"""An SQL condition that every failure meets. It lets a query use the partial index `failures_by_time`."""


class FailureRow(LedgerTable, table=True):
    """A failed message, a dead letter or a lost offset range, as `kind` specifies."""

    __tablename__ = "failures"
    __table_args__ = (
        _build_partial_index("failures_by_time", "tenant", "at", "id", where=TIME_INDEX_PREDICATE),
        _build_partial_index("failures_by_recipient", "tenant", "recipient", where="recipient IS NOT NULL"),
    )

    tenant: str = primary_key_column()
    id: str = primary_key_column()
    kind: str = text_column()
    service: str | None = text_column()
    error: str = text_column()
    at: datetime
    recipient: str | None = text_column(default=None)
    workspace: str | None = text_column(default=None)
    workflow: str | None = text_column(default=None)
    channel: str | None = text_column(default=None)
    topic: str | None = text_column(default=None)
    partition: int | None = None
    offset: int | None = bigint_column(default=None)
    loss: Json | None = jsonb_column(default=None)
    """The RecordsLost event, for the kind `loss`."""
    scan_dimension_hash: int | None = bigint_column(default=None)
    scan_id: str | None = text_column(default=None)
    """With `scan_dimension_hash`, the cursor of the scan for the entries that a loss affects."""


class OverdueCheckRow(LedgerTable, table=True):
    """An entry that a loss may affect. It fails at `due_at` unless it has a later `sequence` by then."""

    __tablename__ = "overdue_checks"
    __table_args__ = (
        _build_partial_index(
            "overdue_checks_by_recipient", "tenant", "recipient", where="recipient IS NOT NULL"
        ),
    )

    tenant: str = primary_key_column()
    id: str = primary_key_column()
    recipient: str = text_column()
    sequence: int
    reason: str = text_column()
    due_at: datetime = Field(index=True)


class AuditRow(LedgerTable, table=True):
    """An operator's action on a failure."""

    __tablename__ = "audit"
    __table_args__ = (Index("audit_by_recipient", "tenant", "recipient", "failure_id"),)

    tenant: str = primary_key_column()
    id: str = primary_key_column()
    failure_id: str = text_column()
    recipient: str | None = text_column()
    workspace: str | None = text_column()
    action: str = text_column()
    key_id: str = text_column()
    at: datetime
    actor: str | None = text_column()
    """None for an action that version 0.1.0 recorded."""


class ResendRow(LedgerTable, table=True):
    """An operator's request that created the message `id` from the content of `original_id`."""

    __tablename__ = "resends"
    __table_args__ = (Index("resends_by_recipient", "tenant", "recipient", "original_id"),)

    tenant: str = primary_key_column()
    id: str = primary_key_column()
    original_id: str = text_column()
    recipient: str = text_column()
    workspace: str | None = text_column()
    idempotency_key: str | None = text_column()
    actor: str = text_column()
    at: datetime


class StatusWebhookRow(LedgerTable, table=True):
    __tablename__ = "status_webhooks"

    tenant: str = primary_key_column()
    name: str = primary_key_column()
    body: Json = jsonb_column()
