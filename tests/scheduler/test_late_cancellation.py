"""Cancels, discards and consent withdrawals that arrive while a run is in progress."""

import pytest

from tests.scheduler.support import (
    QUIET_HOURS,
    list_items,
    summarize_outcomes,
    wait_for_contents,
    wait_for_rows,
    wait_for_runs,
)
from tests.support.sinks import DISCONNECT, HttpSink, ScriptedResponse, SmtpServer, build_smtp_provider
from tests.support.stack import wait_until
from tocsin_events.messages import PolicyRecheckResponse, RecheckAllowed
from tocsin_policy.handlers import decisions
from tocsin_policy.handlers import digests as policy_digests
from tocsin_scheduler.holds import digests as scheduler_digests

PREFERENCES = "/v1/recipients/ana/preferences"
LISTING = (
    "{{ data.text }}{{ data.deal | default('') }}/{{ count }}:"
    "{% for item in items %} {{ item.data.text }}{% endfor %}"
)


@pytest.fixture(autouse=True)
async def prepare_tenant(api):
    api.stack.set_clock("2026-10-28T23:00:00Z")
    await api.create_recipient()


async def open_batch(api, texts, *steps):
    await api.create_workflow("w", {"batch": {"window": "5m"}}, *steps)
    await api.put("/v1/templates/w", {"channels": {"sms": {"text": LISTING}}})
    triggers = [await api.trigger("w", data={"text": text}) for text in texts]
    await wait_for_runs(api, len(texts), reason="batch")
    return triggers


async def cancel_trigger(api, trigger_id):
    await api.post("/v1/cancel", {"trigger_id": trigger_id})
    sql = """SELECT true FROM invalidations
             WHERE tenant = $1 AND body ->> 'trigger_id' = $2 AND scan_table IS NULL"""
    await wait_until(lambda: api.stack.runtimes["scheduler"].db.fetchval(sql, api.tenant, trigger_id))


async def wait_for_single_text(api):
    return (await wait_for_contents(api, 1))[0]["text"].strip()


@pytest.mark.parametrize("wait", ["delay", "quiet_hours"])
async def test_cancelled_item_is_removed_from_closed_batch_and_fetched_data_is_kept(api, wait):
    async with HttpSink() as producer:
        producer.default_response = ScriptedResponse(200, '"+deal"')
        await api.patch(PREFERENCES, QUIET_HOURS)
        delay = [{"delay": "1h"}] if wait == "delay" else []
        first, *_ = await open_batch(
            api, "abc", {"fetch": {"url": producer.url, "as": "deal"}}, *delay, "sms"
        )
        api.stack.advance_clock("5m")
        assert summarize_outcomes(await api.wait_for_messages(1, "held")) == [("sms", "held", wait)]
    await cancel_trigger(api, first)
    api.stack.advance_clock("9h")
    assert await wait_for_single_text(api) == "b+deal/2: b c"


async def test_condition_does_not_count_cancelled_items(api):
    await api.patch(PREFERENCES, QUIET_HOURS)
    _, second = await open_batch(api, "ab", {"channel": "sms", "if": "count > 1"})
    api.stack.advance_clock("5m")
    await api.wait_for_messages(1, "held")
    await cancel_trigger(api, second)
    assert summarize_outcomes(await api.wait_for_messages(1)) == [("sms", "skipped", "condition")]


@pytest.mark.parametrize(("paused", "text"), [(0, "b/1: b"), (1, "a/1: a")])
async def test_paused_item_holds_batch_and_is_discarded_individually(api, paused, text):
    triggers = await open_batch(api, "ab", "sms")
    await api.put("/v1/pauses/p", {"trigger_id": triggers[paused]})
    api.stack.advance_clock("5m")
    assert summarize_outcomes(await api.wait_for_messages(1, "held")) == [("sms", "held", "paused")]
    await api.post("/v1/pauses/p/discard")
    assert await wait_for_single_text(api) == text


async def test_cancelled_items_and_inline_names_do_not_affect_batch_membership(api):
    await api.create_workflow("w", {"batch": {"window": "5m", "max_items": 2}}, "sms")
    await api.put("/v1/templates/w", {"channels": {"sms": {"text": LISTING}}})
    first = await api.trigger("w", data={"text": "a"})
    await wait_for_runs(api, 1, reason="batch")
    await api.post("/v1/cancel", {"trigger_id": first})
    await api.wait_for_messages(1, "cancelled")
    await api.trigger("w", data={"text": "b"})
    await api.trigger("w", {"id": "ana", "name": "Ana"}, data={"text": "c"})
    assert await wait_for_single_text(api) == "b/2: b c"


async def test_message_expires_during_rate_limited_resume(api):
    await api.create_workflow("w", "sms", expires_after="10m")
    await api.put("/v1/pauses/p", {})
    for _ in range(2):
        await api.trigger("w")
    await wait_for_rows(api, "holds", 2)
    await api.post("/v1/pauses/p/resume", {"rate": "1/h"})
    await api.wait_for_messages(1, "sent")
    api.stack.advance_clock("10m")
    await api.wait_for_messages(1, "expired")


async def queue_mixed_digest(api):
    await api.patch(PREFERENCES, {"marketing": {"email": True}, "digest": "daily"})
    for key in "news", "sale":
        await api.create_workflow(key, "email", marketing=key == "sale")
        await api.trigger(key, data={"text": key})
    await wait_for_rows(api, "holds", 2)


async def close_digest_while_paused(api):
    await api.put("/v1/pauses/p", {})
    api.stack.advance_clock("1d")
    await api.wait_for_messages(1, "held", workflow="tocsin.digest")


async def test_frozen_digest_with_marketing_is_skipped_without_consent(api):
    async with SmtpServer() as smtp_server:
        await api.put("/v1/providers/mail", build_smtp_provider(smtp_server))
        smtp_server.queue_responses("DATA", DISCONNECT)
        await queue_mixed_digest(api)
        api.stack.advance_clock("1d")
        await api.wait_for_messages(1, "retrying")
        await api.patch(PREFERENCES, {"marketing": {"email": False}})
        api.stack.advance_clock("2m")
        assert summarize_outcomes(await api.wait_for_messages(1, "skipped")) == [
            ("daily", "skipped", "no_consent")
        ]


async def test_digest_is_retried_if_marketing_was_removed_before_first_attempt(api):
    async with SmtpServer() as smtp_server:
        await api.put("/v1/providers/mail", build_smtp_provider(smtp_server))
        smtp_server.queue_responses("DATA", DISCONNECT)
        await queue_mixed_digest(api)
        await close_digest_while_paused(api)
        await api.patch(PREFERENCES, {"marketing": {"email": False}})
        await api.post("/v1/pauses/p/resume")
        await api.wait_for_messages(1, "retrying")
        api.stack.advance_clock("2m")
        await api.wait_for_messages(1, "sent")
        assert b"sale" not in smtp_server.received[-1].raw


async def test_opt_out_skips_digest_with_unlisted_items(api, monkeypatch):
    monkeypatch.setattr(policy_digests, "MAX_ITEMS", 1)
    await queue_mixed_digest(api)
    await close_digest_while_paused(api)
    await api.patch(PREFERENCES, {"channels": {"email": False}})
    await api.post("/v1/pauses/p/resume")
    assert summarize_outcomes(await api.wait_for_messages(1, workflow="tocsin.digest")) == [
        ("daily", "skipped", "preference")
    ]
    assert RecheckAllowed not in [
        type(response) for response in api.list_published_events(PolicyRecheckResponse)
    ]


async def test_earlier_discard_does_not_cancel_digest_retry(api):
    async with SmtpServer() as smtp_server:
        await api.put("/v1/providers/mail", build_smtp_provider(smtp_server))
        smtp_server.queue_responses("DATA", DISCONNECT)
        await api.create_workflow("w", {"delay": "1h"}, "email", digest="daily")
        await api.trigger("w")
        await api.put("/v1/pauses/p", {})
        await api.post("/v1/pauses/p/discard")
        api.stack.advance_clock("1h")
        await wait_for_rows(api, "holds", 1)
        api.stack.advance_clock("1d")
        await api.wait_for_messages(1, "retrying")
        api.stack.advance_clock("2m")
        await api.wait_for_messages(1, "sent")


async def test_discard_does_not_cancel_later_operator_retry(api):
    async with SmtpServer() as smtp_server:
        await api.put("/v1/providers/mail", build_smtp_provider(smtp_server))
        smtp_server.queue_responses("DATA", "554 No")
        await api.create_workflow("w", "email")
        await api.trigger("w")
        [failed] = await api.wait_for_messages(1, "failed")
        await api.put("/v1/pauses/p", {})
        await api.post("/v1/pauses/p/discard")
        await api.post(f"/v1/messages/{failed['id']}/retry")
        await api.wait_for_messages(1, "sent")


def fail_first_message(monkeypatch, module):
    """Make `module` raise an error for the first message that it evaluates, so that it is dead-lettered."""
    load_contexts, failing_ids = module.load_contexts, []

    async def load_or_fail(tx, contexts, **options):
        ids = [context.envelope.id for context in contexts]
        failing_ids.extend(() if failing_ids else ids[:1])
        if set(failing_ids) & set(ids):
            raise RuntimeError("broken")
        await load_contexts(tx, contexts, **options)

    monkeypatch.setattr(module, "load_contexts", load_or_fail)


async def discard_dead_letter(api):
    [failure] = await wait_until(lambda: list_items(api, "/v1/failures"))
    await api.post(f"/v1/failures/{failure['id']}/discard")


async def test_run_continues_after_dead_lettered_request_is_discarded(api, monkeypatch):
    fail_first_message(monkeypatch, decisions)
    await api.create_workflow("w", "email", {"channel": "sms", "if": "steps.email.status != 'sent'"})
    await api.trigger("w")
    await discard_dead_letter(api)
    assert summarize_outcomes(await api.wait_for_messages(2)) == [
        ("email", "cancelled", "discarded"),
        ("sms", "sent", None),
    ]


async def test_digest_continues_after_dead_lettered_page_is_discarded(api, monkeypatch):
    fail_first_message(monkeypatch, policy_digests)
    monkeypatch.setattr(scheduler_digests, "MAX_ITEMS", 1)
    await queue_mixed_digest(api)
    api.stack.advance_clock("1d")
    await discard_dead_letter(api)
    assert sorted(message["status"] for message in await api.wait_for_messages(3)) == [
        "cancelled",
        "digested",
        "sent",
    ]
