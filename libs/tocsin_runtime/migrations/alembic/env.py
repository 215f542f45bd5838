"""Alembic's entry point, for every history."""

from typing import Any

from alembic import context

from tocsin_runtime.tables import RuntimeTable

history = context.config.attributes["history"]


def is_in_history(name: str | None, object_type: str, _: Any) -> bool:
    """Return whether autogenerate should compare the database object `name` for the current history.

    Two histories share a schema, so autogenerate must not drop the other history's tables.
    """
    if object_type != "table":
        return True
    if history.metadata is RuntimeTable.metadata:
        return name in RuntimeTable.metadata.tables
    return name not in RuntimeTable.metadata.tables and name != "runtime_version"


def render_column_type(object_type: str, item: Any, _: Any) -> Any:
    """Render a SQLModel column type as its underlying SQLAlchemy type."""
    if object_type == "type" and type(item).__module__.startswith("sqlmodel"):
        return f"sa.{item.impl_instance!r}"
    return False


context.configure(
    connection=context.config.attributes["connection"],
    target_metadata=history.metadata,
    version_table=history.version_table,
    include_name=is_in_history,
    render_item=render_column_type,
)
context.run_migrations()
