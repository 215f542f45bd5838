"""Measure the ledger's CPU time per message, and its query latency with a large history.

python -m benchmarks.ledger [MESSAGES]
"""

import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import aiohttp
import asyncpg
import psutil
import uvloop

from tocsin_cli.server import runner
from tocsin_events import ids
from tocsin_events.base import Event, Lane
from tocsin_events.control import DefinitionChanged
from tocsin_events.envelope import Envelope
from tocsin_events.outcomes import Outcome, ProviderAttempt
from tocsin_ledger.tables import DIMENSIONS, ENTRY_COLUMNS
from tocsin_ledger.write.counters import PERIODS_BY_LEVEL
from tocsin_ledger.write.fold import hash_dimensions
from tocsin_local.postgres import start_postgres
from tocsin_local.supervisor import run_supervisor
from tocsin_runtime.bus import MAX_BATCH_RECORDS
from tocsin_runtime.host import Host
from tocsin_runtime.messaging.batch_handling import handle_batch
from tocsin_runtime.runtime import Runtime
from tocsin_runtime.settings import Settings

TENANT = "default"
MESSAGE_COUNT = 20_000
DAYS = 29
CHANNELS = ["email", "push", "sms", "in_app"]
FINAL_STATUSES = (
    [("sent", "")] * 90 + [("skipped", "no_address")] * 6 + [("delivered", "")] * 3 + [("failed", "rejected")]
)
DIMENSION_VALUES = [
    (f"flow-{index}", "news", channel, "main", *status_and_reason)
    for status_and_reason in FINAL_STATUSES
    for index in range(25)
    for channel in CHANNELS
]

# Inserts the entries numbered $1 to $2, of $3 in total. One campaign in the middle of the time range has 10%
# of the entries. The other entries belong to single triggers, $5 microseconds apart.
_INSERT_ENTRIES = f"""
INSERT INTO entries ({ENTRY_COLUMNS})
SELECT '{TENANT}', id, 'user-' || n * 7919 % 100000, workflow, category, channel, channel,
       CASE WHEN n % 4 = 0 AND NOT bulk THEN 'key-' || n END, bulk, FALSE, FALSE, 1,
       at, at, at, dimension_hash, 3,
       CASE WHEN n % 2 = 0 THEN 'space-' || n / 2 % 200 END, provider, status, reason, $6,
       CASE WHEN n % 3 = 0 THEN at END, CASE WHEN n % 30 = 0 THEN at END, NULL,
       hashint8extended(n * 7919 % 100000, 0)
FROM (SELECT n, bulk, $4::bigint + CASE WHEN bulk THEN $3 / 2 ELSE n END * $5::bigint AS micros
      FROM generate_series($1::bigint, $2) AS n,
           LATERAL (SELECT n >= $3::bigint / 2 AND n < $3 * 0.6) AS campaign (bulk)) AS timestamps,
     LATERAL (SELECT to_timestamp(micros / 1e6), lpad(to_hex(micros), 14, '0') || '000000000000-'
                     || left(md5(n::text), 16) || '-00') AS derived (at, id),
     LATERAL (SELECT (hashint8(n) & 2147483647) % {len(DIMENSION_VALUES)}) AS sample (choice),
     LATERAL (SELECT * FROM dimensions WHERE number = choice - bulk::int * (choice % 100) OFFSET 0) AS sampled
"""
_DIMENSION_COLUMNS = ", ".join(DIMENSIONS)
_COUNT_COLUMNS = f"""tenant, scope, period_seconds, start, dimension_hash, {_DIMENSION_COLUMNS}, step,
    entry_count, opened_count, clicked_count, read_count"""
_INSERT_COUNTS = f"""
INSERT INTO counts ({_COUNT_COLUMNS})
SELECT tenant, {{scope}}, $1::int, to_timestamp(floor(date_part('epoch', accepted_at) / $1) * $1),
       dimension_hash, {_DIMENSION_COLUMNS}, step, count(*), count(opened_at), count(clicked_at), 0
FROM entries WHERE {{where}} GROUP BY 1, 2, 4, 5, {_DIMENSION_COLUMNS}, step
"""
_INSERT_RECIPIENT_COUNTS = f"""
INSERT INTO counts ({_COUNT_COLUMNS})
SELECT tenant, replace(scope, 'trigger/', 'people/'), period_seconds, start, dimension_hash,
       '', '', '', '', status, '', '', entry_count, 0, 0, 0
FROM counts WHERE scope LIKE 'trigger/%'
"""
_SCOPES = {
    "tenant": ("'tenant/'", "TRUE"),
    "workspace": ("'workspace/' || workspace", "workspace <> ''"),
    "trigger": (f"'trigger/' || left(id, {ids.TRIGGER_ID_LENGTH})", "bulk"),
}


def generate_batches(lane: Lane) -> Iterator[list[Event]]:
    """Yield batches of outcomes for MESSAGE_COUNT messages on `lane`.

    A message's `queued` and `sent` outcomes are in separate batches, which is slower to record than one batch
    with both.
    """
    campaign = ids.generate_id()
    for start in range(0, MESSAGE_COUNT, MAX_BATCH_RECORDS):
        now = datetime.now(UTC)
        common_fields: dict[str, Any] = {"tenant": TENANT, "workflow": "hot", "version": 1, "category": "hot"}
        common_fields |= {"step": "hook", "channel": "webhook", "lane": lane, "accepted_at": now}
        envelopes = []
        for number in range(start, start + MAX_BATCH_RECORDS):
            trigger, recipient_number = (
                (campaign, number) if lane == "bulk" else (ids.generate_id(), number % 1000)
            )
            id = ids.build_message_id(ids.build_run_id(trigger, f"user-{recipient_number}"), 0)
            envelopes.append(Envelope(id=id, recipient=f"user-{recipient_number}", **common_fields))
        attempts = [ProviderAttempt(at=now, outcome="accepted", provider="webhook")]
        yield [Outcome(envelope=envelope, sequence=1, at=now, status="queued") for envelope in envelopes]
        yield [
            Outcome(
                envelope=envelope, sequence=3, at=now, status="sent", attempts=attempts, provider="webhook"
            )
            for envelope in envelopes
        ]


def get_postgres_cpu_seconds() -> float:
    children = psutil.Process().children(recursive=True)
    return sum(sum(child.cpu_times()[:4]) for child in children if child.name() == "postgres")


async def measure_recording(runtime: Runtime, title: str, lane: Lane = "normal") -> None:
    python_seconds, postgres_seconds = 0.0, -get_postgres_cpu_seconds()
    for batch in generate_batches(lane):
        python_seconds -= time.process_time()
        await handle_batch(runtime, runtime.handlers["outcomes"], batch)
        python_seconds += time.process_time()
    postgres_seconds += get_postgres_cpu_seconds()
    python_micros, postgres_micros = (
        python_seconds / MESSAGE_COUNT * 1e6,
        postgres_seconds / MESSAGE_COUNT * 1e6,
    )
    print(f"{title:<58}{python_micros:6.0f} µs Python{postgres_micros:6.0f} µs PostgreSQL")


async def generate_history(url: str, message_count: int, start: int, interval: int) -> None:
    db = await asyncpg.connect(url, server_settings={"search_path": "tocsin_ledger", "work_mem": "256MB"})
    history = await db.fetchval("SELECT history FROM entries LIMIT 1")
    await db.execute("TRUNCATE entries, counts")
    columns = ", ".join(f"{name} text" for name in DIMENSIONS)
    await db.execute(
        f"CREATE TEMP TABLE dimensions (number int PRIMARY KEY, dimension_hash bigint, {columns})"
    )
    records = [
        (number, hash_dimensions(TENANT, *values), *values) for number, values in enumerate(DIMENSION_VALUES)
    ]
    await db.copy_records_to_table("dimensions", records=records)
    for first in range(0, message_count, 250_000):
        await db.execute(
            _INSERT_ENTRIES,
            first,
            min(first + 250_000, message_count) - 1,
            message_count,
            start,
            interval,
            history,
        )
    for level, (scope, where) in _SCOPES.items():
        for seconds in PERIODS_BY_LEVEL[level]:
            await db.execute(_INSERT_COUNTS.format(scope=scope, where=where), seconds)
    await db.execute(_INSERT_RECIPIENT_COUNTS)
    await db.execute("VACUUM ANALYZE entries, counts")
    await db.execute("CHECKPOINT")
    for table in "entries", "counts":
        size = await db.fetchval("SELECT pg_total_relation_size($1::text::regclass)", table)
        print(f"{table + ', with indexes':<58}{size / message_count:6.0f} bytes per message")
    await db.close()


def iter_query_paths(message_count: int, start: int, interval: int) -> Iterator[str]:
    def build_trigger_id(number: int) -> str:
        return ids.build_min_id(start + number * interval) + "0" * 12

    def format_days_ago(days: float) -> str:
        return (datetime.now(UTC) - timedelta(days=days)).strftime("%Y-%m-%dT%H:%M:%SZ")

    campaign = f"trigger_id={build_trigger_id(message_count // 2)}"
    for filters in (
        "",
        "recipient=user-77",
        f"trigger_id={build_trigger_id(message_count // 3)}",
        "idempotency_key=key-4000",
        "workflow=flow-7",
        "channel=sms",
        "status=failed",
        "status=bounced",
        "workflow=flow-7&channel=sms&status=failed",
        "workspace=space-7",
        "workspace=space-7&status=failed",
        f"since={format_days_ago(20)}&until={format_days_ago(3)}",
        f"status=skipped&until={format_days_ago(20)}",
        campaign,
        f"{campaign}&status=failed",
    ):
        yield f"/v1/messages?{filters}"
        yield f"/v1/stats?{filters}"
    yield from ("/v1/stats?bucket=day", f"/v1/stats?bucket=hour&since={format_days_ago(1)}")
    yield from ("/v1/runs", "/v1/runs?status=failed", "/v1/runs?status=running")


async def measure_queries(get: Callable[[str], Awaitable[object]], paths: Iterator[str]) -> None:
    for path in paths:
        times = []
        for _ in range(9):
            started_at = time.monotonic()
            await get(path)
            times.append(1000 * (time.monotonic() - started_at))
        print(f"{path:<80}{statistics.median(times):6.0f} ms median{times[0]:6.0f} ms first")


async def main(url: str, message_count: int) -> None:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    address = f"http://127.0.0.1:{port}"
    settings = Settings(database_url=url, secret_key="0123456789abcdef" * 2, public_url=address, port=port)
    await runner.migrate_services(settings, ["ledger"])
    host = Host(settings, runner.load_services(["ledger"]), runner.build_openapi_document)
    runtime = host.runtimes["ledger"]
    headers = {"Authorization": f"Bearer {runtime.keys.issue_api_key('key', TENANT, ['read'])}"}
    async with host.run(), aiohttp.ClientSession(address, headers=headers, raise_for_status=True) as http:

        async def fetch_body(path: str) -> bytes:
            return await (await http.get(path)).read()

        await measure_recording(runtime, "Recording single triggers")
        await measure_recording(runtime, "Recording a campaign", "bulk")
        if message_count:
            span = DAYS * 86_400_000_000
            start, interval = ids.get_current_timestamp() - span, span // message_count
            await generate_history(url, message_count, start, interval)
            await measure_queries(fetch_body, iter_query_paths(message_count, start, interval))
            await measure_recording(runtime, f"Recording single triggers after {message_count:,}")
        enable_statuses = DefinitionChanged(
            tenant=TENANT, kind="settings", name="", version=1, body={"publish_statuses": True}
        )
        await handle_batch(runtime, runtime.handlers["definitions"], [enable_statuses])
        await measure_recording(runtime, "Recording, and publishing statuses up to the outbox")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory(prefix="tocsin-ledger-") as data_directory,
        run_supervisor(Path(data_directory)) as supervisor,
    ):
        database_url = start_postgres(supervisor)
        supervisor.wait_until_ready()
        uvloop.run(main(database_url, int(sys.argv[1]) if sys.argv[1:] else 10_000_000))
