from pathlib import Path

from playwright.async_api import expect

from tests.audit.support import wait_for_entries


async def test_audit_page_lists_filters_and_exports_changes(console, api):
    key = await api.stack.admin.post(
        "/v1/keys", {"tenant": api.tenant, "name": "Deploy", "scopes": ["manage"]}
    )
    for text in "Hello", "<b>Hi</b>":
        await api.with_key(key["key"]).put("/v1/templates/welcome", {"channels": {"sms": {"text": text}}})
    await wait_for_entries(api, 2, resource="templates")
    await console.get_by_role("link", name="Audit log").click()
    entries = console.locator(".audit-log > li")
    await expect(entries.first).to_contain_text("key “Deploy”")
    await expect(entries.first.locator("del, ins")).to_have_text(["Hello", "<b>Hi</b>"])
    await entries.first.get_by_role("link", name="templates/welcome").click()
    await expect(entries).to_have_count(2)

    async with console.expect_download() as download:
        await console.get_by_role("link", name="Export CSV").click()
    response = await api.request("GET", "/v1/audit/export", params={"resource": "templates/welcome"})
    assert Path(await (await download.value).path()).read_bytes() == response.content

    await api.create_workflow("note", "sms", data_schema={"properties": {"size": {"enum": ["<1", ">1"]}}})
    await wait_for_entries(api, 1, resource="workflows")
    await console.goto("/console/audit?resource=workflows")
    await expect(entries).to_contain_text('["<1", ">1"]')

    await console.get_by_label("Since").fill("2999-01-01T00:00")
    await console.get_by_role("button", name="Search").click()
    await expect(console.get_by_text("No change matches")).to_be_visible()


async def test_settings_page_loses_no_edit_and_explains_errors(console, api):
    async def save_settings():
        async with console.expect_navigation():
            await console.get_by_role("button", name="Save settings").click()

    await console.goto("/console/settings")
    other_changes = {"time_zone": "Asia/Tokyo", "digest_day": "fri", "delivery_allowlist": []}
    await api.patch("/v1/settings", other_changes)
    await console.get_by_label("Weekly digest day").select_option("tue")
    await console.get_by_label("Phone region").fill("xx")
    await console.get_by_label("Allowed origins").fill("https://app.example.test\nexample.test/inbox")
    await save_settings()
    await expect(console.locator(".field-error")).to_have_text(
        ["Someone else has since changed this to fri."]
    )
    assert (await api.get("/v1/settings"))["digest_day"] == "fri"

    await save_settings()
    await expect(console.locator(".field-error")).to_contain_text(["example.test/inbox: write an origin"])
    await console.get_by_label("Allowed origins").fill("https://app.example.test")
    await save_settings()
    await expect(console.locator(".field-error")).to_contain_text(["'XX' is not a country"])
    await console.get_by_label("Phone region").fill("gb")
    await save_settings()
    await expect(console.get_by_role("status")).to_have_text("The settings are saved.")
    own_changes = {"digest_day": "tue", "phone_region": "GB", "origins": ["https://app.example.test"]}
    assert (other_changes | own_changes).items() <= (await api.get("/v1/settings")).items()
