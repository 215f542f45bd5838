"""Tenant rate limits. Each token bucket is stored in a row, so that all replicas share it."""

import math
from collections.abc import Sequence

from tocsin.models.base import parse_rate_per_second
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.http.problems import HttpProblemError
from tocsin_runtime.token_bucket import TokenBucket

# Creates or locks each tenant's bucket. If the tenant's rate has changed, the bucket is reset to full.
_LOCK = """
INSERT INTO token_buckets AS stored (tenant, rate, full_at) SELECT *, 0 FROM unnest($1::text[], $2::text[])
ON CONFLICT (tenant) DO UPDATE
SET rate = excluded.rate, full_at = CASE WHEN stored.rate = excluded.rate THEN stored.full_at ELSE 0 END
RETURNING tenant, full_at, extract(epoch FROM clock_timestamp())::float8
"""


def build_overload_error(detail: str, retry_after_seconds: float) -> HttpProblemError:
    return HttpProblemError(429, detail, headers={"Retry-After": str(math.ceil(retry_after_seconds))})


def build_bucket(rate: str, full_at: float, now: float) -> TokenBucket:
    """Return the bucket for `rate`. Its capacity is the rate's count, such as 600 for `600/m`."""
    interval = 1 / parse_rate_per_second(rate)
    burst_seconds = (int(rate.partition("/")[0]) - 1) * interval
    return TokenBucket(interval, burst_seconds, full_at - burst_seconds, now)


async def consume_tokens(
    tx: Transaction, requests: Sequence[tuple[str, int]]
) -> list[HttpProblemError | None]:
    """Consume tokens for each (tenant, count) in `requests`. Return None or a 429 error for each.

    One available token admits an entire batch, and the balance goes negative. Otherwise a batch larger than
    the bucket could never be accepted.
    """
    rates = {}
    for tenant in sorted({tenant for tenant, count in requests if count}):
        if rate := (await tx.runtime.definitions.get_settings(tx, tenant)).rate_limit:
            rates[tenant] = rate
    if not rates:
        return [None] * len(requests)
    rows = await tx.fetch(_LOCK, list(rates), list(rates.values()))
    now = rows[-1][2]
    buckets = {tenant: build_bucket(rates[tenant], full_at, now) for tenant, full_at, _ in rows}

    def admit_request(tenant: str, count: int) -> HttpProblemError | None:
        if count and (bucket := buckets.get(tenant)):
            if bucket.wait_seconds > 1e-6:
                return build_overload_error(
                    f"this tenant's rate_limit is {rates[tenant]}", bucket.wait_seconds
                )
            bucket.consume_tokens(count)
        return None

    rejections = [admit_request(*request) for request in requests]
    await tx.connection.executemany(
        "UPDATE token_buckets SET full_at = $2 WHERE tenant = $1",
        [(tenant, bucket.full_at) for tenant, bucket in buckets.items()],
    )
    return rejections
