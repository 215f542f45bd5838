"""The console's editors, used in a browser."""

import re

import pytest
import yaml
from playwright.async_api import expect

from tests.support.sinks import SmtpServer, build_smtp_provider
from tocsin_admin.console.sign_in_link import create_sign_in_link


async def click_button(scope, name):
    await scope.get_by_role("button", name=name, exact=True).click()


async def click_link(page, name):
    await page.get_by_role("link", name=name, exact=True).click()


def locate_field(page, path):
    return page.locator(f'[id="field-{path}"]')


async def add_step(page, label, path="steps"):
    await page.locator(f'[id="add-{path}"]').click()
    await click_button(page, label)


async def save_definition(page, kind):
    await click_button(page, f"Save {kind}")
    await expect(page.locator(".banner.success")).to_contain_text("is saved")


async def expect_error(field, text):
    await expect(field).to_have_attribute("aria-invalid", "true")
    await expect(field).to_have_accessible_description(re.compile(text, re.I))


async def test_user_adds_smtp_provider_builds_workflow_and_tests_it(api, console):
    async with SmtpServer(tls="none") as smtp_server:
        await click_link(console, "Providers")
        await click_link(console, "Add a provider")
        await click_link(console, "smtp for Email")
        await console.get_by_label("Key", exact=True).fill("mail")
        await console.get_by_label("Host").fill("127.0.0.1:25")
        await console.get_by_label("Port").fill(str(smtp_server.port))
        await console.get_by_label("TLS").select_option("none")
        await click_button(console, "Save provider")
        await expect_error(console.get_by_label("Host"), "only a host name")
        await expect_error(console.get_by_label("From"), "required")
        await console.get_by_label("Host").fill("127.0.0.1")
        await console.get_by_label("From").fill("Acme <hi@acme.test>")
        await save_definition(console, "provider")
        await console.get_by_label("Where mail should send a test").fill("ops@example.test")
        await click_button(console, "Send a test")
        await expect(console.get_by_role("status")).to_contain_text("accepted the test message")

        await click_link(console, "Workflows")
        await click_link(console, "New workflow")
        await console.get_by_label("Key", exact=True).fill("onboarding")
        await locate_field(console, "steps.0.channel").select_option("in_app")
        await add_step(console, "Delay")
        await console.get_by_label("Duration").fill("soon")
        await add_step(console, "Message")
        await expect(locate_field(console, "steps.2.channel")).to_be_focused()
        await click_button(console, "Save workflow")
        await expect_error(console.get_by_label("Duration"), "such as 30s")
        await console.get_by_label("Duration").fill("1ms")
        await expect(console.locator("#diagram")).to_contain_text("Wait 1ms")
        steps = [{"channel": "in_app"}, {"delay": "1ms"}, {"channel": "email"}]
        definition = yaml.safe_load(await console.locator("#yaml").inner_text())
        assert definition == {"kind": "workflow", "key": "onboarding", "steps": steps}
        await save_definition(console, "workflow")

        await click_link(console, "Create the template")
        await console.get_by_label("Title").fill("Hello {{ who }}")
        await console.get_by_label("Sample data").fill('{"who": "Ana"}')
        await expect(console.locator("#preview")).to_contain_text("Hello Ana")
        await click_button(console, "Save template")
        await expect_error(console.get_by_label("Subject"), "needs subject")
        await console.get_by_label("Subject").fill("Welcome, {{ who }}")
        await console.get_by_label("HTML").fill("<p>Glad you are here</p>")
        await expect(console.frame_locator(".email-frame").locator("body")).to_have_text("Glad you are here")
        await save_definition(console, "template")

        await click_link(console, "Workflows")
        await click_link(console, "onboarding")
        await console.get_by_label("Recipient").fill("ana")
        await console.get_by_text("Addresses, if this is a new recipient").click()
        await console.get_by_label("Email").fill("ana@example.test")
        await click_button(console, "Trigger")
        await api.wait_for_messages(2, "sent")
    email = smtp_server.received[-1]
    assert (email.to, email.message["Subject"]) == (["ana@example.test"], "Welcome, Ana")


async def test_nested_steps_are_added_moved_and_removed_by_keyboard(api, console):
    await api.create_workflow("note", "email", "sms")
    await console.goto("/console/workflows/note/edit")
    await add_step(console, "Branch")
    await expect(console.get_by_label("Condition")).to_be_focused()
    await console.keyboard.type("data.vip ==")
    await add_step(console, "Message", "steps.2.branch.0.steps")
    await console.locator('[id="add-steps.2.branch.0.steps.0.fallback"]').press("Enter")
    await console.get_by_label("bounced").uncheck()
    await locate_field(console, "steps.2.branch.0.steps.0.fallback.steps.0.channel").select_option("push")
    await console.locator('[id="up-steps.2"]').press("Enter")
    await expect(console.locator('[id="up-steps.1"]')).to_be_focused()
    await console.locator('[id="remove-steps.0"]').press("Enter")
    await expect(console.locator('[id="add-steps"]')).to_be_focused()
    await click_button(console, "Save workflow")
    await expect(console.locator("#error-summary")).to_be_focused()
    await click_link(console, "steps.0.branch.0.if")
    await expect(console.get_by_label("Condition")).to_be_focused()
    await console.get_by_label("Condition").fill("data.vip")
    await save_definition(console, "workflow")
    fallback = {"on": ["failed"], "within": "2d", "steps": [{"channel": "push"}]}
    assert (await api.get("/v1/workflows/note"))["steps"] == [
        {"branch": [{"if": "data.vip", "steps": [{"channel": "email", "fallback": fallback}]}]},
        {"channel": "sms"},
    ]


async def test_two_users_save_the_same_workflow_and_no_edit_is_lost(api, console, browser):
    await api.create_workflow("note", "email", {"delay": "1h"}, "sms", description="First")
    async with await browser.new_context(base_url=api.stack.settings.public_url) as context:
        other_page = await context.new_page()
        await other_page.goto(create_sign_in_link(api.stack.settings, api.tenant))
        for page, description in [(console, "Mine"), (other_page, "Theirs")]:
            await page.goto("/console/workflows/note/edit")
            await page.get_by_label("Description").fill(description)
        await locate_field(console, "steps.0.channel").select_option("in_app")
        await other_page.get_by_label("Duration").fill("2h")
        await save_definition(other_page, "workflow")

    await click_button(console, "Save workflow")
    conflict = console.locator("#conflict")
    await expect(conflict).to_contain_text("You both changed description")
    await expect(conflict.locator(".diff span")).to_have_text(["- First", "+ Theirs", "- 1h", "+ 2h"])
    await expect(console.get_by_label("Description")).to_have_value("Mine")
    assert (await api.get("/v1/workflows/note"))["description"] == "Theirs"
    await save_definition(console, "workflow")
    saved = await api.get("/v1/workflows/note")
    assert saved["description"] == "Mine"
    assert saved["steps"] == [{"channel": "in_app"}, {"delay": "2h"}, {"channel": "sms"}]

    await click_link(console, "Versions")
    await console.get_by_role("link", name="Version 2").click()
    await click_link(console, "What a restore changes")
    await expect(console.locator(".diff span")).to_have_text(["- Mine", "+ Theirs", "- in_app", "+ email"])
    await api.put("/v1/workflows/note", saved | {"urgent": True})
    await click_button(console, "Restore this version")
    await expect(console.get_by_role("alert")).to_contain_text("changed this workflow")
    await click_button(console, "Restore this version")
    await expect(console.get_by_role("status")).to_contain_text("version, 5, has the content of version 2")
    assert await api.get("/v1/workflows/note") == await api.get("/v1/workflows/note", version=2) | {
        "version": 5
    }


async def test_earlier_version_of_deleted_template_is_restored(api, console):
    key = await api.stack.admin.post(
        "/v1/keys", {"tenant": api.tenant, "name": "Deploy", "scopes": ["manage"]}
    )
    first = {"channels": {"sms": {"text": "First"}}, "locales": {"de": {"sms": {"text": "Erste"}}}}
    for body in first, {"channels": {"sms": {"text": "Second"}}}:
        await api.with_key(key["key"]).put("/v1/templates/hello", body)
    await console.goto("/console/templates/hello")
    await click_link(console, "Versions")
    await console.get_by_role("link", name="Version 1").click()
    await expect(console.get_by_role("link", name="Version 1")).to_contain_text("key “Deploy”")
    await click_button(console, "Restore this version")
    await expect(console.get_by_role("status")).to_contain_text("version, 3, has the content of version 1")
    assert first.items() <= (await api.get("/v1/templates/hello")).items()

    await api.delete("/v1/templates/hello")
    await console.goto("/console/templates/hello/versions?version=2")
    await click_button(console, "Restore this version")
    await click_link(console, "Open hello")
    await expect(console.get_by_label("Text")).to_have_value("Second")


async def test_template_edits_survive_tab_switch_and_ended_session(api, console):
    channels = {"email": {"subject": "Hi", "html": "<p>Hi</p>"}, "sms": {"text": "Hi"}}
    await api.put("/v1/templates/hello", {"channels": channels})
    await console.goto("/console/templates/hello")
    await console.get_by_label("HTML").fill("")
    await console.get_by_label("Text").fill("Plain")
    await click_button(console, "SMS")
    await expect(console.get_by_label("Text")).to_have_value("Hi")
    await console.get_by_text("+ Add locale").click()
    await console.get_by_label("New locale").fill("DE")
    await console.keyboard.press("Enter")
    await expect(console.get_by_role("button", name="de", exact=True)).to_be_focused()

    await console.get_by_label("Text").fill("Hallo")
    await console.context.clear_cookies()
    await console.locator("[name=key]").fill(api.key)
    await console.keyboard.press("Enter")
    await expect(console.get_by_text("Your unsaved changes are restored")).to_be_visible()
    await save_definition(console, "template")
    saved = await api.get("/v1/templates/hello")
    assert saved["channels"] == channels | {"email": {"subject": "Hi", "text": "Plain"}}
    assert saved["locales"] == {"de": {"sms": {"text": "Hallo"}}}

    await expect(console.get_by_text("Your unsaved changes are restored")).to_be_hidden()
    await click_button(console, "Default")
    await click_button(console, "Email")
    await console.get_by_label("HTML").fill("<p>Back</p>")
    await save_definition(console, "template")
    assert (await api.get("/v1/templates/hello"))["channels"]["email"]["html"] == "<p>Back</p>"


UNUSUAL_TEXT = '  "a" <b>\r\nline two\rend \n'
DEFINITIONS = {
    "workflow": {
        "description": UNUSUAL_TEXT,
        "stop_on_read": "anyone",
        "digest": "never",
        "send_window": {"days": ["sun", "mon"], "except": ["2027-12-24"], "start": "09:00"},
        "data_schema": {"type": "object", "properties": {"n": {"default": None, "maximum": 1.0}}},
        "events": [{"type": "a", "to": " data.to ", "replace": True}],
        "steps": [
            {"channel": "email", "fallback": {"on": ["skipped", "bounced"], "steps": [{"channel": "sms"}]}},
            {
                "branch": [
                    {"if": "data.a\nor data.b", "steps": []},
                    {"steps": [{"throttle": {"window": "90s"}}]},
                ]
            },
        ],
    },
    "template": {
        "channels": {
            "email": {
                "subject": " Hi ",
                "html": "\n<p>\r\nHi</p>\n",
                "text": "",
                "cc": [" a@b.test", "", "{{\nx }}"],
            },
            "push": {"title": "Hi", "badge": 0, "data": {"z": None, "a": True}},
            "webhook": {"json": {"z": 1, "a": [None]}},
        },
        "locales": {"de": {"email": {"subject": "Hallo"}}},
        "sample": {"x": "c@d.test"},
    },
    "campaign": {
        "workflow": "other",
        "audience": "all",
        "marketing": False,
        "send_at": "2027-10-31T00:30:15.25Z",
        "data": {"big": 2**60 + 1, "text": UNUSUAL_TEXT},
    },
}


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [("workflow", "category", "news"), ("template", "description", "New"), ("campaign", "rate", "5/s")],
)
async def test_save_changes_only_the_edited_field(api, console, kind, name, value):
    await api.put(f"/v1/{kind}s/thing", DEFINITIONS[kind])
    before = await api.get(f"/v1/{kind}s/thing")
    await console.goto(f"/console/{kind}s/thing/edit")
    await locate_field(console, name).fill(value)
    await save_definition(console, kind)
    after = await api.get(f"/v1/{kind}s/thing")
    assert after | {"version": None} == before | {name: value, "version": None}


async def test_stored_secret_is_never_shown_and_is_kept_unless_replaced(api, console):
    async def list_changed_paths(password):
        saved = await api.get("/v1/providers/mail")
        saved["settings"]["password"] = password
        return [change["path"] for change in (await api.post("/v1/providers/mail/diff", saved))["changes"]]

    async with SmtpServer() as smtp_server:
        provider = build_smtp_provider(smtp_server, retry={"attempts": 2})
    provider["settings"] |= {"username": "ana", "password": "first-secret"}
    before = await api.put("/v1/providers/mail", provider)
    await console.goto("/console/providers/mail/edit")
    assert "first-secret" not in await console.content()
    await console.get_by_label("Priority").fill("7")
    await save_definition(console, "provider")
    assert await api.get("/v1/providers/mail") == before | {"priority": 7}
    assert await list_changed_paths("first-secret") == []

    await click_link(console, "Edit mail")
    await console.get_by_label("Password").fill("second\nsecret")
    await console.get_by_label("Priority").fill("high")
    assert "second" not in await console.evaluate("JSON.stringify(sessionStorage)")
    await click_button(console, "Save provider")
    await expect_error(console.get_by_label("Priority"), "integer")
    assert "second" not in await console.content()
    await console.get_by_label("Priority").fill("")
    await save_definition(console, "provider")
    assert await list_changed_paths("second\nsecret") == []

    await click_link(console, "Edit mail")
    await click_button(console, "Delete")
    await expect(console.get_by_text("No providers yet")).to_be_visible()


async def test_segment_and_campaign_are_created_sent_and_deleted(api, console):
    await api.patch("/v1/settings", {"time_zone": "Asia/Tokyo"})
    await api.create_workflow("news", "in_app", "console")
    await api.create_recipient("ana", attributes={"plan": "pro"})
    await api.put("/v1/segments/taken", {"filter": "false"})
    await console.goto("/console/segments")
    await click_link(console, "New segment")
    await console.get_by_label("Key").fill("taken")
    await console.get_by_label("Filter").fill('recipient.attributes.plan == "pro"')
    await click_button(console, "Save segment")
    await expect_error(console.get_by_label("Key"), "already exists")
    await console.get_by_label("Key").fill("pro")
    await save_definition(console, "segment")
    await expect(console.get_by_role("heading", name="1 recipient")).to_be_visible()

    await click_link(console, "Campaigns")
    await click_link(console, "New campaign")
    for label, text in {"Key": "launch", "Workflow": "news", "Rate": "50", "Data": "{"}.items():
        await console.get_by_label(label, exact=True).fill(text)
    await console.get_by_label("Send at").fill("2020-01-01T09:00")
    await console.get_by_label("Marketing").uncheck()
    for label, message, text in [("Data", "not valid JSON", "{}"), ("Rate", "such as 50/s", "50/s")]:
        await click_button(console, "Save campaign")
        await expect_error(console.get_by_label(label), message)
        await console.get_by_label(label).fill(text)
    await click_button(console, "Save campaign")
    await expect_error(console.get_by_label("Audience"), "either audience or segment")
    await console.get_by_label("Segment").fill("pro")
    await save_definition(console, "campaign")
    assert (await api.get("/v1/campaigns/launch"))["send_at"] == "2020-01-01T00:00:00Z"

    await click_button(console, "Start")
    await expect(console.get_by_role("heading", name="launch Finished")).to_be_visible()
    await expect(console.get_by_role("button", name=re.compile("Cancel|Pause"))).to_have_count(0)
    await expect(console.get_by_text("1 of 1 recipients started, 1 reached")).to_be_visible()
    await click_link(console, "2 sent")
    await expect(console.locator("tbody tr")).to_have_count(2)

    await click_link(console, "Campaigns")
    await click_link(console, "Duplicate launch")
    await expect(console.get_by_label("Rate")).to_have_value("50/s")
    await click_link(console, "Cancel")
    await click_button(console, "Delete")
    await expect(console.get_by_text("No campaigns yet")).to_be_visible()

    await console.goto("/console/segments/taken/edit")
    await api.put("/v1/segments/taken", {"filter": "true"})
    await click_button(console, "Delete")
    await expect(console.locator("#conflict")).to_contain_text("+ true")
    await click_button(console, "Delete")
    await expect(console.get_by_role("status")).to_contain_text("taken is deleted")
