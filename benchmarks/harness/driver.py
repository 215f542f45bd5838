"""The load driver: it submits triggers to a running system and measures their arrival at the sink."""

import asyncio
import math
import os
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from benchmarks.harness.resource_usage import get_cpu_seconds, get_memory_megabytes
from benchmarks.harness.sink import SinkProcess
from benchmarks.harness.system import SystemUnderTest
from benchmarks.harness.workloads import BenchmarkTrigger, Workload

STALL_TIMEOUT_SECONDS = 60
IDLE_SECONDS = 10


@dataclass
class Measurement:
    figures: dict[str, float]
    cpu_ms: dict[str, float]
    """CPU milliseconds per message, by process name."""
    idle_cpu_percent: dict[str, float] = field(default_factory=dict)
    idle_megabytes: dict[str, float] = field(default_factory=dict)


@dataclass
class LoadDriver:
    system: SystemUnderTest
    sink: SinkProcess
    sink_pid: int
    http: aiohttp.ClientSession

    async def measure_burst(self, workload: Workload, count: int) -> Measurement:
        """Submit triggers as fast as the system accepts them."""

        async def submit_load(run_id: str) -> list[float]:
            starts = iter(range(0, count, workload.batch_size))

            async def run_client() -> None:
                for start in starts:
                    numbers = range(start, min(count, start + workload.batch_size))
                    await self.system.submit_triggers(
                        [BenchmarkTrigger(run_id, number) for number in numbers]
                    )

            started_at = time.monotonic()
            await asyncio.gather(*(run_client() for _ in range(workload.client_count)))
            return [started_at] * count

        return await self._measure_load(submit_load, count)

    async def measure_fixed_rate(self, rate: float, seconds: float) -> Measurement:
        """Submit single triggers at `rate` per second, without waiting for earlier responses."""
        count = round(rate * seconds)

        async def submit_load(run_id: str) -> list[float]:
            started_at, submit_times = time.monotonic(), []
            async with asyncio.TaskGroup() as requests:
                for number in range(count):
                    await asyncio.sleep(max(0, started_at + number / rate - time.monotonic()))
                    submit_times.append(time.monotonic())
                    requests.create_task(self.system.submit_triggers([BenchmarkTrigger(run_id, number)]))
            return submit_times

        return await self._measure_load(submit_load, count)

    async def measure_idle_usage(self) -> tuple[dict[str, float], dict[str, float]]:
        """Return the idle CPU usage, in percent of a core, and the memory in megabytes of each process."""
        pids = self.system.get_pids()
        await asyncio.sleep(3)  # Wait until the last offsets are committed and the outboxes are empty.
        before = get_cpu_seconds(pids)
        await asyncio.sleep(IDLE_SECONDS)
        cpu_percent = {
            name: 100 * (after - before[name]) / IDLE_SECONDS for name, after in get_cpu_seconds(pids).items()
        }
        return cpu_percent, get_memory_megabytes(pids)

    async def _measure_load(self, load: Callable[[str], Awaitable[list[float]]], count: int) -> Measurement:
        run_id = secrets.token_hex(4)
        pids = self.system.get_pids() | {"sink": self.sink_pid, "driver": os.getpid()}

        initial_count, before = await self.system.count_recorded(), get_cpu_seconds(pids)
        submit_times = await load(run_id)
        accepted_at = time.monotonic()
        await self.wait_for_arrivals(run_id, count)
        await wait_for_count(self.system.count_recorded, initial_count + count, "were recorded as sent")
        recorded_at, after = time.monotonic(), get_cpu_seconds(pids)

        report = await self.fetch_report(f"{run_id}?times")
        latencies = sorted(at - submit_times[int(number)] for number, at in report["times"].items())
        figures = {
            "per_second": count / (max(report["times"].values()) - submit_times[0]),
            "accepted_per_second": count / (accepted_at - submit_times[0]),
            "recorded_per_second": count / (recorded_at - submit_times[0]),
            "median_ms": 1000 * latencies[math.ceil(count * 0.5) - 1],
            "p99_ms": 1000 * latencies[math.ceil(count * 0.99) - 1],
            "duplicates": report["duplicates"],
        }
        return Measurement(figures, {name: 1000 * (after[name] - before[name]) / count for name in pids})

    async def count_arrivals(self, run_id: str) -> int:
        return int((await self.fetch_report(run_id))["count"])

    async def wait_for_arrivals(self, run_id: str, count: int) -> None:
        await wait_for_count(lambda: self.count_arrivals(run_id), count, "arrived")

    async def fetch_report(self, run_id: str) -> Any:
        async with self.http.get(f"{self.sink.url}/runs/{run_id}") as response:
            return await response.json()


async def wait_for_count(
    get_count: Callable[[], Awaitable[int]],
    expected_count: int,
    description: str,
    poll_interval: float = 0.25,
) -> None:
    last_count, changed_at = -1, time.monotonic()
    while (current := await get_count()) < expected_count:
        if current != last_count:
            last_count, changed_at = current, time.monotonic()
        elif time.monotonic() - changed_at > STALL_TIMEOUT_SECONDS:
            raise RuntimeError(
                f"{current} of {expected_count} messages {description}; "
                f"no progress in {STALL_TIMEOUT_SECONDS} seconds"
            )
        await asyncio.sleep(poll_interval)
