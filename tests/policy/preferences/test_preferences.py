"""Reading, updating and applying preferences through the API."""

import asyncio

import pytest

from tests.policy.support import (
    ANA_PREFERENCES,
    SENT,
    create_token_api,
    get_timeline_rules,
    trigger_and_get_outcomes,
)

OFF = ("skipped", "preference")


async def test_concurrent_patches_are_both_applied(api_on_each_bus):
    api = api_on_each_bus
    await api.create_workflow("won", "email", "push", "sms")
    await api.create_recipient()
    await api.post("/v1/recipients/ana/devices", {"token": "abc"})
    await asyncio.gather(
        *(
            api.patch(ANA_PREFERENCES, {"workflows": {"won": {"channels": {name: False}}}})
            for name in ("email", "push")
        )
    )
    assert (await api.get(ANA_PREFERENCES))["data"] == {
        "workflows": {"won": {"channels": {"email": False, "push": False}}}
    }
    assert await trigger_and_get_outcomes(api, "won", count=3) == [OFF, OFF, SENT]


async def test_required_category_ignores_preferences_and_timeline_records_the_rule(api):
    await api.create_recipient()
    await api.put("/v1/categories/security", {"required": True})
    await api.put(ANA_PREFERENCES, {"channels": {"email": False}, "digest": "daily"})
    await api.create_workflow("reset", "email", category="security")
    await api.create_workflow("news", "email")
    assert await trigger_and_get_outcomes(api, "reset") == [SENT]
    assert await trigger_and_get_outcomes(api, "news") == [OFF]
    assert [await get_timeline_rules(api, message) for message in await api.wait_for_messages(2)] == [
        ["category security: required"],
        ["recipient: channels.email"],
    ]


async def test_preference_layers_apply_in_priority_order(api):
    await api.create_workflow("won", "sms", category="deals")
    await api.put("/v1/workspaces/w", {"parent": "org"})
    await api.create_recipient(workspace="w")
    layers = [
        ("tenant", "/v1/preferences", {}),
        ("workspace org", "/v1/workspaces/org/preferences", {}),
        ("workspace w", "/v1/workspaces/w/preferences", {}),
        ("recipient", ANA_PREFERENCES, {}),
        ("recipient in workspace w", ANA_PREFERENCES, {"workspace": "w"}),
    ]
    for index, (name, path, query) in enumerate(layers):
        is_enabled = index % 2 == 1
        await api.patch(path, {"channels": {"sms": is_enabled}}, **query)
        [step] = (await api.post("/v1/explain", {"workflow": "won", "to": "ana"}))["steps"]
        assert step["rule"] == f"{name}: channels.sms"
        assert await trigger_and_get_outcomes(api, "won") == [SENT if is_enabled else OFF]
    assert await trigger_and_get_outcomes(api, "won", workspace="another") == [SENT]
    await api.patch(ANA_PREFERENCES, {"channels": {"sms": None}}, workspace="w")
    assert await trigger_and_get_outcomes(api, "won") == [SENT]


async def test_workspace_default_does_not_override_recipient_opt_out(api):
    await api.create_workflow("won", "sms", category="deals")
    await api.create_recipient(workspace="w")
    await api.patch(ANA_PREFERENCES, {"channels": {"sms": False}})
    await api.patch("/v1/workspaces/w/preferences", {"categories": {"deals": {"channels": {"sms": True}}}})
    assert await trigger_and_get_outcomes(api, "won") == [OFF]


@pytest.mark.parametrize(
    ("patch", "field", "expected_text"),
    [
        (
            {"categories": {"security": {"channels": {"sms": False}}}},
            "categories.security.channels.sms",
            "required",
        ),
        ({"workflows": {"reset": {"channels": {"sms": False}}}}, "workflows.reset.channels.sms", "required"),
        ({"categories": {"security": {"digest": "daily"}}}, "categories.security.digest", "required"),
        ({"categories": {"securty": {"digest": "off"}}}, "categories.securty", "did you mean 'security'"),
        ({"workflows": {"lost": {"digest": "off"}}}, "workflows.lost", "no workflow"),
        ({"categories": {"a b": {"digest": "off"}}}, "categories.a b", "letters"),
        ({"categories": {"a" * 101: {"digest": "off"}}}, "categories." + "a" * 101, "100"),
        ({"categories": {f"c{n}": {"digest": "off"} for n in range(201)}}, "categories", "200"),
        ({"channels": {"fax": False}}, "channels.fax", "email"),
        ({"channels": {"email": "perhaps"}}, "channels.email", "boolean"),
        ({"channels": {"push": False}}, "channels.push", "switchable"),
        ({"digest": "monthly"}, "digest", "weekly"),
        ({"colour": None}, "colour", "unknown field"),
        ({"quiet_hours": {"start": "22:00"}}, "quiet_hours.end", "required"),
        ({"quiet_hours": {"start": "24:00", "end": "07:00"}}, "quiet_hours.start", "23:59"),
    ],
)
async def test_invalid_patch_is_rejected_with_a_field_error(api, patch, field, expected_text):
    await api.patch("/v1/settings", {"switchable_channels": ["email", "sms"]})
    await api.put("/v1/categories/security", {"required": True})
    await api.create_workflow("reset", "sms", category="security")
    errors = (await api.patch(ANA_PREFERENCES, patch, status=400))["errors"]
    assert expected_text in " ".join(errors[field]), errors
    assert (await api.get(ANA_PREFERENCES))["data"] == {}


async def test_unknown_name_stored_before_any_definition_does_not_block_updates(api):
    await api.patch(ANA_PREFERENCES, {"categories": {"old": {"digest": "daily"}}})
    await api.create_workflow("won", "email")
    assert (await api.patch(ANA_PREFERENCES, {"digest": "weekly"}))["data"]["categories"] == {
        "old": {"digest": "daily"}
    }


async def test_direct_send_key_is_treated_as_a_workflow_in_preferences(api):
    await api.create_workflow("won", "email")
    await api.create_recipient()
    send = {"key": "receipt", "to": ["ana"], "channels": ["sms"], "content": {"subject": "Hi", "text": "Hi"}}
    await api.post("/v1/send", send | {"idempotency_key": "1"})
    await api.wait_for_messages(1, "sent")
    await api.patch(ANA_PREFERENCES, {"workflows": {"receipt": {"channels": {"sms": False}}}})
    await api.post("/v1/send", send | {"idempotency_key": "2"})
    await api.wait_for_messages(1, "skipped")


async def test_view_contains_resolved_categories_channels_and_time_zone(api):
    await api.patch("/v1/settings", {"switchable_channels": ["email", "sms"], "time_zone": "Europe/Paris"})
    await api.put("/v1/categories/security", {"required": True, "title": "Security"})
    await api.create_workflow("reset", "email", category="security")
    await api.create_workflow("won", "email", "in_app", category="deals", digest="daily")
    await api.create_workflow("lost", "sms", category="deals")
    await api.create_recipient()
    assert (await api.get(ANA_PREFERENCES))["time_zone"] == "Europe/Paris"
    await api.put("/v1/workspaces/w", {"time_zone": "Asia/Tokyo"})
    await api.put("/v1/workspaces/w/preferences", {"quiet_hours": {"start": "22:00", "end": "7:00"}})

    view = await api.patch(ANA_PREFERENCES, {"channels": {"sms": False}}, workspace="w")
    deals, security = view.pop("categories")
    assert view == {
        "data": {"channels": {"sms": False}},
        "workspace": "w",
        "channels": ["email", "sms"],
        "time_zone": "Asia/Tokyo",
        "quiet_hours": {"start": "22:00", "end": "07:00"},
    }
    assert (deals["workflows"], deals["digest"], deals["required"]) == (["lost", "won"], "daily", False)
    assert deals["channels"] == {"email": True, "sms": False, "in_app": True}
    assert (security["title"], security["required"], security["digest"]) == ("Security", True, "off")
    assert security["channels"] == {"email": True, "sms": True}
    assert (await api.get(ANA_PREFERENCES))["workspace"] is None
    await api.create_recipient(time_zone="asia/kolkata")
    assert (await api.get(ANA_PREFERENCES, workspace="w"))["time_zone"] == "Asia/Kolkata"


async def test_recipient_token_permissions_are_enforced(api):
    await api.create_recipient()
    await api.create_recipient("ben", workspace="w")
    defaults, change = "/v1/workspaces/w/preferences", {"digest": "daily"}
    member, non_member = await create_token_api(api, "ana", workspace="w"), await create_token_api(api, "ana")
    manager = await create_token_api(api, "ana", workspace="w", manage_workspace=True)

    assert (await non_member.patch(ANA_PREFERENCES, change))["data"] == change
    await non_member.get("/v1/recipients/ben/preferences", status=403)
    await non_member.get(defaults, status=404)
    await non_member.patch(defaults, change, status=404)
    await non_member.get(ANA_PREFERENCES, workspace="w", status=404)
    await member.patch(defaults, change, status=403)
    await manager.patch("/v1/workspaces/other/preferences", change, status=404)
    await manager.patch("/v1/preferences", change, status=403)
    await manager.patch(defaults, change)
    assert (await member.get(defaults))["data"] == change
    assert (await (await create_token_api(api, "ben")).get(defaults))["data"] == change

    await api.delete("/v1/recipients/ana")
    await non_member.patch(ANA_PREFERENCES, change, status=404)
