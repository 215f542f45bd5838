"""Time `tocsin import recipients` against a new `tocsin up`: python -m benchmarks.import_recipients"""

import argparse
import asyncio
import csv
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks.harness.fixtures import measure_baseline_rate, start_tocsin
from benchmarks.harness.resource_usage import get_cpu_seconds, get_memory_megabytes
from tocsin_cli.up.executable import TOCSIN_COMMAND

AUDIENCE = "everyone"
ZONES = ("Europe/Berlin", "America/New_York", "Asia/Kolkata")


def write_recipients_csv(path: Path, count: int) -> None:
    """Write `count` rows with unique addresses and unsorted ids, as in a real export."""
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "name", "email", "phone", "time_zone", "marketing.email", "plan"])
        for n in range(count):
            email, phone = f"person.{n}@company{n % 5000}.test", f"+44740{n:07}"
            id, consent = f"u{n * 2_654_435_761 % 2**32:08x}", "yes" if n % 4 else "no"
            writer.writerow([id, f"Person {n}", email, phone, ZONES[n % 3], consent, "pro"])


def run_command(command: list[str], environment: dict[str, str]) -> tuple[int, resource.struct_rusage]:
    return os.wait4(subprocess.Popen(command, env=environment).pid, 0)[1:]


async def measure_import(rows: int, csv_path: Path) -> None:
    baseline_rate = await measure_baseline_rate()
    async with start_tocsin(cluster=False) as (system, _):
        pids = system.get_pids()
        before, started_at = get_cpu_seconds(pids), time.monotonic()
        command = [*TOCSIN_COMMAND, "import", "recipients", str(csv_path), "--audience", AUDIENCE]
        status, usage = await asyncio.to_thread(run_command, command, system.environment)
        seconds, after, memory = (
            time.monotonic() - started_at,
            get_cpu_seconds(pids),
            get_memory_megabytes(pids),
        )
        if status:
            sys.exit("The import failed.")
        if (size := (await system.call_api("GET", f"/v1/audiences/{AUDIENCE}"))["size"]) != rows:
            sys.exit(f"The audience has {size:,} members, not {rows:,}.")

    print(f"{rows:,} rows in {seconds:.1f} s ({rows / seconds:,.0f} per second); B is {baseline_rate:.0f}")
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    print(f"  {'import':<10} {usage.ru_utime + usage.ru_stime:6.1f} s of CPU {peak:6.0f} MB at its peak")
    for name in pids:
        print(f"  {name:<10} {after[name] - before[name]:6.1f} s of CPU {memory[name]:6.0f} MB at the end")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--rows", type=int, default=1_000_000)
    parser.add_argument("-r", "--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tocsin-bench-") as temp_directory:
        write_recipients_csv(csv_path := Path(temp_directory, "recipients.csv"), options.rows)
        for _ in range(options.repeats):
            uvloop.run(measure_import(options.rows, csv_path))
