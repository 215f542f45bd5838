"""Tests that apply and run the examples which use delays and schedules."""

from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.scheduler.support import (
    QUIET_HOURS,
    list_items,
    summarize_outcomes,
    wait_for_contents,
    wait_for_release_time,
)
from tests.support.stack import wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"
ROUTES = {"category": "categories", "template": "templates", "workflow": "workflows"}


async def apply_example(api, name):
    api.stack.set_clock("2026-10-28T23:00:00Z")
    for body in YAML(typ="safe").load_all(EXAMPLES / name):
        await api.put(f"/v1/{ROUTES[body.pop('kind')]}/{body.pop('key')}", body)


async def publish_event(api, type, **data):
    event = {"specversion": "1.0", "source": "app", "id": str(hash(repr((type, data)))), "type": type}
    headers = {"Content-Type": "application/cloudevents+json"}
    response = await api.request("POST", "/v1/events", headers, json=event | {"data": data})
    assert response.is_success, response.text


async def test_sign_in_example_ignores_preferences(api):
    await apply_example(api, "sign-in-code.yaml")
    await api.create_recipient()
    await api.create_recipient("ben", email=None)
    await api.patch(
        "/v1/preferences", QUIET_HOURS | {"channels": {"email": False, "sms": False}, "digest": "daily"}
    )
    await api.trigger("sign-in", ["ana", "ben"], data={"code": "481516"})
    sent = {(message["recipient"], message["channel"]) for message in await api.wait_for_messages(2, "sent")}
    assert sent == {("ana", "email"), ("ben", "sms")}


async def test_reminder_example_follows_rescheduled_visit(api):
    await apply_example(api, "reminder.yaml")
    await api.create_recipient()
    for id, day in (1, "02"), (1, "05"), (2, "03"):
        await publish_event(
            api, "visit.scheduled", visit_id=id, patient_id="ana", starts_at=f"2026-11-{day}T10:00:00Z"
        )
    await publish_event(api, "visit.cancelled", visit_id=2)
    assert [message["reason"] for message in await api.wait_for_messages(2)] == ["replaced", "cancelled"]
    await wait_for_release_time(api, "2026-11-04T10:00:00Z")
    api.stack.set_clock("2026-11-04T10:00:00Z")
    assert "Nov 5" in (await wait_for_contents(api, 1))[0]["text"]


@pytest.mark.parametrize("acknowledgement", ["inbox", "event"])
async def test_escalation_example_stops_on_any_acknowledgement(api, acknowledgement):
    await apply_example(api, "escalation.yaml")
    await api.create_recipient("ana")
    await api.create_recipient("ben")
    await publish_event(api, "incident.opened", id=1, title="Disk full", primary="ana", secondary="ben")
    for step, wait in ("primary_sms", "5m"), ("secondary_sms", "10m"), ("everyone", "0s"):
        await wait_for_held_step(api, step)
        api.stack.advance_clock(wait)
    assert sorted((m["step"], m["recipient"]) for m in await api.wait_for_messages(4, "sent")) == [
        ("primary_inbox", "ana"),
        ("primary_sms", "ana"),
        ("secondary_inbox", "ben"),
        ("secondary_sms", "ben"),
    ]
    if acknowledgement == "inbox":
        await api.post("/v1/inbox/ben/read-all")
    else:
        await publish_event(api, "incident.acknowledged", id=1)
    assert (
        summarize_outcomes(await api.wait_for_messages(2, "cancelled"))
        == [("everyone", "cancelled", "read")] * 2
    )


async def wait_for_held_step(api, step):
    async def is_held_for_both_recipients():
        return [message["step"] for message in await list_items(api, "/v1/messages", status="held")].count(
            step
        ) == 2

    await wait_until(is_held_for_both_recipients)
