import re

import pytest
from playwright.async_api import expect

from tests.support.stack import find_free_port, run_stack, wait_until
from tocsin_runtime.security.tokens import UnsubscribeClaims

PREFERENCES = "/v1/recipients/ana/preferences"


@pytest.fixture(autouse=True)
async def recipient_and_workflows(api):
    await api.create_recipient()
    await api.create_workflow("deal-won", "email", "sms", category="deals")
    await api.create_workflow("code", "sms", category="security")
    await api.put("/v1/categories/security", {"required": True})
    await api.post("/v1/explain", {"workflow": "code", "to": "ana"})  # Waits for replication to policy.


def build_link(api, **fields):
    return f"/preferences/{api.stack.keys.issue_link_token(UnsubscribeClaims(api.tenant, 'ana', **fields))}"


async def save_preferences(page):
    await page.get_by_role("button", name="Save preferences").click()
    await expect(page.get_by_role("status")).to_have_text("Your preferences are saved.")


async def trigger_and_get_statuses(api, workflow="deal-won", count=2, **fields):
    messages = await api.wait_for_messages(count, trigger_id=await api.trigger(workflow, **fields))
    return {message["channel"]: message["status"] for message in messages}


async def test_preference_saved_through_email_link_applies_to_next_message(api, page):
    channels = {"email": {"subject": "Won", "text": "{{ preferences_url }}"}, "sms": {"text": "Won"}}
    await api.put("/v1/templates/deal-won", {"channels": channels})
    await trigger_and_get_statuses(api)
    [email] = await api.list_sandbox_items(channel="email")
    await page.goto(re.search(r"http\S+/preferences/\S+", email["content"]["text"])[0])
    await expect(page.get_by_label("Security by SMS")).to_be_disabled()
    await page.get_by_label("Deals by SMS").uncheck()
    await save_preferences(page)
    assert (await api.get(PREFERENCES))["data"] == {"categories": {"deals": {"channels": {"sms": False}}}}
    assert await trigger_and_get_statuses(api) == {"email": "sent", "sms": "skipped"}


async def test_controls_show_and_override_workflow_preferences(api, page):
    await api.create_workflow("deal-lost", "email", category="deals")
    workflows = {"deal-won": {"channels": {"sms": False}}, "deal-lost": {"channels": {"email": False}}}
    await api.patch(PREFERENCES, {"workflows": workflows})
    await page.goto(build_link(api))
    await expect(page.get_by_label("Deals by SMS")).not_to_be_checked()
    await expect(page.get_by_label("Deals by Email")).to_have_value("mixed")
    await page.get_by_label("Deals by SMS").check()
    await save_preferences(page)
    await expect(page.get_by_label("Deals by Email")).to_have_value("mixed")
    await page.get_by_label("Deals by Email").select_option(label="None")
    await save_preferences(page)
    assert await trigger_and_get_statuses(api) == {"email": "skipped", "sms": "sent"}


async def test_save_stores_changed_fields_and_preserves_concurrent_change(api, page):
    await page.goto(build_link(api))
    await api.patch(PREFERENCES, {"categories": {"deals": {"channels": {"sms": False}}}})
    await page.get_by_label("How often to email Deals").select_option("weekly")
    await page.get_by_label("Marketing by email").check()
    await page.get_by_label("Time zone").select_option(label="America/New York")
    await page.get_by_label("From", exact=True).fill("21:30")
    await page.get_by_role("button", name="Save preferences").click()
    await expect(page.get_by_role("alert")).to_contain_text("Nothing was saved. Quiet hours need")
    await page.get_by_label("To", exact=True).fill("07:00")
    await save_preferences(page)
    await expect(page.get_by_label("Do not disturb")).to_be_checked()
    assert (await api.get(PREFERENCES))["data"] == {
        "categories": {"deals": {"channels": {"sms": False}, "digest": "weekly"}},
        "quiet_hours": {"start": "21:30", "end": "07:00"},
        "marketing": {"email": True},
        "time_zone": "America/New_York",
    }


async def test_recipient_can_disable_inherited_quiet_hours(api, page):
    await api.patch("/v1/preferences", {"quiet_hours": {"start": "00:01", "end": "00:00"}})
    await page.goto(build_link(api))
    await page.get_by_label("Do not disturb").uncheck()
    await save_preferences(page)
    assert await trigger_and_get_statuses(api) == {"email": "sent", "sms": "sent"}


async def test_consent_withdrawal_applies_to_every_workspace(api, page):
    await api.create_workflow("offer", "email", marketing=True)
    for scope in {}, {"workspace": "other"}:
        await api.patch(PREFERENCES, {"marketing": {"email": True}}, **scope)
    await page.goto(build_link(api, workspace="acme"))
    await page.get_by_label("Marketing by email").uncheck()
    await save_preferences(page)
    for workspace in None, "acme", "other":
        assert await trigger_and_get_statuses(api, "offer", 1, workspace=workspace) == {"email": "skipped"}


async def test_workspace_branding_overrides_tenant_branding(api, page):
    await api.put("/v1/workspaces/north", {"name": "Northwind"})
    await api.put("/v1/branding", {"brand_color": "#000080", "footer": "1 High Street"})
    await api.put("/v1/branding", {"brand_color": "#FFD700"}, workspace="north")
    await page.goto(build_link(api, workspace="north"))
    await expect(page).to_have_title("Notification preferences · Northwind")
    await expect(page.get_by_text("1 High Street")).to_be_visible()
    await expect(page.get_by_role("button")).to_have_css("background-color", "rgb(255, 215, 0)")
    await expect(page.get_by_role("button")).to_have_css("color", "rgb(0, 0, 0)")


async def test_unsubscribe_requires_post_and_ignores_get_and_head(api, page):
    await trigger_and_get_statuses(api)
    [email] = await api.list_sandbox_items(channel="email")
    for url in (email["unsubscribe_url"], build_link(api, category="deals")):
        for method in ("HEAD", "GET"):
            assert (await api.stack.http.request(method, url, follow_redirects=True)).status_code == 200
    await page.goto(email["unsubscribe_url"])
    assert (await api.get(PREFERENCES))["data"] == {}
    await page.get_by_role("button", name="Unsubscribe").click()
    await expect(page.get_by_role("status")).to_contain_text("Email about Deals")
    assert await trigger_and_get_statuses(api) == {"email": "skipped", "sms": "sent"}


@pytest.mark.parametrize(
    ("claims", "expected_items"),
    [
        ({"marketing": True}, ["Marketing email"]),
        ({"marketing": True, "category": "deals"}, ["Marketing email", "Email about Deals"]),
        ({"category": "*"}, ["All optional email"]),
    ],
)
async def test_unsubscribe_confirmation_lists_the_scope_of_the_link(api, claims, expected_items):
    response = await api.stack.http.get(f"{build_link(api, **claims)}/unsubscribe")
    assert re.findall("<li>(.*?)</li>", response.text) == expected_items


async def test_category_that_became_required_is_not_confirmed_as_unsubscribed_or_saved(api):
    link, http = build_link(api, category="deals"), api.stack.http
    await api.put("/v1/categories/deals", {"required": True})
    for path in f"{link}/unsubscribe", link.replace("/preferences/", "/v1/unsubscribe/"):
        text = (await http.post(path)).text
        assert "unsubscribed" not in text and re.search("always sent|still sent", text)
    response = await http.post(link, data={"shown": '{"channel/deals/sms": "on"}'})
    assert response.status_code == 409 and "“Deals by SMS” cannot be changed" in response.text


async def test_recipient_without_stored_address_can_change_email(api):
    await api.put("/v1/recipients/ana", {})
    text = (await api.stack.http.get(build_link(api))).text
    assert "Deals by Email" in text and "Deals by SMS" not in text


async def test_recipient_can_opt_out_where_the_stored_address_is_missing_or_suppressed(api, page):
    await api.put("/v1/recipients/ana", {"email": "old@example.test"})
    await api.post(
        "/v1/suppressions", {"channel": "email", "address": "old@example.test", "reason": "bounce"}
    )
    recipient = {"id": "ana", "email": "new@example.test", "phone": "+442079460123"}
    assert await trigger_and_get_statuses(api, to=recipient) == {"email": "sent", "sms": "sent"}
    await page.goto(build_link(api))
    await expect(page.get_by_label("Deals by Email")).to_be_disabled()
    await expect(page.get_by_label("Deals by SMS")).to_be_hidden()
    await page.get_by_role("link", name="Show more settings").click()
    for label in "Deals by Email", "Deals by SMS":
        await expect(page.get_by_label(label)).to_be_checked()
        await page.get_by_label(label).uncheck()
    await save_preferences(page)
    await expect(page.get_by_label("Deals by SMS")).not_to_be_checked()
    await expect(page.get_by_role("link", name="Show more settings")).to_be_hidden()
    assert await trigger_and_get_statuses(api, to=recipient) == {"email": "skipped", "sms": "skipped"}


async def test_pages_use_recipient_locale_else_browser_language_and_tenant_texts(api, page):
    await api.patch("/v1/settings", {"page_texts": {"ar": {"topics": "<b>أخبارنا</b>"}}})
    await page.set_viewport_size({"width": 320, "height": 640})
    assert (
        "<h1>通知設定</h1>"
        in await (await page.request.get(build_link(api), headers={"Accept-Language": "ja"})).text()
    )
    await api.create_recipient(locale="ar-EG")

    async def has_override():
        await page.goto(build_link(api))
        return await page.get_by_role("heading", name="<b>أخبارنا</b>").count()

    await wait_until(has_override)
    await expect(page.locator("html")).to_have_attribute("lang", "ar")
    assert (await page.locator("bdi").first.bounding_box())["x"] > 160
    assert await page.evaluate("document.documentElement.scrollWidth") == 320
    await page.get_by_role("button", name="حفظ التفضيلات").click()
    await expect(page.get_by_role("status")).to_have_text("تم حفظ تفضيلاتك.")


async def test_link_cut_off_at_any_point_gives_a_translated_page(api):
    link = build_link(api, category="deals")
    for path in f"{link}/unsubscribe", link.replace("/preferences/", "/v1/unsubscribe/"):
        token_start = path.index(link.removeprefix("/preferences/"))
        for length in token_start - 1, token_start, token_start + 5, len(path) - 12, len(path) - 3:
            headers = {"Accept-Language": "de"}
            response = await api.stack.http.get(path[:length], headers=headers, follow_redirects=True)
            expected = "Einstellungen speichern" if response.is_success else "Dieser Link funktioniert nicht"
            assert expected in response.text, path[:length]


async def test_outage_page_omits_operator_text(postgres):
    internal_url = f"http://127.0.0.1:{find_free_port()}"
    async with run_stack(postgres, names=["admin"], internal_url=internal_url) as stack:
        token = stack.keys.issue_link_token(UnsubscribeClaims("acme", "ana"))
        response = await stack.http.get(f"/preferences/{token}", headers={"Accept-Language": "fr"})
    assert response.status_code >= 500 and "Veuillez réessayer" in response.text
    assert "TOCSIN_" not in response.text and "API" not in response.text


async def test_truncated_link_and_link_of_erased_recipient_are_rejected(api):
    http = api.stack.http
    assert "no longer valid" in (await http.get(build_link(api)[:-3])).text
    await api.delete("/v1/recipients/ana")

    async def is_rejected():
        return (await http.post(build_link(api), data={"shown": '{"quiet": "on"}'})).status_code == 404

    await wait_until(is_rejected)
    await api.get("/v1/recipients/ana", status=404)
