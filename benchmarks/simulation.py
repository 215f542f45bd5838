"""Compare `tocsin simulate` with sending the same events: python -m benchmarks.simulation"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import batched
from pathlib import Path

import psutil
import uvloop

from benchmarks.harness.fixtures import start_tocsin
from benchmarks.harness.resource_usage import get_cpu_seconds
from benchmarks.harness.tocsin_system import WORKFLOW, TocsinSystem
from benchmarks.harness.workloads import BenchmarkTrigger
from tocsin.models.base import Json
from tocsin_cli.up.executable import TOCSIN_COMMAND

PERIOD = timedelta(days=7)
PROPOSED_STEPS = {
    "unchanged": [{"channel": "webhook"}],
    # Every run is pending until after the last event, which is the most state that events can leave.
    "delayed": [{"delay": "30d"}, {"channel": "webhook"}],
}


def generate_events(count: int) -> Iterator[Json]:
    started_at = datetime.now(UTC) - PERIOD
    for number in range(count):
        trigger = BenchmarkTrigger("0", number)
        yield {
            "specversion": "1.0",
            "source": "shop",
            "id": trigger.reference,
            "type": "order.shipped",
            "time": (started_at + PERIOD * number / count).isoformat(),
            "data": {"to": trigger.recipient, **trigger.data},
        }


def measure_simulation(system: TocsinSystem, directory: Path, variant: str, count: int) -> None:
    events_path, workflow_path = directory / "events.jsonl", directory / "workflow.yaml"
    with events_path.open("w") as file:
        file.writelines(f"{json.dumps(event)}\n" for event in generate_events(count))
    rules = [{"type": "order.shipped", "to": "data.to"}]
    workflow = {"kind": "workflow", "key": WORKFLOW, "events": rules, "steps": PROPOSED_STEPS[variant]}
    workflow_path.write_text(json.dumps(workflow))
    command = [*TOCSIN_COMMAND, "simulate", str(workflow_path), "--events", str(events_path), "--json"]
    started_at, peak_bytes = time.monotonic(), 0
    with tempfile.TemporaryFile() as output:
        process = psutil.Popen(command, env=system.environment, stdout=output, stderr=subprocess.DEVNULL)
        # `ru_maxrss` would include this process's own memory, which the child has until it calls exec.
        while not (result := os.wait4(process.pid, os.WNOHANG))[0]:
            with suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.05)
        _, status, usage = result
        seconds = time.monotonic() - started_at
        output.seek(0)
        if status or [row["count"] for rows in json.load(output).values() for row in rows] != [count, count]:
            sys.exit(f"The simulation did not predict {count:,} messages in each scenario.")
    print(
        f"simulate, {variant:<9} {count:>8,} events {seconds:6.1f} s "
        f"{usage.ru_utime + usage.ru_stime:6.1f} s of CPU {peak_bytes / 1e6:5.0f} MB at its peak",
        flush=True,
    )


async def measure_sending(system: TocsinSystem, count: int) -> None:
    pids = system.get_pids()
    cpu_before, started_at = sum(get_cpu_seconds(pids).values()), time.monotonic()
    for events in batched(generate_events(count), 1000, strict=False):
        await system.call_api("POST", "/v1/events", events)
    await system.wait_for_status("sent", count)
    seconds, cpu_seconds = time.monotonic() - started_at, sum(get_cpu_seconds(pids).values()) - cpu_before
    print(f"{'send':<19} {count:>8,} events {seconds:6.1f} s {cpu_seconds:6.1f} s of CPU", flush=True)


async def run_measurements(names: list[str], counts: list[int], directory: Path) -> None:
    async with start_tocsin(cluster=False) as (system, _):
        for name in names:
            if name == "send":
                await measure_sending(system, max(counts))
                continue
            for count in counts:
                await asyncio.to_thread(measure_simulation, system, directory, name, count)


if __name__ == "__main__":
    choices = [*PROPOSED_STEPS, "send"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-m", "--measurements", nargs="+", choices=choices, default=choices)
    parser.add_argument("-n", "--events", nargs="+", type=int, default=[10_000, 100_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tocsin-bench-") as temp_directory:
        uvloop.run(run_measurements(options.measurements, options.events, Path(temp_directory)))
