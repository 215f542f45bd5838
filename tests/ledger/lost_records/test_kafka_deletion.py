"""Records are deleted from Kafka while their consumer is stopped."""

import pytest
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, RecordsToDelete

from tests.ledger.reports import list_all
from tests.support.stack import create_migrated_database, run_stack, wait_until
from tocsin_cli.server.runner import SERVICES

TOPIC = "tocsin.cleared.normal"


async def get_end_offsets(settings):
    partitions = [TopicPartition(TOPIC, index) for index in range(settings.partitions)]
    async with AIOKafkaConsumer(bootstrap_servers=settings.bootstrap_servers) as consumer:
        return await consumer.end_offsets(partitions)


async def has_record_count(settings, record_count):
    return sum((await get_end_offsets(settings)).values()) == record_count


async def delete_all_records(settings):
    offsets = await get_end_offsets(settings)
    admin = AIOKafkaAdminClient(bootstrap_servers=settings.bootstrap_servers)
    await admin.start()
    try:
        await admin.delete_records({partition: RecordsToDelete(end) for partition, end in offsets.items()})
    finally:
        await admin.close()


@pytest.fixture
async def shared_settings(postgres, isolated_kafka):
    kafka = {"bootstrap_servers": isolated_kafka, "partitions": 2}
    return {"database_url": await create_migrated_database(postgres), "kafka": kafka}


async def test_messages_deleted_while_renderer_is_stopped_fail_and_runs_continue(postgres, shared_settings):
    other_services = [name for name in SERVICES if name != "renderer"]
    async with run_stack(postgres, names=other_services, **shared_settings) as stack:
        api = await stack.create_tenant()
        await api.create_recipient("ana")
        async with run_stack(postgres, names=["renderer"], **shared_settings) as renderer:
            channels = {"email": {"subject": "Hello", "text": "Hello"}, "sms": {"text": "Hello"}}
            await renderer.admin.with_key(api.key).put("/v1/templates/alert", {"channels": channels})
            fallback = {"channel": "sms", "if": "steps.email.status == 'failed'"}
            await api.put("/v1/workflows/alert", {"steps": [{"channel": "email"}, fallback]})
            await api.wait_for_messages(2, trigger_id=await api.trigger("alert"))

        trigger_id = await api.trigger("alert")
        [queued] = await api.wait_for_messages(1, "queued")
        await wait_until(lambda: has_record_count(stack.settings.kafka, 2))
        await delete_all_records(stack.settings.kafka)

        async with run_stack(postgres, names=["renderer"], **shared_settings):
            [loss] = await wait_until(lambda: list_all(stack.admin, "/v1/failures", kind="loss"), 60)
            assert (loss["topic"], loss["last_offset"]) == (TOPIC, 1)
            result = await stack.admin.post(f"/v1/failures/{loss['id']}/fail-messages")
            assert result == {"count": 1, "deferred_count": 0, "more": False}
            email, sms = await api.wait_for_messages(2, trigger_id=trigger_id)

    assert (email["id"], email["status"], email["reason"]) == (queued["id"], "failed", "records_lost")
    assert sms["status"] == "sent"
