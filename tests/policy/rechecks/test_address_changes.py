"""A message that is queued in the sender is sent to the recipient's current address."""

import pytest

from tests.policy.support import get_timeline_rules
from tests.support.sinks import DISCONNECT, HANG, ScriptedResponse, build_smtp_provider
from tocsin.models.content import Content
from tocsin_events.messages import Delivery

ANA = "/v1/recipients/ana"


async def start_retrying(api, sink, response=503, to="ana"):
    """Trigger a webhook to the path /old of `sink`, and wait until its first attempt fails."""
    await api.create_recipient(webhook=f"{sink.url}/old")
    await api.create_workflow("note", "webhook")
    sink.queue_responses(response)
    await api.trigger("note", to)
    await api.wait_for_messages(1, "retrying")


async def get_final_message(api):
    api.stack.advance_clock("1h")
    [message] = await api.wait_for_messages(1)
    return message


def get_paths(sink):
    return [request.path for request in sink.received]


async def test_retry_uses_changed_address(api_on_each_bus, sink):
    await start_retrying(api_on_each_bus, sink)
    await api_on_each_bus.patch(ANA, {"webhook": f"{sink.url}/new"})
    assert (await get_final_message(api_on_each_bus))["status"] == "sent"
    assert get_paths(sink) == ["/old", "/new"]


async def test_retry_is_skipped_when_the_address_was_removed(api, sink):
    await start_retrying(api, sink)
    await api.patch(ANA, {"webhook": None})
    message = await get_final_message(api)
    assert (message["status"], message["reason"], get_paths(sink)) == ("skipped", "no_address", ["/old"])


async def test_retry_keeps_inline_address_after_profile_change(api, sink):
    await start_retrying(api, sink, to={"id": "ana", "webhook": f"{sink.url}/old"})
    await api.patch(ANA, {"webhook": f"{sink.url}/new"})
    assert (await get_final_message(api))["status"] == "sent"
    assert get_paths(sink) == ["/old", "/old"]


async def test_address_change_after_unknown_outcome_skips_the_retry(api_on_each_bus, sink):
    await start_retrying(api_on_each_bus, sink, DISCONNECT)
    await api_on_each_bus.patch(ANA, {"webhook": f"{sink.url}/new"})
    message = await get_final_message(api_on_each_bus)
    assert (message["status"], message["reason"], get_paths(sink)) == ("skipped", "address_changed", ["/old"])
    assert "unknown outcome" in (await get_timeline_rules(api_on_each_bus, message))[-1]


async def test_operator_retry_uses_the_corrected_address(api, smtp_server):
    await api.create_recipient(email="typo@example.test")
    await api.create_workflow("note", "email")
    smtp_server.queue_responses("RCPT", "550 5.1.1 No such user")
    await api.trigger("note")
    [message] = await api.wait_for_messages(1, "failed")
    await api.patch(ANA, {"email": "ana@example.test"})
    await api.post(f"/v1/failures/{message['id']}/retry")
    await api.wait_for_messages(1, "sent")
    assert [email.to for email in smtp_server.received] == [["ana@example.test"]]


@pytest.mark.parametrize(
    ("responses", "expected_status", "expected_tokens"),
    [([503], "sent", ["old", "new"]), ([DISCONNECT], "skipped", ["old"])],
)
async def test_retry_follows_a_rotated_push_token(api, sink, responses, expected_status, expected_tokens):
    await api.put(
        "/v1/providers/push", {"channel": "push", "type": "http_push", "settings": {"url": sink.url}}
    )
    await api.create_recipient()
    device = await api.post(f"{ANA}/devices", {"token": "old"})
    await api.create_workflow("note", "push")
    sink.queue_responses(*responses)
    await api.trigger("note")
    await api.wait_for_messages(1, "retrying")
    await api.delete(f"{ANA}/devices/{device['id']}")
    await api.post(f"{ANA}/devices", {"token": "new"})
    assert (await get_final_message(api))["status"] == expected_status
    assert [request.json["token"] for request in sink.received] == expected_tokens


async def test_retry_omits_device_that_accepted_the_push(api, sink):
    await api.put(
        "/v1/providers/push", {"channel": "push", "type": "http_push", "settings": {"url": sink.url}}
    )
    await api.create_recipient()
    for token in ("phone", "tablet"):
        await api.post(f"{ANA}/devices", {"token": token})
    await api.create_workflow("note", "push")
    sink.queue_responses(204, 503)
    await api.trigger("note")
    await api.wait_for_messages(1, "retrying")
    assert (await get_final_message(api))["status"] == "sent"
    _, failed_token, *retried_tokens = [request.json["token"] for request in sink.received]
    assert retried_tokens == [failed_token]


@pytest.mark.parametrize(
    ("path", "patch", "expected"),
    [
        ("/old", {"name": "Ana"}, ("sent", None, ["/old"])),
        ("/inline", {"name": "Ana"}, ("sent", None, ["/inline"])),
        ("/old", {"webhook": None}, ("skipped", "no_address", [])),
        ("/old", {"webhook": "{sink}/new"}, ("skipped", "address_changed", [])),
    ],
)
async def test_delivery_from_0_1_0_is_not_sent_to_a_replaced_address(api, sink, path, patch, expected):
    await api.create_recipient(webhook=f"{sink.url}/old")
    envelope = api.build_envelope("webhook")
    await api.patch(ANA, {name: value and value.format(sink=sink.url) for name, value in patch.items()})
    content = Content(payload={})
    await api.stack.emit(
        Delivery(envelope=envelope, sequence=1, approved_at=0.0, to=[sink.url + path], content=content)
    )
    [message] = await api.wait_for_messages(1)
    assert (message["status"], message["reason"], get_paths(sink)) == expected


async def test_retry_keeps_fetched_address(api, sink):
    await api.create_recipient(webhook=f"{sink.url}/old")
    await api.create_workflow("note", {"fetch": {"url": f"{sink.url}/fetch", "as": "recipient"}}, "webhook")
    sink.queue_responses(ScriptedResponse(200, {"webhook": f"{sink.url}/fetched"}), 503)
    await api.trigger("note")
    await api.wait_for_messages(1, "retrying")
    await api.patch(ANA, {"webhook": f"{sink.url}/new"})
    assert (await get_final_message(api))["status"] == "sent"
    assert get_paths(sink) == ["/fetch", "/fetched", "/fetched"]


async def test_url_change_updates_the_delivery_destination(api, sink):
    db, sql = api.stack.runtimes["sender"].db, "SELECT destination FROM deliveries WHERE tenant = $1"
    await start_retrying(api, sink)
    old_destination = await db.fetchval(sql, api.tenant)
    await api.patch(ANA, {"webhook": f"{sink.url}/new"})
    sink.queue_responses(HANG)
    api.stack.advance_clock("1h")
    await sink.wait_for_requests(2)
    assert await db.fetchval(sql, api.tenant) not in (old_destination, None)
    sink.release()
    await api.wait_for_messages(1, "sent")


async def test_operator_retry_after_unknown_outcome_skips_a_changed_address(api, smtp_server):
    await api.put("/v1/providers/mail", build_smtp_provider(smtp_server, retry={"attempts": 1}))
    await api.create_recipient()
    await api.create_workflow("note", "email")
    smtp_server.queue_responses("DATA", DISCONNECT)
    await api.trigger("note")
    [message] = await api.wait_for_messages(1, "failed")
    await api.patch(ANA, {"email": "new@example.test"})
    await api.post(f"/v1/failures/{message['id']}/retry")
    assert (await api.wait_for_messages(1, "skipped"))[0]["reason"] == "address_changed"
    assert [email.to for email in smtp_server.received] == [["ana@example.test"]]


@pytest.mark.parametrize(
    ("channel", "field", "old", "new"),
    [
        ("sms", "phone", "+442079460123", "+442079460124"),
        ("whatsapp", "phone", "+442079460123", "+442079460124"),
        ("slack", "slack", "C0000000001", "C0000000002"),
        ("telegram", "telegram", "1001", "1002"),
    ],
)
async def test_recheck_reads_the_profile_field_for_the_channel(api, channel, field, old, new):
    await api.create_recipient(**{field: new})
    envelope = api.build_envelope(channel, address_source="profile")
    await api.stack.emit(
        Delivery(envelope=envelope, sequence=1, approved_at=0.0, to=[old], content=Content(text="Hi"))
    )
    await api.wait_for_messages(1, "sent")
    assert [item["to"] for item in await api.list_sandbox_items()] == [[new]]
