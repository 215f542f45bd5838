"""The preference page API, which the hosted page and the React component display."""

import random

import pytest

from tests.support.stack import wait_until
from tocsin import AsyncClient

PAGE = "/v1/recipients/ana/preference-page"
PREFERENCES = "/v1/recipients/ana/preferences"
CHANNELS = ["email", "sms", "push", "in_app"]
ADDRESSES = {"email": "ana@example.test", "sms": "+442079460123"}
WORKFLOWS = {
    "shipped": (["email", "sms", "in_app"], {"category": "orders"}),
    "delayed": (["email", "sms"], {"category": "orders", "digest": "daily"}),
    "lost": (["email", "push"], {"category": "orders", "urgent": True}),
    "offer": (["email", "sms", "in_app"], {"category": "news", "marketing": True}),
    "release": (["email"], {"category": "news"}),
    "sale": (["email", "sms"], {"category": "sales", "marketing": True}),
    "code": (["email", "sms"], {"category": "security"}),
    "upgrade": (["email"], {"category": "security", "marketing": True}),
}
CATEGORIES = sorted({fields["category"] for _, fields in WORKFLOWS.values()})
DIGESTS = ["off", "hourly", "daily", "weekly"]


async def create_workflows(api, workflows):
    for key, (steps, fields) in workflows.items():
        await api.create_workflow(key, *steps, **fields)
        await api.post("/v1/explain", {"workflow": key, "to": "ana"})  # Waits for replication to policy.


async def create_token_api(api, **fields):
    return api.with_key((await api.post("/v1/tokens", {"recipient": "ana", **fields}))["token"])


def get_states(page):
    return {
        (category["category"], switch["channel"]): switch["state"]
        for category in page["categories"]
        for switch in category["channels"]
    }


def generate_document(generator, is_personal):
    def generate_choice():
        channels = {name: generator.random() < 0.5 for name in CHANNELS if generator.random() < 0.25}
        return {"channels": channels, "digest": generator.choice([None] * 8 + DIGESTS)}

    document = generate_choice() | {
        "categories": {name: generate_choice() for name in CATEGORIES if generator.random() < 0.4},
        "workflows": {name: generate_choice() for name in WORKFLOWS if generator.random() < 0.4},
    }
    if is_personal:
        document["marketing"] = {
            name: generator.random() < 0.7 for name in ADDRESSES if generator.random() < 0.6
        }
    return document


async def randomize_recipient(api, generator):
    addresses = {"email": ADDRESSES["email"], "phone": ADDRESSES["sms"]}
    profile = {name: value for name, value in addresses.items() if generator.random() < 0.85}
    await api.put("/v1/recipients/ana", profile | {"workspace": generator.choice([None, "north"])})
    await api.put("/v1/categories/security", {})  # So that the documents can name it.
    await api.put("/v1/preferences", generate_document(generator, False))
    await api.put("/v1/workspaces/north/preferences", generate_document(generator, False))
    await api.put(PREFERENCES, generate_document(generator, True))
    await api.put(PREFERENCES, generate_document(generator, True), workspace="north")
    await api.put("/v1/categories/security", {"required": generator.random() < 0.7})
    for entry in (await api.get("/v1/suppressions"))["items"]:
        await api.delete(f"/v1/suppressions/{entry['id']}")
    if generator.random() < 0.3:
        channel, reason = generator.choice([*ADDRESSES]), generator.choice(["bounce", "complaint"])
        await api.post(
            "/v1/suppressions", {"channel": channel, "address": ADDRESSES[channel], "reason": reason}
        )


async def assert_page_matches_explain(api, page):
    decisions = {}
    for key, (_, fields) in WORKFLOWS.items():
        for step in (await api.post("/v1/explain", {"workflow": key, "to": "ana"}))["steps"]:
            if step["reason"] != "no_address":
                decisions.setdefault((fields["category"], step["channel"]), {})[key] = step["decision"]
    expected_states = {}
    for cell, by_workflow in decisions.items():
        is_sent = [decision != "skip" for decision in by_workflow.values()]
        expected_states[cell] = "on" if all(is_sent) else "mixed" if any(is_sent) else "off"
    assert get_states(page) == expected_states
    for category in page["categories"]:
        if category["digest"] and (value := category["digest"]["value"]) != "mixed":
            for key, decision in decisions[category["category"], "email"].items():
                is_digested = value != "off" and not WORKFLOWS[key][1].get("urgent")
                assert decision in ("skip", "digest" if is_digested else "send")


async def test_page_matches_explain_before_and_after_random_changes(api):
    await api.create_recipient()
    await create_workflows(api, WORKFLOWS)
    token_api, generator = await create_token_api(api), random.Random(28)
    seen_states, seen_statuses = set(), set()
    for _ in range(20):
        await randomize_recipient(api, generator)
        before = await token_api.get(PAGE)
        await assert_page_matches_explain(api, before)
        seen_states.update(get_states(before).values())

        category = generator.choice(before["categories"])
        switch, is_enabled = generator.choice(category["channels"]), generator.random() < 0.6
        choice = {"channels": {switch["channel"]: is_enabled}}
        if category["digest"]:
            choice["digest"] = generator.choice(DIGESTS)
        response = await token_api.request("PATCH", PAGE, json={"categories": {category["category"]: choice}})
        after = await token_api.get(PAGE)
        seen_statuses.add(response.status_code)
        if response.status_code == 409:
            assert not switch["editable"] and after == before
            continue
        assert response.json() == after
        await assert_page_matches_explain(api, after)
        expected_state = "off" if not is_enabled else "mixed" if switch["needs_consent"] else "on"
        assert get_states(after) == get_states(before) | {
            (category["category"], switch["channel"]): expected_state
        }
        [digest] = [
            item["digest"] for item in after["categories"] if item["category"] == category["category"]
        ]
        assert (digest and digest["value"]) == choice.get("digest")
    assert (seen_states, seen_statuses) == ({"on", "off", "mixed"}, {200, 409})


async def test_page_lists_only_messages_that_can_reach_the_recipient(api):
    await api.put("/v1/recipients/ana", {"email": "ana@example.test"})
    await api.put("/v1/categories/winback", {"hidden": True})
    await api.put("/v1/categories/code", {"required": True})
    fetch = {"fetch": {"url": "https://crm.example.test/profile", "as": "recipient"}}
    workflows = {
        "orders": (["email", "sms", "push", "console"], {}),
        "crm-sync": (["webhook"], {}),
        "invoice": ([{"channel": "email", "to": "workspace"}], {}),
        "winback": (["email", "slack"], {}),
        "code": (["telegram"], {}),
        "fetched": ([fetch, "sms"], {}),
    }
    await create_workflows(api, workflows)
    token_api = await create_token_api(api)
    page = await token_api.get(PAGE)
    assert get_states(page) == {("fetched", "sms"): "on", ("orders", "email"): "on"}
    assert page["notes"] == ["These preferences are for a***@example.test."]
    assert page["other_channels"] == ["sms"]
    page = await token_api.get(PAGE, include_channel="sms")
    assert ("orders", "sms") in get_states(page) and page["other_channels"] == []
    assert [item["category"] for item in (await api.get(PAGE))["categories"] if item["hidden"]] == ["winback"]


async def test_campaign_topic_needs_consent_which_can_be_given_for_sms(api):
    await api.create_recipient()
    await create_workflows(api, {"newsletter": (["sms"], {})})
    await api.post("/v1/audiences/all/members", {"recipients": ["ana"]})
    await api.put("/v1/campaigns/june", {"workflow": "newsletter", "audience": "all"})

    async def has_state(state):
        return get_states(await api.get(PAGE)) == {("newsletter", "sms"): state}

    await wait_until(lambda: has_state("mixed"))
    page = await api.get(PAGE)
    assert page["categories"][0]["notes"] == ["Marketing by SMS is not sent without your consent, below."]
    assert [switch["channel"] for switch in page["marketing"]] == ["email", "sms"]
    assert get_states(await api.patch(PAGE, {"marketing": {"sms": True}})) == {("newsletter", "sms"): "on"}
    await api.post("/v1/campaigns/june/start")
    await api.wait_for_messages(1, "sent")

    await api.patch(PAGE, {"marketing": {"sms": False}})
    await api.delete("/v1/campaigns/june")
    await wait_until(lambda: has_state("on"))


async def test_change_without_effect_is_rejected_and_nothing_is_saved(api):
    await api.create_recipient()
    await api.patch("/v1/settings", {"switchable_channels": ["email", "sms"]})
    await api.put("/v1/categories/security", {"required": True})
    await create_workflows(api, {key: WORKFLOWS[key] for key in ("shipped", "sale", "code")})
    await api.post("/v1/suppressions", {"channel": "sms", "address": ADDRESSES["sms"]})
    token_api = await create_token_api(api)
    assert (await token_api.get(PAGE))["warnings"][0].startswith("SMS: messages to your address are blocked")
    for change, expected_detail in [
        ({"categories": {"security": {"channels": {"email": False}}}}, "“Security by Email” cannot"),
        ({"categories": {"orders": {"channels": {"in_app": False}}}}, "“Orders by In-app” cannot"),
        ({"categories": {"orders": {"channels": {"sms": True}}}}, "“Orders by SMS” cannot"),
        ({"categories": {"sales": {"channels": {"email": True}}}}, "“Sales by Email” cannot"),
        ({"marketing": {"sms": True}}, "“Marketing by SMS” cannot"),
        ({"marketing": {"in_app": True}}, "The available choices have changed"),
        ({"categories": {"security": {"digest": "daily"}}}, "The available choices have changed"),
        ({"categories": {"deleted": {"channels": {"email": False}}}}, "The available choices have changed"),
        ({"quiet_hours": {"start": "09:00", "end": "09:00"}}, "Quiet hours need a start time"),
    ]:
        problem = await token_api.patch(PAGE, change | {"time_zone": "Asia/Tokyo"}, status=409)
        assert problem["detail"].startswith(expected_detail)
    assert (await api.get(PREFERENCES))["data"] == {}
    assert (await api.get("/v1/recipients/ana/consents"))["items"] == []

    change = {
        "marketing": {"email": True},
        "categories": {"sales": {"channels": {"email": True, "sms": False}}},
    }
    assert get_states(await token_api.patch(PAGE, change))["sales", "email"] == "on"


async def test_stop_reply_to_one_number_is_shown_as_warning(api):
    await api.create_recipient()
    entry = {"channel": "sms", "address": ADDRESSES["sms"], "reason": "opt_out", "sender": "+15005550006"}
    await api.post("/v1/suppressions", entry)
    [warning] = (await api.get(PAGE))["warnings"]
    assert "START" in warning


async def test_chosen_time_zone_releases_held_message_and_survives_profile_sync(api):
    api.stack.set_clock("2030-01-15T23:00:00Z")
    await api.create_recipient(time_zone="UTC")
    await api.create_workflow("note", "email")
    await api.patch(PAGE, {"quiet_hours": {"start": "22:00", "end": "07:00"}})
    await api.trigger("note")
    await api.wait_for_messages(1, "held")
    await api.patch(PAGE, {"time_zone": "asia/tokyo"})
    await api.wait_for_messages(1, "sent")
    await api.create_recipient(time_zone="Europe/Lisbon")
    assert (await api.post("/v1/explain", {"workflow": "note", "to": "ana"}))["time_zone"] == "Asia/Tokyo"
    assert (await api.patch(PAGE, {"time_zone": None}))["time_zone"] == "Europe/Lisbon"
    assert "time_zone" in (await api.patch("/v1/preferences", {"time_zone": "UTC"}, status=400))["errors"]


async def test_workspace_token_changes_only_its_workspace(api):
    await api.create_recipient(workspace="south")
    await api.put("/v1/workspaces/north", {"name": "Northwind"})
    await api.patch(PREFERENCES, {"marketing": {"email": True}})
    token_api = await create_token_api(api, workspace="north")
    page = await token_api.patch(PAGE, {"marketing": {"email": False}})
    assert page["notes"][1] == "Your choices here apply only to messages from Northwind."
    assert not page["marketing"][0]["granted"] and (await api.get(PAGE))["marketing"][0]["granted"]
    await token_api.get(PAGE, workspace="south", status=404)
    await token_api.get("/v1/recipients/bob/preference-page", status=403)
    await api.delete("/v1/recipients/ana")
    await token_api.patch(PAGE, {"time_zone": "UTC"}, status=404)


async def test_language_follows_parameter_then_recipient_then_browser(api):
    await api.create_recipient()
    await api.put(
        "/v1/categories/orders", {"locales": {"fr": {"title": "Commandes"}, "fi": {"title": "Tilaukset"}}}
    )
    await create_workflows(api, {"orders": (["email"], {})})

    async def get_language_and_title(**params):
        response = await api.request("GET", PAGE, {"Accept-Language": "ko, fr-CA;q=0.8"}, params=params)
        return response.json()["locale"], response.json()["categories"][0]["title"]

    assert await get_language_and_title() == ("fr", "Commandes")
    await api.create_recipient(locale="fi")
    assert await get_language_and_title() == ("fr", "Tilaukset")
    assert await get_language_and_title(locale="en") == ("en", "Orders")
    async with AsyncClient(api.stack.settings.public_url, api.key) as client:
        page = await client.preferences.update_page("ana", {"marketing": {"email": True}}, locale="ar")
        assert (page.direction, page.marketing[0].granted) == ("rtl", True)


@pytest.mark.parametrize(
    ("texts", "expected_error"),
    [
        ({"sav": "OK"}, "page_texts.de.sav"),
        ({"switch_label": "{topik}"}, "this text's placeholders are: {topic}, {channel}"),
    ],
)
async def test_invalid_text_override_is_rejected(api, texts, expected_error):
    assert (
        expected_error
        in (await api.patch("/v1/settings", {"page_texts": {"de": texts}}, status=400))["detail"]
    )
