"""Database operations on templates, layouts and branding."""

from datetime import datetime
from typing import Literal

from sqlmodel import col, delete, select
from sqlmodel.sql.expression import SelectOfScalar

from tocsin.models.templates import Layout, Template
from tocsin_events import ids
from tocsin_renderer.built_in import load_built_in_layouts
from tocsin_renderer.definitions.retired_templates import (
    RetiredTemplate,
    list_removed_channels,
    select_referenced_layouts,
)
from tocsin_renderer.tables import DefinitionRow, RetiredTemplateRow, TemplateRevisionRow, VersionRow
from tocsin_runtime.audit.recording import Author
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.database.transaction import Transaction

DefinitionKind = Literal["template", "layout", "branding"]
MAX_STORED_VERSIONS = 50


def select_definitions(tenant: str, kind: DefinitionKind) -> SelectOfScalar[DefinitionRow]:
    return (
        select(DefinitionRow).filter_by(tenant=tenant, kind=kind).where(col(DefinitionRow.body).is_not(None))
    )


async def save_definition(
    tx: Transaction,
    author: Author,
    kind: DefinitionKind,
    name: str,
    body: str | None,
    restored_from: int | None = None,
) -> int:
    """Save `body`, or delete the definition if `body` is None, and return the definition's version.

    The version is incremented only if `body` differs from the stored body. The caller must hold the lock from
    `tx.acquire_locks(tenant)`.
    """
    primary_key = {"tenant": author.tenant, "kind": kind, "name": name}
    current = await tx.fetch_first(select(DefinitionRow).filter_by(**primary_key))
    if current and current.body == body:
        return current.version
    version = current.version + 1 if current else 1
    if kind != "branding":
        is_expired = col(VersionRow.version) <= version - MAX_STORED_VERSIONS
        await tx.execute_statement(delete(VersionRow).filter_by(**primary_key).where(is_expired))
        await tx.upsert(
            VersionRow(
                **primary_key,
                version=version,
                body=body,
                created_at=tx.now,
                actor=author.actor,
                restored_from=restored_from,
            )
        )
    await tx.upsert(DefinitionRow(**primary_key, version=version, body=body))
    await tx.upsert(TemplateRevisionRow(tenant=author.tenant, revision=ids.generate_id()))
    return version


async def retire_removed_channels(
    tx: Queries, tenant: str, name: str, replacement: Template | None, now: datetime
) -> None:
    """Store the template `name` as retired if `replacement` lacks one of its channels.

    `replacement` is None for a deletion. The caller must hold the lock from `tx.acquire_locks(tenant)`.
    """
    row = await tx.fetch_first(select_definitions(tenant, "template").filter_by(name=name))
    if not (row and row.body):
        return
    template = Template.from_stored_json(row.body)
    if channels := list_removed_channels(template, replacement):
        layouts = select_referenced_layouts(row.body, await read_layouts(tx, tenant))
        body = RetiredTemplate(template=template, layouts=layouts, retired_at=now).model_dump_json(
            exclude_defaults=True
        )
        await tx.upsert(RetiredTemplateRow(tenant=tenant, name=name, channels=",".join(channels), body=body))


async def read_layouts(db: Queries, tenant: str) -> dict[str, Layout]:
    rows = await db.fetch_all(select_definitions(tenant, "layout"))
    custom = {
        row.name: merge_with_built_in(row.name, Layout.from_stored_json(row.body or "")) for row in rows
    }
    return load_built_in_layouts() | custom


def merge_with_built_in(key: str, layout: Layout) -> Layout:
    """Return `layout` with its unset fields taken from the built-in layout `key`, if there is one."""
    built_in = load_built_in_layouts().get(key)
    return built_in.model_copy(update=layout.model_dump(exclude_none=True)) if built_in else layout
