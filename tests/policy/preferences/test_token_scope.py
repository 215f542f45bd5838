"""A recipient token cannot read other workspaces' data or other recipients' `/v1/send` keys."""

from tests.policy.support import ANA_PREFERENCES, create_token_api
from tocsin_events import ids

KEY = "debt-collection-acme-ltd"
BEN = "/v1/recipients/ben/preferences"
EMAIL_OFF = {"channels": {"email": False}}


async def send_content(api, to="ana", **fields):
    body = {"key": KEY, "to": [to], "channels": ["email"], "content": {"subject": "Hi", "text": "Hi"}}
    response = await api.post("/v1/send", body | fields | {"idempotency_key": ids.generate_id()})
    [message] = await api.wait_for_messages(1, trigger_id=response["trigger_id"])
    return message


async def get_listed_keys(api, path, **params):
    view = await api.get(path, **params)
    return {row["category"]: row["workflows"] for row in view["categories"]}


async def test_workspace_token_omits_rows_of_other_workspaces(api):
    await api.create_recipient()
    for params in ({}, {"workspace": "east"}, {"workspace": "west"}):
        await api.patch(ANA_PREFERENCES, {"marketing": {"email": True}}, **params)
    workspace_token, general_token = (
        await create_token_api(api, "ana", workspace="east"),
        await create_token_api(api, "ana"),
    )
    for path in ("/v1/recipients/ana/choices", "/v1/recipients/ana/consents"):
        assert {row["workspace"] for row in (await workspace_token.get(path))["items"]} == {None, "east"}
        assert {row["workspace"] for row in (await general_token.get(path))["items"]} == {
            None,
            "east",
            "west",
        }


async def test_workspace_token_resolves_preferences_in_the_token_workspace(api):
    await api.create_recipient(workspace="west")
    await api.put("/v1/workspaces/west/preferences", {"quiet_hours": {"start": "22:00", "end": "07:00"}})
    workspace_token = await create_token_api(api, "ana", workspace="east")
    for view in (
        await workspace_token.get(ANA_PREFERENCES),
        await workspace_token.patch(ANA_PREFERENCES, {"digest": "daily"}),
    ):
        assert (view["workspace"], view["quiet_hours"]) == ("east", None)


async def test_direct_send_key_is_listed_only_for_its_recipients(api):
    await api.create_recipient()
    await api.create_recipient("ben", workspace="east")
    await send_content(api)
    ben = await create_token_api(api, "ben")
    assert (
        await get_listed_keys(api, ANA_PREFERENCES)
        == await get_listed_keys(api, "/v1/preferences")
        == {KEY: [KEY]}
    )
    assert await get_listed_keys(api, BEN) == await get_listed_keys(ben, BEN) == {}
    assert await get_listed_keys(ben, "/v1/workspaces/east/preferences") == {}
    assert (await api.patch(BEN, {"digest": "daily"}))["categories"] == []


async def test_error_does_not_suggest_another_recipients_key(api):
    await api.put("/v1/categories/orders", {})
    await api.create_recipient()
    await api.create_recipient("ben")
    await send_content(api)
    ben = await create_token_api(api, "ben")
    assert KEY not in str(await ben.patch(BEN, {"workflows": {"debt-collection": EMAIL_OFF}}, status=400))
    await api.patch(BEN, {"workflows": {KEY: EMAIL_OFF}})
    assert (await send_content(api, "ben"))["reason"] == "preference"


async def test_workspace_token_omits_keys_sent_in_another_workspace(api):
    await api.create_recipient()
    await send_content(api, workspace="west")
    assert await get_listed_keys(await create_token_api(api, "ana", workspace="east"), ANA_PREFERENCES) == {}
    assert await get_listed_keys(await create_token_api(api, "ana", workspace="west"), ANA_PREFERENCES) == {
        KEY: [KEY]
    }


async def test_erasure_removes_the_recipients_keys(api):
    await api.create_recipient()
    await send_content(api)
    await api.delete("/v1/recipients/ana")
    await api.create_recipient()
    assert await get_listed_keys(api, ANA_PREFERENCES) == {}


async def test_preferences_for_keys_recorded_by_0_1_0_are_editable(api):
    await api.put("/v1/categories/orders", {})
    sql = (
        "INSERT INTO direct_send_keys VALUES ($1, $2, 'billing', '{email}'), ($1, 'tips', 'help', '{email}')"
    )
    await api.stack.runtimes["policy"].db.execute(sql, api.tenant, KEY)
    await api.create_recipient()
    await api.put(ANA_PREFERENCES, {"categories": {"billing": EMAIL_OFF}, "workflows": {"tips": EMAIL_OFF}})
    ana = await create_token_api(api, "ana")
    assert await get_listed_keys(ana, ANA_PREFERENCES) == {"billing": [], "help": ["tips"], "orders": []}
    view = await ana.patch(ANA_PREFERENCES, {"categories": {"billing": {"channels": {"email": True}}}})
    assert (view["categories"][0]["used_channels"], view["categories"][0]["channels"]["email"]) == (
        ["email"],
        True,
    )
