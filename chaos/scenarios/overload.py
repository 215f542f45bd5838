"""Outage and overload scenarios, which check the API's responses and the services' memory growth."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from dataclasses import dataclass
from typing import Any

from chaos.experiment import Experiment, print_progress
from chaos.faults.catalog import freeze_processes, list_storage_processes, stop_processes
from chaos.infrastructure.api_client import RESPONSE_TIMEOUT_SECONDS, ApiResponse
from chaos.infrastructure.deployment import SERVICES
from chaos.observations import Expectation
from chaos.polling import poll_until
from chaos.tenants import RECIPIENTS

MIB = 2**20
MAX_GROWTH_MIB = 100
"""The maximum allowed growth in resident memory of any one process."""

_READ_PATHS = ("workflows", "recipients/u0", "templates", "providers", "inbox/u0", "stats", "settings")
_PADDING = "x" * 4096


@dataclass
class MemoryGrowth:
    mib: float = 0
    process: str = "none"

    def __str__(self) -> str:
        return f"{self.mib:.0f} MiB ({self.process})"


@asynccontextmanager
async def monitor_memory(experiment: Experiment, phase: str) -> AsyncIterator[MemoryGrowth]:
    """Track the largest growth in resident memory of any service during the block."""
    processes = {
        name: experiment.deployment.controller.get_process(name)
        for name in experiment.deployment.list_replicas(*SERVICES)
    }
    initial_rss = {name: process.memory_info().rss for name, process in processes.items()}
    growth = MemoryGrowth()

    async def sample_memory() -> None:
        while True:
            for name, process in processes.items():
                if (mib := (process.memory_info().rss - initial_rss[name]) / MIB) > growth.mib:
                    growth.mib, growth.process = mib, name
            await asyncio.sleep(0.25)

    async with asyncio.TaskGroup() as group:
        watcher = group.create_task(sample_memory())
        yield growth
        watcher.cancel()
    if growth.mib > MAX_GROWTH_MIB:
        experiment.add_violation("memory", f"{phase}, a service grew by {growth}")


class NonRetryingClient:
    """Sends each trigger once, and expects delivery only for the triggers that the API accepts."""

    def __init__(self, experiment: Experiment) -> None:
        self.responses: list[ApiResponse] = []
        self.accepted_count = self.offered_count = 0
        self._experiment = experiment
        self._tenant = experiment.traffic.tenants[0]
        self._unconfirmed: list[tuple[Expectation, dict[str, Any]]] = []

    async def send_trigger(self, to: list[str], padding: str = "") -> None:
        traffic = self._experiment.traffic
        expectation, body = traffic.build_trigger("plain", to)
        body["data"]["padding"] = padding
        self.offered_count += len(to)
        response = await self._experiment.api.send_request(self._tenant.key, "POST", "/v1/trigger", body, 35)
        self.responses.append(response)
        if response.status == 202:
            expectation.trigger_id = response.parse_json()["trigger_id"]
            traffic.add_expectation(self._tenant, expectation)
            self.accepted_count += len(to)
        elif response.status != 429:
            self._unconfirmed.append((expectation, body))

    async def send_read(self, path: str) -> None:
        self.responses.append(
            await self._experiment.api.send_request(self._tenant.key, "GET", f"/v1/{path}", None, 35)
        )

    async def resend_unconfirmed(self) -> None:
        """Resend each unconfirmed trigger with its idempotency key, because a 503 can follow a commit."""
        while batch := self._unconfirmed[:500]:
            del self._unconfirmed[:500]
            await self._experiment.traffic.send_triggers(self._tenant, *batch)

    def check_responses(self, phase: str) -> str:
        for status in {
            response.status
            for response in self.responses
            if not (response.is_retryable or 200 <= response.status < 300)
        }:
            self._experiment.add_violation(
                "unexpected response", f"{phase}, the API returned {status or 'no response'}"
            )
        statuses = sorted(Counter(response.status for response in self.responses).items())
        return ", ".join(f"{count:,} × {status}" for status, count in statuses)


async def measure_outage(
    experiment: Experiment, component: str, method: str, seconds: float, *, timed: bool = True
) -> list[str]:
    """Send requests for `seconds` while `component` is killed or frozen, and return a report row.

    The load is 100 triggers per second, of 4 KiB each, and GET requests that cycle through _READ_PATHS.
    """
    name = f"{'Kafka' if component == 'kafka' else 'PostgreSQL'} {method}"
    failure_context: AbstractAsyncContextManager[None] = (
        stop_processes if method == "killed" else freeze_processes
    )(experiment, list_storage_processes(experiment, component))
    client = NonRetryingClient(experiment)
    async with (
        monitor_memory(experiment, f"with {name}") as growth,
        failure_context,
        asyncio.TaskGroup() as group,
    ):
        for tick in range(int(seconds * 10)):
            group.create_task(client.send_read(_READ_PATHS[tick % len(_READ_PATHS)]))
            for recipient in experiment.rng.sample(RECIPIENTS, 10):
                group.create_task(client.send_trigger([recipient], _PADDING))
            await asyncio.sleep(0.1)
    recovery = await experiment.measure_recovery()
    await client.resend_unconfirmed()
    experiment.result.faults[name] += 1
    experiment.result.recoveries.append((recovery, name))
    slowest = max(response.seconds for response in client.responses)
    if timed and slowest > RESPONSE_TIMEOUT_SECONDS:
        experiment.add_violation("slow", f"with {name}, a response took {slowest:.1f} s")
    row = [name, client.check_responses(f"with {name}"), f"{slowest:.1f} s", str(growth), f"{recovery:.1f} s"]
    print_progress("; ".join(row))
    return row


async def measure_overload(experiment: Experiment, message_count: int, padding: int) -> list[str]:
    """Send triggers for 1,000 recipients each, ignoring 429, until `message_count` messages are accepted."""
    client, started_at = NonRetryingClient(experiment), time.monotonic()

    async def send_triggers() -> None:
        while client.accepted_count < message_count:
            await client.send_trigger(RECIPIENTS, "x" * padding)
            await asyncio.sleep(0.1)

    async def is_delivered() -> bool:
        return (
            len(experiment.providers.provider_calls[experiment.traffic.tenants[0].name])
            >= client.accepted_count
        )

    async with monitor_memory(experiment, "under overload") as growth:
        await asyncio.gather(*(send_triggers() for _ in range(16)))
        offered_rate = client.offered_count / (time.monotonic() - started_at)
        await poll_until(60 + message_count / 200, is_delivered, interval=0.5)
        delivered_rate = client.accepted_count / (time.monotonic() - started_at)
    await client.resend_unconfirmed()
    rates = [
        f"{offered_rate:,.0f} a second",
        f"{delivered_rate:,.0f} a second",
        f"{offered_rate / delivered_rate:.0f} ×",
    ]
    row = [f"{client.accepted_count:,}", *rates, client.check_responses("under overload"), str(growth)]
    print_progress(f"overload: {'; '.join(row)}")
    return row


async def measure_rate_limit(experiment: Experiment, per_second: int, seconds: float) -> list[str]:
    """Send ten times the tenant's rate limit. The checker verifies that no rejected trigger is delivered."""
    tenant, client = experiment.traffic.tenants[0], NonRetryingClient(experiment)
    await tenant.call("PATCH", "/v1/settings", {"rate_limit": f"{per_second}/s"})

    async def is_limited() -> bool:
        await asyncio.gather(*(client.send_trigger([id]) for id in RECIPIENTS[: 4 * per_second]))
        return any(response.status == 429 for response in client.responses)

    if not await poll_until(15, is_limited, interval=0.5):
        experiment.add_violation("unexpected response", "the tenant's rate limit returned no 429")
    client.responses.clear()
    async with monitor_memory(experiment, "past a rate limit") as growth, asyncio.TaskGroup() as group:
        for _ in range(int(seconds * 10)):
            for recipient in experiment.rng.sample(RECIPIENTS, per_second):
                group.create_task(client.send_trigger([recipient]))
            await asyncio.sleep(0.1)
    await tenant.call("PATCH", "/v1/settings", {"rate_limit": None})
    await client.resend_unconfirmed()
    row = [
        f"{per_second}/s",
        f"{10 * per_second}/s for {seconds:.0f} s",
        client.check_responses("past a rate limit"),
        str(growth),
    ]
    print_progress(f"rate limit: {'; '.join(row)}")
    return row
