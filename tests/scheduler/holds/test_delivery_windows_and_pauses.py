"""Quiet hours, send windows and pauses."""

import pytest

from tests.scheduler.support import (
    QUIET_HOURS,
    count_rows,
    summarize_outcomes,
    wait_for_release_time,
    wait_for_rows,
)
from tests.support.sinks import HttpSink

PREFERENCES = "/v1/recipients/ana/preferences"
OFFICE = {"days": ["mon", "tue", "wed", "thu", "fri"], "start": "09:00", "end": "17:00"}


@pytest.fixture
async def quiet_hours(api):
    api.stack.set_clock("2026-10-28T23:00:00Z")
    await api.create_recipient()
    await api.patch(PREFERENCES, QUIET_HOURS)


async def test_quiet_hours_hold_only_interrupting_channels(api, quiet_hours):
    await api.create_workflow("w", "in_app", "console", "sms")
    await api.trigger("w")
    await api.wait_for_messages(2, "sent")
    [held] = await api.wait_for_messages(1, "held")
    assert (held["step"], held["reason"], held["release_at"]) == (
        "sms",
        "quiet_hours",
        "2026-10-29T07:00:00Z",
    )
    api.stack.set_clock("2026-10-29T07:00:00Z")
    await api.wait_for_messages(3, "sent")
    assert await count_rows(api, "holds") == 0


async def test_tenant_can_configure_interrupting_channels(api, quiet_hours):
    await api.create_workflow("w", "sms")
    await api.trigger("w")
    await api.wait_for_messages(1, "held")
    await api.patch("/v1/settings", {"interrupting_channels": ["push"]})
    await api.wait_for_messages(1, "sent")


async def test_quiet_hours_follow_dst(api):
    api.stack.set_clock("2026-07-01T12:00:00Z")
    await api.create_recipient(time_zone="Europe/London")
    await api.patch(PREFERENCES, QUIET_HOURS)
    await api.create_workflow("w", "sms")
    api.stack.set_clock("2026-10-26T06:30:00Z")
    await api.trigger("w")
    assert (await api.wait_for_messages(1, "held"))[0]["release_at"] == "2026-10-26T07:00:00Z"


async def test_released_message_is_reevaluated(api, quiet_hours):
    await api.create_workflow("w", "sms")
    await api.trigger("w")
    await api.wait_for_messages(1, "held")
    await api.patch(PREFERENCES, {"channels": {"sms": False}})
    api.stack.advance_clock("8h")
    assert summarize_outcomes(await api.wait_for_messages(1)) == [("sms", "skipped", "preference")]


async def test_policy_change_moves_release_time_earlier_or_later(api, quiet_hours):
    await api.create_workflow("w", "sms")
    await api.trigger("w")
    await wait_for_release_time(api, "2026-10-29T07:00:00Z")
    await api.patch(PREFERENCES, {"quiet_hours": {"end": "09:00"}})
    await wait_for_release_time(api, "2026-10-29T09:00:00Z")
    await api.patch("/v1/recipients/ana", {"time_zone": "Asia/Kolkata"})
    await wait_for_release_time(api, "2026-10-29T03:30:00Z")
    await api.patch(PREFERENCES, {"quiet_hours": {"start": "09:00"}})
    await api.wait_for_messages(1, "sent")


async def test_workspace_change_affects_only_its_messages(api):
    api.stack.set_clock("2026-10-28T23:00:00Z")
    await api.patch("/v1/preferences", QUIET_HOURS)
    await api.create_workflow("w", "sms")
    for recipient, workspace in ("ana", "east"), ("ben", "west"):
        await api.put(f"/v1/workspaces/{workspace}", {})
        await api.create_recipient(recipient, workspace=workspace)
    await api.trigger("w", ["ana", "ben"])
    await api.wait_for_messages(2, "held")
    await api.put("/v1/workspaces/west", {"time_zone": "America/Los_Angeles"})
    await api.wait_for_messages(1, "sent", recipient="ben")
    await api.wait_for_messages(1, "held", recipient="ana")


async def test_held_message_expires_and_can_be_cancelled(api, quiet_hours):
    await api.create_workflow("w", "sms", expires_after="1h")
    await api.trigger("w")
    await api.post("/v1/cancel", {"trigger_id": await api.trigger("w")})
    await api.wait_for_messages(1, "cancelled")
    api.stack.advance_clock("61m")
    await api.wait_for_messages(1, "expired")


async def test_urgent_skips_quiet_hours_and_digests_but_not_send_window(api, quiet_hours):
    await api.patch(PREFERENCES, {"digest": "daily"})
    await api.create_workflow("now", "email", urgent=True)
    await api.create_workflow("office", "email", urgent=True, send_window=OFFICE)
    await api.trigger("now")
    await api.trigger("office")
    await api.wait_for_messages(1, "sent", workflow="now")
    assert (await wait_for_release_time(api, "2026-10-29T09:00:00Z"))[0]["reason"] == "send_window"
    both = {"urgent": True, "digest": "daily", "steps": [{"channel": "email"}]}
    assert "urgent" in (await api.put("/v1/workflows/both", both, status=400))["detail"]


async def test_send_window_uses_recipient_time_zone(api):
    api.stack.set_clock("2026-10-30T18:00:00Z")
    await api.create_recipient("ana", time_zone="America/Los_Angeles")
    await api.create_recipient("ben", time_zone="Asia/Kolkata")
    await api.create_workflow("w", "email", send_window=OFFICE)
    await api.trigger("w", ["ana", "ben"])
    await api.wait_for_messages(1, "sent", recipient="ana")
    [held] = await api.wait_for_messages(1, "held", recipient="ben")
    assert (held["reason"], held["release_at"]) == ("send_window", "2026-11-02T03:30:00Z")
    api.stack.set_clock("2026-11-02T03:30:00Z")
    await api.wait_for_messages(2, "sent")


@pytest.mark.parametrize(
    ("window", "due"),
    [
        ({"country": "DE", "start": "09:00", "end": "17:00"}, "2026-12-25T09:00:00Z"),
        (
            {"country": "DE", "start": "09:00", "end": "17:00", "except_holidays": True},
            "2026-12-28T09:00:00Z",
        ),
        ({"country": "SA", "start": "09:00", "end": "17:00"}, "2026-12-27T09:00:00Z"),
        (OFFICE | {"except": ["2026-12-25", "2026-12-28"]}, "2026-12-29T09:00:00Z"),
        ({"start": "06:00", "end": "08:00"}, "2026-12-25T07:00:00Z"),
        ({"start": "03:00", "end": "04:00"}, "2026-12-25T03:00:00Z"),
    ],
)
async def test_send_window_days_holidays_and_overlap_with_quiet_hours(api, quiet_hours, window, due):
    api.stack.set_clock("2026-12-24T20:00:00Z")
    await api.create_workflow("w", "sms", send_window=window)
    await api.trigger("w")
    assert (await api.wait_for_messages(1, "held"))[0]["release_at"] == due
    api.stack.set_clock(due)
    await api.wait_for_messages(1, "sent")


async def test_quiet_hours_apply_to_retries(api):
    api.stack.set_clock("2026-10-28T21:59:00Z")
    await api.patch("/v1/settings", {"interrupting_channels": ["webhook"]})
    async with HttpSink() as sink:
        sink.queue_responses(503)
        await api.create_recipient(webhook=sink.url)
        await api.patch(PREFERENCES, QUIET_HOURS)
        await api.create_workflow("w", "webhook")
        await api.trigger("w")
        await api.wait_for_messages(1, "retrying")
        api.stack.advance_clock("5m")
        await wait_for_release_time(api, "2026-10-29T07:00:00Z")
        api.stack.set_clock("2026-10-29T07:00:00Z")
        await api.wait_for_messages(1, "sent")
        assert len(sink.received) == 2


@pytest.mark.parametrize("scope", [{}, {"workflow": "w"}, {"channel": "sms"}])
@pytest.mark.parametrize(("action", "status"), [("resume", "sent"), ("discard", "cancelled")])
async def test_pause_holds_messages_until_resumed_or_discarded(api, scope, action, status):
    await api.create_recipient()
    await api.create_workflow("w", "sms")
    await api.put("/v1/pauses/p", scope)
    await api.trigger("w")
    assert summarize_outcomes(await api.wait_for_messages(1, "held")) == [("sms", "held", "paused")]
    await api.post(f"/v1/pauses/p/{action}")
    await api.wait_for_messages(1, status)


async def test_trigger_pause_applies_after_delay(api):
    await api.create_recipient()
    await api.create_workflow("w", {"delay": "1h"}, "sms")
    paused, _ = await api.trigger("w"), await api.trigger("w")
    await api.put("/v1/pauses/p", {"trigger_id": paused})
    api.stack.advance_clock("1h")
    await api.wait_for_messages(1, "sent")
    await wait_for_rows(api, "holds", 1)
    await api.post("/v1/pauses/p/resume")
    await api.wait_for_messages(2, "sent")


async def test_resume_rate_is_unaffected_by_other_policy_changes(api):
    await api.create_recipient()
    await api.create_workflow("w", "sms")
    await api.put("/v1/pauses/p", {})
    triggers = [await api.trigger("w") for _ in range(4)]
    await wait_for_rows(api, "holds", 4)
    await api.post("/v1/pauses/p/resume", {"rate": "1/m"})
    await api.wait_for_messages(1, "sent")
    await api.patch("/v1/recipients/ana", {"time_zone": "Asia/Tokyo"})
    await api.post("/v1/cancel", {"trigger_id": triggers[3]})
    await api.wait_for_messages(1, "cancelled")
    assert await count_rows(api, "holds") == 2
    api.stack.advance_clock("1m")
    assert [m["trigger_id"] for m in await api.wait_for_messages(2, "sent")] == triggers[:2]
    assert await count_rows(api, "holds") == 1
