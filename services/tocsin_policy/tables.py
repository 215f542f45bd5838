"""The tables of the policy service.

`created_id` is a time-ordered id that records when a row was created. Erasing a recipient deletes only the
rows that were created before the erasure.
"""

from datetime import datetime
from typing import NamedTuple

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
    text_array_column,
    text_column,
)


class PolicyTable(SQLModel, registry=registry()):
    pass


class PolicyRevisionRow(PolicyTable, table=True):
    """A per-tenant counter of the policy changes that can affect held messages."""

    __tablename__ = "revisions"

    tenant: str = primary_key_column()
    revision: int = bigint_column()


class SearchKey(NamedTuple):
    """The SQL of a partial index on `recipients`. A query must contain both parts to use the index."""

    expression: str
    predicate: str

    def build_index(self, name: str) -> Index:
        columns = "tenant", sql(self.expression), "recipient"
        return Index(name, *columns, postgresql_where=sql(self.predicate))


ID_KEY = SearchKey("fold_text(recipient)", "recipient <> fold_text(recipient)")
EMAIL_KEY = SearchKey("""fold_text((profile ->> 'email') COLLATE "C")""", "profile ? 'email'")
PHONE_KEY = SearchKey("""reverse((profile ->> 'phone') COLLATE "C")""", "profile ? 'phone'")
"""Reversed, so that the index finds a number by its last digits."""
WORKSPACE_KEY = SearchKey("(profile ->> 'workspace')", "profile ? 'workspace'")
NAME_KEY = SearchKey("build_name_terms(tenant, profile ->> 'name')", "profile ? 'name'")


class RecipientRow(PolicyTable, table=True):
    __tablename__ = "recipients"
    __table_args__ = (
        ID_KEY.build_index("recipients_by_folded_id"),
        EMAIL_KEY.build_index("recipients_by_email"),
        PHONE_KEY.build_index("recipients_by_phone"),
        WORKSPACE_KEY.build_index("recipients_by_workspace"),
        Index(
            "recipients_by_name",
            sql(NAME_KEY.expression),
            postgresql_using="gin",
            postgresql_where=sql(NAME_KEY.predicate),
        ),
    )

    tenant: str = primary_key_column()
    recipient: str = primary_key_column()
    profile: Json = jsonb_column()
    field_timestamps: Json = jsonb_column()
    """When each profile field was last set, in microseconds since the epoch."""
    created_id: str = text_column()


class AwaitedRecipientRow(PolicyTable, table=True):
    """A recipient who does not exist yet, and for whom messages are held."""

    __tablename__ = "awaited_recipients"

    tenant: str = primary_key_column()
    recipient: str = primary_key_column()
    id: str = text_column()
    """The id of the newest held message."""
    expires_at: datetime = Field(index=True)


class PreferencesRow(PolicyTable, table=True):
    """One preference document. The tenant's defaults have an empty `recipient` and `workspace`."""

    __tablename__ = "preferences"

    tenant: str = primary_key_column()
    recipient: str = primary_key_column()
    workspace: str = primary_key_column()
    document: Json = jsonb_column()
    version: int = bigint_column(sa_column_kwargs={"server_default": "0"})
    """The timestamp of the last change, in microseconds."""
    created_id: str = text_column()


class ConsentRow(PolicyTable, table=True):
    __tablename__ = "consents"

    tenant: str = primary_key_column()
    recipient: str = primary_key_column()
    id: str = primary_key_column()
    workspace: str = text_column()
    channel: str = text_column()
    granted: bool
    source: str = text_column()
    at: datetime
    bulk: bool


class MuteRow(PolicyTable, table=True):
    __tablename__ = "mutes"

    tenant: str = primary_key_column()
    recipient: str = primary_key_column()
    subject: str = primary_key_column()
    workspace: str = primary_key_column()
    """Empty if the mute applies in every workspace."""
    created_at: datetime
    created_id: str = text_column()


class DeviceRow(PolicyTable, table=True):
    """A push device. `id` is a hash of `address`, so a new registration replaces the previous one."""

    __tablename__ = "devices"
    __table_args__ = (Index("devices_by_recipient", "recipient", "tenant"),)

    tenant: str = primary_key_column()
    id: str = primary_key_column()
    recipient: str = text_column()
    channel: str = text_column()
    address: str = text_column()
    provider: str | None = text_column(default=None)
    name: str | None = text_column()
    created_id: str = text_column()


class WorkspaceRow(PolicyTable, table=True):
    __tablename__ = "workspaces"
    __table_args__ = (Index("workspaces_by_parent", "parent", "tenant"),)

    tenant: str = primary_key_column()
    id: str = primary_key_column()
    parent: str | None = text_column()
    body: Json = jsonb_column()


class WorkspaceMessageRow(PolicyTable, table=True):
    """A message to a workspace. The run that inserts the row starts the message."""

    __tablename__ = "workspace_messages"

    tenant: str = primary_key_column()
    id: str = primary_key_column()
    progress: bytes | None = bytea_column()
    """The latest WorkspaceProgress, for the runs that reach the step later."""
    expires_at: datetime = Field(index=True)


class WorkspaceSubscriberRow(PolicyTable, table=True):
    """A run whose later steps depend on the status of the workspace's message `message_id`."""

    __tablename__ = "workspace_subscribers"
    __table_args__ = (Index("workspace_subscribers_by_recipient", "recipient", "tenant"),)

    message_id: str = primary_key_column()
    id: str = primary_key_column()
    """The id of the step in the run."""
    tenant: str = text_column()
    recipient: str = text_column()
    envelope: bytes = bytea_column()
    base_sequence: int
    """Added to the message's sequence numbers, so that they exceed those that the run has used."""
    expires_at: datetime = Field(index=True)


class SegmentRow(PolicyTable, table=True):
    __tablename__ = "segments"

    tenant: str = primary_key_column()
    name: str = primary_key_column()
    body: Json = jsonb_column()


class CategoryRow(PolicyTable, table=True):
    __tablename__ = "categories"

    tenant: str = primary_key_column()
    name: str = primary_key_column()
    body: Json = jsonb_column()


class DirectSendKeyRow(PolicyTable, table=True):
    """A key used with `POST /v1/send`. Preferences refer to it as if it were a workflow."""

    __tablename__ = "direct_send_keys"

    tenant: str = primary_key_column()
    name: str = primary_key_column()
    category: str = primary_key_column()
    channels: list[str] = text_array_column()


class RecipientDirectSendKeyRow(PolicyTable, table=True):
    """A direct send key that was used for `recipient`, and is therefore listed in their preferences."""

    __tablename__ = "recipient_direct_send_keys"

    tenant: str = primary_key_column()
    recipient: str = primary_key_column()
    name: str = primary_key_column()
    category: str = primary_key_column()
    workspace: str = primary_key_column()
    """Empty if the message had no workspace."""
    created_id: str = text_column()


class PauseRow(PolicyTable, table=True):
    """A pause. A `name` that contains a slash is internal: a campaign's pause or a discarded pause."""

    __tablename__ = "pauses"
    __table_args__ = (Index("pauses_by_state", "tenant", "state", "version"),)

    tenant: str = primary_key_column()
    name: str = primary_key_column()
    body: Json = jsonb_column()
    state: str = text_column()
    version: int = bigint_column()
    """The timestamp of the last change."""
    created_at: datetime


class StopRow(PolicyTable, table=True):
    __tablename__ = "stops"

    trigger_id: str = primary_key_column()
    recipient: str = primary_key_column()
    """Empty if the stop applies to all recipients of the trigger."""
    tenant: str = primary_key_column()
    reason: str = text_column()
    at: datetime


class CapUsageRow(PolicyTable, table=True):
    __tablename__ = "cap_usages"

    tenant: str = primary_key_column()
    recipient: str = primary_key_column()
    category: str = primary_key_column()
    id: str = primary_key_column()
    """The message id, so that a repeated evaluation does not count the message twice."""
    channel: str = text_column()
    at: datetime
    expires_at: datetime = Field(index=True)


class SuppressionRow(PolicyTable, table=True):
    __tablename__ = "suppressions"
    __table_args__ = (
        Index(
            "suppressions_by_address", "address_hash", "channel", "reason", "sender", "workspace", unique=True
        ),
        Index("suppressions_by_expiry", "expires_at", postgresql_where=sql("expires_at IS NOT NULL")),
    )

    tenant: str = primary_key_column()
    id: str = primary_key_column()
    address_hash: bytes = bytea_column()
    masked: str = text_column()
    channel: str = text_column()
    reason: str = text_column()
    sender: str = text_column()
    """The sending number that the entry is limited to, or an empty string."""
    workspace: str = text_column(sa_column_kwargs={"server_default": ""})
    """The workspace that the entry is limited to, including its children, or an empty string."""
    expires_at: datetime | None
    created_at: datetime


class SuppressionVersionRow(PolicyTable, table=True):
    """When a suppression was last added or removed. An address report older than that time is ignored.

    The row is retained after a removal, so that an older report cannot add the suppression again.
    """

    __tablename__ = "suppression_versions"

    tenant: str = primary_key_column()
    entry_hash: bytes = bytea_column(primary_key=True)
    changed_at: int = bigint_column(index=True)
    """Microseconds since the epoch."""
