"""The scheduler's runs continue when a message that they wait for is lost."""

from datetime import UTC, datetime

import pytest

from tests.ledger.reports import record_events
from tests.support.stack import run_stack, wait_until
from tocsin_events import ids
from tocsin_events.losses import RecordsLost


@pytest.fixture(scope="module")
async def stack(postgres):
    """A stack with its own database, because failing lost messages affects every tenant."""
    async with run_stack(postgres) as stack:
        yield stack


async def trigger_and_lose_record(api, monkeypatch, topic):
    """Trigger `alert`, drop the first record published to `topic`, and return a RecordsLost event for it."""
    bus, dropped = api.stack.host.bus, []
    publish = bus.publish

    async def publish_with_loss(records):
        dropped.extend([] if dropped else [item for item in records if item.topic == topic][:1])
        await publish([item for item in records if not any(item is lost for lost in dropped)])

    monkeypatch.setattr(bus, "publish", publish_with_loss)
    await api.trigger("alert")
    await wait_until(lambda: dropped)
    await wait_until(lambda: has_waiting_run(api))
    fields = {"id": ids.generate_id(), "tenant": "", "service": "policy", "at": datetime.now(UTC)}
    return RecordsLost(topic=topic, partition=0, first_offset=0, last_offset=0, **fields)


async def has_waiting_run(api):
    return any(run["reason"] == "earlier_step" for run in (await api.get("/v1/runs"))["items"])


async def fail_messages(api, loss):
    await record_events(api, loss)
    await api.stack.admin.post(f"/v1/failures/{loss.id}/fail-messages")


@pytest.fixture(autouse=True)
async def alert_workflow(api):
    await api.create_recipient()
    await api.create_workflow("alert", "email", {"channel": "sms", "if": "steps.email.status == 'failed'"})


async def test_run_falls_back_when_first_policy_request_is_lost(api, monkeypatch):
    await fail_messages(api, await trigger_and_lose_record(api, monkeypatch, "tocsin.decisions.normal"))
    statuses = [(item["status"], item["reason"]) for item in await api.wait_for_messages(2)]
    assert statuses == [("failed", "records_lost"), ("sent", None)]


async def test_run_falls_back_when_held_message_is_lost(api, monkeypatch):
    await api.put("/v1/pauses/mail", {"channel": "email"})
    loss = await trigger_and_lose_record(api, monkeypatch, "tocsin.holds.normal")
    await api.wait_for_messages(1, "held")
    await fail_messages(api, loss)
    assert [item["status"] for item in await api.wait_for_messages(2)] == ["failed", "sent"]


async def test_run_receives_actual_status_when_progress_is_lost(api, monkeypatch):
    loss = await trigger_and_lose_record(api, monkeypatch, "tocsin.progress.normal")
    await api.wait_for_messages(1, "sent")
    await fail_messages(api, loss)
    assert [item["status"] for item in await api.wait_for_messages(2)] == ["sent", "skipped"]
