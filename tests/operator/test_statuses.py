"""Status changes published to external systems, by webhook and by Kafka topic."""

from aiokafka import AIOKafkaConsumer
from cloudevents.core.bindings.kafka import KafkaMessage, from_kafka_event
from standardwebhooks import Webhook


async def test_status_webhook_is_signed_and_retried(api, sink):
    await api.put("/v1/status-webhooks/crm", {"url": sink.url})
    await api.create_recipient()
    await api.create_workflow("note", "email")
    sink.queue_responses(503)
    await api.trigger("note")
    await api.wait_for_messages(1, "retrying", workflow="tocsin.status-webhook")
    api.stack.advance_clock("1h")
    _, request = await sink.wait_for_requests(2)
    secret = (await api.get("/v1/endpoints/tocsin.status-webhook.crm"))["secret"]
    event = Webhook(secret).verify(request.body, dict(request.headers))
    [message] = await api.wait_for_messages(1, "sent")
    assert event["type"] == "tocsin.status-webhook"
    assert (event["data"]["event"], event["data"]["message_id"]) == ("sent", message["id"])


async def test_status_topic_contains_cloud_events(kafka_stack, kafka):
    api = await kafka_stack.create_tenant()
    await api.patch("/v1/settings", {"publish_statuses": True})
    await api.create_recipient()
    await api.create_workflow("note", "email")
    await api.trigger("note")
    [message] = await api.wait_for_messages(1, "sent")
    async with AIOKafkaConsumer(
        "tocsin.statuses", bootstrap_servers=kafka, auto_offset_reset="earliest"
    ) as consumer:
        async for record in consumer:
            event = from_kafka_event(KafkaMessage(dict(record.headers), record.key, record.value))
            if event.get_type() == "tocsin.message.sent":
                break
    assert record.key == f"{api.tenant}/ana".encode()
    assert (event.get_subject(), event.get_data()["recipient"]) == (message["id"], "ana")
    assert event.get_source() == f"/tocsin/tenants/{api.tenant}"
