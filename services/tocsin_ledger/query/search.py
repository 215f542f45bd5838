"""Searches entries, newest first, using the most selective index."""

from collections.abc import Collection

from tocsin.models.messages import NO_REASON, MessageFilter
from tocsin_events import ids
from tocsin_ledger.query.addresses import resolve_address_hash
from tocsin_ledger.query.sql_filters import (
    EntryFilter,
    SqlParameters,
    build_dimension_conditions,
    build_entry_conditions,
    build_range_conditions,
    get_id_bounds,
    join_conditions,
)
from tocsin_ledger.tables import ENTRY_COLUMNS, LedgerEntry
from tocsin_ledger.write.counters import DAY, build_scope
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.runtime import Runtime

_SELECT_BY_ID = f"SELECT {ENTRY_COLUMNS} FROM entries WHERE tenant = $1 AND id = ANY($2) ORDER BY id DESC"
_SELECT_KEY_ID_RANGE = "SELECT min(id), max(id) FROM entries WHERE tenant = $1 AND idempotency_key = $2"


async def load_entries(db: Queries, tenant: str, entry_ids: Collection[str]) -> list[LedgerEntry]:
    return [LedgerEntry._make(row) for row in await db.fetch(_SELECT_BY_ID, tenant, entry_ids)]


async def resolve_filters(runtime: Runtime, tenant: str, requested: MessageFilter) -> EntryFilter:
    filters = EntryFilter(**dict(requested))
    if filters.address:
        filters.address_hash = await resolve_address_hash(runtime, tenant, filters.address)
    if filters.reason == NO_REASON:
        filters.reason = ""
    return await simplify_filters(runtime.db, tenant, filters)


async def simplify_filters(db: Queries, tenant: str, filters: EntryFilter) -> EntryFilter:
    """Replace `filters.idempotency_key` with a trigger id if the key identifies exactly one trigger.

    Almost every key does, and searching and counting by trigger id is faster.
    """
    if filters.idempotency_key and not filters.trigger_id:
        [(first, last)] = await db.fetch(_SELECT_KEY_ID_RANGE, tenant, filters.idempotency_key)
        if first and ids.get_trigger_id(first) == ids.get_trigger_id(last):
            return filters.model_copy(
                update={"trigger_id": ids.get_trigger_id(first), "idempotency_key": None}
            )
    return filters


def _build_hash_query(hashes: str, where: str, limit: str) -> str:
    """Return a query for the newest entries that have one of `hashes` and match `where`.

    Only the `limit` hashes with the newest entries can contribute to the page, so only those are scanned.
    """
    newest_query = f"SELECT id FROM entries WHERE dimension_hash = hash AND {where} ORDER BY id DESC"
    return f"""
        SELECT id FROM (
            SELECT hash FROM unnest({hashes}::bigint[]) AS hash, LATERAL ({newest_query} LIMIT 1) AS top
            ORDER BY id DESC LIMIT {limit}
        ) AS hashes, LATERAL ({newest_query} LIMIT {limit}) AS page"""


class EntrySearch:
    """A search for the entries of `tenant` that match `filters`.

    `statuses` restricts the result further. Entries of runs are excluded unless `include_runs` is true.
    """

    def __init__(
        self,
        db: Queries,
        tenant: str,
        filters: EntryFilter,
        statuses: Collection[str] | None = None,
        include_runs: bool = False,
    ) -> None:
        self.db = db
        self.tenant = tenant
        self.filters = filters
        self.statuses = statuses
        self.include_runs = include_runs

    async def find_newest_ids(self, limit: int, before: str | None = None) -> list[str]:
        """Return the ids of the newest `limit` matching entries, below the id `before` if it is given."""
        filters, params = self.filters, SqlParameters()
        hashes = await self._find_dimension_hashes()
        if hashes == []:
            return []
        limit_param, entry_conditions = params(limit), build_entry_conditions(params, filters)
        range_conditions = build_range_conditions(
            params, get_id_bounds(filters, before), filters.since, filters.until
        )
        queries = (
            [
                _build_hash_query(
                    params(hashes), join_conditions(range_conditions.pop(0), *entry_conditions), limit_param
                )
            ]
            if hashes
            else []
        )
        for range_condition in range_conditions:
            where = join_conditions(
                f"tenant = {params(self.tenant)}",
                range_condition,
                *self._build_dimension_conditions(params),
                *entry_conditions,
            )
            queries.append(f"SELECT id FROM entries WHERE {where}")
        pages = " UNION ALL ".join(f"({query} ORDER BY id DESC LIMIT {limit_param})" for query in queries)
        merged = f"SELECT id FROM ({pages}) AS pages ORDER BY id DESC LIMIT {limit_param}"
        return [row[0] for row in await self.db.fetch(merged, *params)]

    def _build_dimension_conditions(self, params: SqlParameters) -> list[str]:
        return build_dimension_conditions(params, self.filters, self.statuses, self.include_runs)

    async def _load_counts_by_hash(self, scope: str, apply_filters: bool = True) -> dict[int, int]:
        params = SqlParameters([self.tenant, scope, DAY])
        where = join_conditions(
            "tenant = $1 AND scope = $2 AND period_seconds = $3",
            *(self._build_dimension_conditions(params) if apply_filters else ()),
        )
        rows = await self.db.fetch(
            f"SELECT dimension_hash, sum(entry_count)::bigint FROM counts WHERE {where} GROUP BY 1", *params
        )
        return dict(map(tuple, rows))

    async def _find_dimension_hashes(self) -> list[int] | None:
        """Return the dimension hashes that match the filters, or None if another index is more selective."""
        filters = self.filters
        if filters.recipient or filters.address or filters.idempotency_key or filters.run_id:
            return None
        tenant_counts = await self._load_counts_by_hash(build_scope("tenant"))
        if not filters.workspace:
            return list(tenant_counts)
        workspace_counts = await self._load_counts_by_hash(
            build_scope("workspace", filters.workspace), apply_filters=False
        )
        hashes = [value for value in workspace_counts if value in tenant_counts]
        return (
            hashes if sum(tenant_counts[value] for value in hashes) < sum(workspace_counts.values()) else None
        )
