"""The wait_for step, through the API."""

import asyncio
import json
import math
import time

import pytest

from tests.ingestion.sources.support import HandlerSource
from tests.scheduler.support import (
    count_rows,
    publish_event,
    summarize_timeline,
    wait_for_contents,
    wait_for_rows,
    wait_for_runs,
)
from tests.support.stack import run_stack, wait_until
from tocsin_cli.server.runner import SERVICES
from tocsin_events.waits import AwaitedEventsInUse, EventAccepted, EventLookup, EventLookupResult
from tocsin_ingestion.sources.source_record import SourceRecord
from tocsin_ingestion.waits import retention
from tocsin_scheduler.steps.wait_for import WaitUsageReporter

WAIT = {"event": "paid", "key": "data.invoice", "event_key": "data.id", "timeout": "3d"}
RECEIVED = 'steps.payment.status == "received"'
BRANCH = {
    "branch": [
        {"if": RECEIVED, "steps": [{"ref": "thanks", "channel": "email"}]},
        {"steps": [{"ref": "reminder", "channel": "email"}]},
    ]
}


async def create_workflow(api, *first_steps, fields=None, **options):
    await api.create_recipient()
    text = "{{ steps.payment.status }} {{ steps.payment.data.amount | default('') }}"
    await api.put("/v1/templates/w", {"channels": {"email": {"subject": "Invoice", "text": text}}})
    steps = [*first_steps, {"ref": "payment", "wait_for": WAIT | options}, BRANCH]
    return await api.put("/v1/workflows/w", {"steps": steps, **(fields or {})})


async def start_waiting(api, invoice=7, count=1, **fields):
    trigger_id = await api.trigger("w", data={"invoice": invoice}, **fields)
    await wait_for_runs(api, count, reason="wait_for", trigger_id=trigger_id)
    return trigger_id


async def post_payment(api, invoice, **fields):
    await publish_event(api, "paid", id=invoice, **fields)


async def get_sent_step(api, **filters):
    [message] = await api.wait_for_messages(1, "sent", **filters)
    return message["step"]


async def count_events(api, where="TRUE", table="awaited_events"):
    sql = f"SELECT count(*) FROM {table} WHERE tenant = $1 AND {where}"
    return await api.stack.runtimes["ingestion"].db.fetchval(sql, api.tenant)


async def test_event_completes_only_the_runs_with_its_key_and_tenant(api_on_each_bus):
    api = api_on_each_bus
    other_tenant = await api.stack.create_tenant()
    await asyncio.gather(create_workflow(api), create_workflow(other_tenant))
    paid, unpaid, _ = await asyncio.gather(
        start_waiting(api, 7), start_waiting(api, 8), start_waiting(other_tenant, 7)
    )
    [run] = await wait_for_runs(api, 1, trigger_id=paid)
    assert (run["step"], run["detail"], run["messages"]) == ("payment", "paid", [])

    await post_payment(api, "7", amount=12)

    assert await get_sent_step(api, trigger_id=paid) == "thanks"
    assert [content["text"] for content in await wait_for_contents(api, 1)] == ["received 12"]
    api.stack.advance_clock("3d")
    assert await get_sent_step(api, trigger_id=unpaid) == "reminder"
    assert await get_sent_step(other_tenant) == "reminder"
    timelines = {
        run["trigger_id"]: summarize_timeline(run) for run in await wait_for_runs(api, 2, "completed")
    }
    assert timelines == {
        paid: [("received", "paid"), ("branch", RECEIVED)],
        unpaid: [("timed_out", "paid"), ("branch", "otherwise")],
    }


async def test_first_event_before_the_step_is_received(api):
    await create_workflow(api, {"delay": "30d"})
    await api.trigger("w", data={"invoice": 7})
    await wait_for_runs(api, 1, reason="delay")
    events = [
        {
            "specversion": "1.0",
            "source": "a",
            "id": str(amount),
            "type": "paid",
            "data": {"id": 7, "amount": amount},
        }
        for amount in (3, 2, 1)
    ]
    await api.post("/v1/events", events)
    await api.wait_for_events(EventAccepted, 3)
    api.stack.advance_clock("30d")
    assert [content["text"] for content in await wait_for_contents(api, 1)] == ["received 3"]


@pytest.mark.parametrize(
    ("lookback", "expected_step"), [("0s", "reminder"), ("20m", "reminder"), ("1h", "thanks")]
)
async def test_event_before_the_trigger_counts_within_lookback(api, lookback, expected_step):
    await create_workflow(api, lookback=lookback)
    await post_payment(api, 7)
    api.stack.advance_clock("30m")
    await api.trigger("w", data={"invoice": 7})
    await api.wait_for_events(EventLookup)
    api.stack.advance_clock("3d")
    assert await get_sent_step(api) == expected_step


async def test_redelivered_events_have_no_second_effect(api):
    await create_workflow(api)
    await start_waiting(api)
    for _ in range(2):
        await post_payment(api, 7, event_id="same")
    assert await get_sent_step(api) == "thanks"
    [notification] = api.list_published_events(EventAccepted)
    [lookup] = api.list_published_events(EventLookup)
    await api.stack.emit(notification, lookup.replace(is_final=True))
    await api.wait_for_events(EventLookupResult)
    [run] = await wait_for_runs(api, 1, "completed")
    assert (len(run["messages"]), len(summarize_timeline(run)), await count_rows(api, "runs")) == (1, 2, 0)


async def test_event_accepted_during_scheduler_outage_precedes_the_timeout(postgres):
    async with run_stack(postgres) as stack:
        api = await stack.create_tenant()
        await create_workflow(api)
        in_time, late = await start_waiting(api, 7), await start_waiting(api, 8)
    database_url = stack.settings.database_url
    # Without a subscriber, the in-process bus drops the notifications, so only the final lookups remain.
    async with run_stack(postgres, names=["ingestion"], database_url=database_url) as api.stack:
        await post_payment(api, 7)
        api.stack.advance_clock("4d")
        await post_payment(api, 8)
    async with run_stack(postgres, names=SERVICES, database_url=database_url) as api.stack:
        api.stack.advance_clock("4d")
        assert await get_sent_step(api, trigger_id=in_time) == "thanks"
        assert await get_sent_step(api, trigger_id=late) == "reminder"


async def test_event_counts_while_the_trigger_is_in_the_backlog(api):
    # The other members keep the audience too large to expand at acceptance.
    others = [f"p{number}" for number in range(60)]
    await create_workflow(api)
    await api.post("/v1/audiences/customers/members", {"recipients": ["ana", *others]})
    db = api.stack.runtimes["ingestion"].db
    fill_window = """INSERT INTO credits (id, tenant, lane, weight, is_returned, expires_at)
                     VALUES ($1, $1, 'normal', 10000, FALSE, now() + interval '1 minute')"""
    await db.execute(fill_window, api.tenant)
    await api.trigger("w", {"audience": "customers"}, data={"invoice": 7}, exclude=others)
    await post_payment(api, 7)
    assert await count_rows(api, "runs") == 0
    await db.execute("DELETE FROM credits WHERE id = $1", api.tenant)
    assert await get_sent_step(api) == "thanks"


async def test_event_counts_while_the_trigger_is_in_a_source_topic(api):
    await create_workflow(api, fields={"events": [{"type": "issued", "to": "'ana'"}]})
    source = HandlerSource(api)
    published_at = int(time.time() * 1000) - 60_000
    await source.write({"specversion": "1.0", "source": "a", "id": "1", "type": "paid", "data": {"id": 7}})
    event = {"specversion": "1.0", "source": "a", "id": "2", "type": "issued", "data": {"invoice": 7}}
    await source.handle_record(
        SourceRecord(
            tenant=api.tenant,
            source_key=source.row.name,
            generation=source.row.generation,
            topic=source.row.topic,
            partition=1,
            offset=0,
            timestamp=published_at,
            key_bytes=None,
            value_bytes=json.dumps(event).encode(),
            headers={},
        )
    )
    assert await get_sent_step(api) == "thanks"


async def test_run_receives_neither_its_own_trigger_nor_one_event_twice(api):
    first = {"ref": "first", "wait_for": WAIT | {"key": "data.id", "lookback": "1h"}}
    rule = {"type": "paid", "to": "'ana'", "if": "data.is_first"}
    await create_workflow(api, first, fields={"events": [rule]}, key="data.id", lookback="1h")
    await post_payment(api, 7, is_first=True)
    await wait_for_runs(api, 1, reason="wait_for")
    await post_payment(api, 7)
    await api.wait_for_events(EventLookup, 2)
    api.stack.advance_clock("3d")
    [run] = await wait_for_runs(api, 1, "completed")
    assert [reason for reason, _ in summarize_timeline(run)] == ["received", "timed_out", "branch"]


@pytest.mark.parametrize("is_deleted", [False, True])
async def test_run_keeps_its_workflow_version(api, is_deleted):
    await create_workflow(api)
    await start_waiting(api)
    await create_workflow(api, event="settled", event_key="data.number")
    if is_deleted:
        await api.delete("/v1/workflows/w")
    await publish_event(api, "paid")  # An old version rejects no event.
    await post_payment(api, 7)
    assert await get_sent_step(api) == "thanks"


async def test_one_event_completes_more_runs_than_one_page(api):
    await api.put("/v1/workflows/w", {"steps": [{"wait_for": WAIT}, {"channel": "console", "if": "false"}]})
    await api.trigger("w", [{"id": f"u{number}"} for number in range(520)], data={"invoice": 7})
    await wait_for_rows(api, "runs", 520)
    await api.wait_for_events(EventLookup, 520)
    await post_payment(api, 7)
    await wait_for_rows(api, "runs", 0)
    await api.wait_for_messages(520, "skipped")


async def test_cancel_stops_a_waiting_run(api):
    await create_workflow(api)
    await api.post("/v1/cancel", {"trigger_id": await start_waiting(api)})
    await wait_for_runs(api, 1, "cancelled")
    await post_payment(api, 7)
    await api.wait_for_messages(2, "cancelled")
    assert await count_rows(api, "runs") == 0


async def test_erasure_deletes_the_run_and_clears_events_that_name_the_recipient(api):
    await create_workflow(api)
    await start_waiting(api)
    await post_payment(api, 8, customer={"id": "ana", "card": "4242"})
    await post_payment(api, 9, customer={"id": "ben", "card": "4242"})
    await api.delete("/v1/recipients/ana")
    await wait_for_rows(api, "runs", 0)

    async def has_one_event_with_data():
        return await count_events(api, "position('4242' IN data) > 0") == 1

    await wait_until(has_one_event_with_data)
    assert await count_events(api, "position('ana' IN data) > 0") == 0


async def test_events_and_old_subscriptions_are_retained_only_while_a_run_can_match(api, monkeypatch):
    ingestion = api.stack.runtimes["ingestion"]

    async def clean_up_after(days):
        """Move the tenant's retention times back by `days`, and return its event and subscription counts."""
        async with ingestion.transaction() as tx:
            for table, column in (
                ("awaited_events", "created_at"),
                *(("wait_subscriptions", name) for name in ("expires_at", "oldest_run_at", "reported_at")),
            ):
                sql = f"UPDATE {table} SET {column} = {column} - make_interval(days => $2) WHERE tenant = $1"
                await tx.execute(sql, api.tenant, days)
            while await retention.delete_expired_events(tx):
                pass
        return await count_events(api), await count_events(api, table="wait_subscriptions")

    # The redelivery horizon is 5 days.
    monkeypatch.setattr(retention, "STARTUP_DELAY_SECONDS", 0)
    await create_workflow(api, {"delay": "300d"})
    await post_payment(api, 1)
    assert await clean_up_after(4) == (1, 1)
    assert await clean_up_after(2) == (0, 1)

    await api.trigger("w", data={"invoice": 7})
    await wait_for_rows(api, "runs", 1)
    await post_payment(api, 7)
    await api.delete("/v1/workflows/w")
    await api.stack.runtimes["scheduler"].get_component(WaitUsageReporter).run_once()
    await wait_until(lambda: count_events(api, "reported_at IS NOT NULL", "wait_subscriptions"))
    assert [report.version for report in api.list_published_events(AwaitedEventsInUse)] == [1]
    assert await clean_up_after(4) == (1, 1)
    # A later report has the same oldest run.
    sql = "UPDATE wait_subscriptions SET reported_at = now(), expires_at = now() + '5d' WHERE tenant = $1"
    await ingestion.db.execute(sql, api.tenant)
    assert await clean_up_after(4) == (1, 1)
    # A process that has just started ignores stale reports, because the scheduler may not have run yet.
    monkeypatch.setattr(retention, "STARTUP_DELAY_SECONDS", math.inf)
    assert await clean_up_after(2) == (1, 1)
    monkeypatch.setattr(retention, "STARTUP_DELAY_SECONDS", 0)
    assert await clean_up_after(0) == (0, 0)


async def test_event_type_that_no_workflow_awaits_is_not_stored(api):
    await api.create_workflow("w", "email", events=[{"type": "paid", "to": "'ana'"}])
    await api.create_recipient()
    await post_payment(api, 7)
    await api.wait_for_messages(1, "sent")
    assert (await count_events(api), api.list_published_events(EventAccepted)) == (0, [])


async def test_missing_keys_are_reported(api):
    await create_workflow(api)
    problem = await publish_event(api, "paid", status=400, number=7)
    assert "workflows.w.steps.0.wait_for: `data.id` must be a non-empty string" in problem["detail"]
    await api.trigger("w")
    [message] = await api.wait_for_messages(1, "failed")
    assert message["reason"].startswith("step payment: `data.invoice` must be a non-empty string")
