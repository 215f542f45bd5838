"""An open console page after an error, a repeated submit, a tenant switch or the end of its session."""

from playwright.async_api import expect

from tests.pages.test_console import click_button


async def sign_in(page, key):
    await page.get_by_label("API key or admin key").fill(key)
    await click_button(page, "Sign in")


async def test_double_click_and_reload_create_one_key(api, console):
    await console.goto("/console/keys")
    await console.get_by_role("button", name="Create key").dblclick()
    key = await console.locator(".secret").inner_text()
    await api.with_key(key).post("/v1/cancel", {}, status=400)
    await console.reload()
    await expect(console.locator(".secret")).to_have_count(0)
    assert len((await api.stack.admin.get("/v1/keys", tenant=api.tenant))["items"]) == 1


async def test_mistakes_keep_the_page_and_its_input(api, console):
    await api.create_workflow("note", "email")
    await api.put("/v1/pauses/stop", {"workflow": "note"})
    await console.goto("/console/workflows")
    await console.get_by_label("Rate at which to resume").fill("50")
    await click_button(console, "Resume")
    await expect(console.get_by_role("alert")).to_contain_text("rate")
    await expect(console.get_by_label("Rate at which to resume")).to_have_value("50")
    await expect(console).to_have_url("/console/workflows")


async def test_edits_survive_an_expired_session(api, console):
    await console.goto("/console/keys")
    await console.get_by_label("Name").fill("Checkout")
    await console.get_by_label("tokens: ").check()
    await console.route("/console/session", lambda route: route.abort())
    await console.context.clear_cookies()
    await click_button(console, "Create key")
    await expect(console.get_by_role("status")).to_contain_text("Your session has ended")
    await sign_in(console, api.stack.admin.key)
    await expect(console.get_by_label("Name")).to_have_value("Checkout")
    await click_button(console, "Create key")
    await expect(console.get_by_role("row").last).to_contain_text("trigger tokens")
    await expect(console.get_by_label("Name")).to_have_value("")
    assert len((await api.stack.admin.get("/v1/keys", tenant=api.tenant))["items"]) == 1


async def test_open_page_closes_when_its_key_is_revoked_and_keeps_edits(api, page):
    await api.stack.admin.put(f"/v1/tenants/{api.tenant}", {})
    key = await api.stack.admin.post("/v1/keys", {"tenant": api.tenant, "scopes": ["support"]})
    await page.goto("/console/suppressions")
    await sign_in(page, key["key"])
    await page.get_by_label("Address", exact=True).fill("ana@example.test")
    await api.stack.admin.delete(f"/v1/keys/{key['id']}")
    await expect(page.get_by_role("heading", name="Sign in")).to_be_visible()
    await sign_in(page, api.key)
    await expect(page.get_by_label("Address", exact=True)).to_have_value("ana@example.test")


async def test_tenant_switch_does_not_affect_other_tabs(api, console):
    other = await api.stack.create_tenant()
    await api.stack.admin.put(f"/v1/tenants/{other.tenant}", {"name": "Globex"})
    await other.create_workflow("globex-note", "in_app")
    await other.trigger("globex-note", {"id": "ana"})
    await other.wait_for_messages(1)
    form_tab = await console.context.new_page()
    await form_tab.goto("/console/members")
    await form_tab.get_by_label("Or group").fill("team")
    await console.goto("/console/messages")
    csrf = (await (await console.request.get("/console/session")).json())["csrf"]
    await console.request.post(f"/console/tenants/{other.tenant}/show", form={"csrf": csrf})
    async with console.expect_response("**/console/messages") as refresh:
        await expect(console.get_by_role("alert")).to_contain_text(
            "shows Acme, but another tab switched to Globex"
        )
    assert "globex-note" in await (await refresh.value).text()

    await click_button(form_tab, "Add member")
    await expect(form_tab.get_by_role("heading", name="Nothing was changed")).to_be_visible()
    await expect(console.get_by_text("globex-note")).to_have_count(0)
    await click_button(form_tab, f"Switch back to {api.tenant}")
    await expect(form_tab.get_by_label("Or group")).to_have_value("team")
    assert (await api.stack.admin.get("/v1/members", tenant=other.tenant))["items"] == []
