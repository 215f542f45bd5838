"""SES, Postmark, Mailgun and Vonage in the whole system, from a trigger to a receipt."""

import json
from dataclasses import replace

import pytest

from tests.providers.support import aws
from tests.providers.support.callbacks import build_vonage_callback
from tests.providers.support.email_events import build_email_event
from tests.providers.support.vendor_server import TWILIO_NUMBER, ScriptedResponse, encode_pem
from tests.sender.deliveries.test_receipts import post_callback
from tests.support.stack import wait_until
from tocsin_events.control import AddressReport
from tocsin_events.outcomes import Outcome

TYPES = ["ses", "postmark", "mailgun", "vonage"]
KEY_SETTINGS = {"ses": "secret_access_key", "postmark": "server_token", "mailgun": "api_key"}


def get_channel(type):
    return "sms" if type == "vonage" else "email"


async def save_provider(api, vendors, type, key="main", priority=1, status=None, **changes):
    settings = vendors.get_settings(type) | changes
    definition = {"channel": get_channel(type), "type": type, "priority": priority, "settings": settings}
    return await api.put(f"/v1/providers/{key}", definition, status=status)


async def send_message(api, type, **content):
    await api.create_workflow("news", get_channel(type))
    if content:
        await api.put(
            "/v1/templates/news", {"channels": {"email": {"subject": "Hi", "text": "Hi", **content}}}
        )
    await api.create_recipient()
    await api.trigger("news")
    [message] = await api.wait_for_messages(1, "sent")
    return f"/v1/messages/{message['id']}"


def build_event(vendors, kind, url):
    request = vendors.received[-1]
    if request.vendor != "vonage":
        return build_email_event(vendors, request, kind, url=url)
    fields = (
        {"status": "delivered"} if kind == "delivered" else {"status": "rejected", "error": {"title": 1190}}
    )
    fields |= {name: request.data[name] for name in ("to", "client_ref")}
    return build_vonage_callback(fields, url=request.data["webhook_url"])


def forge_callback(callback):
    """Return `callback` with an invalid signature or password."""
    payload = json.loads(callback.body)
    if "signature" in payload:
        payload["signature"]["signature"] = "0" * 64
    if "Signature" in payload:
        payload["Signature"] = "AAAA"
    return replace(callback, headers={"authorization": "Basic AAAA"}, body=json.dumps(payload).encode())


async def list_suppressions(api):
    return (await api.get("/v1/suppressions"))["items"]


@pytest.mark.parametrize("type", TYPES)
async def test_message_is_delivered_then_bounced_and_only_valid_receipts_apply(api, vendors, type):
    url = (await save_provider(api, vendors, type))["callback_url"]
    path = await send_message(api, type)
    delivered, bounced = build_event(vendors, "delivered", url), build_event(vendors, "bounced", url)

    await post_callback(api, forge_callback(bounced), 401)
    await post_callback(api, delivered)
    await api.wait_for_messages(1, "delivered")
    assert "bounced" not in [outcome.status for outcome in api.list_published_events(Outcome)]

    await post_callback(api, bounced)
    await api.wait_for_messages(1, "bounced")
    await wait_until(lambda: list_suppressions(api))
    message = await api.get(path)

    # The open or STOP is applied after the replays, so it shows that they have been processed.
    for replayed in (bounced, delivered):
        await post_callback(api, replayed)
    assert len({report.id for report in api.list_published_events(AddressReport)}) == 1
    if type == "vonage":
        inbound = {"from": "442079460999", "to": TWILIO_NUMBER[1:], "text": "STOP"}
        await post_callback(api, build_vonage_callback(inbound, url=url))

        async def has_opt_out():
            return "opt_out" in [item["reason"] for item in await list_suppressions(api)]

        await wait_until(has_opt_out)
    else:
        for kind in ("opened", "clicked"):
            await post_callback(api, build_event(vendors, kind, url))

        async def has_open_and_click():
            current = await api.get(path)
            return current["opened_at"] and current["clicked_at"]

        await wait_until(has_open_and_click)
    current = await api.get(path)
    timeline = [entry for entry in current["timeline"] if entry["event"] not in ("opened", "clicked")]
    assert (current["status"], timeline) == ("bounced", message["timeline"])


@pytest.mark.parametrize("type", TYPES)
async def test_wrong_key_fails_over(api, vendors, type):
    wrong_key = {
        KEY_SETTINGS.get(type, "private_key"): encode_pem(aws.get_rsa_key("sns"))
        if type == "vonage"
        else "wrong"
    }
    await save_provider(api, vendors, type, "main", **wrong_key)
    await save_provider(api, vendors, type, "backup", priority=2)
    attempts = (await api.get(await send_message(api, type)))["attempts"]
    assert [(attempt["provider"], attempt["outcome"]) for attempt in attempts] == [
        ("main", "rejected"),
        ("backup", "accepted"),
    ]


async def test_mailgun_signature_cannot_be_reused_with_another_body(api, vendors):
    url = (await save_provider(api, vendors, "mailgun"))["callback_url"]
    other_url = (await save_provider(api, vendors, "mailgun", "other", priority=2))["callback_url"]
    await send_message(api, "mailgun")
    delivered = build_event(vendors, "delivered", url)
    without_effect = replace(delivered, body=delivered.body.replace(b'"delivered"', b'"accepted"'))
    await post_callback(api, without_effect)
    payload = json.loads(build_event(vendors, "bounced", url).body)
    forged_body = json.dumps(payload | {"signature": json.loads(delivered.body)["signature"]}).encode()
    for target_url in (url, other_url):
        await post_callback(api, replace(delivered, url=target_url, body=forged_body), 401)
    assert not api.list_published_events(AddressReport)
    assert "bounced" not in [outcome.status for outcome in api.list_published_events(Outcome)]


async def test_unavailable_sns_certificate_asks_for_redelivery(api, vendors):
    url = (await save_provider(api, vendors, "ses"))["callback_url"]
    await send_message(api, "ses")
    vendors.sns_responses.append(ScriptedResponse(500))
    for status in (503, 200):
        await post_callback(api, build_event(vendors, "delivered", url), status)
    await api.wait_for_messages(1, "delivered")


async def test_bounce_of_a_copy_suppresses_only_that_address(api, vendors):
    url = (await save_provider(api, vendors, "ses"))["callback_url"]
    await send_message(api, "ses", cc=["ben@example.test"])
    [request] = vendors.received
    await post_callback(api, build_email_event(vendors, request, "bounced", "ben@example.test", url))
    await post_callback(api, build_email_event(vendors, request, "delivered", url=url))
    await api.wait_for_messages(1, "delivered")
    [report] = api.list_published_events(AddressReport)
    assert (report.address, report.recipient) == ("ben@example.test", None)
    assert "bounced" not in [outcome.status for outcome in api.list_published_events(Outcome)]
