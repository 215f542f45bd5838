"""Converts filters to SQL conditions. Values are always bound as parameters."""

from collections.abc import Collection
from datetime import UTC, datetime, timedelta
from typing import Any

from tocsin.models.messages import STATUS_GROUPS, MessageFilter, StatsFilter
from tocsin_events import ids
from tocsin_ledger.tables import DIMENSIONS
from tocsin_ledger.write.fold import MAX_ID_SKEW_SECONDS, RUN_CHANNEL, STATUS_WEBHOOK_WORKFLOW

EPOCH = datetime.fromtimestamp(0, UTC)
MAX_TIME = datetime(3000, 1, 1, tzinfo=UTC)
_ID_UPPER_BOUND = "g"


class EntryFilter(StatsFilter):
    """A request's filters in their stored form. See `search.resolve_filters`."""

    address_hash: int | None = None


class SqlParameters(list[Any]):
    """The parameters of a query. Calling an instance appends a value and returns its placeholder."""

    def __call__(self, value: Any) -> str:
        self.append(value)
        return f"${len(self)}"

    def build_equality_conditions(self, source: object, *names: str) -> list[str]:
        """Return a condition for each attribute of `source` in `names` that is not None."""
        return [f"{name} = {self(value)}" for name in names if (value := getattr(source, name)) is not None]


def join_conditions(*conditions: str) -> str:
    return " AND ".join(conditions) or "TRUE"


def build_dimension_conditions(
    params: SqlParameters,
    filters: MessageFilter,
    statuses: Collection[str] | None = None,
    include_runs: bool = False,
) -> list[str]:
    """Return the conditions on the DIMENSIONS columns, which apply to both `entries` and `counts`."""
    conditions = params.build_equality_conditions(filters, *DIMENSIONS)
    if filters.status_group:
        conditions.append(f"status = ANY({params(sorted(STATUS_GROUPS[filters.status_group]))})")
    if statuses is not None:
        conditions.append(f"status = ANY({params(list(statuses))})")
    if not include_runs:
        conditions.append(f"channel <> '{RUN_CHANNEL}'")
    if not (filters.workflow or filters.recipient or filters.trigger_id or filters.run_id):
        conditions.append(f"workflow <> '{STATUS_WEBHOOK_WORKFLOW}'")
    return conditions


def build_entry_conditions(params: SqlParameters, filters: EntryFilter) -> list[str]:
    """Return the conditions on columns that only `entries` has, except for the id and the time."""
    conditions = params.build_equality_conditions(
        filters, "recipient", "idempotency_key", "workspace", "address_hash"
    )
    return [*conditions, "workspace <> ''"] if filters.workspace else conditions


def get_id_bounds(filters: MessageFilter, before: str | None = None) -> tuple[str, str]:
    """Return the half-open id range that the trigger and run filters and the cursor `before` allow."""
    low, high = "", min(before or _ID_UPPER_BOUND, _ID_UPPER_BOUND)
    for prefix in filter(None, (filters.trigger_id, filters.run_id)):
        first, last = ids.get_id_range(prefix)
        low, high = max(low, first), min(high, last)
    return low, high


def _get_min_id(at: datetime) -> str:
    return ids.build_min_id(max(0, (at - EPOCH) // timedelta(microseconds=1)))


def build_range_conditions(
    params: SqlParameters, bounds: tuple[str, str], since: datetime | None, until: datetime | None
) -> list[str]:
    """Return disjoint conditions that together select the entries accepted between `since` and `until`.

    Almost all ids contain the acceptance time, so only `skewed` entries need an index on `accepted_at`.
    """
    low, high = bounds
    if not (since or until):
        return [f"id >= {params(low)} AND id < {params(high)}"]
    since, until, max_skew = since or EPOCH, until or MAX_TIME, timedelta(seconds=MAX_ID_SKEW_SECONDS)
    time_condition = f"accepted_at >= {params(since)} AND accepted_at < {params(until)}"
    min_id, max_id = max(low, _get_min_id(since - max_skew)), min(high, _get_min_id(until + max_skew))
    id_condition = f"id >= {params(min_id)} AND id < {params(max_id)}"
    return [
        f"{time_condition} AND {id_condition} AND NOT skewed",
        f"{time_condition} AND skewed AND id >= {params(low)} AND id < {params(high)}",
    ]
