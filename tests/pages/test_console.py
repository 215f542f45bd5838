import json
import re

import pytest
from playwright.async_api import expect

from tests.support.sinks import SmtpServer, build_smtp_provider


@pytest.fixture
async def smtp_server(api):
    async with SmtpServer() as server:
        await api.put("/v1/providers/main-mail", build_smtp_provider(server))
        yield server


async def open_section(page, name):
    await page.get_by_role("navigation", name="Console").get_by_role("link", name=name).click()


async def click_button(page, name):
    await page.get_by_role("button", name=name, exact=True).click()


async def test_console_explains_why_email_was_skipped(api, console):
    await api.create_workflow("deal-won", "email")
    for name in ("ana", "ben"):
        await api.create_recipient(name)
    await api.patch("/v1/recipients/ana/preferences", {"channels": {"email": False}})
    await api.trigger("deal-won", ["ana", "ben"])
    await api.wait_for_messages(2)
    await open_section(console, "Messages")
    await console.get_by_label("Recipient").fill("ana")
    await click_button(console, "Search")
    await console.get_by_role("link", name="deal-won").click()
    await expect(console.locator("#status-summary")).to_contain_text(
        re.compile(r"Skipped.*channels\.email", re.S)
    )
    await console.get_by_role("link", name="ana", exact=True).click()
    await expect(console.locator("#explain")).to_contain_text("channels.email")
    await console.get_by_label("Deal won by Email").check()
    await click_button(console, "Save preferences")
    await expect(console.locator("#explain .tag")).to_have_text("Send")


async def test_retry_from_failure_page_appears_in_timeline(api, console, smtp_server):
    await api.create_workflow("deal-won", "email")
    await api.create_recipient()
    smtp_server.queue_responses("RCPT", "550 5.7.1 Relaying denied")
    await api.trigger("deal-won")
    [failed] = await api.wait_for_messages(1, "failed")
    await open_section(console, "Providers")
    await expect(console.get_by_role("heading", name="main-mail Failing")).to_be_visible()
    await open_section(console, "Failures")
    await expect(console.get_by_role("row").last).to_contain_text("Relaying denied")
    await click_button(console, "Retry")
    await expect(console.get_by_text("Nothing has failed")).to_be_visible()
    await console.goto(f"/console/messages/{failed['id']}")
    await expect(console.locator(".timeline strong")).to_contain_text(
        ["Accepted", "Attempt rejected", "Failed", "Retry requested", "Attempt accepted", "Sent"]
    )
    await expect(console.locator(".timeline")).to_contain_text("By the admin key")
    assert len(smtp_server.received) == 1


async def test_discard_all_affects_only_matching_failures(api, console, smtp_server):
    await api.create_workflow("deal-won", "email")
    for count, reply in enumerate(["550 5.7.1 Relaying denied", "550 5.7.1 Looks like spam"], 1):
        smtp_server.queue_responses("RCPT", reply)
        await api.trigger("deal-won", {"id": "ana", "email": "ana@example.test"})
        await api.wait_for_messages(count, "failed")
    await console.goto("/console/failures?error=spam")
    await click_button(console, "Discard all 1 found")
    await expect(console.get_by_role("status")).to_have_text("1 discarded.")
    assert ["Relaying" in failure["error"] for failure in (await api.get("/v1/failures"))["items"]] == [True]


async def test_triggered_message_is_held_by_pause_and_sent_to_sandbox_on_resume(api, console):
    await api.create_workflow("deal-won", "email")
    await api.create_recipient()
    await console.goto("/console/workflows/deal-won")
    await click_button(console, "Pause")
    await console.get_by_label("Recipient").fill("ana")
    await console.get_by_label("Data").fill('{"text": "Big deal"')
    await click_button(console, "Trigger")
    await expect(console.get_by_role("alert")).to_contain_text("data:")
    await expect(console.get_by_label("Recipient")).to_have_value("ana")
    await console.get_by_label("Data").fill('{"text": "Big deal"}')
    await click_button(console, "Trigger")
    await expect(console.get_by_role("row").last).to_contain_text("Paused")
    await open_section(console, "Workflows")
    await click_button(console, "Resume")
    await open_section(console, "Sandbox")
    await expect(console.get_by_role("heading", name="Big deal")).to_be_visible()


async def test_preview_renders_draft_and_only_save_changes_template(api, console):
    email = {"subject": "Hi", "html": "<p>Hello {{ who }}</p>"}
    saved = {"channels": {"email": email, "sms": {"text": "Hi"}}, "sample": {"who": "Ana"}}
    await api.put("/v1/templates/hello", saved | {"locales": {"de": {"email": {"subject": "Hallo"}}}})
    await console.goto("/console/templates/hello")
    frame = console.frame_locator(".email-frame").locator("body")
    await expect(frame).to_have_text("Hello Ana")
    await console.get_by_label("HTML").fill("<p>{{ who }</p>")
    await expect(console.get_by_role("alert")).to_contain_text("html")
    await console.get_by_label("HTML").fill("<p>Goodbye {{ who }}</p>")
    await expect(frame).to_have_text("Goodbye Ana")
    assert (await api.get("/v1/templates/hello"))["version"] == 1
    await click_button(console, "Save template")
    await expect(console.get_by_role("status")).to_contain_text("Version 2")
    await click_button(console, "de")
    await console.get_by_label("Subject").fill("Tschüss")
    await click_button(console, "Save template")
    await expect(console.get_by_role("status")).to_contain_text("Version 3")
    template = await api.get("/v1/templates/hello")
    assert template["channels"] == saved["channels"] | {"email": email | {"html": "<p>Goodbye {{ who }}</p>"}}
    assert template["locales"] == {"de": {"email": {"subject": "Tschüss"}}}


async def test_email_frame_blocks_scripts(api, console):
    html = "<p>Quiet</p><script>document.body.textContent = 'Ran'</script>"
    await api.create_recipient()
    content = {"subject": "Hi", "text": "Hi", "html": html}
    await api.post(
        "/v1/send",
        {"key": "hi", "to": "ana", "channels": ["email"], "content": content, "idempotency_key": "1"},
    )
    [message] = await api.wait_for_messages(1, "sent")
    await console.goto(f"/console/sandbox/{message['id']}/mail")
    await expect(console.locator("p")).to_have_text("Quiet")
    console.page_errors.clear()


async def test_advancing_test_clock_releases_delayed_message(api, console):
    await api.create_workflow("reminder", {"delay": "20h"}, "email")
    await api.create_recipient()
    await api.trigger("reminder")
    await open_section(console, "Test clock")
    await click_button(console, "+ 1 day")
    await api.wait_for_messages(1, "sent")
    await open_section(console, "Overview")
    await expect(console.get_by_text("The test clock reads")).to_be_visible()


async def test_recipient_is_exported_and_erased(api, console):
    await api.create_recipient()
    await console.goto("/console/recipients/ana")
    async with console.expect_download() as download:
        await console.get_by_role("link", name="Export data").click()
    export = json.loads((await (await download.value).path()).read_text())
    assert export["recipient"]["email"] == "ana@example.test"
    await click_button(console, "Erase")
    await expect(console.get_by_text("No recipients yet")).to_be_visible()


async def test_campaign_is_started_and_shows_progress(api, console):
    await api.create_workflow("news", "in_app")
    await api.post("/v1/recipients", {"recipients": [{"id": f"p{n}"} for n in range(12)]})
    await api.post("/v1/audiences/all/members", {"recipients": [f"p{n}" for n in range(12)]})
    await api.put("/v1/campaigns/launch", {"workflow": "news", "audience": "all", "marketing": False})
    await open_section(console, "Campaigns")
    await click_button(console, "Start")
    await expect(console.get_by_role("link", name="12 sent")).to_be_visible()


async def test_stale_page_does_not_start_a_campaign_for_another_audience(api, console):
    await api.create_workflow("news", "in_app")
    for audience in ("testers", "all"):
        await api.post(f"/v1/audiences/{audience}/members", {"recipients": ["ana"]})
    await api.put("/v1/campaigns/launch", {"workflow": "news", "audience": "testers"})
    await open_section(console, "Campaigns")
    await expect(console.get_by_role("button", name="Start")).to_be_visible()
    await api.put("/v1/campaigns/launch", {"workflow": "news", "audience": "all"})
    await click_button(console, "Start")
    await expect(console.get_by_text("now goes to all, not to testers")).to_be_visible()
    assert (await api.get("/v1/campaigns/launch"))["status"] == "draft"


async def test_suppression_is_created_found_and_deleted(api, console):
    await open_section(console, "Suppressions")
    await console.get_by_label("Address", exact=True).fill("ana@example.test")
    await click_button(console, "Suppress")
    for address, rows in [("ben@example.test", 0), ("Ana@Example.test", 1)]:
        await console.get_by_label("Full address").fill(address)
        await click_button(console, "Look up")
        await expect(console.get_by_role("button", name="Lift")).to_have_count(rows)
    await click_button(console, "Lift")
    await expect(console.get_by_text("That address is not suppressed")).to_be_visible()


async def test_api_key_is_created_shown_once_and_revoked(api, console):
    await open_section(console, "Keys")
    await console.get_by_label("read: ").check()
    await click_button(console, "Create key")
    key = api.with_key(await console.locator(".secret").inner_text())
    await key.get("/v1/settings")
    await click_button(console, "Revoke")
    await expect(console.get_by_text("No keys yet")).to_be_visible()
    await key.get("/v1/settings", status=401)


async def test_inbox_demo_shows_sent_notification(api, console):
    await console.goto("/console/inbox?recipient=ana")
    await click_button(console, "Send to the inbox")
    await expect(console.get_by_role("button", name="Notifications, 1 unread")).to_be_visible()
