"""The `copies` table, which replicates definitions that other services own, and its in-memory cache."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from cachetools import FIFOCache

from tocsin.models.base import Json
from tocsin.models.settings import TenantSettings
from tocsin.models.workflows import Workflow
from tocsin_events.control import DefinitionChanged
from tocsin_runtime.database.queries import Queries, transpose_rows
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.definitions.compiled_workflow import CompiledWorkflow
from tocsin_runtime.errors import MissingDefinitionError
from tocsin_runtime.security.tokens import ALL_KEYS, Credential

_TTL_SECONDS = 1.0
"""The maximum delay before this process reads a change that another replica stored."""
_REFRESH_SECONDS = 0.25
"""One caller refreshes an entry this long before it expires, so that concurrent callers do not all query."""
_MAX_ENTRIES = 10_000

type _DefinitionKey = tuple[str, str, str]
"""The tenant, kind and name of a definition."""


def build_latest_body_sql(tenant: str, kind: str, name: str) -> str:
    """Return a query for the latest body of a definition. Each argument is an SQL expression.

    The columns of `copies` shadow outer columns, so qualify an outer `tenant`, `kind` or `name`.
    """
    return f"""SELECT body FROM copies WHERE (tenant, kind, name) = ({tenant}, {kind}, {name})
               ORDER BY version DESC LIMIT 1"""


_LATEST_BODY = build_latest_body_sql("$1", "$2", "$3")
_LATEST_BODIES = f"""
SELECT tenant_id, definition_name, body
FROM unnest($2::text[], $3::text[]) AS requested (tenant_id, definition_name),
    LATERAL ({build_latest_body_sql("tenant_id", "$1", "definition_name")}) AS latest
"""


async def fetch_latest_body(db: Queries, tenant: str, kind: str, name: str) -> Json | None:
    """Return the latest body of a definition, bypassing the cache. None if it is missing or deleted."""
    body: Json | None = await db.fetchval(_LATEST_BODY, tenant, kind, name)
    return body


async def fetch_latest_bodies(
    db: Queries, kind: str, keys: Collection[tuple[str, str]]
) -> dict[tuple[str, str], Json | None]:
    """Return the latest body for each (tenant, name) in `keys`, bypassing the cache.

    A deleted definition maps to None. A definition that was never replicated is omitted.
    """
    rows = await db.fetch(_LATEST_BODIES, kind, *transpose_rows([*keys])) if keys else []
    return {(tenant, name): body for tenant, name, body in rows}


async def list_tenants(db: Queries, kind: str) -> list[str]:
    """Return the sorted ids of the tenants that have a definition of `kind`."""
    rows = await db.fetch("SELECT DISTINCT tenant FROM copies WHERE kind = $1 ORDER BY 1", kind)
    return [row["tenant"] for row in rows]


@dataclass(slots=True)
class _CacheEntry:
    value: Any
    expires_at: float
    is_refreshing: bool = False


class DefinitionCache:
    def __init__(self) -> None:
        # A workflow version is immutable. FIFO eviction needs no bookkeeping on a hit, unlike LRU.
        self._workflows: FIFOCache[tuple[str, str, int], CompiledWorkflow] = FIFOCache(_MAX_ENTRIES)
        self._latest: FIFOCache[_DefinitionKey, _CacheEntry] = FIFOCache(_MAX_ENTRIES)

    async def get_workflow(self, db: Queries, tenant: str, key: str, version: int) -> CompiledWorkflow:
        """Return `version` of the workflow `key`.

        Raise MissingDefinitionError if that version is not replicated yet, so that the caller is retried.
        """
        try:
            return self._workflows[tenant, key, version]
        except KeyError:
            pass
        body = await db.fetchval(
            "SELECT body FROM copies WHERE tenant = $1 AND kind = 'workflow' AND name = $2 AND version = $3",
            tenant,
            key,
            version,
        )
        if body is None:
            raise MissingDefinitionError(f"version {version} of the workflow {key} has not arrived")
        workflow = CompiledWorkflow(key, version, Workflow.from_stored(body))
        self._workflows[tenant, key, version] = workflow
        return workflow

    async def list_current_workflows(
        self, db: Queries, tenant: str, key: str | None = None
    ) -> list[CompiledWorkflow]:
        """Return the latest version of every workflow of `tenant`, or only of the workflow `key`."""
        rows = await db.fetch(
            """SELECT DISTINCT ON (name) name, version, body IS NULL AS is_deleted FROM copies
               WHERE tenant = $1 AND kind = 'workflow' AND ($2::text IS NULL OR name = $2)
               ORDER BY name, version DESC""",
            tenant,
            key,
        )
        return [
            await self.get_workflow(db, tenant, name, version)
            for name, version, is_deleted in rows
            if not is_deleted
        ]

    async def get_settings(self, db: Queries, tenant: str) -> TenantSettings:
        return await self._get_cached(db, (tenant, "settings", ""), _parse_settings)

    async def is_revoked(self, db: Queries, credential: Credential) -> bool:
        for key_id in credential.id, ALL_KEYS:
            if await self._get_cached(db, (credential.tenant, "revoked_key", key_id), _is_present):
                return True
        return False

    async def _get_cached[T](self, db: Queries, key: _DefinitionKey, parse: Callable[[Json | None], T]) -> T:
        cache = self._latest  # If `invalidate` runs during the query, the stale value goes to the old cache.
        now = time.monotonic()  # It precedes the query, so that a slow query does not extend the TTL.
        entry = cache.get(key)
        if not entry or now >= entry.expires_at - (0 if entry.is_refreshing else _REFRESH_SECONDS):
            if entry:
                entry.is_refreshing = True
            entry = cache[key] = _CacheEntry(parse(await fetch_latest_body(db, *key)), now + _TTL_SECONDS)
        value: T = entry.value
        return value

    def invalidate(self) -> None:
        self._latest = FIFOCache(_MAX_ENTRIES)


def _parse_settings(body: Json | None) -> TenantSettings:
    return TenantSettings.from_stored(body or {})


def _is_present(body: Json | None) -> bool:
    return body is not None


async def store_definitions(tx: Transaction, definitions: list[DefinitionChanged]) -> None:
    """Insert the definitions of the kinds that this service replicates, and invalidate the cache."""
    kinds = {"settings", "revoked_key", *tx.runtime.service.definition_kinds}
    rows = [
        (definition.tenant, definition.kind, definition.name, definition.version, definition.body)
        for definition in definitions
        if definition.kind in kinds
    ]
    if rows:
        await tx.execute(
            """INSERT INTO copies (tenant, kind, name, version, body)
               SELECT * FROM unnest($1::text[], $2::text[], $3::text[], $4::bigint[], $5::jsonb[])
               ORDER BY 1, 2, 3, 4 ON CONFLICT DO NOTHING""",
            *transpose_rows(rows),
        )
        tx.after_commit(tx.runtime.definitions.invalidate)


async def publish_definition(tx: Transaction, definition: DefinitionChanged) -> None:
    """Emit `definition`, and update the owning service's copy in the same transaction."""
    await store_definitions(tx, [definition])
    tx.emit(definition)
