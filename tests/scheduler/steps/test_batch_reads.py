"""`stop_on_read` in a workflow that has a batch step."""

import pytest

from tests.scheduler.support import (
    QUIET_HOURS,
    count_stops,
    wait_for_contents,
    wait_for_rows,
    wait_for_runs,
    wait_for_stops,
)
from tests.support.stack import wait_until

BATCH = {"batch": {"window": "5m"}}
DELAY = {"delay": "1h"}


async def save_workflow(api, *steps, stop_on_read=True):
    api.stack.set_clock("2026-10-28T23:00:00Z")
    await api.create_recipient()
    await api.create_workflow("w", *steps, stop_on_read=stop_on_read)
    text = "{{ count }}:{% for item in items %}{{ item.data.text }}{% endfor %}"
    channels = {"in_app": {"title": "New", "text": "New"}, "email": {"subject": "New", "text": text}}
    await api.put("/v1/templates/w", {"channels": channels})


async def trigger_and_close_batch(api, texts):
    trigger_ids = [await api.trigger("w", data={"text": text}) for text in texts]
    await wait_for_runs(api, len(texts), reason="batch")
    api.stack.advance_clock("5m")
    return trigger_ids


async def read_message(api, trigger_id, step="in_app", recipient="ana"):
    """Mark the message of `trigger_id` and `step` as read, and wait until the scheduler has handled it."""

    async def find_message():
        page = await api.get("/v1/messages", trigger_id=trigger_id, recipient=recipient, channel="in_app")
        return next((m for m in page["items"] if (m["step"], m["status"]) == (step, "sent")), None)

    message, stop_count = await wait_until(find_message), await count_stops(api)
    await api.post(f"/v1/inbox/{recipient}/{message['id']}/read")
    await wait_for_stops(api, stop_count + 1)


async def assert_email_text(api, expected):
    [content] = await wait_for_contents(api, 1, channel="email")
    assert content["text"].split()[0] == expected


async def assert_email_cancelled(api):
    [message] = await api.wait_for_messages(1, channel="email")
    assert (message["status"], message["reason"]) == ("cancelled", "read")


@pytest.mark.parametrize("wait", ["delay", "quiet_hours"])
async def test_reading_oldest_item_removes_only_that_item(api, wait):
    await save_workflow(api, "in_app", BATCH, *[DELAY] * (wait == "delay"), "email")
    if wait == "quiet_hours":
        await api.patch("/v1/recipients/ana/preferences", QUIET_HOURS)
    trigger_ids = await trigger_and_close_batch(api, "abc")
    await api.wait_for_messages(1, "held", channel="email")
    await read_message(api, trigger_ids[0])
    api.stack.advance_clock("9h")
    await assert_email_text(api, "2:bc")


async def test_reading_every_item_cancels_email(api):
    await save_workflow(api, "in_app", BATCH, DELAY, "email")
    trigger_ids = await trigger_and_close_batch(api, "ab")
    await api.wait_for_messages(1, "held", channel="email")
    for trigger_id in trigger_ids:
        await read_message(api, trigger_id)
    await assert_email_cancelled(api)


@pytest.mark.parametrize("wait", ["delay", "quiet_hours"])
async def test_reading_merged_message_cancels_email(api, wait):
    await save_workflow(api, BATCH, "in_app", *[DELAY] * (wait == "delay"), "email")
    if wait == "quiet_hours":
        await api.patch("/v1/recipients/ana/preferences", QUIET_HOURS)
    trigger_ids = await trigger_and_close_batch(api, "abc")
    await api.wait_for_messages(1, "held", channel="email")
    await wait_for_rows(api, "holds", int(wait == "quiet_hours"))
    await read_message(api, trigger_ids[0])
    await assert_email_cancelled(api)


@pytest.mark.parametrize("first_stop", ["read", "cancel"])
async def test_reading_merged_message_cancels_email_after_oldest_item_was_stopped(api, first_stop):
    await save_workflow(api, "in_app", BATCH, "in_app", DELAY, "email")
    trigger_ids = await trigger_and_close_batch(api, "ab")
    await api.wait_for_messages(1, "held", channel="email")
    if first_stop == "read":
        await read_message(api, trigger_ids[0])
    else:
        await api.post("/v1/cancel", {"trigger_id": trigger_ids[0]})
    await read_message(api, trigger_ids[0], step="in_app_2")
    await assert_email_cancelled(api)


async def test_stop_on_read_anyone_removes_read_items_for_other_recipients(api):
    await save_workflow(api, BATCH, "in_app", DELAY, "email", stop_on_read="anyone")
    await api.create_recipient("ben")
    trigger_ids = [await api.trigger("w", ["ana", "ben"], data={"text": text}) for text in "ab"]
    await api.trigger("w", "ben", data={"text": "c"})
    await wait_for_runs(api, 5, reason="batch")
    api.stack.advance_clock("5m")
    await api.wait_for_messages(2, "held", channel="email")
    await read_message(api, trigger_ids[0])
    # One stop per trigger for all recipients, and one `batch_read` stop for ana.
    await wait_for_stops(api, 3)
    api.stack.advance_clock("1h")
    await assert_email_text(api, "1:c")


async def test_reading_message_between_two_batches_removes_its_items(api):
    await save_workflow(api, BATCH, "in_app", {"batch": {"window": "1h"}}, "email")
    trigger_ids = await trigger_and_close_batch(api, "ab")
    await api.wait_for_messages(1, "sent")
    await api.trigger("w", data={"text": "c"})
    await wait_for_runs(api, 2, reason="batch")
    api.stack.advance_clock("5m")
    await api.wait_for_messages(2, "sent")
    await read_message(api, trigger_ids[0])
    await wait_for_stops(api, 2)
    api.stack.advance_clock("1h")
    await assert_email_text(api, "1:c")
