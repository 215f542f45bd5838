"""Address reports are applied in timestamp order, regardless of the order in which they are consumed."""

import asyncio
import time
from dataclasses import replace

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.policy.support import (
    PHONE,
    emit_address_report,
    list_suppressions,
    wait_for_reports,
    wait_for_suppression_count,
)
from tests.providers.support.callbacks import build_sendgrid_callback, build_twilio_callback
from tests.providers.support.vendor_server import TWILIO_NUMBER, VendorServer
from tests.sender.deliveries.test_receipts import BOUNCE, post_callback
from tests.support.stack import wait_until
from tocsin_events import ids
from tocsin_events.control import AddressReport


@pytest.mark.parametrize(
    ("later", "earlier", "expected"), [("opt_out", "opt_in", ["opt_out"]), ("opt_in", "opt_out", [])]
)
async def test_older_stop_or_start_report_is_ignored(api_on_each_bus, later, earlier, expected):
    now = ids.get_current_timestamp()
    await emit_address_report(api_on_each_bus, "sms", PHONE, later, sender=TWILIO_NUMBER, at=now)
    await wait_for_reports(api_on_each_bus)
    for at in now - 1, None:  # Version 0.1.0 did not set `at`.
        await emit_address_report(api_on_each_bus, "sms", PHONE, earlier, sender=TWILIO_NUMBER, at=at)
    await wait_for_reports(api_on_each_bus)
    assert [entry["reason"] for entry in await list_suppressions(api_on_each_bus)] == expected


async def test_a_late_21610_receipt_does_not_undo_a_start(api):
    async with VendorServer() as vendors:
        definition = {"channel": "sms", "type": "twilio", "settings": vendors.get_settings("twilio")}
        url = (await api.put("/v1/providers/main", definition))["callback_url"]
        await api.create_workflow("news", "sms")
        await api.create_recipient()
        await api.trigger("news")
        await api.wait_for_messages(1, "sent")
    await post_callback(api, build_twilio_callback(url, From=PHONE, To=TWILIO_NUMBER, Body="START"))
    await wait_for_reports(api)
    status_url = vendors.received[0].data["StatusCallback"]
    await post_callback(
        api, build_twilio_callback(status_url, MessageStatus="failed", ErrorCode="21610", To=PHONE)
    )
    await wait_for_reports(api, "ana")
    assert await list_suppressions(api) == []


async def test_a_delayed_bounce_does_not_restore_a_removed_suppression(api):
    async with VendorServer() as vendors:
        definition = {"channel": "email", "type": "sendgrid", "settings": vendors.get_settings("sendgrid")}
    url = (await api.put("/v1/providers/main", definition))["callback_url"]
    old_bounce = BOUNCE | {"timestamp": int(time.time()) - 60}
    await post_callback(api, build_sendgrid_callback("first", old_bounce, url=url))
    [entry] = await wait_until(lambda: list_suppressions(api))
    await api.delete(f"/v1/suppressions/{entry['id']}")
    await post_callback(api, build_sendgrid_callback("second", old_bounce, url=url))
    await wait_for_reports(api)
    assert await list_suppressions(api) == []

    await post_callback(
        api, build_sendgrid_callback("third", BOUNCE | {"timestamp": int(time.time()) + 1}, url=url)
    )
    await wait_for_suppression_count(api, 1)


async def expire_deduplication_state(api):
    await wait_for_reports(api)
    db = api.stack.runtimes["policy"].db
    await db.execute("DELETE FROM processed_events WHERE deduplication_key LIKE '%/addresses'")
    await db.execute("DELETE FROM suppression_versions WHERE tenant = $1", api.tenant)


@pytest.mark.parametrize(("first", "second", "expected_count"), [("START", "STOP", 1), ("STOP", "START", 0)])
async def test_replayed_keyword_has_no_effect_after_retention(api, first, second, expected_count):
    async with VendorServer() as vendors:
        definition = {"channel": "sms", "type": "twilio", "settings": vendors.get_settings("twilio")}
    url = (await api.put("/v1/providers/main", definition))["callback_url"]
    form = {"NumMedia": "0", "From": PHONE, "FromCity": "", "To": TWILIO_NUMBER}
    callback = build_twilio_callback(url, **form, Body=first)
    await post_callback(api, callback)
    await post_callback(api, build_twilio_callback(url, MessageSid=f"SM{1:032}", Body=second, **form))
    await expire_deduplication_state(api)

    # Twilio signs the fields without separators, so merging two adjacent fields keeps the signature valid.
    for body in (
        callback.body,
        callback.body.replace(b"&FromCity=", b"FromCity"),
        callback.body.replace(b"&NumMedia=0", b"NumMedia0"),
    ):
        await post_callback(api, replace(callback, body=body))
    await wait_for_reports(api)
    assert len(await list_suppressions(api)) == expected_count


async def test_replayed_bounce_has_no_effect_after_retention(api):
    async with VendorServer() as vendors:
        definition = {"channel": "email", "type": "sendgrid", "settings": vendors.get_settings("sendgrid")}
    url = (await api.put("/v1/providers/main", definition))["callback_url"]
    callback = build_sendgrid_callback("first", BOUNCE | {"timestamp": int(time.time())}, url=url)
    await post_callback(api, callback)
    [entry] = await wait_until(lambda: list_suppressions(api))
    await api.delete(f"/v1/suppressions/{entry['id']}")
    await expire_deduplication_state(api)
    await post_callback(api, callback)
    await wait_for_reports(api)
    assert await list_suppressions(api) == []


@pytest.fixture
async def gateway():
    """A push gateway that responds with 410 after `may_respond` is set."""

    async def respond(_):
        server.was_called.set()
        await server.may_respond.wait()
        return web.Response(status=410)

    async with RawTestServer(respond) as server:
        server.was_called, server.may_respond = asyncio.Event(), asyncio.Event()
        yield server


async def test_a_device_registered_again_during_the_call_is_kept(api, gateway):
    definition = {"channel": "push", "type": "http_push", "settings": {"url": str(gateway.make_url("/"))}}
    await api.put("/v1/providers/main", definition)
    await api.create_workflow("news", "push")
    await api.create_recipient()
    devices = "/v1/recipients/ana/devices"
    await api.post(devices, {"token": "one"})
    await api.trigger("news")
    await wait_until(gateway.was_called.is_set)
    await api.post(devices, {"token": "one"})
    gateway.may_respond.set()
    await api.wait_for_events(AddressReport)
    await wait_for_reports(api, "ana")
    assert len((await api.get(devices))["items"]) == 1

    await api.trigger("news")
    await api.wait_for_messages(2, "failed")
    await wait_for_reports(api, "ana")
    assert (await api.get(devices))["items"] == []
