"""Measure urgent latency during a campaign (W4), then SIGKILL ingestion: python -m benchmarks.campaign"""

import argparse
import asyncio
import os
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from statistics import median
from typing import Any

import aiohttp
import psutil
import uvloop

from benchmarks.harness.driver import STALL_TIMEOUT_SECONDS
from benchmarks.harness.fixtures import WARM_UP_SIZE, measure_baseline_rate, start_tocsin
from benchmarks.harness.report import NON_PYTHON_PROCESSES
from benchmarks.harness.sink import SinkProcess
from benchmarks.harness.tocsin_system import WORKFLOW, TocsinSystem
from benchmarks.harness.workloads import WORKLOADS

RUN_ID = "ca11"
CAMPAIGN_PATH = "/v1/campaigns/sale"
URGENT_RATE = 20
MAX_MEGABYTES = 300
W4_TARGETS = {"up": 8, "cluster": 10}


async def create_campaign(system: TocsinSystem, sink: SinkProcess, size: int, rate: str | None) -> None:
    """Create a campaign that shares the tenant and endpoint of the urgent messages.

    Sharing both is the worst case for the latency of the urgent messages.
    """
    steps = [{"channel": "webhook"}]
    content = {"json": {"content": f"Hi {{{{ recipient.name }}}}, ref-{RUN_ID}-{{{{ recipient.id }}}}"}}
    await system.call_api("PUT", f"/v1/workflows/{WORKFLOW}", {"urgent": True, "steps": steps})
    await system.call_api("PUT", "/v1/templates/sale", {"channels": {"webhook": content}})
    await system.call_api("PUT", "/v1/workflows/sale", {"steps": steps})
    await system.call_api("PUT", CAMPAIGN_PATH, {"workflow": "sale", "audience": "all", "rate": rate})
    profile = {"name": "Ana", "webhook": f"{sink.url}/deliver", "marketing": {"webhook": True}}
    starts = iter(range(0, size, 1000))

    async def upload_recipients() -> None:
        for start in starts:
            ids = [f"{number:08}" for number in range(start, min(size, start + 1000))]
            await system.call_api(
                "POST", "/v1/recipients", {"recipients": [{"id": id, **profile} for id in ids]}
            )
            await system.call_api("POST", "/v1/audiences/all/members", {"recipients": ids})

    await asyncio.gather(upload_recipients(), upload_recipients())


async def watch_memory(system: TocsinSystem, peaks: Counter[str]) -> None:
    """Record the peak RSS of each process in `peaks`. For PostgreSQL, only the postmaster is included."""
    while True:
        for name, pid in system.get_pids().items():
            with suppress(psutil.NoSuchProcess):
                peaks[name] = max(peaks[name], psutil.Process(pid).memory_info().rss // 10**6)
        await asyncio.sleep(0.25)


async def wait_for_completion(system: TocsinSystem, trigger_id: str, size: int) -> None:
    status_counts: Any = None
    changed_at = time.monotonic()
    while not status_counts or status_counts.get("sent") != size:
        await asyncio.sleep(0.5)
        # The request fails while the killed process restarts.
        with suppress(aiohttp.ClientError, RuntimeError):
            stats = await system.call_api("GET", f"/v1/stats?trigger_id={trigger_id}")
            if stats["people"] != status_counts:
                status_counts, changed_at = stats["people"], time.monotonic()
        if time.monotonic() - changed_at > 2 * STALL_TIMEOUT_SECONDS:
            sys.exit(f"The campaign has stalled at {status_counts}.")


def _format_latencies(runs: list[float]) -> str:
    return f"{median(runs):.0f} ms ({min(runs):.0f} to {max(runs):.0f})"


async def measure_campaign(mode: str, size: int, seconds: float, rate: str | None) -> bool:
    """Run one campaign of `size` messages and print the measurements.

    Return whether every message arrived, no Python process exceeded MAX_MEGABYTES and, in `cluster` mode, no
    message was duplicated.
    """
    peaks: Counter[str] = Counter()
    baseline_rate = await measure_baseline_rate()
    async with start_tocsin(cluster=mode == "cluster") as (system, driver):

        async def measure_p99_latencies() -> list[float]:
            return [
                (await driver.measure_fixed_rate(URGENT_RATE, seconds)).figures["p99_ms"] for _ in range(3)
            ]

        await create_campaign(system, driver.sink, size, rate)
        await driver.measure_burst(WORKLOADS["W1"], WARM_UP_SIZE)
        watcher = asyncio.create_task(watch_memory(system, peaks))
        idle_latencies = await measure_p99_latencies()

        started_at = time.monotonic()
        trigger_id = (await system.call_api("POST", f"{CAMPAIGN_PATH}/start"))["trigger_id"]
        await driver.wait_for_arrivals(RUN_ID, size // 10)  # Let the campaign reach its full throughput.
        initial_count, sampled_at = await driver.count_arrivals(RUN_ID), time.monotonic()
        loaded_latencies = await measure_p99_latencies()
        campaign_rate = (await driver.count_arrivals(RUN_ID) - initial_count) / (
            time.monotonic() - sampled_at
        )
        campaign = await system.call_api("GET", CAMPAIGN_PATH)
        if campaign["status"] != "running":
            sys.exit("The fan-out ended before the SIGKILL; reduce --seconds, or set --rate.")
        os.kill(system.get_pids()["ingestion" if mode == "cluster" else "up"], signal.SIGKILL)
        await wait_for_completion(system, trigger_id, size)
        elapsed = time.monotonic() - started_at
        watcher.cancel()
        report = await driver.fetch_report(RUN_ID)

    print(f"{mode}: {report['count']:,} of {size:,} in {elapsed:.0f} s ({size / elapsed:,.0f} per second)")
    print(f"  SIGKILL after {campaign['started']:,} were started; {report['duplicates']} duplicates")
    ratio = median(loaded_latencies) / median(idle_latencies)
    target_status = f"at most {W4_TARGETS[mode]} x: {'met' if ratio <= W4_TARGETS[mode] else 'MISSED'}"
    comparison = f"{_format_latencies(loaded_latencies)} against {_format_latencies(idle_latencies)}"
    print(f"  W4: p99 {comparison}, {ratio:.1f} x ({target_status})")
    print(f"  Campaign rate during W4: {campaign_rate:,.0f} per second; B is {baseline_rate:.0f}")
    print(f"  Peak RSS in MB: {', '.join(f'{name} {peak}' for name, peak in peaks.most_common())}")
    return (
        report["count"] == size
        # In `up` mode the sender is killed too, and retries the calls whose responses were lost.
        and (mode == "up" or not report["duplicates"])
        and all(peak <= MAX_MEGABYTES for name, peak in peaks.items() if name not in NON_PYTHON_PROCESSES)
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.campaign", description=__doc__)
    parser.add_argument("-m", "--mode", choices=W4_TARGETS, default="cluster")
    parser.add_argument("-n", "--size", type=int, default=1_000_000, help="recipients")
    parser.add_argument("-s", "--seconds", type=float, default=20, help="duration of each urgent load")
    parser.add_argument("--rate", help="such as 1000/s, so that a small campaign lasts until the SIGKILL")
    parser.add_argument("-r", "--repeats", type=int, default=3)
    options = vars(parser.parse_args())
    repeats = options.pop("repeats")
    outcomes = [uvloop.run(measure_campaign(**options)) for _ in range(repeats)]
    return int(not all(outcomes))


if __name__ == "__main__":
    sys.exit(main())
