"""A provider's receipts affect only the messages that it sent, and only the workspace that it serves."""

import secrets

import pytest

from tests.policy.restrictions.test_report_order import PHONE, wait_for_reports
from tests.policy.restrictions.test_suppressions import list_suppressions
from tests.policy.support import SENT, trigger_and_get_outcomes
from tests.providers.errors.test_failures import build_twilio_error
from tests.providers.support.callbacks import build_sendgrid_callback, build_twilio_callback
from tests.providers.support.vendor_server import DISCONNECT, TWILIO_NUMBER, ScriptedResponse
from tests.sender.deliveries.test_receipts import BOUNCE, DELIVERED, post_callback
from tests.sender.harness import SenderTenant
from tests.support.stack import wait_until
from tocsin_events.control import AddressReport
from tocsin_events.engagement import MessageEngaged

CLINIC_NUMBER = "+15005550007"


async def save_provider(api, vendors, key, provider_type="sendgrid", settings=None, **fields):
    """Save a provider and return its callback URL."""
    definition = {
        "channel": "sms" if provider_type == "twilio" else "email",
        "type": provider_type,
        "settings": vendors.get_settings(provider_type) | (settings or {}),
    }
    return (await api.put(f"/v1/providers/{key}", definition | fields))["callback_url"]


@pytest.mark.parametrize("fields", [{"workspace": "clinic"}, {"priority": 2}])
async def test_receipt_from_other_provider_is_ignored(tenant, vendors, fields):
    await save_provider(tenant, vendors, "main")
    other_url = await save_provider(tenant, vendors, "other", **fields)
    message_id = await tenant.send("email")
    await tenant.wait_for_status(message_id, "sent")
    await post_callback(tenant, build_sendgrid_callback(message_id, BOUNCE, url=other_url))
    assert [outcome.status for outcome in tenant.list_outcomes(message_id)] == ["sent"]
    assert tenant.list_published_events(AddressReport) == []


async def test_receipt_from_other_tenant_does_not_change_message(tenant, vendors):
    other_tenant = await SenderTenant.create(tenant.stack)
    await save_provider(tenant, vendors, "main")
    other_url = await save_provider(other_tenant, vendors, "main")
    sent_id = await tenant.send("email")
    await tenant.wait_for_status(sent_id, "sent")
    vendors.queue_responses(DISCONNECT)
    retrying_id = await tenant.send("email")
    await tenant.wait_for_status(retrying_id, "retrying")
    for message_id, status in (sent_id, "sent"), (retrying_id, "retrying"):
        callback = build_sendgrid_callback(message_id, DELIVERED, BOUNCE, {"event": "open"}, url=other_url)
        await post_callback(other_tenant, callback)
        assert [outcome.status for outcome in tenant.list_outcomes(message_id)] == [status]
    assert await tenant.count_rows("deliveries") == 1
    assert not tenant.list_published_events(AddressReport)
    assert not [api for api in (tenant, other_tenant) if api.list_published_events(MessageEngaged)]


@pytest.mark.parametrize(("response", "key"), [(DISCONNECT, "clinic"), (ScriptedResponse(503), "main")])
async def test_receipt_cancels_retry_only_for_pinned_provider(tenant, vendors, response, key):
    urls = {
        "main": await save_provider(tenant, vendors, "main"),
        "clinic": await save_provider(tenant, vendors, "clinic", workspace="clinic"),
    }
    vendors.queue_responses(response)
    message_id = await tenant.send("email")
    await tenant.wait_for_status(message_id, "retrying")
    await post_callback(tenant, build_sendgrid_callback(message_id, DELIVERED, url=urls[key]))
    assert tenant.list_outcomes(message_id)[-1].status == "retrying"
    tenant.stack.advance_clock("1h")
    await tenant.wait_for_status(message_id, "sent", attempts=2)


async def test_row_from_0_1_0_accepts_receipts_only_from_matching_providers(tenant, vendors):
    main_url = await save_provider(tenant, vendors, "main")
    clinic_url = await save_provider(tenant, vendors, "clinic", workspace="clinic")
    for workspace, url in (None, main_url), ("clinic", clinic_url):
        message_id = await tenant.send("email", workspace=workspace)
        await tenant.wait_for_status(message_id, "sent")
        sql = "UPDATE pending_receipts SET provider = NULL WHERE id = $1"
        await tenant.stack.runtimes["sender"].db.execute(sql, message_id)
        if not workspace:
            await post_callback(tenant, build_sendgrid_callback(message_id, BOUNCE, url=clinic_url))
        await post_callback(tenant, build_sendgrid_callback(message_id, DELIVERED, url=url))
        assert [outcome.status for outcome in tenant.list_outcomes(message_id)] == ["sent", "delivered"]


async def create_workspaces(api, channel):
    await api.put("/v1/workspaces/clinic", {})
    await api.put("/v1/workspaces/ward", {"parent": "clinic"})
    await api.create_workflow("news", channel)
    await api.create_recipient()


async def test_workspace_provider_receipt_suppresses_only_in_workspace(api_on_each_bus, vendors):
    api = api_on_each_bus
    await create_workspaces(api, "email")
    await save_provider(api, vendors, "main")
    url = await save_provider(api, vendors, "clinic", workspace="clinic")
    await post_callback(api, build_sendgrid_callback(None, BOUNCE, url=url))
    [entry] = await wait_until(lambda: list_suppressions(api))
    assert await trigger_and_get_outcomes(api, "news") == [SENT]
    for workspace in "clinic", "ward":
        assert await trigger_and_get_outcomes(api, "news", workspace=workspace) == [("suppressed", "bounce")]
    assert entry["workspace"] == "clinic"


async def test_workspace_provider_invalid_address_suppresses_only_in_workspace(api, vendors):
    await create_workspaces(api, "sms")
    await save_provider(api, vendors, "main", "twilio")
    await save_provider(api, vendors, "clinic", "twilio", {"from": CLINIC_NUMBER}, workspace="clinic")
    vendors.queue_responses(build_twilio_error(21211))
    await trigger_and_get_outcomes(api, "news", workspace="clinic")
    await wait_until(lambda: list_suppressions(api))
    assert await trigger_and_get_outcomes(api, "news") == [SENT]
    assert await trigger_and_get_outcomes(api, "news", workspace="clinic") == [("suppressed", "bounce")]


async def test_workspace_provider_cannot_report_stop_or_start_for_other_number(api, vendors):
    await create_workspaces(api, "sms")
    main_url = await save_provider(api, vendors, "main", "twilio")
    url = await save_provider(api, vendors, "clinic", "twilio", {"from": CLINIC_NUMBER}, workspace="clinic")

    async def send_keyword(url, keyword, number=TWILIO_NUMBER):
        sid = f"SM{secrets.token_hex(16)}"
        await post_callback(
            api, build_twilio_callback(url, MessageSid=sid, From=PHONE, To=number, Body=keyword)
        )
        await wait_for_reports(api)

    await send_keyword(url, "STOP")
    assert await trigger_and_get_outcomes(api, "news") == [SENT]
    await send_keyword(main_url, "STOP")
    await send_keyword(url, "START")
    assert await trigger_and_get_outcomes(api, "news") == [("suppressed", "opt_out")]

    assert await trigger_and_get_outcomes(api, "news", workspace="clinic") == [SENT]
    await send_keyword(url, "STOP", CLINIC_NUMBER)
    assert await trigger_and_get_outcomes(api, "news", workspace="clinic") == [("suppressed", "opt_out")]
    assert [
        suppression["workspace"]
        for suppression in await list_suppressions(api)
        if suppression["sender"] == CLINIC_NUMBER
    ] == [None]
