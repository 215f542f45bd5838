"""Suppressions match alternative forms of a phone number, and entire email domains."""

from datetime import UTC, datetime

import pytest

from tests.policy.support import (
    SENT,
    emit_address_report,
    list_suppressions,
    trigger_and_get_outcomes,
    wait_for_suppression_count,
)
from tests.providers.support.callbacks import build_twilio_callback
from tests.providers.support.vendor_server import TWILIO_NUMBER, VendorServer
from tests.sender.deliveries.test_receipts import post_callback
from tocsin_events import ids

OPTED_OUT, SUPPRESSED = ("suppressed", "opt_out"), ("suppressed", "manual")


@pytest.fixture
async def vendors():
    async with VendorServer() as vendors:
        yield vendors


async def insert_0_1_0_row(api, channel, address, masked, reason, sender=""):
    runtime = api.stack.runtimes["policy"]
    await runtime.db.execute(
        """INSERT INTO suppressions (tenant, id, address_hash, masked, channel, reason, sender, created_at)
           VALUES ($1, $2, $3, $4, $5, $6, $7, $8)""",
        *(api.tenant, ids.generate_id(), runtime.vault.hash("address", api.tenant, address), masked),
        *(channel, reason, sender, datetime.now(UTC)),
    )


async def configure_whatsapp(api, vendors, phone, sender=TWILIO_NUMBER):
    settings = vendors.get_settings("twilio") | {"from": sender}
    saved = await api.put(
        "/v1/providers/main", {"channel": "whatsapp", "type": "twilio", "settings": settings}
    )
    await api.create_workflow("news", "whatsapp")
    await api.create_recipient(phone=phone)
    return saved["callback_url"]


async def send_keyword(api, url, keyword, phone, sender=TWILIO_NUMBER):
    form = {"From": f"whatsapp:{phone}", "To": f"whatsapp:{sender}", "Body": keyword}
    await post_callback(api, build_twilio_callback(url, MessageSid=f"SM{ids.generate_id():0>32}", **form))


@pytest.mark.parametrize(
    ("stored", "reported"),
    [
        ("+525555550123", "+5215555550123"),
        ("+541155550123", "+5491155550123"),
        ("+5491155550123", "+541155550123"),
        ("+5531995550123", "+553195550123"),
        ("+553195550123", "+5531995550123"),
    ],
)
async def test_stop_and_start_match_either_form_of_a_number(api, vendors, stored, reported):
    url = await configure_whatsapp(api, vendors, stored)
    await send_keyword(api, url, "STOP", reported)
    await wait_for_suppression_count(api, 1)
    assert await trigger_and_get_outcomes(api, "news") == [OPTED_OUT]
    assert len(await list_suppressions(api, address=stored)) == 1
    await send_keyword(api, url, "START", stored)
    await wait_for_suppression_count(api, 0)
    assert await trigger_and_get_outcomes(api, "news") == [SENT]


async def test_a_stop_matches_either_form_of_the_sending_number(api, vendors):
    url = await configure_whatsapp(api, vendors, "+442079460123", sender="+525555550100")
    await send_keyword(api, url, "STOP", "+442079460123", sender="+5215555550100")
    await wait_for_suppression_count(api, 1)
    assert await trigger_and_get_outcomes(api, "news") == [OPTED_OUT]


async def test_a_521_number_is_saved_in_e164(api):
    assert (await api.create_recipient(phone="+52 1 55 5555 0123"))["phone"] == "+525555550123"


async def test_a_521_opt_out_stored_by_0_1_0_matches_and_erasure_removes_its_mask(api, vendors):
    await configure_whatsapp(api, vendors, "+525555550123")
    await insert_0_1_0_row(api, "whatsapp", "+5215555550123", "+52***123", "opt_out", TWILIO_NUMBER)
    assert await trigger_and_get_outcomes(api, "news") == [OPTED_OUT]
    await api.delete("/v1/recipients/ana")
    assert [entry["address"] for entry in await list_suppressions(api)] == ["***"]


@pytest.mark.parametrize(
    ("suppressed", "reason", "other"),
    [
        ("+553195550123", "bounce", "+5531995550123"),  # Adding the ninth digit fixes the bounce.
        ("+553135550123", "manual", "+5531935550123"),  # A landline has no ninth digit.
    ],
)
async def test_a_similar_number_is_not_suppressed(api, suppressed, reason, other):
    await api.create_workflow("news", "sms")
    await api.create_recipient(phone=other)
    await api.post("/v1/suppressions", {"channel": "sms", "address": suppressed, "reason": reason})
    assert await trigger_and_get_outcomes(api, "news") == [SENT]


async def test_domain_suppression_is_applied_listed_and_deleted(api):
    await api.create_workflow("news", "email")
    await api.create_recipient(email="ana@acme.test")
    await api.create_recipient("ben", email="ben@eu.acme.test")
    saved = await api.post("/v1/suppressions", {"channel": "email", "address": " *@ACME.test"})
    assert await trigger_and_get_outcomes(api, "news") == [SUPPRESSED]
    assert await trigger_and_get_outcomes(api, "news", "ben") == [SENT]
    assert saved["address"] == "*@acme.test"
    for address in "*@Acme.test", "ana@acme.test":
        assert await list_suppressions(api, address=address) == [saved]
    await api.delete(f"/v1/suppressions/{saved['id']}")
    assert await trigger_and_get_outcomes(api, "news") == [SENT]


async def test_a_domain_stored_by_0_1_0_takes_effect(api):
    await api.create_workflow("news", "email")
    await api.create_recipient(email="ana@acme.test")
    await insert_0_1_0_row(api, "email", "*@acme.test", "****@acme.test", "manual")
    await insert_0_1_0_row(api, "email", "*sales@other.test", "****@other.test", "manual")
    assert await trigger_and_get_outcomes(api, "news") == [SUPPRESSED]
    assert {entry["address"] for entry in await list_suppressions(api)} == {"*@acme.test", "****@other.test"}


async def test_a_bounce_of_the_mailbox_named_asterisk_does_not_suppress_its_domain(api):
    await api.create_workflow("news", "email")
    await api.create_recipient(email="ana@acme.test")
    await api.create_recipient("ben", email="*@acme.test")
    await emit_address_report(api, "email", "*@acme.test", "bounce")
    await wait_for_suppression_count(api, 1)
    assert await trigger_and_get_outcomes(api, "news") == [SENT]
    assert await trigger_and_get_outcomes(api, "news", "ben") == [("suppressed", "bounce")]


@pytest.mark.parametrize(
    ("channel", "address"),
    [
        ("email", "sales*@acme.test"),
        ("email", "*@*.acme.test"),
        ("email", "%@acme.test"),
        ("email", "@acme.test"),
        ("email", "*"),
        ("sms", "+44207946012*"),
        ("webhook", "https://hooks.acme.test/*"),
        ("telegram", "*"),
    ],
)
async def test_any_other_wildcard_is_rejected(api, channel, address):
    problem = await api.post("/v1/suppressions", {"channel": channel, "address": address}, status=400)
    assert "*@example.com" in problem["detail"]
