"""Deleting a template, or one of its channels, while workflows and waiting runs use it."""

import json
from functools import partial

import pytest

from tests.chaos import sample
from tests.support.stack import create_database, run_stack, wait_until


def build_sms_template(text):
    return {"channels": {"sms": {"text": text}}}


async def list_runs(api):
    return (await api.get("/v1/runs"))["items"]


async def start_waiting_run(api, template_key):
    await api.create_recipient()
    await api.put(
        "/v1/workflows/note", {"steps": [{"delay": "1h"}, {"channel": "sms", "template": template_key}]}
    )
    await api.trigger("note")
    await wait_until(partial(list_runs, api))


async def get_sent_text(api):
    api.stack.advance_clock("1h")
    [message] = await api.wait_for_messages(1)
    assert message["status"] == "sent", message["reason"]
    [item] = await api.list_sandbox_items()
    return item["content"]["text"]


async def test_template_used_by_workflow_cannot_be_deleted(api_on_each_bus):
    await api_on_each_bus.create_workflow("note", "sms")
    await api_on_each_bus.trigger("note", {"id": "ana", "phone": "+442079460123"})
    await api_on_each_bus.wait_for_messages(1, "sent")
    problem = await api_on_each_bus.delete("/v1/templates/note", status=409)
    assert "the workflow 'note'" in problem["detail"]
    await api_on_each_bus.delete("/v1/workflows/note")
    await api_on_each_bus.delete("/v1/templates/note")


async def test_deleting_custom_template_requires_built_in_to_cover_used_channels(api):
    await api.create_workflow("welcome", "sms", "slack")
    await api.delete("/v1/templates/welcome", status=409)
    await api.put("/v1/workflows/welcome", {"steps": [{"channel": "sms"}]})
    await api.delete("/v1/templates/welcome")


@pytest.mark.parametrize("template_key", ["greeting", "sign-in-code"])
async def test_waiting_run_renders_after_template_and_layouts_are_deleted(api, template_key):
    await api.put("/v1/layouts/signature", {"text": "Acme"})
    await api.put("/v1/layouts/footer", {"text": "from {% include 'signature' %}"})
    await api.put(f"/v1/templates/{template_key}", build_sms_template("Hello {% include 'footer' %}"))
    await start_waiting_run(api, template_key)
    for path in ("workflows/note", f"templates/{template_key}", "layouts/footer", "layouts/signature"):
        await api.delete(f"/v1/{path}")
    assert await get_sent_text(api) == "Hello from Acme"


async def test_waiting_run_renders_after_channel_is_removed_from_template(api):
    await api.put("/v1/templates/greeting", build_sms_template("Hello"))
    await start_waiting_run(api, "greeting")
    await api.put("/v1/templates/greeting", {"channels": {"slack": {"text": "Hi"}}})
    assert await get_sent_text(api) == "Hello"


async def test_recreated_template_applies_to_waiting_run(api):
    await api.put("/v1/templates/greeting", build_sms_template("Old"))
    await start_waiting_run(api, "greeting")
    await api.delete("/v1/workflows/note")
    await api.delete("/v1/templates/greeting")
    await api.put("/v1/templates/greeting", build_sms_template("New"))
    assert await get_sent_text(api) == "New"


async def test_later_trigger_does_not_use_deleted_template(api):
    await api.put("/v1/templates/greeting", build_sms_template("Old"))
    await api.delete("/v1/templates/greeting")
    await start_waiting_run(api, "greeting")
    api.stack.advance_clock("1h")
    [message] = await api.wait_for_messages(1, "failed")
    assert "there is no template `greeting`" in message["reason"]


async def test_digest_includes_attachments_of_deleted_item_template(api):
    await api.create_recipient()
    attachment = {
        "filename": "{{ number }}.txt",
        "content_type": "text/plain",
        "content": "Invoice {{ number }}",
    }
    email = {"subject": "Invoice {{ number }}", "text": "Attached", "attachments": [attachment]}
    await api.put("/v1/templates/invoice", {"channels": {"email": email}})
    await api.put("/v1/workflows/invoice", {"digest": "daily", "steps": [{"channel": "email"}]})
    for number in range(11):
        await api.trigger("invoice", data={"number": number})
    await api.wait_for_messages(11, "held")
    await api.delete("/v1/workflows/invoice")
    await api.delete("/v1/templates/invoice")
    api.stack.advance_clock("25h")
    [digest] = await api.wait_for_messages(1, "sent")
    [item] = await api.list_sandbox_items()
    assert [attachment["content"] for attachment in item["content"]["attachments"]] == [
        f"Invoice {n}" for n in range(10)
    ]
    assert "1 of 11 attachments" in str(await api.get(f"/v1/messages/{digest['id']}"))


async def test_workflow_saved_by_version_0_1_0_prevents_template_deletion(postgres):
    saved, url = (
        json.loads((sample.SAMPLES_DIRECTORY / "0.1.0.json").read_text()),
        await create_database(postgres),
    )
    await sample.restore_sample(url, saved["tables"])
    async with run_stack(postgres, database_url=url) as stack:
        renderer = stack.runtimes["renderer"]
        await wait_until(lambda: renderer.definitions.list_current_workflows(renderer.db, "acme", "receipt"))
        await stack.admin.with_key(saved["key"]).delete("/v1/templates/receipt", status=409)
