"""Delays, conditions on earlier steps, reads and cancels."""

import pytest

from tests.scheduler.support import (
    QUIET_HOURS,
    count_rows,
    is_shortly_after,
    summarize_outcomes,
    wait_for_contents,
    wait_for_release_time,
    wait_for_rows,
    wait_for_runs,
)
from tests.support.sinks import HttpSink
from tests.support.stack import wait_until
from tocsin_runtime.telemetry.metrics import OUTCOMES


@pytest.fixture(autouse=True)
async def prepare_tenant(api):
    api.stack.set_clock("2026-10-28T12:00:00Z")
    await api.create_recipient()


async def test_delay_reports_release_at_and_then_sends(api):
    await api.create_workflow("w", {"delay": "10m"}, "email", "sms")
    await api.trigger("w")
    held = await api.wait_for_messages(2, "held")
    assert [m["reason"] for m in held] == ["delay", "delay"]
    assert is_shortly_after(held[0]["release_at"], "2026-10-28T12:10:00Z")
    [run] = await wait_for_runs(api, 1, reason="delay")
    assert (run["step"], run["release_at"]) == ("email", held[0]["release_at"])
    api.stack.advance_clock("10m")
    await api.wait_for_messages(2, "sent")
    await wait_for_runs(api, 1, "completed")
    assert await count_rows(api, "runs") == 0


async def test_delay_counts_from_send_at(api):
    await api.create_workflow("w", {"delay": "1h"}, "sms")
    await api.trigger("w", send_at="2026-10-29T08:00:00Z")
    await wait_for_runs(api, 1, reason="delay")
    api.stack.set_clock("2026-10-29T08:30:00Z")
    [held] = await api.wait_for_messages(1, "held")
    assert held["release_at"] == "2026-10-29T09:00:00Z"


async def test_delay_counts_from_attempt_after_quiet_hours(api):
    await api.patch("/v1/recipients/ana/preferences", QUIET_HOURS)
    await api.create_workflow("w", "in_app", "email", {"delay": "30m"}, "sms")
    api.stack.set_clock("2026-10-28T23:00:00Z")
    await api.trigger("w")
    await api.wait_for_messages(1, "sent", channel="in_app")
    await wait_for_release_time(api, "2026-10-29T07:00:00Z", channel="email")
    api.stack.set_clock("2026-10-29T07:00:00Z")
    await wait_for_release_time(api, "2026-10-29T07:30:00Z", channel="sms")


async def test_retries_do_not_postpone_delay(api):
    async with HttpSink() as sink:
        sink.default_response = 503
        await api.create_recipient(webhook=sink.url)
        await api.create_workflow("w", "webhook", {"delay": "10s"}, "sms")
        await api.trigger("w")
        await api.wait_for_messages(1, "retrying")
        api.stack.advance_clock("10s")
        await api.wait_for_messages(1, "sent", channel="sms")
        assert len(sink.received) == 1


async def test_delay_counts_from_skip_and_from_entry_into_digest(api):
    await api.create_workflow("w", "email", "slack", {"delay": "5m"}, "sms", digest="daily")
    await api.trigger("w")
    await wait_for_release_time(api, "2026-10-28T12:05:00Z", channel="sms")


@pytest.mark.parametrize(("response", "sms"), [(204, "skipped"), (410, "sent")])
@pytest.mark.parametrize("name", ["steps.hook", "steps['the-hook']"])
async def test_status_condition_waits_without_blocking_adjacent_steps(api, response, sms, name):
    async with HttpSink() as sink:
        sink.queue_responses(503, response)
        await api.create_recipient(webhook=sink.url)
        hook = {"ref": "hook" if "." in name else "the-hook", "channel": "webhook"}
        await api.create_workflow("w", hook, {"channel": "sms", "if": f"{name}.status != 'sent'"}, "in_app")
        await api.trigger("w")
        await api.wait_for_messages(1, "retrying")
        await api.wait_for_messages(1, "sent", channel="in_app")
        assert (await wait_for_runs(api, 1, reason="earlier_step"))[0]["step"] == "sms"
        api.stack.advance_clock("2m")
        await api.wait_for_messages(1, sms, channel="sms")


async def read_inbox_item(api, recipient):
    [item] = (await api.get(f"/v1/inbox/{recipient}"))["items"]
    await api.post(f"/v1/inbox/{recipient}/{item['id']}/read")


async def test_condition_uses_read_state(api):
    await api.create_recipient("ben")
    unread = {"channel": "email", "if": "not steps.in_app.read"}
    await api.create_workflow("w", "in_app", {"delay": "10m"}, unread)
    await api.trigger("w", ["ana", "ben"])
    await api.wait_for_messages(2, "held")
    await read_inbox_item(api, "ana")
    await wait_for_stored_read(api)
    api.stack.advance_clock("10m")
    await api.wait_for_messages(1, "skipped", recipient="ana")
    await api.wait_for_messages(2, "sent", recipient="ben")


async def wait_for_stored_read(api):
    sql = "SELECT true FROM runs WHERE tenant = $1 AND position('\"read\":true' IN state) > 0"
    await wait_until(lambda: api.stack.runtimes["scheduler"].db.fetchval(sql, api.tenant))


async def test_read_cancels_remaining_steps_immediately(api):
    await api.create_workflow(
        "w", "in_app", {"delay": "10m"}, "email", {"delay": "1h"}, "sms", stop_on_read=True
    )
    await api.trigger("w")
    await api.wait_for_messages(1, "held")
    await read_inbox_item(api, "ana")
    assert summarize_outcomes(await api.wait_for_messages(2, "cancelled")) == [
        ("email", "cancelled", "read"),
        ("sms", "cancelled", "read"),
    ]


async def test_read_reported_by_producer_cancels_remaining_steps(api):
    await api.create_workflow("w", {"delay": "10m"}, "email", stop_on_read=True)
    await api.post("/v1/cancel", {"trigger_id": await api.trigger("w"), "reason": "read"})
    assert summarize_outcomes(await api.wait_for_messages(1)) == [("email", "cancelled", "read")]


async def test_step_with_false_condition_is_skipped(api):
    await api.create_workflow("w", {"delay": "1d", "if": "data.later and recipient.id == 'ana'"}, "sms")
    now, later = await api.trigger("w"), await api.trigger("w", data={"later": True})
    await api.wait_for_messages(1, "sent", trigger_id=now)
    await api.wait_for_messages(1, "held", trigger_id=later)


async def test_delay_until_applies_offset_and_if_past(api):
    await api.create_workflow(
        "w", {"delay_until": {"at": "data.at", "offset": "-24h", "if_past": "stop"}}, "sms"
    )
    await api.create_workflow("anyway", {"delay_until": {"at": "data.at"}}, "sms")
    await api.trigger("w", data={"at": "2026-11-02T10:00:00+01:00"})
    await wait_for_release_time(api, "2026-11-01T09:00:00Z")
    await api.trigger("w", data={"at": "2026-10-29T10:00:00Z"})
    assert summarize_outcomes(await api.wait_for_messages(1, "skipped")) == [("sms", "skipped", "past")]
    await api.trigger("anyway", data={"at": "2020-01-01T00:00:00Z"})
    await api.wait_for_messages(1, "sent")


@pytest.mark.parametrize(
    ("at", "cause"),
    [(None, "RFC 3339"), (17, "RFC 3339"), ("2026-11-02T10:00", "offset"), ("2030-01-01T00:00Z", "366 days")],
)
async def test_delay_until_with_invalid_timestamp_fails_with_cause(api, at, cause):
    await api.create_workflow("w", {"delay_until": {"at": "data.at"}}, "sms", "email")
    await api.trigger("w", data={"at": at})
    failed, skipped = await api.wait_for_messages(2)
    assert (failed["status"], skipped["status"], skipped["reason"]) == ("failed", "skipped", "run_failed")
    assert cause in failed["reason"]
    await api.post(f"/v1/failures/{failed['id']}/discard")
    await wait_for_rows(api, "runs", 0)


async def test_failed_run_increments_outcome_metric(api):
    metrics = api.stack.runtimes["scheduler"].metrics
    labels = ("sms", "normal", "failed", "no_attempt")
    before = metrics.get_count(OUTCOMES, *labels)
    await api.create_workflow("w", {"delay_until": {"at": "data.absent"}}, "sms")
    await api.trigger("w")
    await api.wait_for_messages(1, "failed")
    await wait_until(lambda: metrics.get_count(OUTCOMES, *labels) > before)


async def test_run_expires_during_delay(api):
    await api.create_workflow("w", {"delay": "2h"}, "email", {"delay": "1h"}, "sms", expires_after="1h")
    await api.trigger("w")
    await api.wait_for_messages(1, "held")
    api.stack.advance_clock("61m")
    await api.wait_for_messages(2, "expired")
    await wait_for_runs(api, 1, "expired")


async def test_run_uses_its_original_workflow_version(api):
    await api.create_workflow("w", {"delay": "1h"}, "sms")
    await api.trigger("w")
    await api.wait_for_messages(1, "held")
    await api.put("/v1/workflows/w", {"steps": [{"channel": "email"}]})
    api.stack.advance_clock("1h")
    assert summarize_outcomes(await api.wait_for_messages(1)) == [("sms", "sent", None)]


async def test_cancel_applies_only_to_given_key_and_recipients(api):
    await api.create_recipient("ben")
    await api.create_workflow("w", {"delay": "1h"}, "sms")
    await api.trigger("w", ["ana", "ben"], cancellation_key="k")
    await api.trigger("w", cancellation_key="other")
    await api.wait_for_messages(3, "held")
    await api.post("/v1/cancel", {"workflow": "w", "cancellation_key": "k", "to": ["ana"]})
    await api.wait_for_messages(1, "cancelled", recipient="ana")
    api.stack.advance_clock("1h")
    assert sorted(m["recipient"] for m in await api.wait_for_messages(2, "sent")) == ["ana", "ben"]


async def test_cancel_stops_retrying_message(api):
    async with HttpSink() as sink:
        sink.default_response = 503
        await api.create_recipient(webhook=sink.url)
        await api.create_workflow("w", "webhook")
        trigger_id = await api.trigger("w")
        await api.wait_for_messages(1, "retrying")
        await api.post("/v1/cancel", {"trigger_id": trigger_id})
        await api.wait_for_messages(1, "cancelled")


async def test_replace_reschedules_run(api):
    await api.create_workflow("w", "sms")
    for text, at in ("first", "2026-10-29T08:00:00Z"), ("second", "2026-10-30T08:00:00Z"):
        await api.trigger("w", data={"text": text}, cancellation_key="k", replace=True, send_at=at)
    assert summarize_outcomes(await api.wait_for_messages(1)) == [("sms", "cancelled", "replaced")]
    api.stack.advance_clock("2d")
    assert [content["text"] for content in await wait_for_contents(api, 1)] == ["second"]


async def test_cancel_immediately_after_trigger_sends_nothing(api_on_each_bus):
    api = api_on_each_bus
    await api.create_recipient()
    await api.create_workflow("w", {"delay": "1h"}, "sms")
    for number in range(50):
        await api.trigger("w", cancellation_key=number)
        await api.post("/v1/cancel", {"workflow": "w", "cancellation_key": number})
    await api.wait_for_messages(50, "cancelled")
    assert await count_rows(api, "runs") == 0
    assert await api.list_sandbox_items() == []


async def test_erasure_deletes_scheduler_rows(api):
    await api.patch("/v1/recipients/ana/preferences", {"digest": "daily"})
    await api.create_workflow(
        "w", "email", {"throttle": {"window": "1h"}}, {"batch": {"window": "1h"}}, "sms"
    )
    await api.trigger("w")
    for table in "holds", "runs", "throttles", "batches":
        await wait_for_rows(api, table, 1)
    await api.delete("/v1/recipients/ana")
    for table in "holds", "runs", "throttles", "batches":
        await wait_for_rows(api, table, 0)
