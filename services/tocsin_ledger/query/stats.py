"""Computes statistics from the `counts` table.

`entries` is scanned only for one recipient, address or small trigger, or the unaligned ends of a time range.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from typing import Any

from tocsin.models.messages import Counts, Period, Stats, StatsFilter, StatsGroup
from tocsin_events import ids
from tocsin_ledger.query.sql_filters import (
    EPOCH,
    MAX_TIME,
    EntryFilter,
    SqlParameters,
    build_dimension_conditions,
    build_entry_conditions,
    build_range_conditions,
    get_id_bounds,
    join_conditions,
)
from tocsin_ledger.write.counters import (
    DAY,
    HOUR,
    MINUTE,
    PERIODS_BY_LEVEL,
    RECIPIENT_LEVEL,
    STATUS_PRECEDENCE,
    build_scope,
)
from tocsin_runtime.database.queries import Queries

_BUCKET_SECONDS = {"minute": MINUTE, "hour": HOUR, "day": DAY, None: DAY}
_GROUP_COLUMNS = "workflow, channel, provider, status, reason"
_COUNT_COLUMNS = f"{_GROUP_COLUMNS}, category, step, entry_count, opened_count, clicked_count, read_count"
_COUNT_COLUMNS_OF_ENTRY = f"""{_GROUP_COLUMNS}, category, step, 1 AS entry_count,
    num_nonnulls(opened_at) AS opened_count, num_nonnulls(clicked_at) AS clicked_count,
    num_nonnulls(read_at) AS read_count"""

_SELECT_RECIPIENT_COUNTS = "SELECT status, entry_count FROM counts WHERE tenant = $1 AND scope = $2"
_COUNT_RECIPIENTS_FROM_ENTRIES = f"""
SELECT ($4::text[])[rank], count(*) FROM (
    SELECT min(array_position($4, status::text COLLATE "default")) AS rank FROM entries
    WHERE tenant = $1 AND id >= $2 AND id < $3 GROUP BY left(id, {ids.RUN_ID_LENGTH})
) AS runs GROUP BY rank
"""


def split_time_range(
    since: datetime, until: datetime, periods: Sequence[int]
) -> Iterator[tuple[int, datetime, datetime]]:
    """Split a time range into (period, start, end) segments, aligned to the longest possible of `periods`.

    A remainder that is shorter than every period has the period 0.
    """
    if since >= until:
        return
    if not periods:
        yield 0, since, until
        return
    period = timedelta(seconds=periods[0])
    first, last = since + (EPOCH - since) % period, until - (until - EPOCH) % period
    if first >= last:
        yield from split_time_range(since, until, periods[1:])
        return
    yield from split_time_range(since, first, periods[1:])
    yield periods[0], first, last
    yield from split_time_range(last, until, periods[1:])


def _select_count_level(filters: StatsFilter, has_trigger_counts: bool) -> tuple[str, str] | None:
    """Return the level and name of the counts that cover `filters`, or None if `entries` must be scanned."""
    if filters.recipient or filters.address or filters.idempotency_key or filters.run_id:
        return None
    if filters.trigger_id:
        return ("trigger", filters.trigger_id) if has_trigger_counts and not filters.workspace else None
    return ("workspace", filters.workspace) if filters.workspace else ("tenant", "")


def _build_source_queries(
    params: SqlParameters, tenant: str, filters: EntryFilter, has_trigger_counts: bool
) -> Iterator[str]:
    level = _select_count_level(filters, has_trigger_counts)
    periods = (
        [period for period in PERIODS_BY_LEVEL[level[0]] if period <= _BUCKET_SECONDS[filters.bucket]]
        if level
        else []
    )
    common_condition = join_conditions(
        f"tenant = {params(tenant)}", *build_dimension_conditions(params, filters)
    )
    for period, since, until in split_time_range(filters.since or EPOCH, filters.until or MAX_TIME, periods):
        if level and period:
            yield f"""SELECT start, {_COUNT_COLUMNS} FROM counts
                      WHERE {common_condition} AND scope = {params(build_scope(*level))}
                      AND period_seconds = {period}
                      AND start >= {params(since)} AND start < {params(until)}"""
            continue
        is_unbounded = (since, until) == (EPOCH, MAX_TIME)
        for range_condition in build_range_conditions(
            params, get_id_bounds(filters), *((None, None) if is_unbounded else (since, until))
        ):
            where = join_conditions(
                common_condition, range_condition, *build_entry_conditions(params, filters)
            )
            yield f"SELECT accepted_at AS start, {_COUNT_COLUMNS_OF_ENTRY} FROM entries WHERE {where}"


async def _count_recipients(db: Queries, tenant: str, trigger_id: str) -> tuple[Counts, bool]:
    """Return the trigger's recipient counts by status, and whether it has rows in `counts`."""
    count_rows = await db.fetch(_SELECT_RECIPIENT_COUNTS, tenant, build_scope(RECIPIENT_LEVEL, trigger_id))
    recipient_counts: Counter[Any] = Counter()
    for status, count in count_rows or await db.fetch(
        _COUNT_RECIPIENTS_FROM_ENTRIES, tenant, *ids.get_id_range(trigger_id), [*STATUS_PRECEDENCE]
    ):
        recipient_counts[STATUS_PRECEDENCE[status]] += count
    return dict(recipient_counts), bool(count_rows)


async def _compute_groups(
    db: Queries, sources: str, params: SqlParameters, dimensions: Sequence[str]
) -> list[StatsGroup]:
    """Return the totals of the query `sources` for each combination of the columns in `dimensions`."""
    columns = ", ".join(dimensions)
    query = f"""
        SELECT {columns}, jsonb_object_agg(status, entry_count) AS counts, sum(opened)::bigint AS opened,
               sum(clicked)::bigint AS clicked, sum(read)::bigint AS read
        FROM (SELECT {columns}, status, sum(entry_count) AS entry_count, sum(opened_count) AS opened,
                     sum(clicked_count) AS clicked, sum(read_count) AS read
              FROM ({sources}) AS sources GROUP BY {columns}, status) AS statuses
        GROUP BY {columns} ORDER BY {columns}"""
    rows = await db.fetch(query, *params) if sources else ()
    return [StatsGroup(**dict(row) | {name: row[name] or None for name in dimensions}) for row in rows]


async def compute_stats(db: Queries, tenant: str, filters: EntryFilter) -> Stats:
    recipient_counts, has_trigger_counts = (
        await _count_recipients(db, tenant, filters.trigger_id) if filters.trigger_id else (None, False)
    )
    params = SqlParameters()
    sources = " UNION ALL ".join(_build_source_queries(params, tenant, filters, has_trigger_counts))
    bucket = f"date_trunc('{filters.bucket}', start, 'UTC')" if filters.bucket else "NULL::timestamptz"
    grouping_sets = (
        f"({_GROUP_COLUMNS}), (bucket, status)" if filters.bucket else f"(bucket, {_GROUP_COLUMNS})"
    )
    query = f"""SELECT bucket, {_GROUP_COLUMNS}, sum(entry_count)::bigint
                FROM (SELECT {bucket} AS bucket, * FROM ({sources}) AS sources) AS bucketed
                GROUP BY GROUPING SETS ({grouping_sets}) ORDER BY bucket, status"""
    counts: Counter[Any] = Counter()
    groups: defaultdict[str, defaultdict[Any, Counter[Any]]] = defaultdict(lambda: defaultdict(Counter))
    for start, workflow, channel, provider, status, reason, count in (
        await db.fetch(query, *params) if sources else ()
    ):
        if start:
            groups["start"][start][status] += count
            continue
        counts[status] += count
        groups["channel"][channel][status] += count
        groups["workflow"][workflow][status] += count
        if provider:
            groups["provider"][provider][status] += count
        if reason:
            groups["status"][status][reason] += count
    buckets = [Period(start=start, counts=bucket_counts) for start, bucket_counts in groups["start"].items()]
    dimensions = filters.list_group_dimensions()
    return Stats(
        counts=counts,
        reasons=dict(groups["status"]),
        channels=dict(groups["channel"]),
        workflows=dict(groups["workflow"]),
        providers=dict(groups["provider"]),
        buckets=buckets if filters.bucket else None,
        people=recipient_counts,
        groups=await _compute_groups(db, sources, params, dimensions) if dimensions else None,
    )
