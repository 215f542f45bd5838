"""The console's pages for support: search, message details, figures, pauses and repeated actions."""

from playwright.async_api import expect

from tests.ledger.reports import build_envelope, build_outcome, record_events
from tests.support.sinks import SmtpServer, build_smtp_provider
from tocsin_admin.console.sending.pauses import format_resume_notice


async def search_recipient(console, text):
    await console.get_by_label("Find a person").fill(text)
    await console.get_by_label("Find a person").press("Enter")
    await expect(console.get_by_text(f"Matches for {text.strip()}")).to_be_visible()


async def click_button(console, name):
    async with console.expect_navigation():
        await console.get_by_role("button", name=name, exact=True).first.click()


async def test_support_learns_why_ana_got_no_email_and_resends_it(api, console):
    async with SmtpServer() as smtp_server:
        await api.put("/v1/providers/mail", build_smtp_provider(smtp_server))
        await api.create_recipient("u-17", name="Ana García", email="ana@example.test")
        await api.create_workflow("receipt", "email", keep_content=True)
        await api.create_workflow("reminder", "email")
        smtp_server.queue_responses("RCPT", "550 5.1.1 no such user")
        await api.trigger("receipt", "u-17", data={"text": "Your receipt"})
        await api.wait_for_messages(1)
        await api.post(
            "/v1/suppressions", {"channel": "email", "address": "ana@example.test", "reason": "bounce"}
        )
        await api.trigger("reminder", "u-17")
        await api.wait_for_messages(1, "suppressed")

        for text in "U-17", "garcia  ana", "020 7946 0123", " Ana@Example.test":
            await search_recipient(console, text)
            await expect(console.get_by_role("link", name="Ana García")).to_be_visible()
        await console.locator("#address-messages").get_by_role("link", name="reminder").click()
        await expect(console.locator("#status-summary")).to_contain_text("Suppressed: bounce")
        await expect(console.locator(".detail-list")).to_contain_text("a***@example.test")
        await expect(console.locator("#content")).to_contain_text("does not set keep_content")
        await expect(console.get_by_role("button", name="Resend")).to_have_count(0)

        await console.get_by_role("link", name="See the recipient").click()
        await expect(console.get_by_text("Email to a***@example.test is suppressed")).to_be_visible()
        await click_button(console, "Lift")
        await console.get_by_role("link", name="receipt", exact=True).click()
        await expect(console.locator(".timeline")).to_contain_text("no such user")
        await click_button(console, "Resend")
        await expect(console.locator("#status-summary")).to_contain_text("Sent")
        await console.get_by_role("link", name="An earlier message").click()
        await expect(console.locator(".timeline")).to_contain_text("Resend requested")
        await expect(console.locator(".timeline")).to_contain_text("By the admin key")
    assert (await api.get("/v1/stats", workflow="receipt"))["counts"]["sent"] == 1


async def test_each_overview_figure_equals_its_list(api, console):
    statuses = [
        *(
            ("sent", None),
            ("delivered", None),
            ("delivered", None),
            ("failed", "rejected"),
            ("bounced", None),
        ),
        *(("held", "quiet_hours"), ("queued", None), ("queued", "retried"), ("retrying", "it timed out")),
    ]
    outcomes = [build_outcome(build_envelope(api), 1, status, reason=reason) for status, reason in statuses]
    await record_events(api, *outcomes)
    await console.goto("/console")
    figures = await console.evaluate(
        """[...document.querySelectorAll("main a[href^='/console/messages']")].map((link) => [
            link.href,
            Number((link.querySelector("strong") ?? link.closest("tr").lastElementChild).innerText),
        ])"""
    )
    assert [count for _, count in figures[:4]] == [9, 3, 2, 4]
    for url, count in [*figures, ("/console/messages?reason=Quiet+hours", 1)]:
        await console.goto(url)
        assert await console.locator("tbody tr").count() == count, url
        await expect(console.locator("#message-count")).to_contain_text(f"{count} message")
    await expect(console.get_by_text("More filters: Reason")).to_be_visible()
    await expect(console.get_by_label("Reason")).to_have_value("quiet_hours")


def test_resume_notice_mentions_only_overlapping_pauses():
    resumed = {"workflow": "a", "key": "first"}
    assert "still holds all" in format_resume_notice(resumed, [{"key": "everything", "workflow": None}])
    assert "except those" in format_resume_notice(resumed, [{"channel": "sms"}])
    assert "another pause" not in format_resume_notice(resumed, [{"workflow": "b"}])


async def test_held_message_leads_to_each_pause_that_holds_it(api, console):
    await api.create_recipient()
    await api.create_workflow("note", "email")
    await api.put("/v1/pauses/narrow", {"workflow": "note"})
    await api.trigger("note")
    [message] = await api.wait_for_messages(1, "held")
    await api.put("/v1/pauses/wide", {})
    await console.goto("/console")
    await expect(console.get_by_text("Everything is paused")).to_be_visible()

    await console.goto(f"/console/messages/{message['id']}")
    await console.get_by_role("link", name="See the pause").click()
    pause = console.locator("form:target")
    await pause.get_by_label("Rate at which to resume").fill("50")
    await pause.get_by_role("button", name="Resume").click()
    await expect(console.get_by_role("alert")).to_contain_text("50/s")
    await expect(console.locator("#pause-narrow [name=rate]")).to_have_value("50")
    await expect(console.locator("#pause-wide [name=rate]")).to_have_value("")
    await console.locator("#pause-narrow [name=rate]").fill("50/s")
    await console.locator("#pause-narrow").get_by_role("button", name="Resume").click()
    await expect(console.get_by_role("status")).to_contain_text("another pause still holds all")

    await click_button(console, "Pause")
    await expect(console.get_by_role("status")).to_contain_text("already paused")

    await api.delete("/v1/pauses/wide")
    await click_button(console, "Resume")
    await expect(console.get_by_role("status")).to_contain_text("had already ended")
    await api.wait_for_messages(1, "sent")


async def test_pauses_and_paused_campaigns_mention_each_other(api, console):
    await api.create_workflow("news", "in_app")
    await api.post("/v1/audiences/all/members", {"recipients": ["ana"]})
    await api.put("/v1/campaigns/weekly", {"workflow": "news", "audience": "all", "cron": "0 9 * * mon"})
    for action in "start", "pause":
        await api.post(f"/v1/campaigns/weekly/{action}")
    await api.put("/v1/pauses/wide", {})
    await api.put("/v1/pauses/unrelated", {"workflow": "other"})
    await console.goto("/console/campaigns")
    await expect(console.locator("form.banner strong")).to_have_text(["Everything is paused"])
    await api.delete("/v1/pauses/unrelated")
    await console.locator("#pause-wide").get_by_role("button", name="Resume").click()
    await expect(console.get_by_role("status")).to_contain_text("except those that another pause holds")


async def test_recipient_page_loads_if_default_workflow_cannot_be_explained(api, console):
    await api.create_recipient()
    schema = {"type": "object", "required": ["ends_at"]}
    await api.create_workflow("offer", "email", expires_at="data.ends_at", data_schema=schema)
    assert (await console.goto("/console/recipients/ana")).status == 200
    await expect(console.locator("#explain")).to_contain_text("cannot be explained")
    await expect(console.get_by_role("alert")).to_have_count(0)
    await click_button(console, "Explain")
    await expect(console.get_by_role("alert")).to_contain_text("expires_at")


async def test_retry_all_includes_failures_after_test_clock(api, console):
    await api.create_recipient()
    await api.create_workflow("note", {"channel": "email", "if": "1 / data.divisor"})
    for _ in range(2):
        await api.trigger("note", data={"divisor": "x"})
    await api.wait_for_messages(2, "failed")
    api.stack.set_clock("2020-01-01T00:00:00Z")
    await console.goto("/console/failures")
    await click_button(console, "Retry all 2")
    await expect(console.get_by_role("status")).to_contain_text("2 queued for retry")


async def test_stale_pages_report_what_already_happened(api, console):
    suppression = await api.post("/v1/suppressions", {"channel": "email", "address": "ana@example.test"})
    await console.goto("/console/suppressions")
    await api.delete(f"/v1/suppressions/{suppression['id']}")
    await click_button(console, "Lift")
    await expect(console.get_by_role("status")).to_contain_text("had already been lifted")

    await api.create_recipient()
    await api.create_workflow("note", "email")
    await console.goto("/console/recipients/ana")
    await console.locator("fieldset [type=checkbox]:enabled").first.click()
    await api.delete("/v1/recipients/ana")
    await click_button(console, "Save preferences")
    await expect(console.get_by_role("alert")).to_contain_text("no preferences were saved")
    assert (await api.get("/v1/exports/ana"))["preferences"] == []


async def test_recipient_without_profile_is_found_exported_and_erased(api, console):
    await api.create_workflow("note", "email")
    await api.trigger("note", "ghost")
    await api.wait_for_messages(1, "held")
    await search_recipient(console, "ghost")
    await console.get_by_role("link", name="ghost").click()
    async with console.expect_download() as download:
        await console.get_by_role("link", name="Export data").click()
    assert "unknown_recipient" in (await (await download.value).path()).read_text()
    await click_button(console, "Erase")
    await console.goto("/console/messages")
    await expect(console.get_by_text("No messages yet")).to_be_visible()
