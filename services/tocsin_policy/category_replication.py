"""Publishes whether each category is required, because a preview must then omit the unsubscribe link."""

from tocsin_events import ids
from tocsin_events.control import DefinitionChanged
from tocsin_runtime.background.task import BackgroundTask
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.definitions.cache import build_latest_body_sql, publish_definition

_SELECT_UNPUBLISHED = f"""
SELECT tenant, name FROM categories c
WHERE body @> '{{"required": true}}' AND ({build_latest_body_sql("c.tenant", "'category'", "c.name")}) IS NULL
LIMIT 500 FOR UPDATE
"""


async def publish_category(tx: Transaction, tenant: str, key: str, *, is_required: bool) -> None:
    """Publish a change of `required`. Call this after writing the category's row, which orders the calls."""
    version, body = ids.get_current_timestamp(), {"required": True} if is_required else None
    await publish_definition(
        tx, DefinitionChanged(tenant=tenant, kind="category", name=key, version=version, body=body)
    )


class CategoryBackfillTask(BackgroundTask):
    """Publishes the required categories that were stored before categories were replicated."""

    async def run_once(self) -> float:
        async with self.runtime.transaction() as tx:
            rows = await tx.fetch(_SELECT_UNPUBLISHED)
            for tenant, key in rows:
                await publish_category(tx, tenant, key, is_required=True)
        return 0 if rows else 24 * 3600
