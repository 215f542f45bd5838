import pytest

from tests.scheduler.support import (
    QUIET_HOURS,
    count_rows,
    summarize_outcomes,
    wait_for_contents,
    wait_for_release_time,
    wait_for_rows,
)
from tests.support.sinks import DISCONNECT, SmtpServer, build_smtp_provider
from tests.support.stack import wait_until

PREFERENCES = "/v1/recipients/ana/preferences"
DIGEST = "tocsin.digest"
LISTING = "{{ count }}:{% for item in items %} {{ item.data.text }}{% endfor %}"


@pytest.fixture(autouse=True)
async def prepare_tenant(api):
    api.stack.set_clock("2026-10-28T20:00:00Z")
    await api.create_recipient()
    await api.create_workflow("w", "email", digest="daily")


async def save_digest_template(api, text=LISTING):
    await api.put("/v1/templates/digest", {"channels": {"email": {"subject": "News", "text": text}}})


async def trigger_texts(api, *texts, workflow="w", **fields):
    return [await api.trigger(workflow, data={"text": text}, **fields) for text in texts]


async def close_digest(api, hold_count, duration="1d"):
    await wait_for_rows(api, "holds", hold_count)
    api.stack.advance_clock(duration)


async def wait_for_email_texts(api, count, **filters):
    return [
        content["text"].strip() for content in await wait_for_contents(api, count, channel="email", **filters)
    ]


async def test_sms_is_sent_immediately_and_emails_are_digested(api):
    await api.create_recipient(time_zone="Asia/Kolkata")
    await api.create_workflow("w", "email", "sms", digest="daily")
    await trigger_texts(api, "Alpha", "Omega")
    await api.wait_for_messages(2, "sent", channel="sms")
    held = await api.wait_for_messages(2, "held")
    assert {(m["reason"], m["release_at"]) for m in held} == {("digest", "2026-10-29T03:30:00Z")}
    await wait_for_rows(api, "holds", 2)
    api.stack.set_clock("2026-10-29T03:30:00Z")
    [digest] = await api.wait_for_messages(1, "sent", channel="email")
    assert {m["digest_id"] for m in await api.wait_for_messages(2, "digested")} == {digest["id"]}
    [text] = await wait_for_email_texts(api, 1)
    assert text.index("Alpha") < text.index("Omega")


@pytest.mark.parametrize(
    ("frequency", "zone", "settings", "due"),
    [
        ("hourly", "Asia/Kolkata", {}, "2026-10-28T20:30:00Z"),
        ("hourly", "Asia/Kathmandu", {}, "2026-10-28T20:15:00Z"),
        ("weekly", "Europe/Berlin", {}, "2026-11-02T08:00:00Z"),
        ("weekly", "UTC", {"digest_day": "fri", "digest_time": "17:30"}, "2026-10-30T17:30:00Z"),
    ],
)
async def test_changing_frequency_time_zone_or_settings_reschedules_digest(
    api, frequency, zone, settings, due
):
    await trigger_texts(api, "a")
    await wait_for_release_time(api, "2026-10-29T09:00:00Z")
    await api.patch("/v1/settings", settings)
    await api.create_recipient(time_zone=zone)
    await api.patch(PREFERENCES, {"digest": frequency})
    await wait_for_release_time(api, due)


async def test_disabling_digest_sends_items_individually(api):
    await trigger_texts(api, "a", "b")
    await api.wait_for_messages(2, "held")
    await api.patch(PREFERENCES, {"digest": "off"})
    assert await wait_for_email_texts(api, 2) == ["a", "b"]


@pytest.mark.parametrize(
    ("time", "start", "due_times"),
    [
        ("02:30", "2026-03-07T12:00:00Z", ["2026-03-08T07:00:00Z", "2026-03-09T06:30:00Z"]),
        ("01:30", "2026-10-31T12:00:00Z", ["2026-11-01T05:30:00Z", "2026-11-02T06:30:00Z"]),
    ],
)
async def test_daily_digest_is_sent_once_across_dst_changes(api, time, start, due_times):
    await api.patch("/v1/settings", {"digest_time": time})
    await api.create_recipient(time_zone="America/New_York")
    api.stack.set_clock(start)
    for sent, due in enumerate(due_times, 1):
        await trigger_texts(api, due)
        await wait_for_release_time(api, due)
        api.stack.set_clock(due)
        await api.wait_for_messages(sent, "sent")


async def test_digests_are_grouped_by_workspace_and_frequency(api):
    await save_digest_template(api)
    await api.create_workflow("other", "email", digest="daily")
    await api.create_workflow("weekly", "email", digest="weekly")
    await trigger_texts(api, "a")
    await trigger_texts(api, "b", workflow="weekly")
    await trigger_texts(api, "c", workspace="east")
    await trigger_texts(api, "d", workflow="other")
    await close_digest(api, 4, "7d")
    assert await wait_for_email_texts(api, 3) == ["2: a d", "1: b", "1: c"]


async def test_digest_waits_for_end_of_quiet_hours(api):
    await api.patch(PREFERENCES, QUIET_HOURS | {"digest": "hourly"})
    await save_digest_template(api)
    for at in "2026-10-28T22:10:00Z", "2026-10-29T03:10:00Z":
        api.stack.set_clock(at)
        await trigger_texts(api, at[11:13])
    assert {m["release_at"] for m in await api.wait_for_messages(2, "held")} == {"2026-10-29T07:00:00Z"}
    await close_digest(api, 2, "4h")
    assert await wait_for_email_texts(api, 1) == ["2: 22 03"]


async def test_large_digest_lists_100_items_and_counts_all(api):
    await save_digest_template(api)
    triggers = [{"workflow": "w", "to": ["ana"], "data": {"text": number}} for number in range(230)]
    await api.post("/v1/trigger/batch", {"triggers": triggers})
    await close_digest(api, 230)
    assert await wait_for_email_texts(api, 1) == [" ".join(["230:", *map(str, range(100))])]
    await api.wait_for_messages(230, "digested")
    assert await count_rows(api, "holds") == 0


async def test_items_over_size_limit_are_counted_but_not_listed(api):
    await save_digest_template(api)
    for number in range(12):
        await api.trigger("w", data={"text": number, "filler": "x" * 200_000})
    await close_digest(api, 12)
    assert await wait_for_email_texts(api, 1) == ["12: 0 1"]


async def test_items_are_reevaluated_when_digest_closes(api):
    await save_digest_template(api)
    await api.create_workflow("brief", "email", digest="daily", expires_after="1h")
    await api.create_workflow("unwanted", "email", digest="daily")
    await api.create_workflow("seen", "in_app", "email", digest="daily", stop_on_read=True)
    _, cancelled = await trigger_texts(api, "kept", "cancelled")
    for workflow in "brief", "unwanted", "seen":
        await trigger_texts(api, workflow, workflow=workflow)
    await api.wait_for_messages(5, "held")
    await api.wait_for_messages(1, "sent", channel="in_app")
    await api.post("/v1/cancel", {"trigger_id": cancelled})
    await api.post("/v1/inbox/ana/read-all")
    await api.patch(PREFERENCES, {"workflows": {"unwanted": {"channels": {"email": False}}}})
    await api.wait_for_messages(2, "cancelled")
    api.stack.advance_clock("1d")
    assert await wait_for_email_texts(api, 1) == ["1: kept"]
    await api.wait_for_messages(1, "expired")
    await api.wait_for_messages(1, "skipped")


async def test_empty_digest_is_not_sent(api):
    await trigger_texts(api, "a")
    await api.wait_for_messages(1, "held")
    await api.patch(PREFERENCES, {"channels": {"email": False}})
    await close_digest(api, 1)
    assert summarize_outcomes(await api.wait_for_messages(1)) == [("email", "skipped", "preference")]


async def test_item_arriving_during_close_is_in_exactly_one_digest(api):
    await save_digest_template(api)
    api.stack.set_clock("2026-10-29T08:59:59.7Z")
    sent = 0
    while api.stack.host.clock.now().strftime("%H:%M:%S.%f") < "09:00:00.3":
        sent += len(await trigger_texts(api, sent))
    await api.create_recipient("ben")
    await trigger_texts(api, "last", to="ben")
    await api.wait_for_messages(1, "held", recipient="ben")
    api.stack.advance_clock("1d")
    items = await api.wait_for_messages(sent, "digested", recipient="ana")
    emails = await wait_for_email_texts(api, len({item["digest_id"] for item in items}), recipient="ana")
    assert sum(int(text.partition(":")[0]) for text in emails) == sent


async def test_retry_after_unknown_attempt_has_same_items(api):
    async with SmtpServer() as smtp_server:
        await api.put("/v1/providers/mail", build_smtp_provider(smtp_server))
        smtp_server.queue_responses("DATA", DISCONNECT)
        await save_digest_template(api)
        first, *_ = await trigger_texts(api, "a", "b", "c")
        await close_digest(api, 3)
        await api.wait_for_messages(1, "retrying")
        await api.post("/v1/cancel", {"trigger_id": first})
        api.stack.advance_clock("2m")
        await api.wait_for_messages(1, "sent")
        assert b"3: a b c" in smtp_server.received[-1].raw


async def test_render_error_fails_only_affected_digest(api):
    await save_digest_template(api, "{% for item in items %}{{ 6 // item.data.text }}{% endfor %}")
    for recipient, number in ("ana", 1), ("ben", 0), ("cy", 2):
        await api.create_recipient(recipient)
        await trigger_texts(api, number, to=recipient)
    await close_digest(api, 3)
    assert await wait_for_email_texts(api, 2) == ["6", "3"]
    [failed] = await api.wait_for_messages(1, "failed")
    assert (failed["recipient"], failed["workflow"]) == ("ben", DIGEST)
    assert "6 // 0" in failed["reason"]


async def test_messages_over_cap_go_to_next_digest(api):
    await save_digest_template(api)
    await api.put("/v1/categories/capped", {"cap": {"limit": 1, "window": "7d", "overflow": "digest"}})
    await api.create_workflow("capped", "email", {"delay": "1m"}, "in_app")
    await trigger_texts(api, "a", "b", "c", workflow="capped")
    await api.wait_for_messages(3, "held", channel="in_app")
    await close_digest(api, 2)
    assert await wait_for_email_texts(api, 2) == ["a", "2: b c"]


@pytest.mark.parametrize("scope", [{}, {"workflow": "w"}, {"channel": "email"}])
async def test_paused_digest_is_sent_as_one_email_on_resume(api, scope):
    await save_digest_template(api)
    await trigger_texts(api, "a", "b")
    await wait_for_rows(api, "holds", 2)
    await api.put("/v1/pauses/p", scope)
    api.stack.advance_clock("1d")

    async def has_paused_message():
        return any(m["reason"] == "paused" for m in (await api.get("/v1/messages"))["items"])

    await wait_until(has_paused_message)
    await api.post("/v1/pauses/p/resume")
    if "workflow" in scope:
        await wait_for_release_time(api, "2026-10-30T09:00:00Z")
        await close_digest(api, 2)
    assert await wait_for_email_texts(api, 1) == ["2: a b"]
