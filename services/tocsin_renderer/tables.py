"""The renderer's tables."""

from datetime import datetime

from sqlalchemy import ARRAY, Column, Integer
from sqlalchemy.orm import registry
from sqlmodel import Field, SQLModel

from tocsin_runtime.database.columns import bigint_column, bytea_column, primary_key_column, text_column


class RendererTable(SQLModel, registry=registry()):
    pass


class DefinitionRow(RendererTable, table=True):
    """The current version of a template, a layout or branding."""

    __tablename__ = "definitions"

    tenant: str = primary_key_column()
    kind: str = primary_key_column()
    name: str = primary_key_column()
    version: int = bigint_column()
    body: str | None = text_column()
    """The definition's JSON, stored as text because jsonb would reorder the keys of a webhook payload.

    None if the definition is deleted. The row remains so that version numbers continue if the name is reused.
    """


class VersionRow(RendererTable, table=True):
    """One entry in the version history of a template or layout."""

    __tablename__ = "versions"

    tenant: str = primary_key_column()
    kind: str = primary_key_column()
    name: str = primary_key_column()
    version: int = bigint_column(primary_key=True)
    body: str | None = text_column()
    """None for a deletion."""
    created_at: datetime | None
    actor: str | None = text_column()
    restored_from: int | None


class RetiredTemplateRow(RendererTable, table=True):
    """The last content of a template's removed channels, for messages accepted before the removal."""

    __tablename__ = "retired_templates"

    tenant: str = primary_key_column()
    name: str = primary_key_column()
    channels: str = primary_key_column()
    """The removed channels, comma-separated. Removing the same channels again replaces the row."""
    body: str = text_column()
    """A RetiredTemplate, as JSON."""


class TemplateRevisionRow(RendererTable, table=True):
    """A tenant's revision, which changes whenever the tenant saves or deletes a definition.

    Each renderer process reads this one value to check whether its cached definitions are current.
    """

    __tablename__ = "revisions"

    tenant: str = primary_key_column()
    revision: str = text_column()


class CopyLookupResultRow(RendererTable, table=True):
    """Policy's response to a preview's CopyLookup. The request that waits for it deletes the row."""

    __tablename__ = "copy_lookup_results"

    tenant: str = primary_key_column()
    id: str = primary_key_column()
    omitted_indexes: list[int] = Field(sa_column=Column(ARRAY(Integer), nullable=False))
    created_at: datetime


class RenderQueueRow(RendererTable, table=True):
    """A render request that waits for the worker pool."""

    __tablename__ = "render_queue"

    tenant: str = primary_key_column()
    priority: int = Field(primary_key=True)
    """The index of the request's lane in LANES."""
    id: str = primary_key_column()
    """The request's deduplication key, which starts with the message id."""
    recipient: str = text_column()
    request: bytes = bytea_column()
    due_at: datetime
    """When the row can be claimed. For a claimed row, the expiry of its lease."""
