"""Cancelling one item of a batch whose message has already been rendered."""

import pytest

from tests.scheduler.support import (
    count_stops,
    wait_for_contents,
    wait_for_rows,
    wait_for_runs,
    wait_for_stops,
)
from tests.support.sinks import DISCONNECT, HttpSink, SmtpServer, build_smtp_provider
from tests.support.stack import wait_until

ITEM_LIST = "{{ count }}:{% for item in items %}{{ item.data.text }}{% endfor %}"


async def send_batch(api, channel, content, **workflow_fields):
    await api.create_workflow("w", {"batch": {"window": "5m"}}, channel, **workflow_fields)
    await api.put("/v1/templates/w", {"channels": {channel: content}})
    trigger_ids = [await api.trigger("w", data={"text": text}) for text in "abc"]
    await wait_for_runs(api, 3, reason="batch")
    api.stack.advance_clock("5m")
    return trigger_ids


async def cancel_trigger(api, trigger_id):
    stop_count = await count_stops(api)
    await api.post("/v1/cancel", {"trigger_id": trigger_id})
    await wait_for_stops(api, stop_count + 1)


@pytest.mark.parametrize(("first_response", "expected"), [(503, "2:bc"), (DISCONNECT, "3:abc")])
async def test_retry_omits_cancelled_item_unless_message_may_have_arrived(api, first_response, expected):
    async with HttpSink() as sink:
        sink.queue_responses(first_response)
        await api.create_recipient(webhook=sink.url)
        trigger_ids = await send_batch(api, "webhook", {"json": {"list": ITEM_LIST}})
        await api.wait_for_messages(1, "retrying")
        await cancel_trigger(api, trigger_ids[0])
        api.stack.advance_clock("2m")
        await api.wait_for_messages(1, "sent")
    assert [request.json["data"]["list"] for request in sink.received] == ["3:abc", expected]


async def test_inbox_omits_item_cancelled_after_rendering(api, monkeypatch):
    await api.create_recipient()
    publish, delayed_deliveries = api.stack.host.bus.publish, []

    async def delay_first_delivery(records):
        deliveries = [record for record in records if record.topic.startswith("tocsin.deliveries.in_app")]
        if deliveries and not delayed_deliveries:
            delayed_deliveries.append(deliveries[0].decode())
            records = [record for record in records if record is not deliveries[0]]
        await publish(records)

    monkeypatch.setattr(api.stack.host.bus, "publish", delay_first_delivery)
    trigger_ids = await send_batch(api, "in_app", {"title": "New", "text": ITEM_LIST})
    [delivery] = await wait_until(lambda: delayed_deliveries)
    await cancel_trigger(api, trigger_ids[1])
    await api.stack.emit(delivery.replace(approved_at=0.0))
    await api.wait_for_messages(1, "sent")
    assert [item["text"] for item in (await api.get("/v1/inbox/ana"))["items"]] == ["2:ac"]


async def test_retried_digest_omits_cancelled_batch_item(api):
    await api.create_recipient()
    async with SmtpServer() as smtp_server:
        await api.put("/v1/providers/smtp", build_smtp_provider(smtp_server))
        smtp_server.queue_responses("DATA", "451 4.3.0 Try later")
        trigger_ids = await send_batch(api, "email", {"subject": "New", "text": ITEM_LIST}, digest="hourly")
        await api.wait_for_messages(1, "held", channel="email")
        await wait_for_rows(api, "holds", 1)
        api.stack.advance_clock("61m")
        await api.wait_for_messages(1, "retrying")
        await cancel_trigger(api, trigger_ids[2])
        await api.delete("/v1/providers/smtp")
        api.stack.advance_clock("10m")
        [content] = await wait_for_contents(api, 1)
    assert "2:ab" in content["text"]
