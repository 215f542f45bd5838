"""Console output of each measurement, and of the summary tables."""

from collections.abc import Iterable, Mapping
from statistics import median

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.harness.driver import Measurement
from benchmarks.harness.workloads import WORKLOADS, DeploymentMode, Workload

Results = Mapping[tuple[str, DeploymentMode], list[Measurement]]

UNITS = {"per_second": "per second", "median_ms": "ms median", "p99_ms": "ms p99"}
NON_PYTHON_PROCESSES = {"postgres", "kafka", "proxy"}

console = Console(highlight=False, markup=False, width=120)


def print_run(workload: Workload, mode: DeploymentMode, run: Measurement) -> None:
    metrics = (
        ("median_ms", "p99_ms") if workload.paced else [name for name in run.figures if "second" in name]
    )
    figures = ", ".join(f"{name.replace('_', ' ')} {run.figures[name]:,.1f}" for name in metrics)
    console.print(f"{workload.name} {mode}: {figures}, duplicates {run.figures['duplicates']}", style="bold")
    console.print(
        f"    CPU ms per message {sum(run.cpu_ms.values()):.2f}: {_format_by_process(run.cpu_ms, '.3f')}"
    )


def print_summary(results: Results) -> None:
    table = Table("", "Workload", "Run as", "Median", "Range", "Ratio", "Target", "CPU ms", box=box.SIMPLE)
    for (name, mode), runs in results.items():
        workload = WORKLOADS[name]
        values = [run.figures[workload.metric] for run in runs]
        ratio = target_status = ""
        if mode != "baseline" and (baseline := results.get((name, "baseline"))):
            # Compute a ratio for each round, because machine speed varies between rounds.
            pairs = zip(values, baseline, strict=False)
            median_ratio = median(value / run.figures[workload.metric] for value, run in pairs)
            target = workload.targets[mode]
            is_met = median_ratio >= target if workload.metric == "per_second" else median_ratio <= target
            ratio, target_status = f"{median_ratio:.3g} x", f"{target:g} x: {'met' if is_met else 'MISSED'}"
        table.add_row(
            name,
            workload.title,
            mode,
            f"{median(values):,.1f} {UNITS[workload.metric]}",
            f"{min(values):,.0f} to {max(values):,.0f}",
            ratio,
            target_status,
            f"{median(sum(run.cpu_ms.values()) for run in runs):.2f}",
        )
    console.print(table)
    for (_, mode), runs in results.items():
        if runs[0].idle_megabytes:
            cpu = _compute_medians(run.idle_cpu_percent for run in runs)
            python_percent = sum(percent for name, percent in cpu.items() if name not in NON_PYTHON_PROCESSES)
            console.print(
                f"W9 {mode}: idle after W1, Python uses {python_percent:.1f}% of a core", style="bold"
            )
            console.print(f"    % of a core: {_format_by_process(cpu, '.1f')}")
            console.print(
                f"    MB: {_format_by_process(_compute_medians(run.idle_megabytes for run in runs), '.0f')}"
            )


def print_size_table(title: str, seconds: Mapping[tuple[str, int], list[float]]) -> None:
    """Print the median and range of `seconds` in milliseconds, by name (row) and size (column)."""

    def format_cell(runs: list[float]) -> str:
        spread = f" ({1000 * min(runs):,.0f} to {1000 * max(runs):,.0f})" if len(runs) > 1 else ""
        return f"{1000 * median(runs):,.0f}{spread}"

    sizes = sorted({size for _, size in seconds})
    table = Table("", *(f"{size:,}" for size in sizes), title=title, box=box.SIMPLE)
    for name in dict.fromkeys(name for name, _ in seconds):
        table.add_row(name, *(format_cell(seconds[name, size]) for size in sizes))
    console.print(table)


def _compute_medians(runs: Iterable[Mapping[str, float]]) -> dict[str, float]:
    samples = list(runs)
    return {name: median(sample[name] for sample in samples) for name in samples[0]}


def _format_by_process(values: Mapping[str, float], spec: str) -> str:
    return ", ".join(
        f"{name} {values[name]:{spec}}" for name in sorted(values, key=lambda name: -values[name])
    )
