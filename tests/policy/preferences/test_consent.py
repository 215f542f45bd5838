"""Marketing consent, unsubscribe links and bulk consent changes."""

import re
from urllib.parse import urlsplit

from tests.policy.support import ANA_PREFERENCES, SENT, create_token_api, trigger_and_get_outcomes

NO_CONSENT = ("skipped", "no_consent")
ONE_CLICK = {"List-Unsubscribe": "One-Click"}
PAGE_PATH = "/v1/recipients/ana/preference-page"


def get_unsubscribe_path(received):
    assert received.message["List-Unsubscribe-Post"] == "List-Unsubscribe=One-Click"
    return urlsplit(re.search("<(.*)>", received.message["List-Unsubscribe"])[1]).path


async def list_consents(api):
    items = (await api.get("/v1/recipients/ana/consents"))["items"]
    return [(item["channel"], item["granted"], item["source"]) for item in reversed(items)]


async def upsert_consent(api, granted, **fields):
    await api.post(
        "/v1/recipients", {"recipients": [{"id": "ana", "marketing": {"email": granted}, **fields}]}
    )
    return (await api.get(ANA_PREFERENCES))["data"]["marketing"]["email"]


async def test_marketing_requires_recipient_consent_per_channel_except_in_app(api):
    await api.put("/v1/categories/sale", {"required": True})
    await api.create_workflow("sale", "email", "sms", "in_app", marketing=True)
    await api.create_recipient(workspace="w")
    for defaults in "/v1/preferences", "/v1/workspaces/w/preferences":
        assert (
            "marketing.email"
            in (await api.patch(defaults, {"marketing": {"email": True}}, status=400))["errors"]
        )
    assert await trigger_and_get_outcomes(api, "sale", count=3) == [NO_CONSENT, NO_CONSENT, SENT]

    await (await create_token_api(api, "ana")).patch(ANA_PREFERENCES, {"marketing": {"email": True}})
    assert await trigger_and_get_outcomes(api, "sale", count=3) == [SENT, NO_CONSENT, SENT]
    await api.patch(ANA_PREFERENCES, {"categories": {"sale": {"channels": {"email": False}}}})
    assert (await trigger_and_get_outcomes(api, "sale", count=3))[0] == ("skipped", "preference")
    await api.delete(ANA_PREFERENCES)
    assert await list_consents(api) == [("email", True, "recipient"), ("email", False, "api")]


async def test_marketing_unsubscribe_applies_to_all_marketing_workflows(api, smtp_server):
    for season in "spring", "summer":
        await api.create_workflow(season, "email", marketing=True)
    await api.create_recipient()
    await api.patch(ANA_PREFERENCES, {"marketing": {"email": True}}, workspace="w")
    await trigger_and_get_outcomes(api, "spring", workspace="w")
    assert (
        await api.stack.http.post(get_unsubscribe_path(smtp_server.received[0]), data=ONE_CLICK)
    ).status_code == 200
    assert await trigger_and_get_outcomes(api, "summer", workspace="w") == [NO_CONSENT]
    assert not await upsert_consent(api, True, consent_at="2999-01-01T00:00:00Z")


async def test_unsubscribe_get_is_read_only_and_post_is_idempotent(api, smtp_server):
    await api.create_workflow("sale", "email", marketing=True)
    await api.create_recipient()
    await upsert_consent(api, True, consent_source="sign-up form")
    await trigger_and_get_outcomes(api, "sale")
    http, link = api.stack.http, get_unsubscribe_path(smtp_server.received[0])
    for method in "HEAD", "GET":
        assert (await http.request(method, link, follow_redirects=True)).status_code == 200
    assert await trigger_and_get_outcomes(api, "sale") == [SENT]

    assert (await http.post(link, data=ONE_CLICK)).status_code == 200
    assert (await http.post(link, files={"List-Unsubscribe": (None, "One-Click")})).status_code == 200
    assert await list_consents(api) == [("email", True, "sign-up form"), ("email", False, "unsubscribe link")]


async def test_unsubscribe_can_exceed_the_entry_limit_without_blocking_updates(api, smtp_server):
    await api.create_recipient()
    await api.put(ANA_PREFERENCES, {"categories": {f"c{n}": {"digest": "off"} for n in range(200)}})
    await api.create_workflow("news", "email")
    await trigger_and_get_outcomes(api, "news")
    await api.stack.http.post(get_unsubscribe_path(smtp_server.received[0]), data=ONE_CLICK)
    assert await trigger_and_get_outcomes(api, "news") == [("skipped", "preference")]

    document = (await api.patch(ANA_PREFERENCES, {"channels": {"sms": False}}))["data"]
    assert (len(document["categories"]), document["channels"]) == (201, {"sms": False})
    assert (await api.put(ANA_PREFERENCES, document))["data"] == document


async def test_unsubscribe_overrides_only_its_category_in_every_workspace(api, smtp_server):
    await api.create_workflow("won", "email", "sms", category="deals")
    await api.create_workflow("news", "email")
    await api.create_recipient()
    email_on = {"channels": {"email": True}}
    await api.put(ANA_PREFERENCES, {"workflows": {"won": email_on}})
    await api.put(ANA_PREFERENCES, email_on, workspace="a")
    await api.put(
        ANA_PREFERENCES, {"categories": {"deals": email_on}, "workflows": {"won": email_on}}, workspace="b"
    )
    await trigger_and_get_outcomes(api, "won", count=2)
    await api.stack.http.post(get_unsubscribe_path(smtp_server.received[0]), data=ONE_CLICK)
    for workspace in None, "a", "b", "c":
        assert await trigger_and_get_outcomes(api, "won", count=2, workspace=workspace) == [
            ("skipped", "preference"),
            SENT,
        ]
    assert await trigger_and_get_outcomes(api, "news") == [SENT]


async def test_unsubscribe_excludes_required_email_forged_tokens_and_erased_recipients(api, smtp_server):
    await api.put("/v1/categories/reset", {"required": True})
    await api.create_recipient()
    for workflow in "reset", "news":
        await api.create_workflow(workflow, "email")
        await trigger_and_get_outcomes(api, workflow)
    assert "List-Unsubscribe" not in smtp_server.received[0].message
    link = get_unsubscribe_path(smtp_server.received[1])
    assert (await api.stack.http.post(link.replace("/Wy", "/Wz"))).status_code == 404
    assert (await api.stack.http.post(link[:-1])).status_code == 404

    await api.delete("/v1/recipients/ana")
    assert (await api.stack.http.post(link)).status_code == 200
    assert (await api.get("/v1/recipients/ana/choices"))["items"] == []


async def test_bulk_upsert_does_not_override_an_opt_out(api):
    assert not await upsert_consent(api, False, consent_at="2026-03-01T00:00:00Z")
    assert not await upsert_consent(api, True)
    assert not await upsert_consent(api, True, consent_at="2026-02-01T00:00:00Z")
    assert await upsert_consent(api, True, consent_at="2026-04-01T00:00:00Z", consent_source="shop")
    latest = (await api.get("/v1/recipients/ana/consents"))["items"][0]
    assert (latest["source"], latest["at"]) == ("shop", "2026-04-01T00:00:00Z")

    await api.patch(ANA_PREFERENCES, {"marketing": {"email": False}})
    assert not await upsert_consent(api, True, consent_at="2999-01-01T00:00:00Z")


async def test_recipient_opt_out_after_a_bulk_opt_out_blocks_bulk_consent(api):
    await upsert_consent(api, False, consent_at="2026-03-01T00:00:00Z")
    await (await create_token_api(api, "ana")).patch(ANA_PREFERENCES, {"marketing": {"email": True}})
    await (await create_token_api(api, "ana")).patch(ANA_PREFERENCES, {"marketing": {"email": False}})
    await upsert_consent(api, False)
    assert not await upsert_consent(api, True, consent_at="2999-01-01T00:00:00Z")


async def test_bulk_opt_out_withdraws_workspace_consent(api):
    await api.create_workflow("sale", "email", marketing=True)
    await api.create_recipient()
    await api.patch(ANA_PREFERENCES, {"marketing": {"email": True}}, workspace="w")
    await upsert_consent(api, False)
    assert await trigger_and_get_outcomes(api, "sale", workspace="w") == [NO_CONSENT]


async def get_consent_by_workspace(api):
    items = (await api.get("/v1/recipients/ana/choices"))["items"]
    return {item["workspace"]: item["data"].get("marketing") for item in items}


async def test_withdrawal_applies_to_every_workspace(api):
    await api.create_recipient()
    await api.patch(ANA_PREFERENCES, {"marketing": {"email": True, "sms": True}}, workspace="east")
    await api.patch(ANA_PREFERENCES, {"digest": "daily"}, workspace="west")
    ana = await create_token_api(api, "ana")
    await ana.patch(PAGE_PATH, {"marketing": {"email": False}})
    assert await get_consent_by_workspace(api) == {
        None: {"email": False},
        "east": {"email": False, "sms": True},
        "west": None,
    }
    assert (await list_consents(api))[2:] == [("email", False, "recipient")] * 2


async def test_withdrawal_rejects_unauthorized_callers_and_unknown_channels(api):
    await api.create_recipient()
    ana, body = await create_token_api(api, "ana"), {"marketing": {"email": False}}
    await (await create_token_api(api, "ben")).patch(PAGE_PATH, body, status=403)
    await ana.patch(PAGE_PATH, {"marketing": {"fax": False}}, status=400)
    assert await get_consent_by_workspace(api) == {}

    await api.delete("/v1/recipients/ana")
    await ana.patch(PAGE_PATH, body, status=404)
