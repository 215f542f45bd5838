"""Setup of a benchmark run: new processes for the system under test, a sink and a load driver."""

import signal
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from pathlib import Path

import aiohttp

from benchmarks.harness.celery_system import run_celery_system
from benchmarks.harness.driver import LoadDriver
from benchmarks.harness.sink import SinkProcess
from benchmarks.harness.system import SystemUnderTest
from benchmarks.harness.tocsin_system import TocsinSystem, run_tocsin_system
from benchmarks.harness.workloads import WORKLOADS, Workload
from tocsin_local.supervisor import Supervisor, run_supervisor

WARM_UP_SIZE = 2000
BASELINE_SIZE = 10_000
"""The maximum trigger count of a baseline burst. A burst of Tocsin's size would take several minutes."""


@asynccontextmanager
async def start_system[S: SystemUnderTest](
    start: Callable[[Supervisor, SinkProcess], AbstractAsyncContextManager[S]],
    data_directory: Path | None = None,
) -> AsyncIterator[tuple[S, LoadDriver]]:
    """Start the system with an empty database, or with the one that `data_directory` already contains."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Stop the servers on SIGTERM too.
    with (
        tempfile.TemporaryDirectory(prefix="tocsin-bench-") as temp_directory,
        run_supervisor(Path(data_directory or temp_directory, "sink")) as sink_supervisor,
        run_supervisor(Path(data_directory or temp_directory, "system")) as supervisor,
    ):
        sink = SinkProcess.start(sink_supervisor)
        sink_supervisor.wait_until_ready()
        async with start(supervisor, sink) as system, aiohttp.ClientSession(raise_for_status=True) as http:
            yield (
                system,
                LoadDriver(system, sink, sink_supervisor.data_directory.read_json("pids.json")["sink"], http),
            )


def start_tocsin(
    *, cluster: bool, workload: Workload = WORKLOADS["W1"], data_directory: Path | None = None
) -> AbstractAsyncContextManager[tuple[TocsinSystem, LoadDriver]]:
    return start_system(partial(run_tocsin_system, workload=workload, cluster=cluster), data_directory)


async def measure_w1_rate(driver: LoadDriver, size: int) -> float:
    await driver.measure_burst(WORKLOADS["W1"], min(WARM_UP_SIZE, size))
    return (await driver.measure_burst(WORKLOADS["W1"], size)).figures["per_second"]


async def measure_baseline_rate() -> float:
    """Return the baseline's throughput on W1, which the reports call B."""
    async with start_system(run_celery_system) as (_, driver):
        return await measure_w1_rate(driver, BASELINE_SIZE)
