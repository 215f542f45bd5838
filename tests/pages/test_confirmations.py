"""Each destructive console action shows its effect before it is applied."""

from datetime import UTC, datetime

from playwright.async_api import expect

from tests.ledger.reports import build_envelope, build_outcome, record_events
from tests.pages.test_console import click_button
from tocsin_events import ids
from tocsin_events.control import RecordDeadLettered
from tocsin_events.losses import RecordsLost


def collect_dialog_messages(page):
    dialog_messages = []
    page.on("dialog", lambda dialog: dialog_messages.append(dialog.message))
    return dialog_messages


async def test_pause_discard_confirmation_counts_messages_held_for_other_reasons(api, console):
    api.stack.set_clock("2031-03-03T23:00:00Z")
    await api.create_workflow("news", "email")
    await api.create_workflow("reminder", {"delay": "3d"}, "email")
    for name in "ana", "ben", "cy":
        await api.create_recipient(name)
    await api.patch("/v1/recipients/ana/preferences", {"quiet_hours": {"start": "22:00", "end": "07:00"}})
    await api.patch("/v1/recipients/ben/preferences", {"categories": {"news": {"digest": "daily"}}})
    await api.trigger("news", ["ana", "ben"])
    await api.trigger("reminder", "cy")
    await api.wait_for_messages(3, "held")
    await api.put("/v1/pauses/incident", {})
    await api.trigger("news", "cy")
    await api.wait_for_messages(4, "held")

    await console.goto("/console/workflows")
    await click_button(console, "Discard")
    confirmation = console.locator("#confirmation")
    await expect(confirmation).to_contain_text("This cancels 3 messages")
    await expect(confirmation.get_by_role("row")).to_have_text(
        ["Held: quiet hours 1", "Held: paused 1", "Held: digest 1"]
    )
    await expect(confirmation).to_contain_text("1 message at a delay is not cancelled")
    await api.get("/v1/pauses/incident")

    await click_button(console, "Cancel these messages")
    await api.wait_for_messages(3, "cancelled")
    assert [message["workflow"] for message in await api.wait_for_messages(1, "held")] == ["reminder"]


async def test_shortening_retention_requires_confirmation_with_count(api, console):
    await api.create_workflow("news", "email")
    await api.create_workflow("reminder", {"delay": "20d"}, "email")
    await api.create_recipient()
    for workflow in "news", "news", "reminder":
        await api.trigger(workflow)
    await api.wait_for_messages(2, "sent")
    await api.wait_for_messages(1, "held")
    api.stack.advance_clock("3d")

    await console.goto("/console/settings")
    await console.get_by_label("Keep history for").fill("6m")
    await click_button(console, "Save settings")
    await expect(console.get_by_role("alert")).to_contain_text("minutes")

    await console.get_by_label("Keep history for").fill("2d")
    await console.get_by_label("Wait for an unknown recipient").fill("5m")
    await click_button(console, "Save settings")
    await expect(console.locator("#confirmation").get_by_role("row").first).to_have_text(
        "Finished messages 2"
    )
    before = await api.get("/v1/settings")
    assert before["retention"] == "30d"

    await click_button(console, "Shorten and delete")
    await expect(console.get_by_role("status")).to_have_text("The settings are saved.")
    assert await api.get("/v1/settings") == before | {"retention": "2d", "unknown_recipient_timeout": "5m"}


async def test_reset_to_shorter_default_requires_confirmation_but_lengthening_does_not(api, console):
    await console.goto("/console/settings")
    await console.get_by_label("Keep history for").fill("90d")
    await click_button(console, "Save settings")
    await expect(console.get_by_role("status")).to_have_text("The settings are saved.")
    await console.get_by_label("Keep history for").fill("")
    await click_button(console, "Save settings")
    await expect(console.get_by_role("heading", name="Shorten retention from 90d to 30d?")).to_be_visible()


async def test_campaign_cancel_confirmation_states_schedule_and_pending_recipients(api, console):
    await api.create_workflow("news", {"delay": "1d"}, "in_app")
    await api.post("/v1/recipients", {"recipients": [{"id": "ana"}, {"id": "ben"}]})
    await api.post("/v1/audiences/all/members", {"recipients": ["ana", "ben"]})
    campaign = {"workflow": "news", "audience": "all", "marketing": False, "cron": "0 9 * * *"}
    await api.put("/v1/campaigns/daily", campaign)
    next_at = (await api.post("/v1/campaigns/daily/start"))["next_at"]
    api.stack.set_clock(next_at)
    await api.wait_for_messages(2, "held")

    dialog_messages = collect_dialog_messages(console)
    await console.goto("/console/campaigns")
    await click_button(console, "Cancel")
    await api.wait_for_messages(2, "cancelled")
    assert "2 recipients" in dialog_messages[0]
    assert "will not repeat" in dialog_messages[0]


async def test_erase_confirmation_mentions_history_and_counts_pending_messages(api, console):
    await api.create_workflow("reminder", {"delay": "1d"}, "email")
    await api.create_recipient()
    await api.trigger("reminder")
    await api.wait_for_messages(1, "held")
    dialog_messages = collect_dialog_messages(console)
    await console.goto("/console/recipients/ana")
    await click_button(console, "Erase")
    await expect(console.get_by_text("No recipients yet")).to_be_visible()
    assert "history" in dialog_messages[0]
    assert "1 pending message " in dialog_messages[0]


async def test_retry_all_counts_only_retryable_failures(api, console):
    now = api.stack.host.clock.now()
    origin = {"service": "policy", "topic": "tocsin.decisions.normal"}
    await record_events(
        api,
        build_outcome(build_envelope(api), 1, "failed", reason="records_lost"),
        RecordDeadLettered(tenant=api.tenant, id=ids.generate_id(), error="KeyError", at=now, **origin),
    )
    dialog_messages = collect_dialog_messages(console)
    await console.goto("/console/failures")
    await expect(console.get_by_role("button", name="Retry all 1")).to_be_visible()
    await click_button(console, "Discard all 2")
    await expect(console.get_by_role("status")).to_have_text("2 discarded.")
    assert "1 unprocessed record" in dialog_messages[0]


async def test_discard_of_invalid_records_keeps_failed_messages(api, console):
    origin = {"service": "policy", "topic": "tocsin.decisions.normal", "at": api.stack.host.clock.now()}
    await record_events(
        api,
        build_outcome(build_envelope(api), 1, "failed", reason="records_lost"),
        RecordDeadLettered(tenant=api.tenant, id=ids.generate_id(), error="KeyError", **origin),
    )
    await console.goto("/console/failures?kind=record")
    await click_button(console, "Discard all 1 found")
    await expect(console.get_by_role("status")).to_have_text("1 discarded.")
    assert [failure["kind"] for failure in (await api.get("/v1/failures"))["items"]] == ["message"]


async def test_admin_can_fail_messages_of_internal_loss(api, console):
    await record_events(
        api, build_outcome(build_envelope(api, channel="telegram", lane="urgent"), 1, "queued")
    )
    fields = {"service": "sender", "topic": "tocsin.deliveries.telegram.urgent", "at": datetime.now(UTC)}
    await record_events(
        api,
        RecordsLost(id=ids.generate_id(), tenant="", partition=0, first_offset=4, last_offset=6, **fields),
    )
    await console.goto("/console/failures")
    row = console.get_by_role("row").filter(has_text="tocsin.deliveries.telegram.urgent")
    await expect(row).to_contain_text("offsets 4 to 6")
    await row.get_by_role("button", name="Fail its messages").click()
    await expect(console.get_by_role("status")).to_contain_text("1 failed")
    await api.wait_for_messages(1, "failed")
