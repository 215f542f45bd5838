"""Creating, updating and erasing recipient profiles."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.policy.support import ANA_PREFERENCES, SENT, trigger_and_get_outcomes
from tests.support.stack import wait_until
from tocsin_events import ids
from tocsin_events.control import ProfileChange
from tocsin_events.messages import RenderRequest
from tocsin_policy.recipients.profiles import ProfileUpdate, apply_update


def build_profile_change(api, action, at=None, **fields):
    at = at or ids.get_current_timestamp()
    return ProfileChange(
        id=ids.generate_id(), tenant=api.tenant, recipient="ana", action=action, fields=fields, changed_at=at
    )


async def get_profile(api, id="ana"):
    response = await api.request("GET", f"/v1/recipients/{id}")
    return response.is_success and {
        name: value for name, value in response.json().items() if value is not None
    }


async def wait_for_profile(api, expected):
    async def has_expected_profile():
        return await get_profile(api) == expected

    await wait_until(has_expected_profile)


async def test_put_replaces_and_patch_merges(api):
    await api.patch("/v1/recipients/ana", {"name": "Ana"}, status=404)
    await api.put("/v1/recipients/ana", {"email": " Ana@EXAMPLE.test", "attributes": {"a": 1, "b": {"c": 2}}})
    await api.patch("/v1/recipients/ana", {"name": "Ana", "attributes": {"a": None, "b": {"d": 3}}})
    expected = {
        "id": "ana",
        "name": "Ana",
        "email": "Ana@example.test",
        "attributes": {"b": {"c": 2, "d": 3}},
    }
    assert await get_profile(api) == expected
    await api.put("/v1/recipients/ana", {"phone": "+44 20 7946 0123"})
    assert await get_profile(api) == {"id": "ana", "phone": "+442079460123"}


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"email": "ana@"}, "not an email address"),
        ({"email": "ana@example.test\r\nBcc: x@example.test"}, "not an email address"),
        ({"phone": "020 7946 0123"}, "phone_region"),
        ({"webhook": "ftp://example.test"}, "URL"),
        ({"time_zone": "Europe/Berlim"}, "Europe/Berlin"),
        ({"attributes": {"a": "x" * 40_000}}, "32 KiB"),
    ],
)
async def test_invalid_row_rejects_the_batch_and_reports_its_index(api, fields, expected_text):
    rows = [{"id": "ana"}, {"id": "ben", **fields}]
    errors = (await api.post("/v1/recipients", {"recipients": rows}, status=400))["errors"]
    assert expected_text in errors[f"recipients.1.{next(iter(fields))}"][0]
    assert (await api.get("/v1/recipients"))["items"] == []


async def test_patch_cannot_exceed_the_attribute_size_limit(api):
    await api.create_recipient(attributes={"a": "x" * 20_000})
    problem = await api.patch("/v1/recipients/ana", {"attributes": {"b": "x" * 20_000}}, status=400)
    assert "32 KiB" in problem["errors"]["attributes"][0]


async def test_bulk_upsert_updates_only_supplied_fields(api):
    await api.create_recipient(name="Ana", attributes={"plan": "pro"})
    rows = [{"id": "ana", "phone": None, "attributes": {"seats": 2}}, {"id": 7}, {"id": 7, "name": "Seven"}]
    await api.post("/v1/recipients", {"recipients": rows})
    attributes = {"plan": "pro", "seats": 2}
    assert await get_profile(api) == {
        "id": "ana",
        "name": "Ana",
        "email": "ana@example.test",
        "attributes": attributes,
    }
    assert await get_profile(api, 7) == {"id": "7", "name": "Seven"}


async def test_inline_address_applies_to_one_run_only(api):
    await api.create_workflow("code", "email")
    await api.create_recipient()
    await trigger_and_get_outcomes(api, "code", {"id": "ana", "email": "unverified@example.test"})
    await trigger_and_get_outcomes(api, "code")
    assert [request.to for request in api.list_published_events(RenderRequest)] == [
        ["unverified@example.test"],
        ["ana@example.test"],
    ]


async def test_concurrent_triggers_create_one_recipient_that_can_be_erased_and_recreated(api_on_each_bus):
    api = api_on_each_bus
    await api.create_workflow("news", "email")
    inline = {"id": "ana", "email": "ana@example.test"}
    await asyncio.gather(*(api.trigger("news", inline) for _ in range(20)))
    await api.wait_for_messages(20, "sent")
    assert len((await api.get("/v1/recipients"))["items"]) == 1
    await api.patch(ANA_PREFERENCES, {"channels": {"email": False}})

    await api.delete("/v1/recipients/ana")
    await api.post("/v1/recipients", {"recipients": [inline]})
    assert await trigger_and_get_outcomes(api, "news") == [SENT]
    assert await get_profile(api) == inline


async def test_steps_without_an_address_or_whose_condition_fails_are_recorded(api):
    await api.create_workflow(
        "news",
        "slack",
        {"channel": "sms", "if": "recipient.attributes.plan == 'pro' and data.n > 1"},
        {"channel": "sms", "if": "data.missing.deep"},
        {"channel": "sms", "if": "data.n + 'a'"},
    )
    await api.create_recipient(attributes={"plan": "pro"})
    *outcomes, failed = await trigger_and_get_outcomes(api, "news", count=4, data={"n": 2})
    assert outcomes == [("skipped", "no_address"), SENT, ("skipped", "condition")]
    assert failed[0] == "failed" and "data.n + 'a'" in failed[1]


async def test_message_to_unknown_recipient_is_held_for_one_hour(api):
    await api.create_workflow("news", "email")
    await api.trigger("news", ["ana", "ben"])
    assert {message["reason"] for message in await api.wait_for_messages(2, "held")} == {"unknown_recipient"}
    await api.stack.emit(build_profile_change(api, "upsert", email="ana@example.test"))
    await api.wait_for_messages(1, "sent", recipient="ana")
    api.stack.advance_clock("1h")
    assert (await api.wait_for_messages(1, "skipped"))[0]["reason"] == "unknown_recipient"


async def test_profile_events_and_erasure_apply_in_timestamp_order(api):
    await api.stack.emit(
        build_profile_change(api, "upsert", 20, name="New"),
        build_profile_change(api, "upsert", 10, name="Old", locale="de"),
    )
    await wait_for_profile(api, {"id": "ana", "name": "New", "locale": "de"})
    await api.stack.emit(
        build_profile_change(api, "erase"), build_profile_change(api, "upsert", name="Again")
    )
    await wait_for_profile(api, {"id": "ana", "name": "Again"})
    await api.create_workflow("news", "in_app")
    assert await trigger_and_get_outcomes(api, "news") == [SENT]


values = st.none() | st.sampled_from("xy")
attributes = st.none() | st.dictionaries(st.sampled_from("ab"), values)
fields = st.fixed_dictionaries({}, optional={"name": values, "email": values, "attributes": attributes})


@given(st.lists(fields, max_size=5).flatmap(lambda patches: st.permutations([*enumerate(patches, 1)])))
def test_profile_updates_are_order_independent(changes):
    def apply_updates(ordered):
        state = {}, {}
        for at, patch in ordered:
            state = apply_update(*state, ProfileUpdate("t", "ana", "upsert", patch, at, ""))
        return state[0]

    assert apply_updates(changes) == apply_updates(sorted(changes))
