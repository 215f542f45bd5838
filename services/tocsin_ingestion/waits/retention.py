"""Deleting the awaited events that no run can match.

A run can match the events since its trigger, less `lookback`. The scheduler reports its oldest run, and
`fan_outs` has the runs that have not started. The redelivery horizon covers the triggers that are in a topic.
All times here are real times, so the test clock deletes nothing.
"""

import time

from tocsin_runtime.background.cleaner import DELETE_BATCH_SIZE
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.messaging.deduplication import get_redelivery_horizon
from tocsin_runtime.runtime import Runtime

STARTUP_DELAY_SECONDS = 900
"""After a long downtime or a restore, every report is stale until the scheduler has sent a new one."""

_OLDEST_FAN_OUT = """(
    SELECT to_timestamp(('x' || left(min(trigger_id), 14))::bit(56)::bigint / 1e6) FROM fan_outs
    WHERE fan_outs.tenant = subscription.tenant)"""
_EXTEND_FOR_FAN_OUTS = f"""
UPDATE wait_subscriptions AS subscription SET expires_at = now() + $1::interval
WHERE expires_at < now() + interval '1 day' AND {_OLDEST_FAN_OUT} < expires_at - $1::interval
"""
_DELETE_EVENTS = f"""
WITH cutoffs AS (
    SELECT tenant AS tenant_id, event_type AS type_name, min(CASE WHEN expires_at < now() THEN now() ELSE
        least(now(), CASE WHEN reported_at > now() - $1::interval THEN oldest_run_at END, {_OLDEST_FAN_OUT})
        - lookback - $1::interval END) AS cutoff
    FROM wait_subscriptions AS subscription GROUP BY tenant, event_type
)
DELETE FROM awaited_events WHERE ctid = ANY(ARRAY(
    SELECT expired.ctid FROM cutoffs, LATERAL (
        SELECT ctid FROM awaited_events
        WHERE tenant = tenant_id AND event_type = type_name AND created_at < cutoff
        ORDER BY created_at LIMIT {DELETE_BATCH_SIZE} FOR UPDATE SKIP LOCKED) AS expired
    LIMIT {DELETE_BATCH_SIZE}))
"""
# The extra hour covers the transactions that read the subscription before it expired.
_DELETE_SUBSCRIPTIONS = "DELETE FROM wait_subscriptions WHERE expires_at < now() - interval '1 hour'"


def _get_first_cleanup_time(_: Runtime) -> float:
    return time.monotonic()


async def delete_expired_events(tx: Transaction) -> int:
    first_cleanup_at = tx.runtime.get_component(_get_first_cleanup_time)
    if time.monotonic() - first_cleanup_at < STARTUP_DELAY_SECONDS:
        return 0
    horizon = get_redelivery_horizon(tx.runtime.settings)
    await tx.execute(_EXTEND_FOR_FAN_OUTS, horizon)
    # A subscription is deleted after its events, because it determines their cutoff.
    return await tx.execute(_DELETE_EVENTS, horizon) or await tx.execute(_DELETE_SUBSCRIPTIONS)
