"""The command line of `make chaos`."""

import argparse
import asyncio
import gc
import logging
import os
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path

import uvloop

from chaos.experiment import print_progress
from chaos.infrastructure.deployment import Deployment, run_cluster, run_tocsin_up
from chaos.report import ChaosReport
from chaos.scenarios import parts

# The part `deletion` runs after `faults`, because the offset resets in `faults` need every topic to begin at
# offset 0.
PARTS = ("graceful", "sabotage", "faults", "outages", "overload", "deletion", "poison", "up")


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "make chaos ARGS=", formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="the parts to run")
    parser.add_argument("--seed", type=int, default=1, help="the random seed of faults and traffic")
    parser.add_argument("--faults", type=int, default=200, help="minimum fault count in the part `faults`")
    parser.add_argument(
        "--messages", type=int, default=1_000_000, help="minimum message count in the part `faults`"
    )
    parser.add_argument("--rate", type=int, default=1500, help="messages a second, in the part `faults`")
    parser.add_argument(
        "--kinds", nargs="+", default=(), help="limit `faults` to names that contain one of these"
    )
    parser.add_argument("--brokers", type=int, choices=(1, 3), default=3, help="the number of Kafka brokers")
    parser.add_argument(
        "--figures", type=Path, default=Path("build/chaos.md"), help="the output file for the results"
    )
    return parser.parse_args()


async def _run_parts(arguments: argparse.Namespace, work_directory: Path, report: ChaosReport) -> None:
    if task := asyncio.current_task():
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
    run_faults = partial(
        parts.run_random_faults,
        min_faults=arguments.faults,
        min_messages=arguments.messages,
        rate=arguments.rate,
        kinds=arguments.kinds,
    )
    runners: dict[str, Callable[[Deployment, ChaosReport], Awaitable[None]]] = {
        "graceful": parts.run_graceful_restarts,
        "sabotage": parts.run_mutations,
        "faults": run_faults,
        "outages": parts.run_outages,
        "overload": parts.run_overload,
        "deletion": parts.run_deletion,
        "poison": parts.run_poison,
    }
    if selected_parts := [part for name, part in runners.items() if name in arguments.only]:
        print_progress(f"Starting the cluster in {work_directory}")
        async with run_cluster(work_directory / "cluster", arguments.brokers) as deployment:
            for part in selected_parts:
                await part(deployment, report)
    if "up" in arguments.only:
        async with run_tocsin_up(work_directory / "single") as deployment:
            await parts.run_single_process(deployment, report)


def main() -> None:
    arguments, started_at = _parse_arguments(), time.monotonic()
    # These libraries log an error for every injected fault.
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
    logging.getLogger("mail.log").setLevel(logging.CRITICAL)
    # Frequent garbage collection of the recorded calls would stall the mock providers.
    gc.set_threshold(100_000, 50, 1000)
    work_directory, report = Path(tempfile.mkdtemp(prefix="tocsin-chaos-")), ChaosReport(arguments.seed)
    try:
        uvloop.run(_run_parts(arguments, work_directory, report))
    finally:
        minutes = (time.monotonic() - started_at) / 60
        results = (
            f"Seed {report.seed}, {os.cpu_count()} cores, {minutes:.0f} minutes.\n\n{report.to_markdown()}"
        )
        arguments.figures.parent.mkdir(parents=True, exist_ok=True)
        arguments.figures.write_text(results)
        print(f"\n{results}\nThese results are in {arguments.figures}.")
        (work_directory / "violations.txt").write_text(
            "".join(f"{kind}: {detail}\n" for kind, detail in report.violations)
        )
    if report.violations:
        for kind, count in Counter(violation.kind for violation in report.violations).items():
            example = next(violation.detail for violation in report.violations if violation.kind == kind)
            print(f"{count} {kind}, such as: {example}")
        sys.exit(f"The guarantees did not hold. The violations, logs and data are in {work_directory}.")
    shutil.rmtree(work_directory)
    print("The guarantees held.")


main()
