"""Providers' callbacks: unsigned input, and correctly signed events with unexpected fields."""

import base64
import json
import time
from dataclasses import astuple, replace
from datetime import UTC, datetime
from hashlib import sha256

import jwt
import pytest
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from standardwebhooks import Webhook

from tests.fuzz.generators import check_input, iter_generators, mutate_bytes, mutate_json
from tests.providers.support import callbacks
from tests.providers.support.aws import sign_sns_message
from tests.providers.support.vendor_server import SENDGRID_KEY, SIGNING_SECRET, WEBHOOK_KEY, VendorServer
from tocsin_runtime.outbound import LOOPBACK_NETWORKS, OutboundHttpClient
from tocsin_sender.providers import BadCallback, BadSignature, Callback, build_provider

ANA, TIME, TAGS = "ana@example.test", "2026-01-01T00:00:00Z", {"tocsin_message_id": "a"}
EVENTS = {
    "sendgrid": [{"event": "bounce", "email": ANA, "reason": "a", "status": "5.1.1", "timestamp": 1, **TAGS}],
    "resend": {
        "type": "email.bounced",
        "created_at": TIME,
        "data": {"email_id": "a", "to": [ANA], "tags": TAGS, "bounce": {"type": "Permanent", "message": "a"}},
    },
    "postmark": {
        "RecordType": "Bounce",
        "Type": "HardBounce",
        "Email": ANA,
        "Details": "a",
        "BouncedAt": TIME,
        "Metadata": TAGS,
        "MessageID": "a",
    },
    "mailgun": {
        "event": "failed",
        "severity": "permanent",
        "reason": "bounce",
        "recipient": ANA,
        "timestamp": 1.5,
        "user-variables": TAGS,
        "delivery-status": {"message": "a"},
    },
    "ses": {
        "eventType": "Bounce",
        "mail": {"messageId": "a", "tags": {"tocsin_message_id": ["a"]}},
        "bounce": {
            "bounceType": "Permanent",
            "timestamp": TIME,
            "bouncedRecipients": [{"emailAddress": ANA}],
        },
    },
    "vonage": {"message_uuid": "a", "from": "442079460123", "to": "12345", "text": "STOP", "timestamp": TIME},
    "twilio": {"MessageStatus": "failed", "ErrorCode": "21610", "To": "+442079460123", "From": "+15550100"},
}


@pytest.fixture(scope="module")
async def vendors():
    async with VendorServer() as vendors:
        yield vendors


@pytest.fixture(params=EVENTS)
def provider_type(request):
    return request.param


@pytest.fixture
async def provider(vendors, provider_type):
    outbound = OutboundHttpClient(LOOPBACK_NETWORKS)
    yield build_provider(provider_type, vendors.get_settings(provider_type), outbound)
    await outbound.close()


def sign_event(vendors, provider_type, event):
    body = json.dumps(event).encode()
    match provider_type:
        case "sendgrid":
            signature = base64.b64encode(SENDGRID_KEY.sign(b"1" + body, ec.ECDSA(hashes.SHA256()))).decode()
            prefix = "x-twilio-email-event-webhook"
            headers = {f"{prefix}-timestamp": "1", f"{prefix}-signature": signature}
        case "resend":
            now = datetime.now(UTC)
            signature = Webhook(SIGNING_SECRET).sign("a", now, body)
            headers = {
                "svix-id": "a",
                "svix-timestamp": str(int(now.timestamp())),
                "svix-signature": signature,
            }
        case "postmark":
            headers = callbacks.build_postmark_callback({}, "").headers
        case "mailgun":
            payload = json.loads(callbacks.build_mailgun_callback({}, "").body) | {"event-data": event}
            headers, body = {}, json.dumps(payload).encode()
        case "ses":
            headers, body = {}, sign_sns_message(f"{vendors.url}/sns", Message=body.decode())
        case "vonage":
            claims = {"iat": int(time.time()), "payload_hash": sha256(body).hexdigest()}
            headers = {
                "authorization": f"Bearer {jwt.encode(claims, jwt.Key.from_secret(WEBHOOK_KEY, 'HS256'))}"
            }
        case "twilio":
            fields = event.items() if isinstance(event, dict) else ()
            return callbacks.build_twilio_callback(
                **{name: str(value).encode(errors="replace").decode() for name, value in fields}
            )
    return Callback(callbacks.URL, headers, body)


async def check_callback(provider, callback):
    with check_input(callback, BadCallback, BadSignature):
        for receipt in await provider.parse_receipts(callback):
            assert int((receipt.occurred_at or 0) * 1e6) >= 0
            for value in astuple(receipt):  # PostgreSQL's text has no NUL and no surrogates.
                assert b"\0" not in str(value).encode()


async def test_signed_event_with_unexpected_fields_is_parsed_or_rejected(vendors, provider_type, provider):
    [receipt] = await provider.parse_receipts(sign_event(vendors, provider_type, EVENTS[provider_type]))
    assert receipt.report_type
    for generator in iter_generators(100):
        event = mutate_json(generator, EVENTS[provider_type])
        await check_callback(provider, sign_event(vendors, provider_type, event))


async def test_corrupt_body_or_header_is_parsed_or_rejected(vendors, provider_type, provider):
    callback = sign_event(vendors, provider_type, EVENTS[provider_type])
    for generator in iter_generators(100):
        await check_callback(provider, replace(callback, body=mutate_bytes(generator, callback.body)))
        for name, value in callback.headers.items():
            corrupt_header = {name: mutate_bytes(generator, value.encode()).decode("latin-1")}
            await check_callback(provider, replace(callback, headers=callback.headers | corrupt_header))


@pytest.mark.parametrize("provider_type", ["mailgun"])
async def test_timestamp_that_overflows_in_microseconds_is_ignored(vendors, provider):
    event = EVENTS["mailgun"] | {"timestamp": 1e308}
    [receipt] = await provider.parse_receipts(sign_event(vendors, "mailgun", event))
    assert (receipt.report_type, receipt.occurred_at) == ("bounce", None)
