"""Inputs slightly and far above each limit, sent while the services' memory is capped."""

import json
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import psutil

from chaos.experiment import Experiment, print_progress
from chaos.scenarios.overload import MIB

CAP_MIB = 256
"""The memory that a process may allocate in addition to its current usage."""


class LimitCase(NamedTuple):
    name: str
    request: str
    body: Any
    error_pattern: str
    """A regular expression that the error response must match."""


async def _stream_gibibyte() -> AsyncIterator[bytes]:
    for _ in range(1024):
        yield b" " * MIB


def _generate_cases() -> Iterator[LimitCase]:
    def build_trigger_case(name: str, error_pattern: str, **fields: Any) -> LimitCase:
        return LimitCase(
            name, "POST /v1/trigger", {"workflow": "plain", "to": ["u0"], **fields}, error_pattern
        )

    def build_raw_data_case(name: str, error_pattern: str, value: str) -> LimitCase:
        body = f'{{"workflow": "plain", "to": ["u0"], "data": {{"a": {value}}}}}'
        return LimitCase(name, "POST /v1/trigger", body.encode(), error_pattern)

    def build_workflow_case(name: str, error_pattern: str, *steps: Any) -> LimitCase:
        return LimitCase(
            name, "PUT /v1/workflows/past", {"steps": [*steps, {"channel": "webhook"}]}, error_pattern
        )

    yield build_trigger_case("data of 256 KiB and a byte", "256 KiB", data={"a": "x" * (256 * 1024 - 7)})
    yield build_trigger_case("data of 9 MiB", "256 KiB", data={"a": "x" * 9 * MIB})
    yield build_raw_data_case("data of 490,000 empty objects", "256 KiB", f"[{'{},' * 490_000}0]")
    yield build_raw_data_case("data of 3,000,000 empty objects", "500,000", f"[{'{},' * 3_000_000}0]")
    yield build_raw_data_case("data nested 33 deep", "32", "[" * 32 + "]" * 32)
    yield build_raw_data_case("data nested 490,000 deep", "32", "[" * 490_000 + "]" * 490_000)
    unknown_fields = {f"k{number}": 0 for number in range(490_000)}
    yield build_trigger_case("490,000 unknown fields", "unknown field", **unknown_fields)
    yield LimitCase(
        "490,000 choices", "PATCH /v1/recipients/u0/preferences", {"categories": unknown_fields}, "limit"
    )
    yield build_trigger_case("a request of 11 MiB", "10 MiB", data={"a": "x" * 11 * MIB})
    yield LimitCase("a stream of 1 GiB", "POST /v1/trigger", _stream_gibibyte(), "10 MiB")
    yield build_trigger_case("a send_at in 900 years", "366", send_at="2927-01-01T00:00:00Z")
    yield build_workflow_case("a delay of 367 days", "366", {"delay": "367d"})
    for count in (50, 490_000):
        yield build_workflow_case(f"{count + 1:,} steps", "50", *[{"delay": "1s"}] * count)
    for count in (1001, 490_000):
        yield build_trigger_case(
            f"{count:,} recipients", "1,?000", to=[f"u{number}" for number in range(count)]
        )
        yield LimitCase(
            f"a batch of {count:,}", "POST /v1/trigger/batch", {"triggers": [{}] * count}, "1,?000"
        )
        profiles = {"recipients": [{"id": "u"}] * count}
        yield LimitCase(f"{count:,} profiles", "POST /v1/recipients", profiles, "1,?000")
    for count in (10_001, 1_500_000):
        members = {"recipients": ["u"] * count}
        yield LimitCase(f"{count:,} members", "POST /v1/audiences/past/members", members, "10,?000")


@contextmanager
def _cap_memory(process: psutil.Process) -> Iterator[None]:
    original_limits = process.rlimit(psutil.RLIMIT_DATA)
    process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + CAP_MIB * MIB, original_limits[1]))
    try:
        yield
    finally:
        if process.is_running():
            process.rlimit(psutil.RLIMIT_DATA, original_limits)


async def check_input_limits(experiment: Experiment) -> list[str]:
    key, durations = experiment.traffic.tenants[0].key, []
    with ExitStack() as caps:
        for name in experiment.deployment.list_replicas("ingestion", "policy"):
            caps.enter_context(_cap_memory(experiment.deployment.controller.get_process(name)))
        for case in _generate_cases():
            method, path = case.request.split()
            body = json.dumps(case.body).encode() if isinstance(case.body, dict) else case.body
            response = await experiment.api.send_request(key, method, path, body, 35)
            durations.append((response.seconds, case.name))
            if response.status not in (400, 413) or not re.search(case.error_pattern, response.body.decode()):
                experiment.add_violation(
                    "unexpected response", f"{case.name} got {response.status}: {response.body[:300]!r}"
                )
    seconds, slowest = max(durations)
    row = [str(len(durations)), f"{CAP_MIB} MiB", f"{seconds:.2f} s ({slowest})"]
    print_progress(f"limits: {'; '.join(row)}")
    return row
