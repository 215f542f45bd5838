"""Compare Tocsin with the baseline. Every run uses new processes and an empty database."""

import argparse
import json
import shutil
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractAsyncContextManager
from dataclasses import asdict
from pathlib import Path

import uvloop

from benchmarks.harness.celery_system import run_celery_system
from benchmarks.harness.driver import LoadDriver, Measurement
from benchmarks.harness.fixtures import (
    BASELINE_SIZE,
    WARM_UP_SIZE,
    measure_baseline_rate,
    start_system,
    start_tocsin,
)
from benchmarks.harness.report import console, print_run, print_summary
from benchmarks.harness.system import SystemUnderTest
from benchmarks.harness.workloads import WORKLOADS, DeploymentMode, Workload

LOW_RATE = 20
MODE_ORDER: tuple[DeploymentMode, ...] = ("up", "baseline", "cluster")


def parse_options() -> argparse.Namespace:
    names = [*WORKLOADS, "W9"]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("-w", "--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("-m", "--modes", nargs="+", choices=MODE_ORDER, default=MODE_ORDER)
    parser.add_argument("-n", "--size", type=int, default=100_000, help="triggers in a burst")
    parser.add_argument("-s", "--seconds", type=float, default=20, help="duration of a fixed-rate load")
    parser.add_argument("-r", "--repeats", type=int, default=3)
    parser.add_argument("-b", type=float, help="for W3p, the baseline's rate on W1, instead of measuring it")
    parser.add_argument("--json", type=Path, help="write all measurements to this file")
    return parser.parse_args()


def iter_runs(options: argparse.Namespace) -> Iterator[tuple[Workload, DeploymentMode, float]]:
    """Yield the workload and mode of each run, and the trigger rate that a fixed-rate workload uses.

    Machine speed varies within minutes, so the baseline runs between the two modes that are compared with it.
    """
    selected = {"W1" if name == "W9" else name for name in options.workloads}
    for workload in [
        candidate for name, candidate in WORKLOADS.items() if name in selected
    ] * options.repeats:
        rate: float = LOW_RATE
        if workload.paced == "peak":
            rate = 1.5 * (options.b or uvloop.run(measure_baseline_rate()))
            console.print(f"{workload.name} submits {rate:.0f} per second")
        for mode in MODE_ORDER:
            if mode in options.modes and mode in (*workload.targets, "baseline"):
                yield workload, mode, rate


async def measure_workload(
    workload: Workload, mode: DeploymentMode, rate: float, data_directory: Path, options: argparse.Namespace
) -> Measurement:
    system_context: AbstractAsyncContextManager[tuple[SystemUnderTest, LoadDriver]]
    if mode == "baseline":
        workload = WORKLOADS[workload.baseline_workload or workload.name]
        system_context, size = (
            start_system(run_celery_system, data_directory),
            min(options.size, BASELINE_SIZE),
        )
    else:
        size = options.size
        system_context = start_tocsin(
            cluster=mode == "cluster", workload=workload, data_directory=data_directory
        )
    async with system_context as (_, driver):
        await driver.measure_burst(workload, min(WARM_UP_SIZE, size))
        if workload.paced:
            return await driver.measure_fixed_rate(rate, options.seconds)
        run = await driver.measure_burst(workload, size)
        if workload.name == "W1" and "W9" in options.workloads and mode != "baseline":
            run.idle_cpu_percent, run.idle_megabytes = await driver.measure_idle_usage()
        return run


def main() -> int:
    options = parse_options()
    results: dict[tuple[str, DeploymentMode], list[Measurement]] = defaultdict(list)
    has_failed = False
    for workload, mode, rate in iter_runs(options):
        data_directory = Path(tempfile.mkdtemp(prefix="tocsin-bench-"))
        try:
            run = uvloop.run(measure_workload(workload, mode, rate, data_directory, options))
        except Exception as error:  # Report the failure and continue with the remaining runs.
            console.print(f"{workload.name} {mode} failed: {error!r}\nLogs: {data_directory}", style="red")
            has_failed = True
            continue
        shutil.rmtree(data_directory)
        results[workload.name, mode].append(run)
        print_run(workload, mode, run)
    print_summary(results)
    if options.json:
        document = {" ".join(key): [asdict(run) for run in runs] for key, runs in results.items()}
        options.json.write_text(json.dumps(document, indent=2))
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
