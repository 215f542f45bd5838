"""Records that cannot be handled yet are stored in `deferred`, so that they block no other tenant."""

import time
from collections import defaultdict

from tocsin_events import ids
from tocsin_events.base import Event
from tocsin_runtime.background.task import BackgroundTask
from tocsin_runtime.bus import MAX_BATCH_BYTES, BusRecord
from tocsin_runtime.database.leases import build_claim_sql
from tocsin_runtime.database.queries import transpose_rows
from tocsin_runtime.errors import format_unexpected_error
from tocsin_runtime.failures.dead_letter import dead_letter_unreadable
from tocsin_runtime.failures.failure_rate import get_retry_delay
from tocsin_runtime.messaging.batch_handling import BatchAttempt
from tocsin_runtime.telemetry.metrics import DEFERRED_RECORDS, GaugeSample
lazy from tocsin_runtime.runtime import Runtime

_PAGE_SIZE = 100
_POLL_SECONDS = 5.0

_INSERT = """
INSERT INTO deferred (id, tenant, recipient, topic, record, deferred_at, retry_at)
SELECT *, now(), now() FROM unnest($1::text[], $2::text[], $3::text[], $4::text[], $5::bytea[])
ON CONFLICT DO NOTHING
"""
# `retry_at` is also the lease expiry. If it expires too early, deduplication drops the second attempt.
_CLAIM = build_claim_sql(
    "deferred",
    where="retry_at <= now() AND topic = ANY($1)",
    assignments="retry_at = now() + interval '30s'",
    order_by="retry_at",
    limit=_PAGE_SIZE,
    size_limit=("record", MAX_BATCH_BYTES),
    returning="id, tenant, recipient, topic, record, extract(epoch FROM now() - deferred_at)::float8 AS age",
)
_RELEASE = """
WITH finished AS (DELETE FROM deferred WHERE id = ANY($1) AND id <> ALL($2))
UPDATE deferred SET retry_at = now() WHERE id = ANY($2)
"""


class DeferredRecordTask(BackgroundTask):
    """Retries the deferred records of this process's topics, least recently tried first."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self.topics: list[str] = []
        self._failing_since: float | None = None
        self._problem: str | None = None

    async def defer_events(self, events: list[Event]) -> None:
        # The row id has the timestamp of the original request, which an erasure compares with `erased_at`.
        rows = [
            (
                ids.derive_id(event.get_source_id() or ids.generate_id(), "") + ids.generate_id(),
                *event.get_subject(),
                event.get_topic_and_lane()[0],
                event.to_json(),
            )
            for event in events
        ]
        await self.runtime.db.execute(_INSERT, *transpose_rows(rows))
        if self._failing_since is None:
            self.wake()

    def get_problem(self) -> str | None:
        return self._problem

    async def collect_gauges(self) -> list[GaugeSample]:
        count = await self.runtime.db.fetchval(
            "SELECT count(*) FROM (SELECT FROM deferred LIMIT 100000) AS d"
        )
        return [GaugeSample(DEFERRED_RECORDS, count)]

    async def run_once(self) -> float:
        runtime, now = self.runtime, time.monotonic()
        rows = sorted(await runtime.db.fetch(_CLAIM, self.topics), key=lambda row: row["id"])
        events_by_type: defaultdict[str, list[Event]] = defaultdict(list)
        row_ids, first_failed_at = {}, {}
        for row in rows:
            record = BusRecord(
                row["topic"], f"{row['tenant']}/{row['recipient'] or ''}".encode(), row["record"]
            )
            try:
                event = record.decode()
            except ValueError as error:
                async with runtime.transaction() as tx:
                    await dead_letter_unreadable(tx, record, format_unexpected_error(error))
                continue
            events_by_type[event.event_type].append(event)
            row_ids[id(event)], first_failed_at[id(event)] = row["id"], now - row["age"]
        postponed: list[str] = []
        problem = None
        for event_type, events in events_by_type.items():
            attempt = BatchAttempt(runtime, runtime.handlers[event_type], first_failed_at)
            if remaining := await attempt.run(events):
                attempt.log_postponed(len(remaining))
                postponed += [row_ids[id(event)] for event in remaining]
                problem = f"cannot handle {event_type}: {type(attempt.last_error).__name__}"
        if rows:
            await runtime.db.execute(_RELEASE, [row["id"] for row in rows], postponed)
        self._problem = problem
        if rows and len(postponed) == len(rows):
            self._failing_since = self._failing_since or now
            return get_retry_delay(now - self._failing_since)
        self._failing_since = None
        return 0 if rows else _POLL_SECONDS
