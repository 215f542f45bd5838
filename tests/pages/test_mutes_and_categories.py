from playwright.async_api import expect

from tests.pages.test_preferences import build_link


async def test_preference_page_shows_translated_text_and_omits_hidden_category(api, page):
    await api.create_recipient(locale="de-AT")
    german = {"title": "Kommentare", "description": "<b>Zu deinen Aufgaben</b>"}
    await api.put("/v1/categories/comments", {"title": "Comments", "locales": {"de": german}})
    await api.put("/v1/categories/survey", {"hidden": True})
    await api.create_workflow("comments", "email")
    await api.create_workflow("survey", "email", "sms")
    await api.post("/v1/explain", {"workflow": "survey", "to": "ana"})  # Waits for replication to policy.
    await page.goto(build_link(api))
    await expect(page.get_by_role("rowheader")).to_have_text(["Kommentare <b>Zu deinen Aufgaben</b>"])
    await page.get_by_label("Kommentare per E-Mail").uncheck()
    await page.get_by_role("button", name="Einstellungen speichern").click()
    await expect(page.get_by_role("status")).to_be_visible()
    document = (await api.get("/v1/recipients/ana/preferences"))["data"]
    assert document == {"categories": {"comments": {"channels": {"email": False}}}}


async def test_console_lists_explains_and_deletes_mute(api, console):
    await api.create_recipient()
    await api.create_workflow("comments", "email")
    await api.put("/v1/recipients/ana/mutes/task:42", None)
    await console.goto("/console/recipients/ana")
    await console.get_by_text("With other data").click()
    await console.get_by_role("textbox", name="Subjects").fill("project:7, task:42")
    await console.get_by_role("button", name="Explain").click()
    await expect(console.locator("#explain")).to_contain_text("recipient: muted task:42")
    await console.get_by_role("row", name="task:42").get_by_role("button", name="Unmute").click()
    await expect(console.get_by_text("The subject is unmuted.")).to_be_visible()
    assert (await api.get("/v1/recipients/ana/mutes"))["items"] == []
