"""`POST /v1/explain` predicts the outcome of a trigger without side effects."""

import pytest

from tests.policy.support import ANA_PREFERENCES, get_timeline_rules, trigger_and_get_outcomes
from tocsin.models.base import parse_timestamp
from tocsin_events.messages import RenderRequest

QUIET = {"quiet_hours": {"start": "22:00", "end": "07:00"}}


async def explain_steps(api, workflow, to="ana", **fields):
    return (await api.post("/v1/explain", {"workflow": workflow, "to": to, **fields}))["steps"]


@pytest.mark.parametrize(
    ("workflow", "preferences"),
    [
        ({}, {}),
        ({}, QUIET),
        ({"urgent": True}, QUIET | {"digest": "daily", "channels": {"sms": False}}),
        ({"digest": "weekly"}, QUIET),
        ({"marketing": True}, {"marketing": {"sms": True}}),
        ({"send_window": {"days": ["mon"], "start": "06:00", "end": "17:00"}}, QUIET),
        ({"send_window": {"start": "01:00", "end": "02:00"}}, QUIET),
    ],
)
async def test_explanation_matches_actual_outcomes(api, workflow, preferences):
    api.stack.set_clock("2030-01-02T23:00:00Z")
    await api.create_workflow(
        "news", "email", "sms", "in_app", "slack", {"channel": "sms", "if": "data.no"}, **workflow
    )
    await api.create_recipient()
    await api.put(ANA_PREFERENCES, preferences)
    steps = await explain_steps(api, "news")
    assert api.list_published_events(RenderRequest) == []

    await api.trigger("news")
    held = [step for step in steps if step["release_at"]]
    for step, message in zip(
        held, await api.wait_for_messages(len(held), "held") if held else (), strict=True
    ):
        assert (message["reason"], message["release_at"]) == (step["reason"], step["release_at"])
    immediate = [step for step in steps if step not in held]
    for step, message in zip(immediate, await api.wait_for_messages(len(immediate)), strict=True):
        assert (message["status"], message["reason"]) == (step["status"] or "sent", step["reason"])
        assert await get_timeline_rules(api, message) == [step["rule"]]


async def test_explain_does_not_count_toward_caps(api):
    await api.put("/v1/categories/news", {"cap": {"limit": 1, "window": "1d"}})
    await api.create_workflow("news", "email", "sms")
    await api.create_recipient()
    for _ in range(2):
        assert [step["reason"] for step in await explain_steps(api, "news")] == [None, "cap"]
    assert await trigger_and_get_outcomes(api, "news", count=2) == [("sent", None), ("skipped", "cap")]
    assert [step["reason"] for step in await explain_steps(api, "news")] == ["cap", "cap"]


async def test_explain_simulates_delays_and_reports_dependent_steps(api):
    await api.create_workflow(
        "escalation",
        {"ref": "mail", "channel": "email"},
        {"channel": "sms", "if": "steps.mail.status == 'failed'"},
        {"delay": "10m"},
        "sms",
        {"delay": "2d"},
        "sms",
        {"batch": {"window": "1h"}},
        "in_app",
        expires_after="1d",
    )
    await api.create_recipient()
    await api.put(ANA_PREFERENCES, QUIET)
    steps = await explain_steps(api, "escalation", at="2030-01-02T23:00:00Z")
    assert [step["decision"] for step in steps] == ["hold", "depends", "hold", "skip", "depends"]
    assert parse_timestamp(steps[2]["at"]) == parse_timestamp("2030-01-03T07:10:00Z")
    assert steps[3]["status"] == "expired"


async def test_explain_does_not_create_an_inline_recipient(api):
    await api.create_workflow("news", "email")
    assert (await explain_steps(api, "news", {"id": "cy", "email": "cy@example.test"}))[0][
        "decision"
    ] == "send"
    assert (await explain_steps(api, "news", "cy"))[0]["reason"] == "unknown_recipient"
    assert (
        "workflow" in (await api.post("/v1/explain", {"workflow": "none", "to": "cy"}, status=400))["errors"]
    )


@pytest.mark.parametrize(("actor", "decision"), [("ben", "send"), ({"id": "ben"}, "send"), ("ana", "skip")])
async def test_explain_accepts_actor_as_id_or_object(api, actor, decision):
    await api.create_workflow("news", {"channel": "in_app", "if": "actor.id != recipient.id"})
    await api.create_recipient()
    assert [step["decision"] for step in await explain_steps(api, "news", actor=actor)] == [decision]
