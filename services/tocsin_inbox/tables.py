"""The inbox's tables. Lock a recipient's row in `inboxes` before changing their items or counters."""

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

_ORDER_COLUMNS = "tenant", "recipient", "workspace", "position"


class InboxTable(SQLModel, registry=registry()):
    pass


class InboxRow(InboxTable, table=True):
    __tablename__ = "inboxes"

    tenant: str = primary_key_column()
    recipient: str = primary_key_column()
    position: int = bigint_column()
    """A number that increases with every change to the inbox.

    It is assigned under this row's lock, so it follows commit order.
    """


class InboxCounterRow(InboxTable, table=True):
    """The item counts of one recipient in one workspace."""

    __tablename__ = "item_counters"

    tenant: str = primary_key_column()
    recipient: str = primary_key_column()
    workspace: str = primary_key_column()
    """Empty for items without a workspace."""
    total: int = bigint_column()
    unread: int = bigint_column()
    unseen: int = bigint_column()


class InboxItemRow(InboxTable, table=True):
    __tablename__ = "items"
    __table_args__ = (
        Index("items_in_order", *_ORDER_COLUMNS),
        Index("items_unread", *_ORDER_COLUMNS, postgresql_where=sql("read_at IS NULL")),
        Index("items_unseen", *_ORDER_COLUMNS, postgresql_where=sql("seen_at IS NULL")),
        Index("items_by_category", "tenant", "recipient", "workspace", "category", "position"),
        Index(
            "items_by_group_key",
            "group_key",
            "recipient",
            "tenant",
            postgresql_where=sql("group_key IS NOT NULL AND read_at IS NULL"),
        ),
        Index("items_by_group_id", "group_id", postgresql_where=sql("group_id IS NOT NULL")),
    )

    id: str = primary_key_column()
    tenant: str = text_column()
    recipient: str = text_column()
    workspace: str = text_column()
    position: int = bigint_column()
    workflow: str = text_column()
    version: int = bigint_column()
    category: str = text_column()
    content: Json = jsonb_column()
    created_at: datetime
    seen_at: datetime | None
    read_at: datetime | None
    group_key: str | None = text_column()
    group_id: str | None = text_column()
    """For an item with a `group_key`: the id of its first message."""
    count: int = bigint_column(sa_column_kwargs={"server_default": "1"})


class GroupMessageRow(InboxTable, table=True):
    """A message that was merged into the item that has the same `group_id`."""

    __tablename__ = "group_messages"

    id: str = primary_key_column()
    group_id: str = text_column(index=True)
    tenant: str = text_column()
    recipient: str = text_column()
    workspace: str = text_column()
    workflow: str = text_column()
    version: int = bigint_column()
    created_at: datetime
    is_dismissed: bool = Field(sa_column_kwargs={"server_default": "false"})
    """True if it was read or deleted through an earlier id of the item, which no longer counts it."""


class MirrorRow(InboxTable, table=True):
    """A tenant's Centrifugo settings, and the last publish error."""

    __tablename__ = "mirrors"

    tenant: str = primary_key_column()
    url: str = text_column()
    channel: str = text_column()
    api_key: bytes = bytea_column()
    """Centrifugo's API key, encrypted with the service's data key."""
    error: str | None = text_column()


class PublicationRow(InboxTable, table=True):
    """A message whose item has not yet been published to its tenant's Centrifugo."""

    __tablename__ = "publications"
    __table_args__ = (Index("publications_due", "tenant", "due_at"),)

    id: str = primary_key_column()
    tenant: str = text_column()
    due_at: datetime
    expires_at: datetime
    attempts: int = Field(default=0)
