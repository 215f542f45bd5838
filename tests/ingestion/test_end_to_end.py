"""Ingestion's guarantees, verified in the ledger with all services running."""

import asyncio
from datetime import UTC, datetime

from tests.ingestion.support import add_audience_members, build_recipient_ids, wait_for_fan_outs
from tests.support.sinks import HttpSink
from tests.support.stack import TenantApi, run_stack, wait_until
from tocsin_events.runs import ScheduleRunRequest

SALE = "/v1/campaigns/sale"


async def create_audience(api, count, **fields):
    recipients = [{"id": id, "email": f"{id}@example.test", **fields} for id in build_recipient_ids(count)]
    await api.post("/v1/recipients", {"recipients": recipients})
    await add_audience_members(api, "all", build_recipient_ids(count))


async def start_campaign(api, **fields):
    await api.put(SALE, {"workflow": "sale", "audience": "all", **fields})
    return (await api.post(f"{SALE}/start"))["trigger_id"]


async def wait_for_recipient_counts(api, trigger_id, **expected_counts):
    async def has_expected_counts():
        counts = (await api.get("/v1/stats", trigger_id=trigger_id))["people"]
        return {status: count for status, count in counts.items() if count} == expected_counts

    await wait_until(has_expected_counts)


async def test_concurrent_triggers_with_one_key_send_one_message_per_channel(api):
    await api.create_workflow("note", "email", "in_app")
    await api.create_recipient()
    await asyncio.gather(*(api.trigger("note", idempotency_key="k") for _ in range(20)))
    assert [message["channel"] for message in await api.wait_for_messages(2, "sent")] == ["email", "in_app"]


async def test_cancelled_and_replaced_triggers_are_not_sent(api, stack):
    await api.create_workflow("remind", {"delay": "1h"}, "sms")
    await api.create_recipient()
    await api.trigger("remind", cancellation_key="a", data={"text": "cancelled"})
    await api.post("/v1/cancel", {"workflow": "remind", "cancellation_key": "a"})
    for text in ("replaced", "last"):
        await api.trigger("remind", cancellation_key="a", replace=True, data={"text": text})
    await api.wait_for_messages(2, "cancelled")
    stack.advance_clock("61m")
    await api.wait_for_messages(1, "sent")
    assert [item["content"]["text"] for item in await api.list_sandbox_items()] == ["last"]


async def test_cancel_during_fan_out_cancels_all_delayed_runs(api, stack):
    await api.create_workflow("sale", {"delay": "1h"}, "in_app")
    await create_audience(api, 200)
    await add_audience_members(api, "all", build_recipient_ids(20_000))
    trigger_id = await api.trigger("sale", {"audience": "all"})
    await api.wait_for_events(ScheduleRunRequest, 200)
    await api.post("/v1/cancel", {"trigger_id": trigger_id})
    stack.advance_clock("2h")

    await wait_for_fan_outs(api)
    started = len(api.list_published_events(ScheduleRunRequest))
    assert started < 20_000
    await wait_for_recipient_counts(api, trigger_id, cancelled=started)


async def test_campaign_requires_consent_if_campaign_or_workflow_is_marketing(api):
    await create_audience(api, 3)
    await api.patch("/v1/recipients/p00000/preferences", {"marketing": {"email": True}})
    for is_workflow_marketing, fields, expected_counts in [
        (False, {}, {"sent": 1, "skipped": 2}),
        (True, {"marketing": False}, {"sent": 1, "skipped": 2}),
        (False, {"marketing": False}, {"sent": 3}),
    ]:
        await api.create_workflow("sale", "email", marketing=is_workflow_marketing)
        await wait_for_recipient_counts(api, await start_campaign(api, **fields), **expected_counts)
        await api.delete(SALE)


async def test_local_time_uses_recipient_time_zone(api, stack):
    stack.set_clock("2030-06-03T00:00:00Z")
    await api.create_workflow("sale", "email")
    await create_audience(api, 2, time_zone="America/New_York")
    await api.patch("/v1/recipients/p00001", {"time_zone": "Asia/Kolkata"})
    await start_campaign(api, local_time="09:00", marketing=False)

    held = {
        m["recipient"]: datetime.fromisoformat(m["release_at"])
        for m in await api.wait_for_messages(2, "held")
    }
    assert held == {
        "p00000": datetime(2030, 6, 3, 13, tzinfo=UTC),
        "p00001": datetime(2030, 6, 3, 3, 30, tzinfo=UTC),
    }
    stack.set_clock("2030-06-03T03:30:00Z")
    assert (await api.wait_for_messages(1, "sent"))[0]["recipient"] == "p00001"
    await api.post(f"{SALE}/cancel")
    assert (await api.wait_for_messages(1, "cancelled"))[0]["recipient"] == "p00000"


async def test_campaign_sends_once_despite_provider_errors_pause_and_restart(postgres):
    async with HttpSink() as sink:
        sink.queue_responses(*[204] * 10)
        sink.default_response = 503
        async with run_stack(postgres) as first:
            api = await first.create_tenant()
            await api.create_workflow("sale", "webhook", "in_app")
            await create_audience(api, 30, webhook=sink.url)
            trigger_id = await start_campaign(api, marketing=False, rate="30/s")
            await sink.wait_for_requests(11)
            await api.post(f"{SALE}/pause")
        request_count_before_restart, sink.default_response = len(sink.received), 204

        async with run_stack(None, database_url=first.settings.database_url) as second:
            api = TenantApi(second, api.tenant, api.key)
            assert (await api.get(SALE))["status"] == "paused"
            await api.post(f"{SALE}/resume")
            await api.wait_for_messages(30, "sent", channel="in_app")
            second.advance_clock("10m")
            await api.wait_for_messages(60, "sent")
            await wait_for_recipient_counts(api, trigger_id, sent=30)
    delivered_ids = [
        request.headers["webhook-id"]
        for request in sink.received[:10] + sink.received[request_count_before_restart:]
    ]
    assert len(delivered_ids) == len(set(delivered_ids)) == 30
