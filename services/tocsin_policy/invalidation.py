"""Emission of `PolicyChanged` events, which cause the matching held messages to be evaluated again."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from tocsin.models.base import Json
from tocsin.models.settings import TenantSettings
from tocsin_events import ids
from tocsin_events.control import DefinitionChanged, PolicyChanged
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.definitions.cache import fetch_latest_body, store_definitions

_TIMING_SETTINGS = {"time_zone", "digest_time", "digest_day", "interrupting_channels"}
_INCREMENT_REVISION = """
INSERT INTO revisions (tenant, revision) VALUES ($1, 1)
ON CONFLICT (tenant) DO UPDATE SET revision = revisions.revision + 1 RETURNING revision
"""


async def emit_policy_changes(tx: Transaction, changes: Iterable[tuple[str, Json]]) -> None:
    """Emit an event for each of `changes`, which are pairs of a tenant and fields of `PolicyChanged`.

    Call this function last in `tx`. It locks each tenant's revision row until the commit, so that revisions
    increase in commit order.
    """
    fields_by_tenant = defaultdict(list)
    for tenant, fields in changes:
        fields_by_tenant[tenant].append(fields)
    for tenant in sorted(fields_by_tenant):
        revision = await tx.fetchval(_INCREMENT_REVISION, tenant)
        for fields in fields_by_tenant[tenant]:
            tx.emit(PolicyChanged(id=ids.generate_id(), tenant=tenant, revision=revision, **fields))


async def list_workspace_and_children(tx: Transaction, tenant: str, workspace: str) -> list[str]:
    sql = "SELECT id FROM workspaces WHERE tenant = $1 AND parent = $2"
    return [workspace, *(row["id"] for row in await tx.fetch(sql, tenant, workspace))]


async def _fetch_timing_settings(tx: Transaction, tenant: str) -> Any:
    """Read the tenant settings that affect the release times of holds.

    They are read from the database, because the definition cache would miss the uncommitted writes of `tx`.
    """
    settings = TenantSettings.from_stored(await fetch_latest_body(tx, tenant, "settings", "") or {})
    return settings.model_dump(include=_TIMING_SETTINGS)


async def handle_definition_changes(tx: Transaction, definitions: list[DefinitionChanged]) -> None:
    """Store `definitions`, and invalidate the holds of each tenant whose timing settings changed."""
    previous = {
        definition.tenant: await _fetch_timing_settings(tx, definition.tenant)
        for definition in definitions
        if definition.kind == "settings"
    }
    await store_definitions(tx, definitions)
    changed = [tenant for tenant in previous if await _fetch_timing_settings(tx, tenant) != previous[tenant]]
    await emit_policy_changes(tx, [(tenant, {}) for tenant in changed])
