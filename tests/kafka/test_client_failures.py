"""Failures of the Kafka clients: a dead aiokafka task, a frozen broker, a rejected record."""

import psutil
import pytest
from aiokafka.client import AIOKafkaClient
from aiokafka.consumer.fetcher import Fetcher
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.producer.message_accumulator import MessageAccumulator
from structlog.testing import capture_logs

from tests.kafka.support import SampleEvent, SampleService
from tests.support.stack import create_migrated_database, wait_until
from tocsin_events import ids
from tocsin_runtime.bus import BusRecord, RecordTooLargeError
from tocsin_runtime.bus.kafka import position_tracker

# For each aiokafka background task: a method that the task calls in its loop.
TASK_METHODS = {
    "fetcher": (Fetcher, "_get_actions_per_node"),
    "heartbeat": (GroupCoordinator, "_do_heartbeat"),
    "coordination": (GroupCoordinator, "_maybe_do_autocommit"),
    "metadata": (AIOKafkaClient, "_metadata_update"),
    "sender": (MessageAccumulator, "drain_by_nodes"),
}


@pytest.fixture(scope="module")
async def service(postgres, broker):
    return SampleService(broker, await create_migrated_database(postgres))


@pytest.fixture(scope="module")
async def running_service(service):
    async with service.run() as stack:
        yield stack


def inject_task_failure(patch, stack, task_name):
    """Make the method in `TASK_METHODS[task_name]` raise for the service's clients, and wake its tasks."""
    owner, method_name = TASK_METHODS[task_name]
    original = getattr(owner, method_name)

    def raise_error(self, *arguments, **options):
        if owner is AIOKafkaClient and self._client_id != "tocsin":
            return original(self, *arguments, **options)
        raise RuntimeError("injected")

    patch.setattr(owner, method_name, raise_error)
    for task in stack.runtimes["admin"].background_tasks:
        if consumer := hasattr(task, "_subscription") and task._subscription._consumer:
            if task_name == "coordination":
                consumer._coordinator.request_rejoin()
            elif task_name == "metadata":
                consumer._client.force_metadata_update()


async def has_status(stack, status_code):
    return (await stack.http.get("/healthz")).status_code == status_code


@pytest.mark.parametrize("task_name", TASK_METHODS)
async def test_dead_task_is_logged_reported_and_restarted(service, running_service, monkeypatch, task_name):
    stack = running_service

    async def emit_sample():
        await stack.emit(sample := SampleEvent(tenant="acme", number=ids.get_current_timestamp()))
        return sample.number

    await service.wait_for_number(await emit_sample())
    with capture_logs() as logs, monkeypatch.context() as patch:
        inject_task_failure(patch, stack, task_name)
        await emit_sample()
        await wait_until(lambda: has_status(stack, 503))
        await wait_until(lambda: [log for log in logs if log.get("task") == task_name])

    await service.wait_for_number(await emit_sample())
    await wait_until(lambda: has_status(stack, 200))


async def test_idle_consumer_is_unhealthy_while_broker_is_frozen(running_service, broker, monkeypatch):
    stack = running_service
    port = int(broker.servers.rpartition(":")[2])
    [process] = [
        child
        for child in psutil.Process().children(recursive=True)
        if "kafka.Kafka" in child.cmdline()
        and any(connection.laddr.port == port for connection in child.net_connections())
    ]
    monkeypatch.setattr(position_tracker, "UNREACHABLE_SECONDS", 0)
    await wait_until(lambda: has_status(stack, 200))
    process.suspend()
    try:
        await wait_until(lambda: has_status(stack, 503))
        assert "no response from Kafka" in (await stack.http.get("/healthz")).text
    finally:
        process.resume()
    await wait_until(lambda: has_status(stack, 200))


async def test_record_above_topic_limit_raises_permanent_error(running_service, broker):
    await broker.create_topic("small-records", {"max.message.bytes": "100"})
    with pytest.raises(RecordTooLargeError, match=r"max\.message\.bytes"):
        await running_service.host.bus.publish([BusRecord("small-records", b"key", bytes(range(256)))])
