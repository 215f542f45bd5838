"""Records that are deleted from an internal topic before a service reads them."""

from datetime import UTC, datetime

import pytest
from aiokafka import AIOKafkaConsumer, TopicPartition
from structlog.testing import capture_logs

from tests.kafka.support import LARGE_KEY, SampleEvent, SampleService, get_lost_ranges
from tests.support.stack import create_database, wait_until
from tocsin_cli.server import runner
from tocsin_events import ids
from tocsin_events.control import Erasure
from tocsin_events.losses import RecordsLost
from tocsin_runtime.settings import Settings
from tocsin_runtime.telemetry.metrics import LOST_RECORDS

TOPIC = SampleEvent.build_topic_name("", "")
GROUP = "tocsin.admin.samples"


def encode_samples(numbers):
    return [SampleEvent(tenant="acme", number=number).to_json() for number in numbers]


@pytest.fixture
async def service(postgres, broker):
    await broker.recreate_topic(TOPIC)
    return SampleService(broker, await create_database(postgres))


async def read_losses(broker, topic, since):
    """Return the RecordsLost events about `topic` that were created at or after `since`.

    They are read from Kafka, because a loss detected at startup is published before a test can observe the
    bus.
    """
    async with AIOKafkaConsumer(bootstrap_servers=broker.servers, auto_offset_reset="earliest") as consumer:
        partition = TopicPartition(RecordsLost.build_topic_name("", ""), 0)
        consumer.assign([partition])
        end_offset = (await consumer.end_offsets([partition]))[partition]
        losses = [RecordsLost.from_json((await consumer.getone()).value) for _ in range(end_offset)]
    return [loss for loss in losses if loss.topic == topic and loss.at >= since]


async def test_records_deleted_while_the_consumer_runs_are_logged_counted_and_reported(service, broker):
    async def write_and_delete(broker):
        await broker.write(TOPIC, encode_samples([1, 2]), key=LARGE_KEY)
        await broker.write(TOPIC, encode_samples(range(3, 10)))
        await broker.delete_records(TOPIC, 8)

    async with service.run() as stack:
        await broker.write(TOPIC, encode_samples([0]))
        await service.wait_for_number(0)
        with capture_logs() as logs:
            broker.run_while_frozen(write_and_delete)
            await service.wait_for_number(9)
        first_offset = len(service.numbers) - 2
        assert await wait_until(lambda: get_lost_ranges(stack, TOPIC)) == [(0, first_offset, 7)]
        [log] = [log for log in logs if log["event"] == "records.lost"]
        assert (log["topic"], log["first_offset"], log["last_offset"]) == (TOPIC, first_offset, 7)
        assert stack.runtimes["admin"].metrics.get_count(LOST_RECORDS, GROUP, TOPIC) == 8 - first_offset


@pytest.mark.parametrize(("read_count", "keeps_group"), [(0, True), (3, True), (3, False)])
async def test_records_deleted_while_the_consumer_is_down_are_reported_once(
    service, broker, read_count, keeps_group
):
    started_at = datetime.now(UTC).replace(microsecond=0)
    since = datetime.now(UTC)
    async with service.run():
        await broker.write(TOPIC, encode_samples(range(read_count)))
        await wait_until(lambda: len(service.numbers) == read_count)
    await broker.write(TOPIC, encode_samples(range(read_count, 10)))
    await broker.delete_records(TOPIC, 8)
    written_at = datetime.now(UTC)

    for number in (10, 11):
        if not keeps_group:
            await broker.delete_group(GROUP)
        async with service.run():
            await broker.write(TOPIC, encode_samples([number]))
            await service.wait_for_number(number)

    [loss] = await read_losses(broker, TOPIC, since)
    assert (loss.service, loss.tenant, loss.first_offset, loss.last_offset) == ("admin", "", read_count, 7)
    assert started_at <= loss.earliest_time <= written_at <= loss.latest_time


async def test_history_that_predates_a_consumer_is_not_reported(service, broker):
    since = datetime.now(UTC)
    await broker.write(TOPIC, encode_samples(range(10)))
    await broker.delete_records(TOPIC, 8)
    async with service.run():
        await service.wait_for_number(9)
    assert await read_losses(broker, TOPIC, since) == []


async def test_records_deleted_between_migrate_and_the_first_start_are_reported(service, broker):
    since = datetime.now(UTC)
    topic = Erasure.build_topic_name("", "")
    await broker.recreate_topic(topic)
    await runner.migrate_services(Settings(**service.settings), ["admin"])
    await broker.write(
        topic, [Erasure(tenant="acme", recipient="ana", erased_at=ids.get_current_timestamp()).to_json()] * 3
    )
    await broker.delete_records(topic, 3)
    async with service.run():
        [loss] = await wait_until(lambda: read_losses(broker, topic, since))
    assert (loss.first_offset, loss.last_offset) == (0, 2)


@pytest.mark.parametrize("is_running", [True, False])
async def test_recreated_topic_is_reported_and_read_in_full(service, broker, is_running):
    async def recreate_and_refill(broker):
        await broker.recreate_topic(TOPIC)
        await broker.write(TOPIC, encode_samples(range(100, 110)))

    since = datetime.now(UTC)
    async with service.run():
        await broker.write(TOPIC, encode_samples(range(3)))
        await service.wait_for_number(2)
        if is_running:
            broker.run_while_frozen(recreate_and_refill)
            await service.wait_for_number(100)
    if not is_running:
        await recreate_and_refill(broker)
        async with service.run():
            await service.wait_for_number(109)

    assert set(service.numbers) == {*range(3), *range(100, 110)}
    [loss] = await read_losses(broker, TOPIC, since)
    assert (loss.cause, loss.last_offset) == ("topic_recreated", None)
    # A running consumer reports the loss from its last periodic checkpoint, which may be before offset 3.
    assert loss.first_offset <= 3 if is_running else loss.first_offset == 3
