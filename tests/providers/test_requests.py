"""The provider-specific content of requests, beyond the common contract."""

import asyncio
import base64
import json
from datetime import UTC, datetime, timedelta

import pytest
from standardwebhooks import Webhook
from structlog.testing import capture_logs

from tests.providers.support.deliveries import MESSAGE_ID, TEXT, build_delivery
from tests.providers.support.vendor_server import DISCONNECT, SIGNING_SECRET, TWILIO_NUMBER, ScriptedResponse
from tocsin_sender.providers import (
    Accepted,
    AccountFault,
    DeadAddress,
    Rejected,
    Retry,
    SenderRejected,
    Skipped,
)


async def test_webhook_is_signed_with_both_secrets_during_rotation(create_provider, vendors):
    secrets = [SIGNING_SECRET, "whsec_" + base64.b64encode(b"n" * 32).decode()]
    await create_provider("webhook").send(
        build_delivery("webhook"), vendors.get_address("webhook"), secrets=secrets
    )
    [request] = vendors.received
    assert request.headers["webhook-id"] == MESSAGE_ID
    for secret in secrets:
        event = Webhook(secret).verify(request.body, dict(request.headers))
        assert event == {"type": "deal-won", "timestamp": "2026-10-28T20:00:00Z", "data": {"note": TEXT}}


async def test_console_provider_logs_one_record_without_address(create_provider):
    with capture_logs() as records:
        assert (
            await create_provider("console").send(build_delivery("console"), "ana@example.test") == Accepted()
        )
    ids = {
        "message_id": MESSAGE_ID,
        "workflow": "deal-won",
        "step": "tell",
        "recipient": "ana",
        "tenant": "acme",
    }
    assert records == [
        {
            "event": "transactional.notification",
            "log_level": "info",
            **ids,
            "subject": "Deal won",
            "body": TEXT,
        }
    ]


async def test_disabled_provider_returns_skipped(create_provider):
    assert await create_provider("disabled").send(build_delivery("sms"), "+442079460123") == Skipped(
        "provider_disabled"
    )


@pytest.mark.parametrize("type", ["sendgrid", "resend", "dashamail"])
async def test_email_api_request_includes_every_field(create_provider, vendors, type):
    vendors.files["a"] = ScriptedResponse(200, b"%PDF\xff")
    email_message = build_delivery(
        "email",
        name="Silva, Ana",
        html="<b>Won</b>",
        reply_to="help@acme.test",
        unsubscribe_url="https://acme.test/u/1",
        attachments=[
            {"filename": "deal.pdf", "content_type": "application/pdf", "url": f"{vendors.url}/files/a"}
        ],
    )
    assert isinstance(await create_provider(type).send(email_message, "ana@bücher.example.test"), Accepted)
    sent = vendors.received[0].body.decode()
    parts = [
        TEXT,
        "<b>Won</b>",
        "help@acme.test",
        "<https://acme.test/u/1>",
        "One-Click",
        "deal.pdf",
        "JVBERv8=",
    ]
    assert not [part for part in (*parts, "Acme", "ana@xn--bcher-kva.example.test") if part not in sent]


async def test_whatsapp_template_is_sent_without_body(create_provider, vendors):
    template = build_delivery("whatsapp", content_sid="HX" + "0" * 32, variables={"1": "Zoë"})
    await create_provider("twilio").send(template, "+442079460123")
    form = vendors.received[0].data
    assert (form["From"], form["To"]) == (f"whatsapp:{TWILIO_NUMBER}", "whatsapp:+442079460123")
    assert json.loads(form["ContentVariables"]) == {"1": "Zoë"} and "Body" not in form


async def test_sms_is_resent_without_rejected_status_callback(create_provider, vendors):
    vendors.queue_responses(ScriptedResponse(400, {"code": 21609}))
    result = await create_provider("twilio").send(
        build_delivery("sms"), "+442079460123", callback_url=vendors.url
    )
    assert isinstance(result, Accepted)
    assert ["StatusCallback" in request.data for request in vendors.received] == [True, False]


async def test_message_expiry_is_sent_as_ttl(create_provider, vendors):
    envelope = {"expires_at": datetime.now(UTC) + timedelta(minutes=10)}
    for type, channel in [("twilio", "sms"), ("fcm", "push"), ("web_push", "web_push")]:
        await create_provider(type).send(
            build_delivery(channel, envelope=envelope), vendors.get_address(channel)
        )
    sms, push, web = vendors.received
    ttls = [sms.data["ValidityPeriod"], push.data["message"]["android"]["ttl"][:-1], web.headers["TTL"]]
    assert all(540 < int(ttl) <= 600 for ttl in ttls)


async def test_fcm_data_values_are_strings(create_provider, vendors):
    await create_provider("fcm").send(
        build_delivery("push", url="/deals/7", data={"id": 7, "tags": ["ë"], "a": "b"}), "token"
    )
    assert vendors.received[0].data["message"]["data"] == {
        "url": "/deals/7",
        "id": "7",
        "tags": '["ë"]',
        "a": "b",
    }


async def test_fcm_access_token_is_cached_and_refreshed_on_401(create_provider, vendors):
    fcm = create_provider("fcm")
    await asyncio.gather(*(fcm.send(build_delivery("push"), "token") for _ in range(10)))
    assert vendors.token_count == 1
    vendors.queue_responses(ScriptedResponse(401, {"error": {"status": "UNAUTHENTICATED"}}))
    assert isinstance(await fcm.send(build_delivery("push"), "token"), Accepted)
    assert vendors.received[-1].headers["Authorization"] == "Bearer access-2"


@pytest.mark.parametrize(
    ("response", "expected"),
    [
        (DISCONNECT, Retry),
        (ScriptedResponse(503), Retry),
        (ScriptedResponse(400, {"error": "invalid_grant"}), AccountFault),
    ],
)
async def test_failed_token_request_sends_no_message(create_provider, vendors, response, expected):
    vendors.token_responses.append(response)
    assert isinstance(await create_provider("fcm").send(build_delivery("push"), "token"), expected)
    assert not vendors.received


async def test_idempotency_key_differs_per_device(create_provider, vendors):
    for token in ("phone", "tablet"):
        await create_provider("http_push").send(build_delivery("push"), token)
    assert len({request.headers["Idempotency-Key"] for request in vendors.received}) == 2


async def test_web_push_rejects_oversized_payload_and_invalid_keys(create_provider, vendors):
    provider, address = create_provider("web_push"), vendors.get_address("web_push")
    max_text_length = 3993 - len(f'{{"id":"{MESSAGE_ID}","body":""}}')
    assert isinstance(
        await provider.send(build_delivery("web_push", text="a" * max_text_length), address), Accepted
    )
    assert isinstance(
        await provider.send(build_delivery("web_push", text="a" * (max_text_length + 1)), address), Rejected
    )
    invalid_subscription = json.loads(address)
    invalid_subscription["keys"]["p256dh"] = "B" * 87
    assert isinstance(
        await provider.send(build_delivery("web_push"), json.dumps(invalid_subscription)), DeadAddress
    )


async def test_blocks_are_sent_to_slack_and_teams(create_provider, vendors):
    blocks = [{"type": "divider"}]
    for channel in ("slack", "teams"):
        await create_provider(channel).send(
            build_delivery(channel, blocks=blocks), vendors.get_address(channel)
        )
    slack, teams = (request.data for request in vendors.received)
    assert (slack["text"], slack["blocks"]) == (TEXT, blocks)
    assert teams["attachments"][0]["content"]["body"] == [
        {"type": "TextBlock", "text": TEXT, "wrap": True},
        *blocks,
    ]


async def test_slack_channel_id_requires_bot_token(create_provider):
    result = await create_provider("slack", bot_token=None).send(build_delivery("slack"), "C024BE91L")
    assert isinstance(result, SenderRejected) and "bot_token" in result.error


async def test_telegram_chat_migration_is_followed(create_provider, vendors):
    vendors.queue_responses(ScriptedResponse(400, {"ok": False, "parameters": {"migrate_to_chat_id": -1007}}))
    assert isinstance(await create_provider("telegram").send(build_delivery("telegram"), "-7"), Accepted)
    assert [request.data["chat_id"] for request in vendors.received] == ["-7", "-1007"]
