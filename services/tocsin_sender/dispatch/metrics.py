"""Gauges for the number and age of ready deliveries. All replicas of a channel report the same values."""

from tocsin_events import ids
from tocsin_events.base import LANES
from tocsin_runtime.runtime import Runtime
from tocsin_runtime.telemetry.metrics import DELIVERIES_DUE, DELIVERY_AGE, SENDERS_PAUSED, GaugeSample
from tocsin_sender.tables import READY_SQL

# `position` is the insertion time. A retry does not reset it, so deliveries that have a `retry_state` are
# excluded from the age.
_SELECT_BACKLOG = f"""
SELECT channel, lane, due.* FROM unnest($1::text[]) AS channel, unnest($2::text[]) AS lane, LATERAL (
    SELECT count(*), min(position) FILTER (WHERE coalesce(retry_state, '{{}}') = '{{}}') FROM (
        SELECT position, retry_state FROM deliveries
        WHERE {READY_SQL} AND queue > lane || '/' || channel || '/' AND queue < lane || '/' || channel || '0'
        ORDER BY queue, destination, position LIMIT 100000) AS ready) AS due
"""


async def collect_backlog_gauges(runtime: Runtime) -> list[GaugeSample]:
    samples, now = (
        [GaugeSample(SENDERS_PAUSED, runtime.settings.senders_paused)],
        ids.get_current_timestamp(),
    )
    for channel, lane, count, min_position in await runtime.db.fetch(
        _SELECT_BACKLOG, runtime.channels, LANES
    ):
        age = max(0, now - (min_position or now)) / 1e6
        samples += [
            GaugeSample(DELIVERIES_DUE, count, (channel, lane)),
            GaugeSample(DELIVERY_AGE, age, (channel, lane)),
        ]
    return samples
