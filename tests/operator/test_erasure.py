import asyncio

import pytest

from tests.ingestion.support import add_audience_members, build_recipient_ids
from tests.operator.stored_data import find_tables_containing, wait_for_tables
from tests.support.stack import wait_until
from tocsin_cli.server.runner import SERVICES
from tocsin_events import ids
from tocsin_events.base import Event
from tocsin_events.control import Erasure
from tocsin_runtime.background.cleaner import DELETE_BATCH_SIZE
from tocsin_runtime.bus import BusRecord
from tocsin_runtime.privacy.erasure import handle_erasures

RECIPIENT_PATH = "/v1/recipients/zq-quinn"
PHONE = "+442079460987"
MARKERS = "zq-", PHONE[1:]
"""Every stored value about the recipient contains one of these strings."""


@pytest.fixture(autouse=True)
async def recipient_cleanup(api):
    yield
    await api.request("DELETE", RECIPIENT_PATH)


async def trigger_and_wait_for_messages(api, workflow, count, status, **fields):
    trigger_id = await api.trigger(workflow, "zq-quinn", data={"text": "zq-secret"}, **fields)
    return await api.wait_for_messages(count, status, trigger_id=trigger_id)


async def list_message_ids(api, recipient):
    return [message["id"] for message in (await api.get("/v1/messages", recipient=recipient))["items"]]


async def populate_recipient_data(api, smtp_server, sink):
    """Store data about the recipient in every table that can contain personal data."""
    await api.create_recipient(
        "zq-quinn", name="zq-name", phone=PHONE, webhook=f"{sink.url}/zq-", attributes={"a": "zq-"}
    )
    await api.post(f"{RECIPIENT_PATH}/devices", {"token": "zq-token"})
    await api.put(f"{RECIPIENT_PATH}/mutes/zq-subject", None)
    await api.patch(f"{RECIPIENT_PATH}/preferences", {"marketing": {"email": True}})
    await api.patch(f"{RECIPIENT_PATH}/preferences", {"channels": {"sms": False}}, workspace="north")
    await api.post("/v1/audiences/all/members", {"recipients": ["zq-quinn"]})
    await api.post("/v1/endpoints/zq-quinn/rotate")
    sink.default_response = 503
    await api.put("/v1/status-webhooks/crm", {"url": sink.url, "events": ["read"]})

    await api.create_workflow("sent", "in_app", "email", "sms", "push", keep_content=True, stop_on_read=True)
    await api.put("/v1/categories/sent", {"cap": {"limit": 9, "window": "7d"}})
    item, *_ = await trigger_and_wait_for_messages(
        api, "sent", 4, "sent", idempotency_key="zq-key", cancellation_key="zq-key"
    )
    await api.post(f"/v1/inbox/zq-quinn/{item['id']}/read")
    await sink.wait_for_requests(1)

    await api.create_workflow("email-only", "email")
    smtp_server.queue_responses("RCPT", *["550 5.7.1 Not for zq-quinn@example.test"] * 3, "451 4.3.0 Later")
    [discarded] = await trigger_and_wait_for_messages(api, "email-only", 1, "failed")
    await api.post(f"/v1/failures/{discarded['id']}/discard")
    await trigger_and_wait_for_messages(api, "email-only", 1, "failed")
    await trigger_and_wait_for_messages(api, "email-only", 1, "failed")
    await trigger_and_wait_for_messages(api, "email-only", 1, "retrying")
    await api.create_workflow("broken", "email")
    await api.put("/v1/templates/broken", {"channels": {"email": {"subject": "{{ 1 // 0 }}", "text": "Hi"}}})
    await trigger_and_wait_for_messages(api, "broken", 1, "failed")

    await api.create_workflow("digest", "email", digest="weekly")
    await trigger_and_wait_for_messages(api, "digest", 1, "held")
    await api.create_workflow("paused", "sms")
    await api.put("/v1/pauses/stop", {"workflow": "paused"})
    await trigger_and_wait_for_messages(api, "paused", 1, "held")
    await api.create_workflow(
        "delay", {"throttle": {"window": "1d", "key": "data.text"}}, {"delay": "1h"}, "sms"
    )
    await api.create_workflow("batch", {"batch": {"window": "1h", "key": "data.text"}}, "sms")
    for workflow in "delay", "batch", "batch":
        await api.trigger(workflow, "zq-quinn", data={"text": "zq-secret"})

    unreadable = b'{"tenant": "%s", "who": "zq-quinn"}' % api.tenant.encode()
    await api.stack.host.bus.publish([BusRecord("tocsin.decisions.normal", api.tenant.encode(), unreadable)])
    await api.post("/v1/suppressions", {"channel": "sms", "address": PHONE, "reason": "opt_out"})
    await api.post("/v1/suppressions", {"channel": "email", "address": "zq-quinn@example.test"})

    expected_services = {*SERVICES} - {"admin"}
    dead_letter_tables = {"policy.dead_letters", "renderer.dead_letters", "sender.dead_letters"}
    await wait_for_tables(
        api.stack,
        MARKERS,
        lambda tables: (
            dead_letter_tables <= tables
            and expected_services <= {table.partition(".")[0] for table in tables}
        ),
    )

    async def has_all_runs():
        return len((await api.get("/v1/runs", recipient="zq-quinn"))["items"]) == 11

    async def has_all_audit_entries():
        resources = "recipients/zq-quinn", "endpoints/zq-quinn"
        return sum([len((await api.get("/v1/audit", resource=name))["items"]) for name in resources]) == 5

    await wait_until(has_all_runs)
    await wait_until(has_all_audit_entries)


async def test_erasure_removes_all_personal_data_even_after_redelivery(api, smtp_server, sink):
    await populate_recipient_data(api, smtp_server, sink)
    await api.create_recipient("ben")
    await api.trigger("delay", "ben", data={"text": "Ben's"})
    await api.delete(RECIPIENT_PATH)
    await wait_for_tables(api.stack, MARKERS, lambda tables: not tables)

    published_records = [
        record
        for record in api.stack.published[api.tenant]
        if Event.get_class_for_topic(record.topic) is not Erasure
    ]
    await api.stack.host.bus.publish(published_records)
    await wait_for_tables(api.stack, MARKERS, lambda tables: not tables)

    await api.delete("/v1/pauses/stop")
    api.stack.advance_clock("8d")
    await api.wait_for_messages(1, "sent")
    assert [item["recipient"] for item in await api.list_sandbox_items()] == ["ben"]
    assert len(smtp_server.received) == 1
    assert await api.get("/v1/failures/count") == {"count": 0}


async def test_suppression_persists_after_recipient_erasure(api):
    await api.create_workflow("note", "email")
    await api.create_recipient("zq-quinn")
    await api.post("/v1/suppressions", {"channel": "email", "address": "zq-quinn@example.test"})
    await api.delete(RECIPIENT_PATH)
    await api.create_recipient("other", email="ZQ-Quinn@example.test")
    await api.trigger("note", "other")
    await api.wait_for_messages(1, "suppressed")
    await api.delete("/v1/recipients/other")


async def test_concurrently_created_recipient_can_be_erased_and_recreated(api):
    await api.create_workflow("note", "email")
    quinn = {"id": "zq-quinn", "email": "zq-quinn@example.test"}
    await asyncio.gather(*(api.trigger("note", quinn) for _ in range(20)))
    await api.wait_for_messages(20, "sent")
    assert [recipient["id"] for recipient in (await api.get("/v1/recipients"))["items"]] == ["zq-quinn"]
    await api.delete(RECIPIENT_PATH)
    await api.post("/v1/recipients", {"recipients": [quinn]})
    await api.wait_for_messages(1, "sent", trigger_id=await api.trigger("note", "zq-quinn"))
    assert (await api.get(RECIPIENT_PATH))["email"] == quinn["email"]
    assert (await api.get("/v1/stats"))["counts"] == {"sent": 1}


async def test_export_contains_all_data_of_only_the_requested_recipient(api, smtp_server, sink):
    await populate_recipient_data(api, smtp_server, sink)
    await api.create_recipient("ben")
    await api.wait_for_messages(4, trigger_id=await api.trigger("sent", "ben"))
    response = await api.request("GET", "/v1/exports/zq-quinn")
    export = response.json()
    assert export.pop("recipient")["name"] == "zq-name"
    assert "sent" in [row["category"] for row in export.pop("resolved_preferences")["categories"]]
    assert {name: len(items) for name, items in export.items()} == {
        "preferences": 2,
        "consents": 1,
        "mutes": 1,
        "devices": 1,
        "suppressions": 2,
        "audiences": 1,
        "inbox": 1,
        "runs": 11,
        "audit": 5,
        "messages": len(await list_message_ids(api, "zq-quinn")),
    }
    assert export["messages"][-1]["content"]["text"] == "zq-secret"
    assert export["messages"][-1]["timeline"][-1]["event"] == "read"
    assert '"ben' not in response.text
    other_tenant_export = await (await api.stack.create_tenant()).get("/v1/exports/zq-quinn")
    assert not any(other_tenant_export.values())


async def test_tenant_deletion_retains_only_the_tenant_id(stack, api, smtp_server, sink):
    await stack.admin.put(f"/v1/tenants/{api.tenant}", {"name": "zq-tenant"})
    await populate_recipient_data(api, smtp_server, sink)
    await stack.admin.delete(f"/v1/tenants/{api.tenant}")
    await wait_for_tables(stack, MARKERS, lambda tables: not tables)
    tables = await find_tables_containing(stack, api.tenant)
    assert {table.partition(".")[2] for table in tables} <= {
        "audit_entries",  # The deletion is recorded in the log of the deployment.
        "tenants",
        "copies",
        "processed_events",
        "outbox",
    }


async def test_large_tenant_is_deleted_in_batches(stack, api):
    ingestion = stack.runtimes["ingestion"]
    await add_audience_members(api, "all", build_recipient_ids(2 * DELETE_BATCH_SIZE + 1))
    members = "FROM members WHERE tenant = $1"

    async with ingestion.transaction(exclusive=True) as tx:
        await handle_erasures(tx, [Erasure(tenant=api.tenant, erased_at=ids.get_current_timestamp())])
        assert await tx.fetchval(f"SELECT count(*) {members}", api.tenant) == DELETE_BATCH_SIZE + 1

    await wait_until(lambda: ingestion.db.fetchval(f"SELECT count(*) = 0 {members}", api.tenant))
