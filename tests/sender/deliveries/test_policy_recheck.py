"""Policy rechecks of deliveries whose approval has expired."""

from datetime import timedelta

import pytest

from tests.sender.harness import build_recheck_response
from tests.support.sinks import DISCONNECT
from tests.support.stack import wait_until
from tocsin_events import ids
from tocsin_events.control import PolicyChanged
from tocsin_events.messages import Digest, Hold, PolicyRecheckRequest, RenderRequest
from tocsin_sender.deliveries import policy_recheck

EXPIRED_APPROVAL_AGE = 11


async def test_only_expired_approval_is_rechecked(tenant, sink):
    await tenant.send("webhook", sink.url)
    stale = await tenant.send("webhook", sink.url, age=EXPIRED_APPROVAL_AGE)
    await tenant.wait_for_terminal_outcomes(2)
    assert {recheck.envelope.id for recheck in tenant.list_published_events(PolicyRecheckRequest)} == {stale}
    assert len(sink.received) == 2


async def test_recheck_is_repeated_and_nothing_is_sent_until_policy_responds(tenant, sink, monkeypatch):
    monkeypatch.setattr(policy_recheck, "RECHECK_TIMEOUT_SECONDS", 0.1)
    tenant.set_policy_response(None)
    message_id = await tenant.send("webhook", sink.url, age=EXPIRED_APPROVAL_AGE)
    await tenant.wait_for_events(PolicyRecheckRequest, 3)
    assert not sink.received
    tenant.set_policy_response("go")
    await tenant.wait_for_status(message_id, "sent", attempts=1)


async def test_setting_clock_invalidates_approval(tenant, sink):
    tenant.set_policy_response("end", status="skipped")
    delivery = tenant.build_delivery("webhook", sink.url)
    tenant.stack.advance_clock("1h")
    await tenant.stack.emit(delivery)
    await tenant.wait_for_status(delivery.envelope.id, "skipped")


async def test_opt_out_applies_to_retrying_message(tenant, sink):
    sink.queue_responses(503)
    tenant.set_policy_response(
        "end", status="skipped", reason="preference", rule="recipient: channels.webhook"
    )
    message_id = await tenant.send("webhook", sink.url, lane="urgent")
    skipped = await tenant.wait_for_status(message_id, "skipped", attempts=1)
    assert (skipped.reason, skipped.rule) == ("preference", "recipient: channels.webhook")
    assert await tenant.count_rows() == 0


async def test_held_delivery_is_rechecked_after_release(tenant, sink):
    morning = tenant.stack.host.clock.now() + timedelta(hours=8)
    tenant.set_policy_response("hold", reason="quiet_hours", release_at=morning)
    message_id = await tenant.send("webhook", sink.url, age=EXPIRED_APPROVAL_AGE)
    [hold] = await tenant.wait_for_events(Hold)
    assert (hold.reason, hold.release_at, sink.received) == ("quiet_hours", morning, [])

    tenant.set_policy_response("go")
    await tenant.stack.emit(hold.release_event, hold.release_event)
    await tenant.wait_for_status(message_id, "sent", attempts=1)
    assert [outcome.status for outcome in tenant.list_outcomes(message_id)] == ["held", "queued", "sent"]


@pytest.mark.parametrize("stale_fields", [{"sequence": 1}, {"requested_at": 1.0}])
async def test_stale_recheck_response_is_ignored(tenant, sink, stale_fields):
    tenant.set_policy_response(None)
    message_id = await tenant.send("webhook", sink.url, age=EXPIRED_APPROVAL_AGE)
    [recheck] = await tenant.wait_for_events(PolicyRecheckRequest)
    async with tenant.stack.runtimes["sender"].transaction(wait_for_publish=True) as tx:
        tx.emit(build_recheck_response(recheck, **stale_fields))
    await tenant.wait_for_status(await tenant.send("webhook", sink.url), "sent")
    await tenant.stack.emit(build_recheck_response(recheck, "end", status="cancelled"))
    await tenant.wait_for_status(message_id, "cancelled", attempts=0)


async def test_recheck_response_can_remove_device(tenant):
    tenant.set_policy_response("go", to=["tablet"])
    await tenant.wait_for_status(
        await tenant.send("push", "phone", "tablet", age=EXPIRED_APPROVAL_AGE), "sent", attempts=1
    )
    assert [item["to"] for item in await tenant.list_sandbox_items()] == [["tablet"]]


async def test_digest_with_dropped_entries_is_replaced(tenant):
    digest = Digest(frequency="daily", entries=[], count=3)
    delivery = tenant.build_delivery("email", age=EXPIRED_APPROVAL_AGE, extra={"digest": digest})
    fields = {"approved_at": 0, "to": delivery.to, "template": "digest", "data": {}, "recipient": {}}
    tenant.set_policy_response(
        "replace", replacement=RenderRequest(envelope=delivery.envelope, sequence=0, **fields)
    )
    await tenant.stack.emit(delivery)
    [replacement] = await tenant.wait_for_events(RenderRequest)
    assert tenant.list_published_events(PolicyRecheckRequest)[0].digest == digest
    assert (replacement.sequence, await tenant.count_rows(), await tenant.list_sandbox_items()) == (3, 0, [])


async def test_digest_is_unchanged_after_unknown_attempt(tenant, sink):
    sink.queue_responses(DISCONNECT)
    extra = {"digest": Digest(frequency="daily", entries=[], count=3)}
    await tenant.wait_for_status(await tenant.send("webhook", sink.url, lane="urgent", extra=extra), "sent")
    assert [recheck.digest for recheck in tenant.list_published_events(PolicyRecheckRequest)] == [None]


def build_stop_event(tenant, message_id, **fields):
    names = {"tenant": tenant.tenant, "trigger_id": ids.get_trigger_id(message_id)}
    return PolicyChanged(id=ids.generate_id(), revision=1, stop="cancelled", **names, **fields)


@pytest.mark.parametrize("scope", [{}, {"recipient": "ana"}])
async def test_cancellation_ends_waiting_delivery_immediately(tenant, sink, scope):
    sink.queue_responses(503, 503)
    stopped, other = await tenant.send("webhook", sink.url), await tenant.send("webhook", sink.url)
    for message_id in (stopped, other):
        await tenant.wait_for_status(message_id, "retrying")
    tenant.set_policy_response("end", status="cancelled")
    await tenant.stack.emit(build_stop_event(tenant, stopped, **scope))
    await tenant.wait_for_status(stopped, "cancelled", attempts=1)
    assert await tenant.count_rows(where="state = 'waiting'") == 1


async def test_unapplied_cancellation_leaves_delivery_waiting(tenant, sink):
    sink.queue_responses(503)
    message_id = await tenant.send("webhook", sink.url)
    await tenant.wait_for_status(message_id, "retrying")
    await tenant.stack.emit(build_stop_event(tenant, message_id))
    await wait_until(lambda: tenant.list_published_events(PolicyRecheckRequest))
    await tenant.wait_for_status(await tenant.send("webhook", sink.url, age=EXPIRED_APPROVAL_AGE), "sent")
    assert await tenant.count_rows(where="state = 'waiting' AND approved_at = 0") == 1


@pytest.mark.parametrize(("number", "status"), [("+15005550006", "suppressed"), ("+15005550007", "sent")])
async def test_sms_opt_out_applies_only_to_its_sender_number(tenant, vendors, number, status):
    await tenant.save_provider(vendors, "twilio", "sms")
    await tenant.wait_for_status(await tenant.send("sms", extra={"opted_out_of": [number]}), status)
    assert len(vendors.received) == (status == "sent")
