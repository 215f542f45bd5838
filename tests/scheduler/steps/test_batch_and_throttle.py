"""The batch and throttle steps."""

import pytest

from tests.scheduler.support import (
    count_rows,
    is_shortly_after,
    summarize_outcomes,
    wait_for_contents,
    wait_for_rows,
    wait_for_runs,
    wait_for_stops,
)

LISTING = "{{ count }}:{% for item in items %} {{ item.data.text }}{% endfor %}"


@pytest.fixture(autouse=True)
async def prepare_tenant(api):
    api.stack.set_clock("2026-10-28T10:00:00Z")
    await api.create_recipient()


async def save_workflow(api, *steps, **fields):
    await api.create_workflow("w", *steps, **fields)
    channels = {"sms": {"text": LISTING}, "in_app": {"title": "T", "text": LISTING}}
    await api.put("/v1/templates/w", {"channels": channels | {"email": {"subject": "S", "text": LISTING}}})


async def trigger_texts(api, *texts, data=None, **fields):
    base = {"workflow": "w", "to": ["ana"], **fields}
    triggers = [base | {"data": {"text": text, **(data or {})}} for text in texts]
    return [
        item["trigger_id"] for item in (await api.post("/v1/trigger/batch", {"triggers": triggers}))["items"]
    ]


async def close_batch(api, member_count, duration="5m"):
    await wait_for_runs(api, member_count, reason="batch")
    api.stack.advance_clock(duration)


async def wait_for_texts(api, count):
    return [content["text"].strip() for content in await wait_for_contents(api, count)]


async def test_batch_merges_runs_into_oldest(api):
    await save_workflow(api, {"batch": {"window": "5m"}}, "sms")
    await trigger_texts(api, "a", "b")
    await trigger_texts(api, "c")
    leader, *_ = await wait_for_runs(api, 3, reason="batch")
    assert is_shortly_after(leader["release_at"], "2026-10-28T10:05:00Z")
    api.stack.advance_clock("5m")
    assert await wait_for_texts(api, 1) == ["3: a b c"]
    assert [run["merged_into"] for run in await wait_for_runs(api, 2, "batched")] == [leader["id"]] * 2
    assert await count_rows(api, "runs") == await count_rows(api, "batches") == 0


async def test_batches_are_partitioned_by_key_workspace_and_inline_address(api):
    await save_workflow(api, {"batch": {"window": "5m", "key": "data.post"}}, "sms")
    await trigger_texts(api, "a", data={"post": 1})
    await trigger_texts(api, "b", data={"post": 2})
    await trigger_texts(api, "c", data={"post": "1"})
    await trigger_texts(api, "d", data={"post": 1}, workspace="east")
    await trigger_texts(api, "e", data={"post": 1}, to=[{"id": "ana", "phone": "+442079460999"}])
    await close_batch(api, 5)
    assert await wait_for_texts(api, 4) == ["2: a c", "1: b", "1: d", "1: e"]


async def test_sliding_window_closes_at_max_window(api):
    await save_workflow(api, {"batch": {"window": "5m", "max_window": "10m"}}, "sms")
    for count, text in enumerate("abc", 1):
        await trigger_texts(api, text)
        await close_batch(api, count, "4m")
    assert await wait_for_texts(api, 1) == ["3: a b c"]


async def test_sliding_window_closes_after_inactivity(api):
    await save_workflow(api, {"batch": {"window": "5m", "max_window": "1h"}}, "sms")
    await trigger_texts(api, "a")
    await close_batch(api, 1)
    assert await wait_for_texts(api, 1) == ["1: a"]


async def test_max_items_closes_batch_early(api):
    await save_workflow(api, {"batch": {"window": "5m", "max_items": 2}}, "sms")
    await trigger_texts(api, *"abcde")
    assert await wait_for_texts(api, 2) == ["2: a b", "2: c d"]
    await close_batch(api, 1)
    assert (await wait_for_texts(api, 3))[2] == "1: e"


@pytest.mark.parametrize("stops", [["10:01", "10:11"], []])
async def test_consecutive_batch_steps_keep_every_item(api, stops):
    await save_workflow(api, {"batch": {"window": "1m"}}, "in_app", {"batch": {"window": "1h"}}, "email")
    await trigger_texts(api, *"abc")
    await wait_for_runs(api, 3, reason="batch")
    for at in stops[:1]:
        api.stack.set_clock(f"2026-10-28T{at}:05Z")
        await api.wait_for_messages(1, "sent")
    api.stack.set_clock("2026-10-28T10:10:00Z")
    await trigger_texts(api, *"defgh")
    leader, *_ = await wait_for_runs(api, 6, reason="batch")
    for at in stops[1:]:
        api.stack.set_clock(f"2026-10-28T{at}:05Z")
        await wait_for_runs(api, 2, reason="batch")
        assert is_shortly_after(leader["release_at"], "2026-10-28T11:01:00Z")
    api.stack.set_clock("2026-10-28T11:01:05Z")
    assert await wait_for_texts(api, 1) == ["8: a b c d e f g h"]
    await api.wait_for_messages(3, "sent")
    assert [item["text"] for item in (await api.get("/v1/inbox/ana"))["items"]] == [
        "5: d e f g h",
        "3: a b c",
    ]


async def test_batch_closes_on_time_if_first_item_is_cancelled(api):
    await save_workflow(api, {"batch": {"window": "5m"}}, "sms")
    [first] = await trigger_texts(api, "e1")
    await close_batch(api, 1, "2m")
    await trigger_texts(api, "e2", "e3")
    await api.post("/v1/cancel", {"trigger_id": first})
    await api.wait_for_messages(1, "cancelled")
    await close_batch(api, 2, "3m")
    assert await wait_for_texts(api, 1) == ["2: e2 e3"]


@pytest.mark.parametrize("wait", ["delay", "pause"])
async def test_merged_run_is_cancelled_only_when_every_item_is(api, wait):
    await save_workflow(api, {"batch": {"window": "5m"}}, {"delay": "1h" if wait == "delay" else "0s"}, "sms")
    await api.put("/v1/pauses/p", {})
    triggers = await trigger_texts(api, "a", "b")
    await close_batch(api, 2)
    for trigger_id in triggers:
        await api.wait_for_messages(1, "held")
        await api.post("/v1/cancel", {"trigger_id": trigger_id})
    await api.wait_for_messages(1, "cancelled")


async def test_item_cancelled_during_later_delay_is_removed(api):
    await save_workflow(api, {"batch": {"window": "5m"}}, {"delay": "1h"}, "sms")
    first, _ = await trigger_texts(api, "a", "b")
    await close_batch(api, 2)
    await api.wait_for_messages(1, "held")
    await api.post("/v1/cancel", {"trigger_id": first})
    await wait_for_stops(api, 1)
    api.stack.advance_clock("1h")
    assert await wait_for_texts(api, 1) == ["1: b"]


async def test_large_batch_lists_100_items_and_counts_all(api):
    await save_workflow(api, {"batch": {"window": "5m"}}, "sms", "email")
    await trigger_texts(api, *range(700))
    await trigger_texts(api, *range(700, 1200))
    await wait_for_rows(api, "runs", 1200)
    api.stack.advance_clock("5m")
    assert (await wait_for_texts(api, 2))[1] == " ".join(["1200:", *map(str, range(100))])


async def test_items_over_size_limit_are_counted_but_not_listed(api):
    await save_workflow(api, {"batch": {"window": "5m"}}, "sms")
    await trigger_texts(api, *range(15), data={"filler": "x" * 200_000})
    await close_batch(api, 15)
    assert await wait_for_texts(api, 1) == ["15: 0 1"]


async def test_expiry_of_oldest_item_does_not_expire_merged_run(api):
    await save_workflow(api, {"batch": {"window": "5m"}}, {"delay": "3m"}, "sms", expires_after="6m")
    await trigger_texts(api, "a")
    await close_batch(api, 1, "4m")
    await trigger_texts(api, "b")
    await close_batch(api, 2, "1m")
    await api.wait_for_messages(1, "held")
    api.stack.advance_clock("3m")
    await api.wait_for_messages(1, "sent")


async def test_throttle_uses_sliding_window_per_key(api):
    await api.create_workflow("w", {"throttle": {"window": "1h", "limit": 2, "key": "data.host"}}, "sms")
    total = 0
    for wait, host, expected in [
        ("0s", "a", ["sent"]),
        ("40m", "a", ["sent", "skipped"]),
        ("0s", "b", ["sent", "sent", "skipped"]),
        ("21m", "a", ["sent", "skipped"]),
    ]:
        api.stack.advance_clock(wait)
        await trigger_texts(api, *expected, data={"host": host})
        total += len(expected)
        assert [m["status"] for m in (await api.wait_for_messages(total))[-len(expected) :]] == expected
    assert set(summarize_outcomes(await api.wait_for_messages(3, "skipped"))) == {
        ("sms", "skipped", "throttled")
    }
    await wait_for_runs(api, 3, "throttled")


async def test_throttle_key_can_use_items_of_earlier_batch(api):
    await save_workflow(
        api, {"batch": {"window": "5m"}}, {"throttle": {"window": "1h", "key": "items"}}, "sms"
    )
    await trigger_texts(api, "a", "b")
    await close_batch(api, 2)
    assert await wait_for_texts(api, 1) == ["2: a b"]
