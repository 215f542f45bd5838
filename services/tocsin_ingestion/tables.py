"""The tables of ingestion."""

from datetime import datetime, timedelta

from sqlalchemy import ARRAY, BigInteger, Double, Index
from sqlalchemy.orm import registry
from sqlmodel import Field, SQLModel

from tocsin.models.base import Json
from tocsin_runtime.database.columns import (
    bigint_column,
    bytea_column,
    jsonb_column,
    primary_key_column,
    text_array_column,
    text_column,
)


class IngestionTable(SQLModel, registry=registry()):
    pass


class WorkflowRow(IngestionTable, table=True):
    """The latest version of a workflow. A deleted workflow keeps its row, so no version number is reused."""

    __tablename__ = "workflows"

    tenant: str = primary_key_column()
    name: str = primary_key_column()
    version: int
    deleted: bool = False
    event_types: list[str] = text_array_column()


class WorkflowVersionRow(IngestionTable, table=True):
    """Who saved a workflow version, and when. Its body is in `copies`."""

    __tablename__ = "workflow_versions"

    tenant: str = primary_key_column()
    name: str = primary_key_column()
    version: int = bigint_column(primary_key=True)
    created_at: datetime
    actor: str = text_column()
    restored_from: int | None


class WaitSubscriptionRow(IngestionTable, table=True):
    """An event type that a workflow version awaits. The test clock does not affect its times."""

    __tablename__ = "wait_subscriptions"

    tenant: str = primary_key_column()
    workflow: str = primary_key_column()
    version: int = Field(primary_key=True)
    event_type: str = primary_key_column()
    lookback: timedelta
    expires_at: datetime | None
    """Null for the current version. Each report of the scheduler extends it."""
    oldest_run_at: datetime | None
    """When the oldest run that can still wait was accepted, as of `reported_at`."""
    reported_at: datetime | None


class AwaitedEventRow(IngestionTable, table=True):
    """A domain event, under one key that a wait_for step can wait for."""

    __tablename__ = "awaited_events"
    __table_args__ = (
        Index("awaited_events_by_key", "key", "accepted_at"),
        Index("awaited_events_by_type", "tenant", "event_type", "created_at"),
        Index("awaited_events_by_value", "value_hashes", postgresql_using="gin"),
    )

    id: str = primary_key_column()
    key: str = primary_key_column()
    tenant: str = text_column()
    event_type: str = text_column()
    accepted_at: datetime
    created_at: datetime
    """Like `accepted_at`, but the test clock does not affect it."""
    data: bytes = bytea_column()
    value_hashes: list[int] = Field(sa_type=ARRAY(BigInteger))
    """The hashes of the values in `data`, so that an erasure finds the events that name a recipient."""


class IdempotencyKeyRow(IngestionTable, table=True):
    __tablename__ = "idempotency_keys"

    key_hash: bytes = bytea_column(primary_key=True)
    fingerprint: bytes | None = bytea_column()
    trigger_id: str = text_column()
    """For a domain event, the ids of all of its triggers, separated by spaces."""
    created_at: datetime = Field(index=True)


class TenantTokenBucketRow(IngestionTable, table=True):
    """The token bucket of a tenant that has a rate limit."""

    __tablename__ = "token_buckets"

    tenant: str = primary_key_column()
    rate: str = text_column()
    full_at: float = Field(sa_type=Double)
    """When the bucket is full again, in Unix seconds. The test clock does not affect it."""


class CancellableRow(IngestionTable, table=True):
    """A trigger that a cancellation may need to look up."""

    __tablename__ = "cancellables"

    trigger_id: str = primary_key_column()
    tenant: str = text_column()
    key_hash: bytes = bytea_column(index=True)
    """The hash of the trigger's workflow and cancellation key, or of its campaign."""
    recipient_hashes: bytes | None = bytea_column()
    """The concatenated 8-byte hashes of the trigger's recipients. Null if the trigger has an audience."""
    stops_on_any_read: bool
    expires_at: datetime = Field(index=True)


class FanOutRow(IngestionTable, table=True):
    """Runs that have not started: one trigger's audiences, or triggers that exceeded the in-flight window."""

    __tablename__ = "fan_outs"
    __table_args__ = (Index("fan_outs_by_window", "tenant", "lane", "due_at"),)

    trigger_id: str = primary_key_column()
    """A generated id if the row has no audiences. A cancel then leaves the row, and policy applies it."""
    tenant: str = text_column()
    lane: str = text_column()
    cursors: bytes = bytea_column()
    due_at: datetime | None
    """When the next page is due, regardless of the test clock. Null while its campaign is paused."""


class AudienceRow(IngestionTable, table=True):
    __tablename__ = "audiences"

    tenant: str = primary_key_column()
    name: str = primary_key_column()
    size: int = bigint_column(default=0)


class MemberRow(IngestionTable, table=True):
    __tablename__ = "members"
    __table_args__ = (Index("members_by_recipient", "recipient", "tenant"),)

    tenant: str = primary_key_column()
    audience: str = primary_key_column()
    recipient: str = primary_key_column()
    added_at: int = bigint_column()


class SegmentScanRow(IngestionTable, table=True):
    """The position of the scan for one trigger's segments. Its matches are stored in `members`."""

    __tablename__ = "segment_scans"

    trigger_id: str = primary_key_column()
    tenant: str = text_column()
    filters: bytes = bytea_column()
    accepted_at: datetime
    last_scanned: str = text_column(default="")
    match_count: int = bigint_column(default=0)
    is_complete: bool = False
    is_awaited: bool = False
    """Whether the fan-out has started every match so far, so that the next page must wake it."""
    requested_at: datetime | None = None
    is_requested: bool = False
    """Whether the page that was requested at `requested_at` has not arrived."""


class CampaignRow(IngestionTable, table=True):
    __tablename__ = "campaigns"

    tenant: str = primary_key_column()
    name: str = primary_key_column()
    body: Json = jsonb_column()
    status: str = text_column(default="draft")
    paused: bool = False
    next_at: datetime | None = Field(default=None, index=True)
    trigger_id: str | None = text_column(default=None)
    recipients: int = bigint_column(default=0)
    started: int = bigint_column(default=0)
    error: str | None = text_column(default=None)


class SourceRow(IngestionTable, table=True):
    __tablename__ = "sources"

    name: str = primary_key_column()
    topic: str = text_column()
    cluster: str = text_column(default="")
    """Kafka's id of the cluster that has the topic. Empty for Tocsin's own cluster."""
    tenant: str = text_column()
    body: Json = jsonb_column()
    secrets: bytes | None = bytea_column(default=None)
    """The encrypted passwords and keys, which `body` omits."""
    generation: int = bigint_column()
    """When the offsets were last initialized, in microseconds. A new topic, tenant or `start` resets it."""
    has_baseline: bool = False
    """Whether each partition that existed when this generation began has a row in `source_offsets`."""
    error: str | None = text_column(default=None)
    """The last error of the source's readers."""
    error_at: datetime | None = None
    is_failing: bool = False


class SourceOffsetRow(IngestionTable, table=True):
    """The offsets that one generation of a source has consumed from a partition.

    The row outlives the source, so that a replay can be detected.
    """

    __tablename__ = "source_offsets"

    topic: str = primary_key_column()
    generation: int = bigint_column(primary_key=True)
    partition: int = Field(primary_key=True)
    cluster: str = text_column(default="")
    tenant: str = text_column()
    first_offset: int = bigint_column()
    next_offset: int = bigint_column()
    max_timestamp: int = bigint_column()
    """The highest timestamp of the consumed records, in milliseconds. A recreated topic has newer records."""
    topic_id: str | None = text_column(default=None)
    """Kafka's id of the topic. Null if Tocsin 0.1.0 stored the row, or if Kafka is older than 2.8."""
