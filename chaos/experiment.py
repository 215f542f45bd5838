"""One experiment: new tenants, their traffic, the injected faults and the verification."""

import asyncio
import itertools
import random
import secrets
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from chaos.checker import PENDING_STATUSES, Findings, Violation, check_observations
from chaos.collector import collect_observations
from chaos.infrastructure.api_client import RetryingApiClient
from chaos.infrastructure.deployment import Deployment
from chaos.infrastructure.kafka_client import ChaosKafkaClient, connect_kafka
from chaos.infrastructure.mock_providers import MockProviders, serve_mock_providers
from chaos.polling import poll_until
from chaos.tenants import INBOX_RECIPIENTS, ChaosTenant, create_tenant
from chaos.traffic import TrafficGenerator
lazy from chaos.faults.catalog import Fault

RECOVERY_SECONDS = 15
_MAX_PRINTED_PER_KIND = 20

_run_started_at = time.monotonic()


def print_progress(text: str) -> None:
    minutes, seconds = divmod(int(time.monotonic() - _run_started_at), 60)
    print(f"{minutes:2}:{seconds:02}  {text}", flush=True)


def _print_violations(violations: list[Violation]) -> None:
    counts: Counter[str] = Counter()
    for kind, detail in violations:
        counts[kind] += 1
        if counts[kind] <= _MAX_PRINTED_PER_KIND:
            print_progress(f"{kind.upper()}: {detail}")
    for kind, count in counts.items():
        if count > _MAX_PRINTED_PER_KIND:
            print_progress(
                f"{kind.upper()}: {count - _MAX_PRINTED_PER_KIND:,} more, listed in violations.txt"
            )


@dataclass
class ExperimentResult:
    name: str
    findings: Findings = field(default_factory=Findings)
    faults: Counter[str] = field(default_factory=Counter)
    recoveries: list[tuple[float, str]] = field(default_factory=list)
    """For each round: the seconds until new messages passed through every service, and the faults' names."""


class Experiment:
    def __init__(
        self,
        name: str,
        api: RetryingApiClient,
        providers: MockProviders,
        topics: ChaosKafkaClient | None,
        tenants: list[ChaosTenant],
        seed: int,
    ) -> None:
        self.result = ExperimentResult(name)
        self.api = api
        self.deployment = api.deployment
        self.providers = providers
        self.rng = random.Random(seed)
        self.traffic = TrafficGenerator(
            tenants, providers, random.Random(seed), topics.publish if topics else None
        )
        self._topics = topics
        self._started_at = time.time()

    @property
    def topics(self) -> ChaosKafkaClient:
        assert self._topics, "this deployment has no Kafka"
        return self._topics

    def add_violation(self, kind: str, detail: str) -> None:
        print_progress(f"{kind.upper()}: {detail}")
        self.result.findings.violations.append(Violation(kind, detail))

    @asynccontextmanager
    async def generate_traffic(self, rate: float) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as group:
            group.create_task(self.traffic.generate_load(rate))
            yield
            self.traffic.stop()

    async def inject_faults(self, round: Iterable[Fault]) -> str:
        """Inject the faults of `round`, wait until they end, and return the names of those with an effect."""

        async def inject_fault(fault: Fault, delay: float) -> str:
            await asyncio.sleep(delay)
            try:
                if not await fault.inject(self):
                    return ""
            except Exception as error:
                # Record the error as a violation instead of raising, so that a long experiment still reports
                # its results.
                self.add_violation("stuck", f"{fault.kind} ({fault.component}): {error!r}")
            self.result.faults[fault.kind] += 1
            return f"{fault.kind} ({fault.component})"

        injected_faults = await asyncio.gather(
            *(inject_fault(fault, self.rng.uniform(0, 2)) for fault in round)
        )
        return ", ".join(filter(None, injected_faults))

    async def run_round(self, round: Iterable[Fault]) -> None:
        injected_faults = await self.inject_faults(round)
        # The load can exceed the machine's capacity. A probe would then measure that, and not the faults.
        with self.traffic.pause_load():
            seconds = await self.measure_recovery()
        self.result.recoveries.append((seconds, injected_faults))
        totals = f"{self.result.faults.total()} faults, {self.traffic.offered_count:,} messages"
        print_progress(f"{self.result.name}: {totals}; recovered {seconds:.1f} s after: {injected_faults}")
        if seconds > RECOVERY_SECONDS:
            print_progress(f"SLOW: recovery took more than {RECOVERY_SECONDS} s")
        await self.check_readiness(injected_faults)
        self._report_process_errors()

    async def check_readiness(self, last_faults: str) -> None:
        """Add a violation unless every process becomes ready within 60 seconds, without a restart."""
        unready: dict[str, int] = {}

        async def is_ready() -> bool:
            nonlocal unready
            statuses = await self.api.get_probe_statuses("/readyz")
            unready = {name: status for name, status in statuses.items() if status != 200}
            return not unready

        if not await poll_until(60, is_ready, interval=0.5):
            self.add_violation("probe", f"/readyz is still {unready} 60 s after: {last_faults}")

    def _report_process_errors(self) -> None:
        while self.deployment.controller.crashes:
            self.add_violation("crashed", self.deployment.controller.crashes.pop(0))
        for description, count in self.api.unexpected_responses.items():
            self.add_violation("unexpected response", f"{count} times, {description}")
        self.api.unexpected_responses.clear()

    async def measure_recovery(self) -> float:
        """Return the seconds that new messages take to reach the ledger, on two lanes and every partition."""
        started_at, tenant = time.monotonic(), self.traffic.tenants[0]
        triggers = [
            self.traffic.build_trigger(workflow, INBOX_RECIPIENTS[:8])
            for workflow in ("probe", "urgent-probe")
        ]
        await self.traffic.send_triggers(tenant, *triggers)
        for expectation, trigger in triggers:

            async def is_sent(id: str | None = expectation.trigger_id) -> bool:
                stats = await tenant.call("GET", f"/v1/stats?trigger_id={id}")
                return bool(stats["counts"].get("sent") == 16)

            if not await poll_until(120, is_sent, interval=0.25):
                self.add_violation(
                    "stuck",
                    f"the {trigger['workflow']} {expectation.trigger_id} was not delivered within 120 s",
                )
        return time.monotonic() - started_at

    async def wait_until_idle(self, idle_timeout: float) -> None:
        """Wait until no message is pending, or until nothing has changed for `idle_timeout` seconds."""
        previous_state, changed_at = None, time.monotonic()
        while time.monotonic() - changed_at < idle_timeout:
            stats = [(await tenant.call("GET", "/v1/stats"))["counts"] for tenant in self.traffic.tenants]
            if (state := (self.traffic.pending_count, stats)) != previous_state:
                previous_state, changed_at = state, time.monotonic()
            elif not self.traffic.pending_count and not any(
                PENDING_STATUSES.intersection(counts) for counts in stats
            ):
                return
            await asyncio.sleep(0.7)

    async def verify(
        self, *, graceful: bool = False, idle_timeout: float = 45, quiet: bool = False
    ) -> ExperimentResult:
        """Run the checker on every tenant. Set `quiet` if violations are expected and must not be printed."""
        await self.traffic.release_digests()
        await self.wait_until_idle(idle_timeout)
        print_progress(f"{self.result.name}: checking {self.traffic.offered_count:,} messages")

        async def verify_tenant(tenant: ChaosTenant) -> None:
            # Repeat a failed check once. The ledger counts the events in a killed replica's outbox only after
            # another replica has published them.
            for delay in (0, idle_timeout / 4):
                await asyncio.sleep(delay)
                findings = check_observations(
                    await collect_observations(tenant, self.providers), graceful=graceful
                )
                if not findings.violations:
                    break
            self.result.findings.add(findings)
            if not quiet:
                _print_violations(findings.violations)

        await asyncio.gather(*map(verify_tenant, self.traffic.tenants))
        await self._verify_dead_letters()
        self._report_process_errors()
        return self.result

    def _is_expected_failure(self, failure: Any) -> bool:
        return any(
            expectation.failure_reason and failure["id"].startswith(expectation.trigger_id)
            for tenant in self.traffic.tenants
            for expectation in tenant.expectations
        )

    async def _verify_dead_letters(self) -> None:
        """Check that every poison record is dead-lettered, and that no other record is."""
        since = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started_at))
        poison_counts = self._topics.poison_counts if self._topics else Counter()
        dead_letter_counts: Counter[tuple[str, str]] = Counter()
        async for failure in self.api.iterate_items(
            self.deployment.admin_key, "/v1/failures", f"&since={since}"
        ):
            dead_letter_counts[failure["topic"], failure["service"]] += 1
            if failure["tenant"] != "\ufffdpoison" and not self._is_expected_failure(failure):
                self.add_violation("dead-lettered", str(failure))
        for topic, count in poison_counts.items():
            if not any(
                failure_count == count
                for (failure_topic, _), failure_count in dead_letter_counts.items()
                if failure_topic == topic
            ):
                self.add_violation(
                    "lost", f"{count} poison records on {topic} are not all in the failure queue"
                )


@asynccontextmanager
async def start_experiment(
    deployment: Deployment, name: str, seed: int, tenant_count: int = 1, call_seconds: int = 5
) -> AsyncIterator[Experiment]:
    async with (
        aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http,
        serve_mock_providers(random.Random(seed), call_seconds) as providers,
        connect_kafka(deployment) as topics,
    ):
        api = RetryingApiClient(deployment, http)
        names = [f"t{secrets.token_hex(4)}" for _ in range(tenant_count)]
        email_types = itertools.cycle(("sendgrid", "smtp"))
        created_tenants = await asyncio.gather(
            *(create_tenant(api, providers, name, next(email_types)) for name in names)
        )
        if topics:
            await asyncio.gather(*map(topics.add_source, created_tenants))
        yield Experiment(name, api, providers, topics, created_tenants, seed)
