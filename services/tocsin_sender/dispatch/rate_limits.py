"""Provider rate limits. Each token bucket is stored in its provider's row, so that all replicas share it."""

from tocsin.models.base import parse_rate_per_second
from tocsin_runtime.database.queries import Queries, transpose_rows
from tocsin_runtime.token_bucket import TokenBucket

BURST_SECONDS = 0.06
"""The burst allowance. Calls are evenly spaced, but those delayed by up to this time may start together."""

_LOCK_PROVIDERS = """
SELECT tenant, key, next_call_at, extract(epoch FROM clock_timestamp())::float8 AS now FROM providers
WHERE (tenant, key) IN (SELECT * FROM unnest($1::text[], $2::text[])) ORDER BY tenant, key FOR UPDATE
"""

RateLimits = dict[tuple[str, str], TokenBucket]
"""Token buckets by tenant and provider key."""


def compute_call_interval(rate: str) -> float:
    """Return the seconds between calls for a `rate` such as "50/s".

    The period of `rate` is extended by BURST_SECONDS, so that even with a burst, the number of calls in any
    period does not exceed the count in `rate`.
    """
    return 1 / parse_rate_per_second(rate) + BURST_SECONDS / float(rate.partition("/")[0])


async def lock_rate_limits(tx: Queries, intervals: dict[tuple[str, str], float]) -> RateLimits:
    """Lock the rows of the providers in `intervals` until `tx` ends, and return their token buckets."""
    rows = await tx.fetch(_LOCK_PROVIDERS, *transpose_rows([*intervals])) if intervals else []
    return {
        (tenant, key): TokenBucket(intervals[tenant, key], BURST_SECONDS, next_call_at, now)
        for tenant, key, next_call_at, now in rows
    }


async def save_rate_limits(tx: Queries, rate_limits: RateLimits) -> None:
    if updates := [
        (tenant, key, bucket.next_token_at)
        for (tenant, key), bucket in rate_limits.items()
        if bucket.is_modified
    ]:
        await tx.connection.executemany(
            "UPDATE providers SET next_call_at = $3 WHERE tenant = $1 AND key = $2", updates
        )
