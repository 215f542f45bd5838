"""`POST /v1/messages/{id}/resend`, and the reasons why a message has no content."""

import asyncio

from tests.ledger.reports import build_envelope, build_outcome, list_all, record_events
from tests.support.stack import wait_until
from tocsin.models.content import Content
from tocsin_events import ids
from tocsin_events.control import Erasure
from tocsin_events.outcomes import ProviderAttempt
from tocsin_runtime.privacy.erasure import handle_erasures
from tocsin_runtime.validation.address_masks import compute_address_digest

ANA = "/v1/recipients/ana"


async def send_message(api, *steps, to="ana", **workflow_fields):
    await api.create_recipient()
    await api.create_workflow("note", *steps or ["email"], **{"keep_content": True} | workflow_fields)
    await api.trigger("note", to, data={"text": "<b>1 & 2</b> https://example.test/a", "go": True})
    return (await api.wait_for_messages(1, "sent"))[0]


async def request_resend(api, message, key=None, **options):
    return await api.post(f"/v1/messages/{message['id']}/resend", key and {"idempotency_key": key}, **options)


async def wait_for_status(api, message, status):
    return (await api.wait_for_messages(1, status, trigger_id=message["trigger_id"]))[0]


async def test_resend_sends_same_content_to_current_address(api_on_each_bus):
    api = api_on_each_bus
    original = await send_message(api, {"channel": "email", "if": "data.go"}, track_links=True)
    await api.put("/v1/templates/note", {"channels": {"email": {"subject": "Changed", "text": "Changed"}}})
    await api.patch(ANA, {"email": "new@example.test"})
    await api.patch(f"{ANA}/preferences", {"categories": {"note": {"digest": "daily"}}})
    created = await request_resend(api, original, status=202)
    assert (await api.get(f"/v1/runs/{created['run_id']}"))["messages"][0]["resend_of"] == original["id"]

    sent = await wait_for_status(api, created, "sent")
    assert (sent["address"], sent["workflow"], sent["resend_of"]) == (
        "n***@example.test",
        "note",
        original["id"],
    )
    second, first = await api.list_sandbox_items()
    assert (second["to"], second["content"]) == (["new@example.test"], first["content"])
    assert second["unsubscribe_url"]
    entry = (await api.get(f"/v1/messages/{original['id']}"))["timeline"][-1]
    assert (entry["event"], entry["message_id"], entry["actor"]) == (
        "resend",
        sent["id"],
        f"key:{api.tenant}",
    )


async def test_resend_does_not_repeat_escaping_or_later_steps(api):
    await api.create_recipient(telegram="123456789")
    await api.create_workflow(
        "note", "telegram", {"delay": "1h"}, "in_app", keep_content=True, expires_after="2h"
    )
    await api.trigger("note", data={"text": "1 & 2"})
    [original] = await api.wait_for_messages(1, "sent")
    api.stack.advance_clock("1h")
    [inbox_message] = await api.wait_for_messages(1, "sent", channel="in_app")
    api.stack.advance_clock("5h")
    for message in original, inbox_message:
        await wait_for_status(api, await request_resend(api, message), "sent")
    assert [item["content"]["text"] for item in await api.list_sandbox_items()] == ["1 &amp; 2"] * 2
    assert [run["status"] for run in await list_all(api, "/v1/runs")][:2] == ["completed"] * 2
    assert len((await api.get("/v1/inbox/ana"))["items"]) == 2


async def test_repeated_request_creates_one_message(api):
    original = await send_message(api)
    unkeyed = await asyncio.gather(*(request_resend(api, original) for _ in range(3)))
    keyed = await asyncio.gather(*(request_resend(api, original, "a") for _ in range(3)))
    api.stack.advance_clock("2m")
    keyed.append(await request_resend(api, original, "a"))
    later = await request_resend(api, original)
    assert [len({item["id"] for item in group}) for group in (unkeyed, keyed)] == [1, 1]
    assert len({unkeyed[0]["id"], keyed[0]["id"], later["id"]}) == 3
    await api.wait_for_messages(4, "sent")

    await api.delete(ANA)
    query = "SELECT count(*) = 0 FROM resends WHERE tenant = $1"
    await wait_until(lambda: api.stack.runtimes["ledger"].db.fetchval(query, api.tenant))
    await request_resend(api, original, status=404)


async def test_policy_holds_caps_and_suppresses_resend(api):
    await api.put("/v1/categories/note", {"cap": {"limit": 2, "window": "1d"}})
    original = await send_message(api)
    await api.put("/v1/pauses/incident", {})
    held = await request_resend(api, original, "held")
    await wait_for_status(api, held, "held")
    await api.delete("/v1/pauses/incident")
    await wait_for_status(api, held, "sent")
    assert (await wait_for_status(api, await request_resend(api, held), "skipped"))["reason"] == "cap"
    await api.post("/v1/suppressions", {"channel": "email", "address": "ana@example.test"})
    await wait_for_status(api, await request_resend(api, original, "suppressed"), "suppressed")
    assert len(await api.list_sandbox_items()) == 2


async def test_resend_of_campaign_message_needs_consent(api):
    await api.create_recipient()
    await api.patch(f"{ANA}/preferences", {"marketing": {"email": True}})
    await api.create_workflow("note", "email", keep_content=True)
    await api.post("/v1/audiences/all/members", {"recipients": ["ana"]})
    await api.put("/v1/campaigns/sale", {"workflow": "note", "audience": "all"})
    await api.post("/v1/campaigns/sale/start")
    [original] = await api.wait_for_messages(1, "sent")
    await api.patch(f"{ANA}/preferences", {"marketing": {"email": False}})
    assert (await wait_for_status(api, await request_resend(api, original), "skipped"))[
        "reason"
    ] == "no_consent"


async def test_content_for_inline_address_is_not_sent_to_another(api):
    original = await send_message(api, to={"id": "ana", "email": "unverified@example.test"})
    sql = "SELECT history FROM entries WHERE tenant = $1 AND id = $2"
    history = await api.stack.runtimes["ledger"].db.fetchval(sql, api.tenant, original["id"])
    assert str(compute_address_digest(api.tenant, "unverified@example.test")).encode() not in history
    assert (await wait_for_status(api, await request_resend(api, original, "a"), "skipped"))[
        "reason"
    ] == "address_changed"
    await api.patch(ANA, {"email": "unverified@example.test"})
    await wait_for_status(api, await request_resend(api, original, "b"), "sent")


async def test_digest_is_listed_by_arrival_and_resent_while_its_items_are_allowed(api):
    await api.create_recipient()
    await api.create_workflow("news", "email", keep_content=True, digest="daily")
    await api.create_workflow("note", "email")
    await api.trigger("news")
    await api.wait_for_messages(1, "held")
    await api.trigger("note")
    [note] = await api.wait_for_messages(1, "sent")
    api.stack.advance_clock("1d")
    [digest] = [message for message in await api.wait_for_messages(2, "sent") if message["id"] != note["id"]]
    assert [item["message_id"] for item in await list_all(api, "/v1/sandbox", limit=1)] == [
        digest["id"],
        note["id"],
    ]
    assert digest["address"] == "a***@example.test"

    await wait_for_status(api, await request_resend(api, digest, "a"), "sent")
    await api.patch(f"{ANA}/preferences", {"categories": {"news": {"channels": {"email": False}}}})
    assert (await wait_for_status(api, await request_resend(api, digest, "b"), "skipped"))[
        "reason"
    ] == "preference"


async def test_message_without_content_says_why_and_cannot_be_resent(ledger_api):
    api, attempts = ledger_api, [ProviderAttempt(at=ledger_api.stack.host.clock.now(), outcome="accepted")]
    for keep_content, status, details, expected in [
        (None, "sent", {"attempts": attempts}, "not_kept"),
        (None, "held", {}, "not_kept"),
        (True, "held", {}, "pending"),
        (True, "skipped", {}, "not_sent"),
        (True, "sent", {"attempts": attempts}, "not_recorded"),
    ]:
        envelope = build_envelope(api, keep_content=keep_content)
        await record_events(api, build_outcome(envelope, 1, status, **details))
        message = await api.get(f"/v1/messages/{envelope.id}")
        assert message["no_content_reason"] == expected
        assert "`keep_content`" in (await request_resend(api, message, status=409))["detail"]


async def test_resend_needs_support_scope_in_same_tenant(ledger_api):
    api, envelope = ledger_api, build_envelope(ledger_api, keep_content=True)
    await record_events(api, build_outcome(envelope, 1, "sent", content=Content(text="Hi")))
    message = await api.get(f"/v1/messages/{envelope.id}")
    assert message["no_content_reason"] is None
    await request_resend(await api.stack.create_tenant(), message, status=404)
    for scope, status in ("read", 403), ("support", 202):
        await request_resend(
            api.with_key(api.stack.keys.issue_api_key("key", api.tenant, [scope])), message, status=status
        )


async def test_resend_before_ledger_receives_erasure_is_erased(api):
    original = await send_message(api)
    erasure = Erasure(tenant=api.tenant, recipient="ana", erased_at=ids.get_current_timestamp())
    async with api.stack.runtimes["policy"].transaction() as tx:
        await handle_erasures(tx, [erasure])
    await api.create_recipient()
    await request_resend(api, original)
    await api.stack.emit(erasure)

    trigger_id = await api.trigger("note")
    await api.wait_for_messages(1, "sent", trigger_id=trigger_id)

    async def has_only_new_message():
        return [item["trigger_id"] for item in await list_all(api, "/v1/messages")] == [trigger_id]

    await wait_until(has_only_new_message)
    assert len(await api.list_sandbox_items()) == 1
    assert "resend" not in [entry["action"] for entry in await list_all(api, "/v1/audit")]


async def test_read_scope_gets_no_link_token_and_resend_keeps_it(api):
    await api.create_recipient()
    await api.create_workflow("note", "email", "in_app", keep_content=True)
    text = "{{ preferences_url }}\n{{ unsubscribe_url | urlencode }}\nend"
    channels = {"email": {"subject": "Hi", "text": text}, "in_app": {"title": "Hi", "text": text}}
    await api.put("/v1/templates/note", {"channels": channels})
    await api.trigger("note")
    email, _ = await api.wait_for_messages(2, "sent")
    [item] = await api.list_sandbox_items()
    token = item["unsubscribe_url"].rpartition("/")[2]
    reader, supporter = (
        api.with_key(api.stack.keys.issue_api_key(scope, api.tenant, [scope]))
        for scope in ("read", "support")
    )
    for path in (
        *(f"/v1/messages/{email['id']}", "/v1/messages?detail=true", "/v1/inbox/ana"),
        *("/v1/sandbox", f"/v1/sandbox/{email['id']}"),
    ):
        unredacted = (await supporter.request("GET", path)).text
        assert token in unredacted
        assert (await reader.request("GET", path)).text == unredacted.replace(token, "redacted")
    headers = {"Authorization": f"Bearer {reader.key}", "Last-Event-ID": "0"}
    async with api.stack.http.stream("GET", "/v1/inbox/ana/stream", headers=headers) as response:
        line = await anext(line async for line in response.aiter_lines() if line.startswith("data:"))
    assert "/preferences/redacted" in line and token not in line

    await wait_for_status(api, await request_resend(supporter, email), "sent")
    assert (await api.list_sandbox_items())[0]["content"] == item["content"]
