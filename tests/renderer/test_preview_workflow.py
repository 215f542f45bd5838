"""A preview follows the workflow that sends the template, and the suppressions that apply to it."""

import re

import pytest

from tests.support.stack import run_stack, wait_until
from tocsin_events import ids
from tocsin_events.control import AddressReport
from tocsin_events.copy_lookups import CopyLookup, CopyLookupResult
from tocsin_policy.category_replication import CategoryBackfillTask
from tocsin_policy.tables import CategoryRow
from tocsin_renderer.pipeline import preview_copies

HTML = """{% extends "default" %}{% block content %}<a href="https://acme.test/7">Deal</a>{% endblock %}"""
PERSONAL_URL = re.compile(r"""https?://[^\s"]*/(unsubscribe|preferences|l)/[\w.~-]+""")


def normalize_links(text):
    return PERSONAL_URL.sub(r"<\1>", text)


async def get_preview_text(api, **request):
    preview = await api.post("/v1/templates/deal/preview", request)
    return normalize_links(preview["channels"]["email"]["text"])


async def create_deal_workflow(api, **fields):
    await api.put("/v1/templates/deal", {"channels": {"email": {"subject": "Deal", "html": HTML}}})
    await api.put("/v1/workflows/deal", {"steps": [{"channel": "email"}], **fields})


@pytest.mark.parametrize("is_required", [False, True])
@pytest.mark.parametrize("track_links", [False, True])
async def test_preview_has_the_links_of_a_real_message(api, is_required, track_links):
    await api.create_recipient("ana")
    await api.put("/v1/categories/sales", {"required": is_required})
    await create_deal_workflow(api, category="sales", track_links=track_links)
    await api.trigger("deal")
    await api.wait_for_messages(1, "sent")
    [item] = await api.list_sandbox_items()

    preview = await api.post("/v1/templates/deal/preview", {})
    for part in ("html", "text"):
        content = normalize_links(preview["channels"]["email"][part])
        assert content == normalize_links(item["content"][part])
        assert ("<l>" in content, "<unsubscribe>" in content) == (track_links, not is_required)


async def test_request_selects_the_workflow(api):
    await create_deal_workflow(api, track_links=True)
    await api.put("/v1/workflows/plain", {"steps": [{"channel": "email", "template": "deal"}]})
    assert "<l>" in await get_preview_text(api)
    assert "<l>" not in await get_preview_text(api, workflow="plain")
    problem = await api.post("/v1/templates/deal/preview", {"workflow": "missing"}, status=404)
    assert "missing" in problem["detail"]


async def test_category_that_was_stored_before_replication_applies_until_deleted(api):
    await create_deal_workflow(api)
    policy = api.stack.runtimes["policy"]
    await policy.db.upsert(CategoryRow(tenant=api.tenant, name="deal", body={"required": True}))
    policy.get_component(CategoryBackfillTask).wake()

    async def has_no_unsubscribe_link():
        return "<unsubscribe>" not in await get_preview_text(api)

    await wait_until(has_no_unsubscribe_link)
    await api.delete("/v1/categories/deal")
    assert "<unsubscribe>" in await get_preview_text(api)


async def assert_preview_equals_real_email(api, **request):
    """Trigger `deal` with the fields in `request`, compare the email with its preview, and return that."""
    await api.trigger("deal", **request)
    [message] = await api.wait_for_messages(1, "sent")
    [item] = await api.list_sandbox_items()
    recipient = {"id": "ana", "email": "ana@example.test"}
    preview = await api.post("/v1/templates/deal/preview", {"recipient": recipient, **request})
    email = preview["channels"]["email"]
    for name in ("subject", "html", "text", "cc", "bcc"):
        assert normalize_links(str(email.get(name))) == normalize_links(str(item["content"].get(name)))
    assert preview["warnings"] == ((await api.get(f"/v1/messages/{message['id']}")).get("warnings") or [])
    return email


async def test_marketing_email_in_required_category_keeps_unsubscribe_link(api):
    await api.create_recipient("ana")
    await api.put("/v1/recipients/ana/preferences", {"marketing": {"email": True}})
    await api.put("/v1/categories/sales", {"required": True})
    await create_deal_workflow(api, category="sales", marketing=True)
    assert "<unsubscribe>" in normalize_links((await assert_preview_equals_real_email(api))["text"])
    assert not api.list_published_events(CopyLookup)


async def test_workspace_step_has_workspace_as_recipient_and_no_personal_links(api):
    await api.create_recipient("ana")
    await api.put("/v1/workspaces/leith", {"name": "Leith", "email": "leith@example.test"})
    await create_deal_workflow(api, steps=[{"channel": "email", "to": "workspace"}])
    subject = "{{ recipient.name }} {{ recipient.id }}"
    await api.put("/v1/templates/deal", {"channels": {"email": {"subject": subject, "html": HTML}}})
    email = await assert_preview_equals_real_email(api, workspace="leith")
    assert (email["subject"].split()[0], email["text"]) == ("Leith", "Leith\nDeal (https://acme.test/7)")


async def test_profile_has_same_fields_as_stored_one(api):
    await api.put("/v1/recipients/ana", {"email": "ana@example.test"})
    await create_deal_workflow(api)
    await api.put("/v1/templates/deal", {"channels": {"email": {"subject": "Hi", "text": "{{ recipient }}"}}})
    assert "ana@example.test" in (await assert_preview_equals_real_email(api))["text"]


async def test_copies_follow_suppressions_of_workspace_and_category(api_on_each_bus):
    api = api_on_each_bus
    await api.create_recipient("ana")
    await api.put("/v1/categories/sales", {"required": True})
    reports = {
        "bounced": {"report_type": "bounce"},
        "complained": {"report_type": "complaint"},
        "same-workspace": {"report_type": "bounce", "workspace": "leith"},
        "other-workspace": {"report_type": "bounce", "workspace": "perth"},
    }
    copies = [f"{name}@example.test" for name in reports]
    for address, fields in zip(copies, reports.values(), strict=True):
        common_fields = {"tenant": api.tenant, "id": ids.generate_id(), "channel": "email"}
        await api.stack.emit(AddressReport(**common_fields, address=address, **fields))

    async def has_all_suppressions():
        return len((await api.get("/v1/suppressions"))["items"]) == len(reports)

    await wait_until(has_all_suppressions)
    await create_deal_workflow(api, category="sales")
    fields = {"subject": "Deal", "html": HTML, "cc": copies[:2], "bcc": copies[2:]}
    await api.put("/v1/templates/deal", {"channels": {"email": fields}})
    email = await assert_preview_equals_real_email(api, workspace="leith")
    assert (email["cc"], email["bcc"]) == (["complained@example.test"], ["other-workspace@example.test"])


async def test_preview_with_copies_fails_without_policy_and_late_result_is_deleted(postgres, monkeypatch):
    monkeypatch.setattr(preview_copies, "LOOKUP_TIMEOUT_SECONDS", 0.1)
    async with run_stack(postgres, names=["renderer"]) as stack:
        api, runtime = await stack.create_tenant(), stack.runtimes["renderer"]
        template = {"channels": {"email": {"subject": "Hi", "text": "Hi", "cc": ["bo@example.test"]}}}
        problem = await api.post("/v1/templates/deal/preview", {"template": template}, status=503)
        assert "policy service" in problem["detail"]

        [lookup] = await api.wait_for_events(CopyLookup)
        await stack.emit(CopyLookupResult(tenant=api.tenant, id=lookup.id, omitted_indexes=[0]))
        await wait_until(lambda: runtime.db.fetchval("SELECT count(*) FROM copy_lookup_results"))
        async with runtime.transaction() as tx:
            assert await preview_copies.delete_unread_lookup_results(tx) == 0
            await tx.execute("UPDATE copy_lookup_results SET created_at = now() - interval '2 minutes'")
            assert await preview_copies.delete_unread_lookup_results(tx) == 1
