"""After a retry or a discard of a dead-lettered record, every message and run has a final status."""

import pytest

from tests.inbox.support import build_delivery, list_titles
from tests.scheduler.fault_injection import (
    assert_discarded,
    reject_events,
    reject_rows,
    resolve_failure,
    wait_for_failure,
)
from tests.scheduler.support import QUIET_HOURS, wait_for_rows, wait_for_runs
from tests.support.sinks import HttpSink, ScriptedResponse
from tocsin_events.runs import MAX_ITEMS

pytestmark = pytest.mark.parametrize("action", ["retry", "discard"])


async def prepare_tenant(api):
    api.stack.set_clock("2026-10-28T23:00:00Z")
    await api.create_recipient()


async def test_dead_lettered_run_request_is_resolved(api_on_each_bus, action):
    api = api_on_each_bus
    await prepare_tenant(api)
    await api.create_workflow("w", {"delay": "1h"}, "email", "sms")
    async with reject_rows(api, "scheduler", "runs"):
        await api.trigger("w")
        await wait_for_failure(api)
    api.stack.advance_clock("1h")
    await resolve_failure(api, action)
    if action == "retry":
        await api.wait_for_messages(2, "sent")
    else:
        await assert_discarded(api, 2)
    await wait_for_runs(api, 1, "completed" if action == "retry" else "cancelled")


async def test_dead_lettered_policy_hold_is_resolved(api, action):
    await prepare_tenant(api)
    await api.create_workflow("w", "email")
    await api.patch("/v1/recipients/ana/preferences", QUIET_HOURS)
    async with reject_rows(api, "scheduler", "holds"):
        await api.trigger("w")
        await wait_for_failure(api)
    await api.patch("/v1/recipients/ana/preferences", {"channels": {"email": False}})
    api.stack.advance_clock("9h")
    await resolve_failure(api, action)
    await api.wait_for_messages(1, "skipped" if action == "retry" else "cancelled")


async def test_dead_lettered_sender_hold_is_resolved(api, action):
    async with HttpSink() as sink:
        sink.default_response = ScriptedResponse(500)
        await prepare_tenant(api)
        await api.put("/v1/providers/hooks", {"channel": "webhook", "type": "webhook"})
        await api.create_recipient(webhook=sink.url)
        await api.create_workflow("w", "webhook")
        await api.trigger("w")
        await api.wait_for_messages(1, "retrying")
        await api.put("/v1/pauses/p", {"workflow": "w"})
        async with reject_rows(api, "scheduler", "holds"):
            api.stack.advance_clock("10m")
            await wait_for_failure(api)
        sink.default_response = ScriptedResponse(200)
        await api.post("/v1/pauses/p/resume")
        await resolve_failure(api, action)
        await api.wait_for_messages(1, "sent" if action == "retry" else "cancelled")
    sql = "SELECT count(*) FROM deliveries WHERE tenant = $1"
    assert await api.stack.runtimes["sender"].db.fetchval(sql, api.tenant) == 0


async def test_dead_lettered_progress_is_resolved(api, action):
    await prepare_tenant(api)
    await api.create_workflow("w", "email", {"delay": "1h"}, "sms")
    async with reject_rows(api, "scheduler", "runs", "due_at IS NOT NULL"):
        await api.trigger("w")
        await wait_for_failure(api)
    api.stack.advance_clock("2h")
    await resolve_failure(api, action)
    messages = await api.wait_for_messages(2)
    assert [m["status"] for m in messages] == ["sent", "sent" if action == "retry" else "cancelled"]
    await wait_for_runs(api, 1, "completed" if action == "retry" else "cancelled")


async def test_dead_lettered_policy_change_is_resolved(api, action):
    await prepare_tenant(api)
    await api.create_workflow("w", "email")
    await api.put("/v1/pauses/p", {"workflow": "w"})
    await api.trigger("w")
    await wait_for_rows(api, "holds", 1)
    async with reject_rows(api, "scheduler", "invalidations", "body ? 'only_paused'"):
        await api.post("/v1/pauses/p/resume")
        await wait_for_failure(api)
    await resolve_failure(api, action)
    await api.wait_for_messages(1, "sent")


async def test_dead_lettered_digest_page_request_is_resolved(api, action):
    await prepare_tenant(api)
    await api.create_workflow("w", "email", digest="hourly")
    await api.post("/v1/trigger/batch", {"triggers": [{"workflow": "w", "to": ["ana"]}] * MAX_ITEMS})
    await api.trigger("w", data={"text": "rejected-text"})
    await wait_for_rows(api, "holds", MAX_ITEMS + 1)
    async with reject_events(api, "scheduler", "rejected-text"):
        api.stack.advance_clock("1h")
        await wait_for_failure(api)
    await resolve_failure(api, action)
    await api.wait_for_messages(1, "sent", workflow="tocsin.digest")
    if action == "retry":
        await api.wait_for_messages(MAX_ITEMS + 1, "digested")
    else:
        await assert_discarded(api, MAX_ITEMS, workflow="w")
        await assert_discarded(api, 1, workflow="tocsin.digest")
        await api.wait_for_messages(1, "digested")


async def test_dead_lettered_inbox_recheck_response_is_resolved(api, action):
    await prepare_tenant(api)
    async with reject_rows(api, "inbox", "items"):
        await api.stack.emit(build_delivery(api, age=60))
        await wait_for_failure(api)
    await resolve_failure(api, action)
    await api.wait_for_messages(1, "sent" if action == "retry" else "cancelled")
    assert await list_titles(api) == ["Hello"] * (action == "retry")
