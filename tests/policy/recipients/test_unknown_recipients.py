"""A message is held until its recipient is created, for up to `unknown_recipient_timeout`."""

import asyncio
from datetime import timedelta

import pytest

from tests.operator.stored_data import run_cleanups
from tests.support.stack import wait_until
from tocsin.models.base import parse_timestamp
from tocsin_events import ids
from tocsin_events.control import PolicyChanged, ProfileChange
from tocsin_policy.recipients import profiles
from tocsin_policy.recipients.awaited import update_awaited_recipients

PROFILE = {"email": "ana@example.test"}


async def create_recipient(api, route):
    match route:
        case "put":
            await api.create_recipient()
        case "bulk":
            await api.post("/v1/recipients", {"recipients": [{"id": "ana", **PROFILE}]})
        case "inline":
            await api.trigger("other", {"id": "ana", **PROFILE})
        case "create" | "upsert":
            fields = {"action": route, "fields": PROFILE, "changed_at": ids.get_current_timestamp()}
            await api.stack.emit(
                ProfileChange(id=ids.generate_id(), tenant=api.tenant, recipient="ana", **fields)
            )


async def count_awaited(api):
    sql = "SELECT count(*) FROM awaited_recipients WHERE tenant = $1"
    return await api.stack.runtimes["policy"].db.fetchval(sql, api.tenant)


@pytest.mark.parametrize("route", ["put", "bulk", "inline", "create", "upsert"])
async def test_creating_the_recipient_releases_the_message(api_on_each_bus, route):
    api = api_on_each_bus
    await api.create_workflow("news", "email")
    await api.create_workflow("other", "email")
    await api.trigger("news")
    [held] = await api.wait_for_messages(1, "held")
    assert parse_timestamp(held["release_at"]) - api.stack.host.clock.now() > timedelta(minutes=59)
    await create_recipient(api, route)
    await api.wait_for_messages(1, "sent", workflow="news")


async def test_creation_that_commits_after_the_decision_releases_the_message(api):
    await api.create_workflow("news", "email")
    update = profiles.ProfileUpdate(
        api.tenant, "ana", "upsert", PROFILE, ids.get_current_timestamp(), ids.generate_id()
    )
    async with api.stack.runtimes["policy"].transaction() as tx:
        result = await profiles.store_updates(tx, [update])
        await update_awaited_recipients(tx, created=result.created)
        await api.trigger("news")

        async def is_decision_blocked():
            sql = "SELECT count(*) FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"
            return await tx.fetchval(sql)

        await wait_until(is_decision_blocked)
    await api.wait_for_messages(1, "sent")


async def test_concurrent_triggers_and_creations_all_send(api):
    await api.create_workflow("news", "email")
    for index in range(20):
        row = {"id": f"user{index}", **PROFILE}
        await asyncio.gather(
            api.trigger("news", row["id"]), api.post("/v1/recipients", {"recipients": [row]})
        )
    await api.wait_for_messages(20, "sent")


async def test_message_is_skipped_after_the_timeout(api):
    await api.patch("/v1/settings", {"unknown_recipient_timeout": "2d"})
    await api.create_workflow("news", "email")
    await api.trigger("news")
    [held] = await api.wait_for_messages(1, "held")
    assert parse_timestamp(held["release_at"]) - api.stack.host.clock.now() > timedelta(hours=47)
    api.stack.advance_clock("2d")
    assert (await api.wait_for_messages(1, "skipped"))[0]["reason"] == "unknown_recipient"
    await run_cleanups(api.stack)
    assert await count_awaited(api) == 0


async def test_zero_timeout_skips_immediately(api):
    await api.patch("/v1/settings", {"unknown_recipient_timeout": "0s"})
    await api.create_workflow("news", "email")
    await api.trigger("news")
    [message] = await api.wait_for_messages(1, "skipped")
    assert "held" not in [
        entry["status"] for entry in (await api.get(f"/v1/messages/{message['id']}"))["timeline"]
    ]


async def test_erasure_removes_the_awaited_id(api):
    await api.create_workflow("news", "email")
    await api.trigger("news")
    await api.wait_for_messages(1, "held")
    assert await count_awaited(api) == 1
    await api.delete("/v1/recipients/ana")
    assert await count_awaited(api) == 0


async def test_creating_a_recipient_without_held_messages_publishes_no_change(api):
    await api.create_workflow("other", "email")
    await create_recipient(api, "inline")
    await api.wait_for_messages(1, "sent")
    assert api.list_published_events(PolicyChanged) == []
