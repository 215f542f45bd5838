"""The fault catalog. A fault's `inject` waits until the fault ends, and returns whether it had an effect."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from signal import SIGKILL, SIGTERM, Signals

from chaos.experiment import Experiment
from chaos.infrastructure.fault_proxy import ResponseLoss
from chaos.infrastructure.kafka_client import DECISIONS_TOPIC
from chaos.infrastructure.mock_providers import FailureMode
from chaos.polling import poll_until
from chaos.tenants import INBOX_RECIPIENTS

PAST_SESSION_SECONDS = 13
"""A duration that exceeds the consumer group's session timeout of 10 seconds."""
PAST_LEASE_SECONDS = 19
"""A duration that exceeds the lease duration of 15 seconds."""

# Maps a request type to the server that receives it and a predicate that matches the request's bytes. A Kafka
# request starts with a 4-byte length and a 2-byte API key.
REQUESTS: dict[str, tuple[str, Callable[[bytes], bool]]] = {
    "commit": ("postgres", lambda data: data.endswith(b"COMMIT\0")),
    "statement": ("postgres", lambda data: data.startswith(b"B")),
    "publish": ("kafka", lambda data: data[4:6] == b"\0\0"),
    "offset commit": ("kafka", lambda data: data[4:6] == b"\0\x08"),
}


@dataclass(frozen=True)
class Fault:
    kind: str
    component: str
    """The affected components, separated by spaces. Faults on different components may overlap."""
    seconds: float
    """The approximate duration, used to schedule long faults in the same round."""
    inject: Callable[[Experiment], Awaitable[bool]]


@asynccontextmanager
async def stop_processes(
    experiment: Experiment, names: Iterable[str], signal_number: Signals = SIGKILL
) -> AsyncIterator[None]:
    """Stop the processes in `names` with `signal_number` for the duration of the block.

    The processes restart concurrently, because Kafka brokers need a quorum to become ready.
    """
    names, stopped_count, restart_event = list(names), asyncio.Semaphore(0), asyncio.Event()

    async def stop_process(name: str) -> None:
        async with experiment.deployment.controller.hold_stopped(name, signal_number):
            stopped_count.release()
            await restart_event.wait()

    async with asyncio.TaskGroup() as group:
        for name in names:
            group.create_task(stop_process(name))
        for _ in names:
            await stopped_count.acquire()
        yield
        restart_event.set()
    if experiment.deployment.brokers.keys() & names:
        await poll_until(120, experiment.topics.is_writable, interval=0.5)


def list_storage_processes(experiment: Experiment, component: str) -> list[str]:
    return list(experiment.deployment.brokers) if component == "kafka" else [component]


@asynccontextmanager
async def freeze_processes(experiment: Experiment, names: Iterable[str]) -> AsyncIterator[None]:
    async with AsyncExitStack() as stack:
        for name in names:
            stack.enter_context(experiment.deployment.controller.freeze_process(name))
        yield


def build_kill_fault(service: str, replicas: str = "ab", downtime: float = 0) -> Fault:
    """Build a fault that kills the `replicas` of `service` and restarts them after `downtime` seconds.

    If `downtime` exceeds the session timeout, Kafka reassigns the partitions to the other replica, and
    rebalances again after the restart.
    """

    async def inject(experiment: Experiment) -> bool:
        async with stop_processes(experiment, [f"{service}-{replica}" for replica in replicas]):
            await asyncio.sleep(downtime)
        return True

    kind = "SIGKILL of a replica" if len(replicas) == 1 else "SIGKILL of both replicas"
    return Fault("Rebalance away from a dead replica" if downtime else kind, service, 8 + downtime, inject)


def build_storage_kill_fault(component: str) -> Fault:
    async def inject(experiment: Experiment) -> bool:
        async with stop_processes(experiment, list_storage_processes(experiment, component)):
            await asyncio.sleep(experiment.rng.uniform(0, 2))
        return True

    name, seconds = ("Kafka", 25) if component == "kafka" else ("PostgreSQL", 10)
    return Fault(f"SIGKILL of {name}", component, seconds, inject)


def build_unpublished_kill_fault(service: str) -> Fault:
    """Build a fault that kills `service` while its outbox has committed events that it could not publish."""

    async def inject(experiment: Experiment) -> bool:
        async with (
            AsyncExitStack() as restart_stack,
            freeze_processes(experiment, list_storage_processes(experiment, "kafka")),
        ):
            await asyncio.sleep(2)
            await restart_stack.enter_async_context(
                stop_processes(experiment, experiment.deployment.list_replicas(service))
            )
        return True

    return Fault("SIGKILL of a service while Kafka is frozen", f"{service} kafka", 10, inject)


def build_up_kill_fault() -> Fault:
    async def inject(experiment: Experiment) -> bool:
        async with experiment.deployment.controller.hold_stopped("up", SIGKILL, parent_only=True):
            return True

    return Fault("SIGKILL of `tocsin up`", "up", 5, inject)


def build_leader_loss_fault() -> Fault:
    async def inject(experiment: Experiment) -> bool:
        leader = await experiment.topics.get_leader(DECISIONS_TOPIC)
        if leader not in experiment.deployment.brokers:
            return False

        other_brokers = set(experiment.deployment.brokers) - {leader}

        async def has_moved() -> bool:
            return await experiment.topics.get_leader(DECISIONS_TOPIC) in other_brokers

        async with stop_processes(experiment, [leader]):
            is_moved = await poll_until(60, has_moved, interval=1)
            await asyncio.sleep(3)
        return is_moved

    return Fault("Leader lost among three brokers", "kafka", 25, inject)


def build_freeze_fault(service: str, replica: str, seconds: float) -> Fault:
    async def inject(experiment: Experiment) -> bool:
        async with freeze_processes(experiment, [f"{service}-{replica}"]):
            await asyncio.sleep(seconds)
        return True

    exceeded_timeout = "a lease" if seconds >= PAST_LEASE_SECONDS else "the session timeout"
    return Fault(f"SIGSTOP past {exceeded_timeout}", service, seconds, inject)


def build_restart_fault(service: str, replicas: str = "ab") -> Fault:
    async def inject(experiment: Experiment) -> bool:
        for replica in replicas:
            async with stop_processes(experiment, [f"{service}-{replica}"], SIGTERM):
                pass
        return True

    return Fault("Rolling restart", service, 7 * len(replicas), inject)


def build_response_loss_fault(service: str, request: str, *, silent: bool = False) -> Fault:
    """Build a fault that drops the responses to requests of type `request` from replica `b` of `service`.

    The server executes each request, but the replica gets a connection reset or, if `silent`, a timeout.
    """
    target, matches = REQUESTS[request]

    async def inject(experiment: Experiment) -> bool:
        # Select requests at random, because consecutive matches would mostly be retries of one request.
        loss = ResponseLoss(
            lambda data: matches(data) and experiment.rng.random() < 0.5, silent, 1 if silent else 8
        )
        process = experiment.deployment.controller.get_process(f"{service}-b")

        async def is_exhausted() -> bool:
            connections = await asyncio.to_thread(process.net_connections, "tcp4")
            loss.client_ports = {connection.laddr.port for connection in connections if connection.laddr}
            return not loss.remaining_count

        async def has_no_waiting_clients() -> bool:
            return not loss.waiting_clients

        for proxy in experiment.deployment.proxies[target]:
            proxy.losses.add(loss)
        await poll_until(6, is_exhausted, interval=0.5)
        for proxy in experiment.deployment.proxies[target]:
            proxy.losses.discard(loss)
        if not await poll_until(90, has_no_waiting_clients):
            experiment.add_violation("stuck", f"{service} has no timeout for the response to its {request}")
            for client in list(loss.waiting_clients):
                client.transport.abort()
        return loss.dropped_count > 0

    seconds = 18 if silent else 6
    return Fault(
        f"Response lost: {request}, {'timeout' if silent else 'connection reset'}", service, seconds, inject
    )


def build_offset_reset_fault(service: str) -> Fault:
    """Build a fault that resets the consumer offsets of `service` to 0.

    The fault ends when the service has consumed up to its previous offsets.
    """

    async def inject(experiment: Experiment) -> bool:
        async with stop_processes(experiment, experiment.deployment.list_replicas(service), SIGTERM):
            previous_offsets = await experiment.topics.get_committed_offsets(service)
            await experiment.topics.reset_offsets(previous_offsets)

        async def has_caught_up() -> bool:
            current = await experiment.topics.get_committed_offsets(service)
            return all(
                current.get(group, {}).get(key, 0) >= offset
                for group in previous_offsets
                for key, offset in previous_offsets[group].items()
            )

        if not await poll_until(180, has_caught_up, interval=1):
            experiment.add_violation("stuck", f"{service} did not catch up after the offset reset")
        return bool(previous_offsets)

    return Fault("Offsets reset to the start", service, 25, inject)


def build_republish_fault(topic: str) -> Fault:
    return Fault(
        "Records published again",
        "topics",
        2,
        lambda experiment: experiment.topics.republish_records(topic, 200),
    )


def build_poison_record_fault(service: str) -> Fault:
    return Fault(
        "Poison records",
        "topics",
        2,
        lambda experiment: experiment.topics.publish_poison_records(service, experiment.rng),
    )


def build_provider_fault(failure_mode: FailureMode, seconds: float = 5) -> Fault:
    async def inject(experiment: Experiment) -> bool:
        providers = experiment.providers
        initial_count = providers.failure_counts.total()
        providers.failure_mode = failure_mode
        await asyncio.sleep(seconds)
        providers.failure_mode = None
        return providers.failure_counts.total() > initial_count

    behavior = {
        "hang": "hang",
        "reset": "reset connections",
        "429": "respond 429",
        "malformed": "send malformed responses",
    }[failure_mode]
    return Fault(f"Providers {behavior}", "providers", seconds, inject)


def build_accept_then_5xx_fault(seconds: float = 5) -> Fault:
    """Build a fault in which the mock webhook and SendGrid accept messages but respond 500, 502 or 504."""

    async def inject(experiment: Experiment) -> bool:
        providers, traffic = experiment.providers, experiment.traffic
        counts_before = providers.failure_counts.copy()

        async def has_affected_both() -> bool:
            return (providers.failure_counts - counts_before).keys() >= {"sendgrid", "webhook"}

        providers.failure_mode = "5xx"
        try:
            # Send extra email, because the background traffic may have none during the fault. The first
            # tenant's primary email provider is SendGrid.
            await traffic.send_triggers(
                traffic.tenants[0], traffic.build_trigger("email", INBOX_RECIPIENTS[:8])
            )
            await asyncio.sleep(seconds)
            return await poll_until(5, has_affected_both)
        finally:
            providers.failure_mode = None

    return Fault("Providers accept, then respond 5xx", "providers", seconds, inject)
