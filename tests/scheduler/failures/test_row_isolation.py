"""A row that fails in a background task is dead-lettered, and the other rows are still processed."""

from contextlib import asynccontextmanager

import pytest

from tests.scheduler.fault_injection import (
    assert_discarded,
    corrupt_column,
    execute_sql,
    reject_events,
    reject_rows,
    repair_dead_letters,
    resolve_failure,
    wait_for_failure,
)
from tests.scheduler.support import QUIET_HOURS, count_rows, wait_for_contents, wait_for_rows, wait_for_runs
from tests.support.sinks import HttpSink, ScriptedResponse
from tests.support.stack import wait_until

ACTIONS = pytest.mark.parametrize("action", ["retry", "discard"])
# For each timer: the workflow's steps and fields, and the table and column that store its payload.
TIMERS = {
    "runs": ([{"delay": "1h"}, "email"], {}, "runs", "state"),
    "holds": (["email"], {}, "holds", "record"),
    "digests": (["email"], {"digest": "hourly"}, "holds", "record"),
    "batches": ([{"batch": {"window": "1h"}}, "email"], {}, "runs", "state"),
}


@pytest.fixture(autouse=True)
async def prepare_tenant(api):
    api.stack.set_clock("2026-10-28T23:00:00Z")
    await api.create_recipient()
    yield
    for table in ("runs", "holds", "batches", "fetches", "invalidations"):
        await execute_sql(api, "scheduler", f"DELETE FROM {table} WHERE tenant = $1", api.tenant)


@pytest.fixture
async def other_api(api):
    other_api = await api.stack.create_tenant()
    await other_api.create_recipient()
    return other_api


async def start_waiting(api, timer, text):
    steps, fields, table, _ = TIMERS[timer]
    await api.create_workflow("w", *steps, **fields)
    if timer == "holds":
        await api.patch("/v1/recipients/ana/preferences", QUIET_HOURS)
    await api.trigger("w", data={"text": text})
    await wait_for_rows(api, table, 1)


@asynccontextmanager
async def corrupt_until_exit(api, table, column):
    await corrupt_column(api, "scheduler", table, column)
    yield


@ACTIONS
@pytest.mark.parametrize("fault", ["payload", "database"])
@pytest.mark.parametrize("timer", TIMERS)
async def test_failing_timer_row_is_dead_lettered(api, other_api, timer, fault, action):
    await start_waiting(api, timer, "rejected-text")
    await start_waiting(other_api, timer, "Hello")
    if fault == "payload":
        injection = corrupt_until_exit(api, *TIMERS[timer][2:])
    else:
        injection = reject_events(api, "scheduler", "rejected-text")
    async with injection:
        api.stack.advance_clock("9h")
        assert (await wait_for_failure(api))["service"] == "scheduler"
        await other_api.wait_for_messages(1, "sent")
    assert await api.list_sandbox_items() == []
    if action == "retry":
        await repair_dead_letters(api, "scheduler")
    await resolve_failure(api, action)
    if action == "retry":
        await api.wait_for_messages(1, "sent")
    else:
        await assert_discarded(api)
    if TIMERS[timer][2] == "runs":
        await wait_for_runs(api, 1, "completed" if action == "retry" else "cancelled")
    assert await count_rows(api, "dead_letters") == await count_rows(api, "run_buffers") == 0


async def test_retried_corrupt_run_returns_to_failure_queue(api):
    await start_waiting(api, "runs", "Hello")
    await corrupt_column(api, "scheduler", "runs", "state")
    api.stack.advance_clock("1h")
    await resolve_failure(api, "retry")
    await resolve_failure(api, "discard")
    await assert_discarded(api)


@pytest.mark.parametrize("timer", ["batches", "digests"])
async def test_corrupt_item_does_not_split_batch_or_digest(api, timer):
    await start_waiting(api, timer, "first")
    trigger_id = await api.trigger("w", data={"text": "corrupt"})
    await api.trigger("w", data={"text": "third"})
    table, column = TIMERS[timer][2:]
    await wait_for_rows(api, table, 3)
    await corrupt_column(api, "scheduler", table, column, f"id LIKE '{trigger_id}%'")
    api.stack.advance_clock("2h")
    await wait_for_failure(api)
    await wait_for_contents(api, 1)
    if timer == "batches":
        await wait_for_runs(api, 1, "batched")
    else:
        await api.wait_for_messages(2, "digested")


@ACTIONS
async def test_dead_lettered_run_keeps_outcomes_of_started_steps(api, action):
    await api.create_workflow("w", "email", {"channel": "in_app", "if": "steps.email.status == 'sent'"})
    await api.patch("/v1/recipients/ana/preferences", QUIET_HOURS)
    await api.trigger("w")
    await wait_for_rows(api, "holds", 1)
    await corrupt_column(api, "scheduler", "runs", "state")
    api.stack.advance_clock("9h")
    sql = "SELECT true FROM run_buffers WHERE tenant = $1 AND events::text LIKE '%sent%'"
    await wait_for_failure(api)
    await wait_until(lambda: api.stack.runtimes["scheduler"].db.fetchval(sql, api.tenant))
    if action == "retry":
        await repair_dead_letters(api, "scheduler")
    await resolve_failure(api, action)
    messages = await api.wait_for_messages(2)
    assert [m["status"] for m in messages] == ["sent", "sent" if action == "retry" else "cancelled"]


@ACTIONS
@pytest.mark.parametrize("fault", ["payload", "database"])
async def test_failing_invalidation_is_dead_lettered_and_paused_messages_are_released(
    api, other_api, fault, action
):
    await api.create_workflow("w", "email")
    await start_waiting(other_api, "runs", "Hello")
    await api.put("/v1/pauses/p", {"workflow": "w"})
    await api.trigger("w")
    await wait_for_rows(api, "holds", 1)
    async with reject_rows(api, "scheduler", "invalidations", "scan_table IS NULL AND body ? 'only_paused'"):
        await api.post("/v1/pauses/p/resume")
        await wait_for_failure(api)
    if fault == "payload":
        await repair_dead_letters(api, "scheduler", '"only_paused": true', '"only_paused": "garbage"')
        await resolve_failure(api, "retry")
        assert "only_paused" in (await wait_for_failure(api))["error"]
        await repair_dead_letters(api, "scheduler", '"garbage"', "true")
    api.stack.advance_clock("1h")
    await other_api.wait_for_messages(1, "sent")
    await resolve_failure(api, action)
    await api.wait_for_messages(1, "sent")


@asynccontextmanager
async def corrupt_fetch_secret(api):
    await api.get("/v1/fetch-secret")
    sql = "UPDATE fetch_secrets SET previous = $2 WHERE tenant = $1"
    await execute_sql(api, "scheduler", sql, api.tenant, {"salt": "not a timestamp"})
    yield
    await execute_sql(api, "scheduler", sql, api.tenant, None)


@ACTIONS
@pytest.mark.parametrize("fault", ["secret", "claim", "result"])
async def test_failing_fetch_is_dead_lettered(api, other_api, fault, action):
    injections = {
        "secret": lambda: corrupt_fetch_secret(api),
        "claim": lambda: reject_rows(api, "scheduler", "fetches", "token <> 0"),
        "result": lambda: reject_events(api, "scheduler", "rejected-text"),
    }
    async with HttpSink() as sink, HttpSink() as other_sink:
        sink.default_response, other_sink.default_response = (
            ScriptedResponse(200, '"rejected-text"'),
            ScriptedResponse(200, '"Hello"'),
        )
        async with injections[fault]():
            for tenant_api, tenant_sink in ((api, sink), (other_api, other_sink)):
                await tenant_api.create_workflow(
                    "w", {"fetch": {"url": tenant_sink.url, "as": "text"}}, "email"
                )
                await tenant_api.trigger("w")
            await wait_for_failure(api)
            await other_api.wait_for_messages(1, "sent")
        await resolve_failure(api, action)
        if action == "retry":
            await api.wait_for_messages(1, "sent")
            assert len({call.headers["webhook-id"] for call in sink.received}) == 1
        else:
            await assert_discarded(api)
            await wait_for_runs(api, 1, "cancelled")
