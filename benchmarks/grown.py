"""Measure how table size affects performance: python -m benchmarks.grown [CASE ...]

history  W7: W1 with 10 million messages in the ledger and a million timers, against W1 with none
people   W8: preferences and inboxes at 200 requests per second, with a million recipients against a thousand

The tables are populated once. Runs on the large tables then alternate with runs on the small ones.
"""

import argparse
import asyncio
import math
import random
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import asyncpg
import uvloop

from benchmarks import ledger, waiting
from benchmarks.harness.driver import LoadDriver
from benchmarks.harness.fixtures import measure_w1_rate, start_tocsin
from benchmarks.harness.tocsin_system import WORKFLOW, TocsinSystem
from tocsin_events import ids

RATE, SECONDS = 200, 20
BURST_SIZE = 100_000

# Insert rows with SQL, because creating a million recipients through the API would take almost an hour.
_INSERT_RECIPIENTS = """
WITH keys AS (SELECT 'default' AS tenant, 'p' || n AS id FROM generate_series(0, $1::int - 1) AS n),
recipients AS (
    INSERT INTO tocsin_policy.recipients (tenant, recipient, profile, field_timestamps, created_id)
    SELECT tenant, id, jsonb_build_object('email', id || '@example.test'), '{}', '' FROM keys),
preferences AS (
    INSERT INTO tocsin_policy.preferences (tenant, recipient, workspace, document, created_id)
    SELECT tenant, id, '', '{"channels": {"sms": false}}', '' FROM keys),
inboxes AS (INSERT INTO tocsin_inbox.inboxes (tenant, recipient, position) SELECT tenant, id, 3 FROM keys),
item_counters AS (
    INSERT INTO tocsin_inbox.item_counters (tenant, recipient, workspace, total, unread, unseen)
    SELECT tenant, id, '', 3, 3, 3 FROM keys)
INSERT INTO tocsin_inbox.items
    (id, tenant, recipient, workspace, position, workflow, version, category, content, created_at)
SELECT id || '-' || n, tenant, id, '', n, 'news', 1, 'news', '{"title": "News", "text": "Hello"}', now()
FROM keys, generate_series(1, 3) AS n
"""


async def _add_history(system: TocsinSystem, driver: LoadDriver, size: int) -> None:
    # Send a few real messages first, because `generate_history` copies the `history` column of a real entry.
    await measure_w1_rate(driver, 10)
    if not size:
        return
    span = ledger.DAYS * 86_400_000_000
    start, interval = ids.get_current_timestamp() - span, span // size
    await waiting.add_timers(waiting.SchedulingRun(system, driver, cluster=False), size // 10)
    await ledger.generate_history(system.database_url, size, start, interval)
    await ledger.measure_queries(
        partial(system.call_api, "GET"), ledger.iter_query_paths(size, start, interval)
    )


async def _measure_throughput(system: TocsinSystem, driver: LoadDriver, size: int) -> float:
    return await measure_w1_rate(driver, BURST_SIZE)


async def _add_recipients(system: TocsinSystem, driver: LoadDriver, size: int) -> None:
    db = await asyncpg.connect(system.database_url)
    await db.execute(_INSERT_RECIPIENTS, size)
    await db.execute("VACUUM ANALYZE")
    await db.execute("CHECKPOINT")
    await db.close()


async def _measure_p99_ms(system: TocsinSystem, driver: LoadDriver, recipient_count: int) -> float:
    rng, times = random.Random(), []

    async def send_request(number: int) -> None:
        recipient, started_at = f"p{rng.randrange(recipient_count)}", time.monotonic()
        if number % 3 == 0:
            await system.call_api("GET", f"/v1/inbox/{recipient}")
        elif number % 3 == 1:
            await system.call_api("GET", f"/v1/recipients/{recipient}/preferences")
        else:
            patch = {"categories": {WORKFLOW: {"channels": {"email": rng.random() < 0.5}}}}
            await system.call_api("PATCH", f"/v1/recipients/{recipient}/preferences", patch)
        if number >= 2 * RATE:  # Exclude the warm-up, which opens connections and prepares statements.
            times.append(time.monotonic() - started_at)

    started_at = time.monotonic()
    async with asyncio.TaskGroup() as requests:
        for number in range(RATE * (SECONDS + 2)):
            await asyncio.sleep(max(0, started_at + number / RATE - time.monotonic()))
            requests.create_task(send_request(number))
    return 1000 * sorted(times)[math.ceil(len(times) * 0.99) - 1]


class TableSizeCase(NamedTuple):
    populate: Callable[[TocsinSystem, LoadDriver, int], Awaitable[None]]
    measure: Callable[[TocsinSystem, LoadDriver, int], Awaitable[float]]
    unit: str
    small_size: int
    large_size: int


CASES = {
    "history": TableSizeCase(_add_history, _measure_throughput, "per second", 0, 10_000_000),
    "people": TableSizeCase(_add_recipients, _measure_p99_ms, "ms p99", 1000, 1_000_000),
}


async def measure_case(
    name: str, large_size: int | None, modes: list[str], repeats: int, temp_directory: Path
) -> None:
    case = CASES[name]
    sizes = case.small_size, large_size or case.large_size
    for size in sizes:
        async with start_tocsin(cluster=False, data_directory=temp_directory / str(size)) as (system, driver):
            await case.populate(system, driver, size)
    for mode in modes:
        results: dict[int, list[float]] = {size: [] for size in sizes}
        for size in sizes * repeats:
            data_directory = temp_directory / str(size)
            async with start_tocsin(cluster=mode == "cluster", data_directory=data_directory) as (
                system,
                driver,
            ):
                results[size].append(await case.measure(system, driver, size))
        for size, runs in results.items():
            spread = f"{min(runs):,.1f} to {max(runs):,.1f}"
            ratio = median(runs) / median(results[case.small_size])
            print(
                f"{name} {mode}, {size:,}: {median(runs):,.1f} {case.unit} ({spread}), {ratio:.2f} x",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", choices=[*CASES, []])
    parser.add_argument("-n", "--size", type=int)
    parser.add_argument("-m", "--modes", nargs="+", choices=["up", "cluster"], default=["up", "cluster"])
    parser.add_argument("-r", "--repeats", type=int, default=3)
    options = parser.parse_args()
    for name in options.cases or CASES:
        with tempfile.TemporaryDirectory(prefix="tocsin-bench-") as data_directory:
            uvloop.run(measure_case(name, options.size, options.modes, options.repeats, Path(data_directory)))
