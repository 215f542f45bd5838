"""Segments: their routes, their filters, and triggers and campaigns that use them."""

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.stack import wait_until
from tocsin import AsyncClient, Segment
from tocsin.definitions import DEFINITION_CLASSES
from tocsin.models.triggers import SegmentRef
from tocsin_events.runs import PolicyRequest
from tocsin_policy.segments import scan, size
from tocsin_runtime.definitions.expressions import (
    ExpressionError,
    evaluate_condition_for_each,
    evaluate_expression,
)

TRIAL_FILTER = 'recipient.attributes.plan == "trial"'
TRIAL = {"segment": "trial"}


async def create_recipients(api, **attributes_by_id):
    rows = [
        {"id": id, "email": f"{id}@example.test", "attributes": attributes, "marketing": {"email": True}}
        for id, attributes in attributes_by_id.items()
    ]
    await api.post("/v1/recipients", {"recipients": rows})


async def create_trial_segment(api, trial_ids, other_ids=("pro",)):
    await create_recipients(
        api, **{id: {"plan": "trial"} for id in trial_ids}, **{id: {"plan": "pro"} for id in other_ids}
    )
    await api.create_workflow("note", "email")
    await api.put("/v1/segments/trial", {"filter": TRIAL_FILTER})


async def wait_for_recipients(api, count, **filters):
    return sorted(message["recipient"] for message in await api.wait_for_messages(count, "sent", **filters))


async def wait_for_campaign(api, key, **expected):
    async def has_expected_fields():
        return expected.items() <= (await api.get(f"/v1/campaigns/{key}")).items()

    await wait_until(has_expected_fields)


async def test_segment_is_saved_counted_listed_and_deleted(api):
    await create_trial_segment(api, ["ana", "ben"])
    other_tenant = await api.stack.create_tenant()
    await create_recipients(other_tenant, cy={"plan": "trial"})
    await other_tenant.get("/v1/segments/trial", status=404)
    segment = await api.get("/v1/segments/trial")
    assert (segment["size"], segment["is_size_exact"], segment["error_count"]) == (2, True, 0)
    assert (await api.get("/v1/segments/trial", size=False)).get("size") is None
    assert (await api.get("/v1/segments"))["items"] == [{"key": "trial", "filter": TRIAL_FILTER}]
    await api.delete("/v1/segments/trial")
    await api.get("/v1/segments/trial", status=404)
    problem = await api.post("/v1/trigger", {"workflow": "note", "to": ["ana", TRIAL]}, status=400)
    assert problem["errors"] == {"to.1.segment": ["there is no segment 'trial'"]}


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("data.plan", "'data' is not known here"),
        ("recipient.plan == 'trial'", "an attribute is recipient.attributes.plan"),
        ("recipient.emial", "did you mean 'email'"),
        ("recipient.id ==", "not an expression"),
        ("1) else (2", "not an expression"),
    ],
)
async def test_invalid_filter_is_rejected(api, expression, message):
    problem = await api.put("/v1/segments/trial", {"filter": expression}, status=400)
    assert message in problem["errors"]["filter"][0]


async def test_size_is_a_lower_bound_after_the_timeout(api, monkeypatch):
    await create_trial_segment(api, ["ana", "ben"])
    monkeypatch.setattr(size, "TIMEOUT_SECONDS", 0)
    monkeypatch.setattr(scan, "MAX_ID_CHARACTERS", 1)
    segment = await api.get("/v1/segments/trial")
    assert (segment["size"], segment["is_size_exact"]) == (1, False)


async def test_failing_profile_is_reported_and_does_not_stop_the_others(api):
    await create_recipients(api, ana={"seats": "many"}, ben={"seats": 3}, cy={}, di={"seats": 30})
    await api.create_workflow("note", "email")
    await api.put("/v1/segments/small", {"filter": "recipient.attributes.seats < 10"})
    segment = await api.get("/v1/segments/small")
    assert (segment["size"], segment["error_count"]) == (1, 1)
    assert segment["error"].startswith("recipient 'ana': ")
    await api.trigger("note", {"segment": "small"})
    assert await wait_for_recipients(api, 1) == ["ben"]


async def test_trigger_reaches_each_recipient_once(api_on_each_bus, monkeypatch):
    api = api_on_each_bus
    monkeypatch.setattr(scan, "MAX_ID_CHARACTERS", 2)
    monkeypatch.setattr(scan, "ROWS_PER_QUERY", 3)
    await create_trial_segment(api, "bdfhjl", "acegikz")
    await api.post("/v1/audiences/staff/members", {"recipients": [*"abjz"]})
    await api.put("/v1/segments/named", {"filter": "recipient.id in ['d', 'e']"})
    to = ["c", "f", TRIAL, {"audience": "staff"}, {"segment": "named"}, TRIAL]
    await api.trigger("note", to, exclude=["h", "a"])
    assert await wait_for_recipients(api, 8) == [*"bcdefjlz"]
    await api.wait_for_messages(8)
    assert sorted(event.run.recipient for event in api.list_published_events(PolicyRequest)) == [*"bcdefjlz"]


async def test_example_reaches_inactive_trial_users(api_on_each_bus, pytestconfig):
    api = api_on_each_bus
    api.stack.set_clock("2031-03-10T12:00:00Z")
    for body in yaml.safe_load_all((pytestconfig.rootpath / "examples/inactive-trials.yaml").read_text()):
        await api.put(f"/v1/{DEFINITION_CLASSES[body.pop('kind')].collection}/{body.pop('key')}", body)
    await create_recipients(
        api,
        inactive={"plan": "trial", "last_seen_at": "2031-03-01T09:00:00Z"},
        east={"plan": "trial", "last_seen_at": "2031-03-03T20:00:00+09:00"},
        west={"plan": "trial", "last_seen_at": "2031-03-03T08:00:00-08:00"},
        paying={"plan": "pro", "last_seen_at": "2031-03-01T09:00:00Z"},
        unseen={"plan": "trial"},
    )
    assert (await api.get("/v1/segments/inactive-trials"))["size"] == 2
    await api.post("/v1/campaigns/trial-nudge/start")
    await wait_for_campaign(api, "trial-nudge", status="dispatched", recipients=2, started=2)
    assert await wait_for_recipients(api, 2) == ["east", "inactive"]
    await api.wait_for_messages(2)


async def test_campaign_keeps_its_recipients_through_a_pause(api):
    await create_trial_segment(api, ["ana", "ben", "cy"])
    await api.put("/v1/campaigns/nudge", {"workflow": "note", "segment": "trial", "rate": "1/h"})
    await api.post("/v1/campaigns/nudge/start")
    await wait_for_campaign(api, "nudge", status="running", recipients=3, started=1)
    await api.wait_for_messages(1, "sent")
    await api.post("/v1/campaigns/nudge/pause")
    await create_recipients(api, ben={"plan": "pro"}, bo={"plan": "trial"})
    await api.delete("/v1/segments/trial")
    await api.post("/v1/campaigns/nudge/resume")
    assert await wait_for_recipients(api, 2) == ["ana", "ben"]
    assert (await api.post("/v1/campaigns/nudge/cancel"))["started"] == 2


async def test_campaign_of_an_empty_segment_ends(api):
    await create_trial_segment(api, [])
    await api.put("/v1/campaigns/nudge", {"workflow": "note", "segment": "trial"})
    await api.post("/v1/campaigns/nudge/start")
    await wait_for_campaign(api, "nudge", status="dispatched", recipients=0, started=0)


async def test_campaign_needs_one_existing_target(api):
    await api.create_workflow("note", "email")
    for fields in ({}, {"audience": "all", "segment": "trial"}):
        problem = await api.put("/v1/campaigns/nudge", {"workflow": "note", **fields}, status=400)
        assert "either `audience` or `segment`" in str(problem)
    await api.put("/v1/campaigns/nudge", {"workflow": "note", "segment": "trial"})
    assert "segment" in (await api.post("/v1/campaigns/nudge/start", status=400))["errors"]


@pytest.mark.parametrize("missing", ["data.missing", "data.missing.field", "data.null", "none"])
@pytest.mark.parametrize("condition", ["{} < 5", "{} <= 'a'", "5 > {}", "5 >= {}", "{} > 5", "{} is lt 5"])
def test_ordering_with_a_missing_value_is_false(missing, condition):
    assert evaluate_expression(condition.format(missing), {"data": {"null": None}}) is False


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("'1970-01-03'|to_epoch('days')", 2),
        ("'1970-01-01T13:00:00+01:00'|to_epoch('days')", 0.5),
        ("1800000000123456|from_epoch('us')|to_epoch('us')", 1800000000123456),
        ("data.missing|to_epoch('s')", None),
    ],
)
def test_to_epoch_converts_a_time(expression, expected):
    assert evaluate_expression(expression, {"data": {}}) == expected


@settings(max_examples=40)
@given(
    st.sampled_from(["v.a", "v.a < 3", "not v.a or v.a == '%}}'", "v.a * 2 > 1", "v.a|to_epoch('s') > 0"]),
    st.lists(
        st.dictionaries(st.just("a"), st.sampled_from([0, 2, 5, "", "%}}", "2027-01-01", None, [], [1]]))
    ),
)
def test_batch_evaluation_equals_separate_evaluations(expression, values):
    def evaluate_separately(value):
        try:
            return bool(evaluate_expression(expression, {"v": value}))
        except ExpressionError as error:
            return str(error)

    results = evaluate_condition_for_each(expression, "v", values, {})
    assert [result if type(result) is bool else str(result) for result in results] == [
        *map(evaluate_separately, values)
    ]


async def test_client_saves_counts_and_triggers_a_segment(api):
    await create_trial_segment(api, ["ana"])
    async with AsyncClient(api.stack.settings.public_url, api.key) as client:
        await client.segments.put("paying", Segment(key="paying", filter=f"not {TRIAL_FILTER}"))
        assert (await client.segments.get("paying")).size == 1
        assert (await client.segments.get("paying", size=False)).size is None
        await client.trigger("note", to=SegmentRef(segment="paying"))
    assert await wait_for_recipients(api, 1) == ["pro"]
