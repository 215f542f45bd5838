"""The violations of a run, and its results as Markdown tables."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import median

from chaos.checker import Violation
from chaos.experiment import RECOVERY_SECONDS, ExperimentResult, print_progress

_HEADINGS = {
    "experiments": "Experiment | Faults | Messages | Lost | Duplicates after an `unknown` attempt"
    " | Other duplicates | Unfinished | Last attempt after a stop | Recovery time: median, slowest",
    "faults": "Fault | Count",
    "outages": "Outage | Responses | Slowest | Max memory growth | Recovery time",
    "overload": "Messages accepted | Offered at | Delivered at | Ratio | Responses | Max memory growth",
    "rate limit": "Tenant's `rate_limit` | Offered | Responses | Max memory growth",
    "limits": "Inputs past a limit | Memory cap, above what was in use | Slowest rejection",
    "mutations": "Experiment | Messages | The checker found",
}


def _format_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


class ChaosReport:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.violations: list[Violation] = []
        self._faults: Counter[str] = Counter()
        self._rows: defaultdict[str, list[list[str]]] = defaultdict(list)

    def add_row(self, table: str, cells: list[str]) -> None:
        self._rows[table].append(cells)

    def add_result(self, result: ExperimentResult) -> None:
        findings, recovery_times = result.findings, [seconds for seconds, _ in result.recoveries]
        kinds = Counter(violation.kind for violation in findings.violations)
        self.violations += findings.violations
        self.violations += [
            Violation("slow", f"recovery took {seconds:.1f} s after: {injected_faults}")
            for seconds, injected_faults in result.recoveries
            if seconds > RECOVERY_SECONDS
        ]
        self._faults += result.faults
        self._rows["faults"] = [[kind, str(count)] for kind, count in sorted(self._faults.items())]
        counts, stopped = findings.counts, findings.counts["stopped"]
        numbers = (
            *(result.faults.total(), counts["messages"], kinds["lost"]),
            *(counts["duplicates"], kinds["duplicated"], kinds["unfinished"]),
        )
        after_stop = f"{findings.max_seconds_after_stop:.1f} s, of {stopped:,} stops" if stopped else ""
        recovery = f"{median(recovery_times):.1f} s, {max(recovery_times):.1f} s" if recovery_times else ""
        self.add_row(
            "experiments", [result.name, *(f"{number:,}" for number in numbers), after_stop, recovery]
        )
        print_progress(f"{result.name}: {dict(counts)}; violations: {dict(kinds) or 'none'}")

    def add_mutation_result(self, result: ExperimentResult, expected: str) -> None:
        kinds = Counter(violation.kind for violation in result.findings.violations)
        if not kinds[expected]:
            self.violations.append(
                Violation(
                    "undetected", f"with a {result.name}, the checker reported no {expected!r} violation"
                )
            )
        summary = ", ".join(f"{count:,} {kind}" for kind, count in kinds.most_common())
        self.add_row("mutations", [result.name, f"{result.findings.counts['messages']:,}", summary])
        print_progress(f"{result.name}: the checker found {summary or 'nothing'}")

    def to_markdown(self) -> str:
        tables = []
        for table, heading in _HEADINGS.items():
            if rows := self._rows[table]:
                separator = "|---" * len(rows[0]) + "|"
                tables.append("\n".join([_format_row([heading]), separator, *map(_format_row, rows)]))
        return "\n\n".join(tables) + "\n"
