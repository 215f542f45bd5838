"""The renderer stores nothing for an ordinary message, yet loses none and gives each only one result."""

import asyncio
from contextlib import contextmanager

import pytest

from tests.renderer.builders import build_request
from tests.support.stack import TenantApi, run_stack, wait_until
from tocsin_events import ids
from tocsin_events.control import Erasure
from tocsin_events.messages import Delivery, RenderRequest
from tocsin_events.outcomes import Outcome
from tocsin_runtime.bus import MAX_RECORD_BYTES

CHANNELS = ["sms", "in_app"]


async def put_text_template(api, text):
    await api.put("/v1/templates/note", {"channels": {"sms": {"text": text}, "in_app": {"text": text}}})


async def trigger_note(api, channel, text):
    await api.create_recipient()
    await api.create_workflow("note", channel)
    await put_text_template(api, text)
    return await api.trigger("note")


async def redeliver_request(api, channel):
    """Publish the first render request again, and wait until the consumer has handled its second result."""
    await api.stack.emit(api.list_published_events(RenderRequest)[0])
    await api.wait_for_events(Delivery, 2)
    await api.create_workflow("marker", channel)
    await api.wait_for_messages(1, "sent", trigger_id=await api.trigger("marker"))


def list_statuses(api, workflow="note"):
    outcomes = api.list_published_events(Outcome)
    return [
        outcome.status
        for outcome in outcomes
        if outcome.envelope.workflow == workflow and outcome.status != "queued"
    ]


@contextmanager
def intercept_deliveries(stack, intercept):
    """Await `intercept(records)` before the bus gets any delivery."""
    publish = stack.host.bus.publish

    async def publish_after_intercept(records):
        deliveries = [record for record in records if record.topic.startswith("tocsin.deliveries.")]
        # A retry loop still calls this function after the block has ended.
        if deliveries and stack.host.bus.publish is publish_after_intercept:
            await intercept(deliveries)
        await publish(records)

    stack.host.bus.publish = publish_after_intercept
    try:
        yield
    finally:
        stack.host.bus.publish = publish


async def test_successful_render_writes_no_row(api_on_each_bus):
    api = api_on_each_bus
    await trigger_note(api, "sms", "Hi")
    [message] = await api.wait_for_messages(1, "sent")
    assert not await api.stack.runtimes["renderer"].db.fetch(
        "SELECT FROM processed_events WHERE starts_with(deduplication_key, $1)", message["id"]
    )


@pytest.mark.parametrize("channel", CHANNELS)
@pytest.mark.parametrize("new_text", ["Changed", "{{ missing }}"])
async def test_redelivery_after_success_has_no_effect(api_on_each_bus, channel, new_text):
    api = api_on_each_bus
    trigger_id = await trigger_note(api, channel, "Hi")
    await api.wait_for_messages(1, "sent")
    await put_text_template(api, new_text)
    await redeliver_request(api, channel)
    assert list_statuses(api) == ["sent"]
    assert not any(request.error for request in api.list_published_events(RenderRequest))
    await api.wait_for_messages(1, "sent", trigger_id=trigger_id)


@pytest.mark.parametrize("channel", CHANNELS)
async def test_redelivery_after_failure_has_no_effect_and_retry_sends_once(api_on_each_bus, channel):
    api = api_on_each_bus
    trigger_id = await trigger_note(api, channel, "{{ missing }}")
    [message] = await api.wait_for_messages(1, "failed")
    await put_text_template(api, "Fixed")
    await redeliver_request(api, channel)
    assert list_statuses(api) == ["failed"]
    [failure] = (await api.get("/v1/failures"))["items"]
    assert (failure["id"], failure["service"]) == (message["id"], "renderer")

    await api.post(f"/v1/failures/{message['id']}/retry")
    await api.wait_for_messages(1, "sent", trigger_id=trigger_id)
    assert list_statuses(api) == ["failed", "sent"]


async def test_redelivery_with_new_warning_is_not_sent_again(api):
    await api.create_recipient()
    await api.create_workflow("note", "email")
    await api.trigger("note")
    await api.wait_for_messages(1, "sent")
    await api.put("/v1/branding", {"templates": {"note": {"subject": "{{ missing }}"}}})
    await redeliver_request(api, "email")
    assert any(outcome.warnings for outcome in api.list_published_events(Outcome))
    assert list_statuses(api) == ["sent"]


@pytest.mark.parametrize("free_bytes", [100_000, 50], ids=["delivery", "delivery and failure"])
async def test_oversized_result_fails_only_its_message(api, free_bytes):
    await api.put("/v1/templates/note", {"channels": {"email": {"subject": "Hi", "text": "{{ text }}"}}})
    item = {"trigger_id": "", "created_at": api.stack.host.clock.now(), "data": {}}
    large = build_request(api.build_envelope(), {"text": "x" * 200_000, "padding": ""}, items=[item])
    large.data["padding"] = "x" * (MAX_RECORD_BYTES - len(large.to_json()) - free_bytes)
    await api.stack.emit(large, small := build_request(api.build_envelope(), {"text": "a"}))
    [failure] = await api.wait_for_events(Outcome, where=lambda outcome: outcome.owner_service == "renderer")
    assert (failure.envelope.id, failure.status) == (large.envelope.id, "failed")
    assert "the limit is 3 MiB" in failure.reason
    await api.wait_for_events(Delivery, where=lambda delivery: delivery.envelope.id == small.envelope.id)


async def test_delayed_request_of_erased_recipient_is_not_rendered(api):
    await put_text_template(api, "Hi")
    erased, other = (
        build_request(api.build_envelope("sms", recipient, id=ids.derive_id(ids.build_min_id(1), recipient)))
        for recipient in ("ana", "ben")
    )
    runtime = api.stack.runtimes["renderer"]
    await api.stack.emit(Erasure(tenant=api.tenant, recipient="ana", erased_at=ids.get_current_timestamp()))
    subject_hash = runtime.vault.hash(api.tenant, "ana")
    await wait_until(lambda: runtime.db.fetch("SELECT FROM erasures WHERE subject_hash = $1", subject_hash))
    await api.stack.emit(erased, other)
    assert [delivery.envelope.recipient for delivery in await api.wait_for_events(Delivery)] == ["ben"]


async def test_request_handled_by_version_0_1_0_is_not_rendered_again(api):
    await put_text_template(api, "Hi")
    handled, other = (
        build_request(api.build_envelope("sms", id=ids.derive_id(ids.build_min_id(1), ids.generate_id())))
        for _ in range(2)
    )
    await api.stack.runtimes["renderer"].db.execute(
        "INSERT INTO processed_events (deduplication_key, at) VALUES ($1, now())",
        f"{handled.envelope.id}/1/cleared",
    )
    await api.stack.emit(handled, other)
    assert [delivery.envelope.id for delivery in await api.wait_for_events(Delivery)] == [other.envelope.id]


async def test_kafka_batch_is_not_acknowledged_during_publish_outage(kafka_stack):
    api, attempts = await kafka_stack.create_tenant(), []

    async def raise_connection_error(records):
        attempts.append(records)
        raise ConnectionError

    with intercept_deliveries(kafka_stack, raise_connection_error):
        await trigger_note(api, "sms", "Hi")
        await wait_until(lambda: len(attempts) > 2)
        tasks = kafka_stack.runtimes["renderer"].background_tasks
        [consumer] = [task for task in tasks if task.name == "consumer normal"]
        assert sum(sample.value for sample in await consumer.collect_gauges()) == 1
    await api.wait_for_messages(1, "sent")


async def test_in_process_batches_are_pipelined_and_survive_shutdown(postgres):
    pending = []

    async def block_forever(records):
        pending.extend(records)
        await asyncio.Future()

    async with run_stack(postgres) as stack:
        api = await stack.create_tenant()
        with intercept_deliveries(stack, block_forever):
            await trigger_note(api, "sms", "Hi")
            await wait_until(lambda: len(pending) == 1)
            await api.trigger("note")
            await wait_until(lambda: len(pending) == 2)
        assert not await stack.runtimes["renderer"].db.fetch("SELECT FROM outbox WHERE lane = 'normal'")
    async with run_stack(postgres, database_url=stack.settings.database_url) as restarted:
        await TenantApi(restarted, api.tenant, api.key).wait_for_messages(2, "sent")
