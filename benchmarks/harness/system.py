"""The interface between the load driver and a system under test."""

from collections.abc import Sequence
from typing import Protocol

from benchmarks.harness.workloads import BenchmarkTrigger


class SystemUnderTest(Protocol):
    async def submit_triggers(self, triggers: Sequence[BenchmarkTrigger]) -> None:
        """Submit `triggers` in one request, and return when they are accepted."""

    async def count_recorded(self) -> int:
        """Return the number of messages that the system has recorded as sent."""

    def get_pids(self) -> dict[str, int]:
        """Return the system's process ids by name."""
