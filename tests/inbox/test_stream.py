import asyncio

import pytest

from tests.inbox.support import build_delivery, create_recipient_client, deliver_items, open_stream
from tests.support.stack import run_stack, wait_until
from tocsin_inbox.items import commands


def run_replica(stack):
    return run_stack(None, names=["inbox"], database_url=stack.settings.database_url)


@pytest.fixture(scope="module")
async def replica(stack):
    async with run_replica(stack) as replica:
        yield replica


async def test_stream_emits_new_items_and_count_changes(api):
    [old_id] = await deliver_items(api, "old")
    async with open_stream(await create_recipient_client(api)) as stream:
        assert await stream.read_event("counts") == {"unread": 1, "unseen": 1}
        await deliver_items(api, "for ben", recipient="ben")
        await deliver_items(api, "new")
        assert await stream.read_titles(1) == ["new"]
        assert await stream.read_event("counts") == {"unread": 2, "unseen": 2}
        await api.post(f"/v1/inbox/ana/{old_id}/read")
        assert await stream.read_event("counts") == {"unread": 1, "unseen": 1}


async def test_stream_resumes_on_another_replica_without_gap(api, replica):
    async with open_stream(api) as stream:
        await deliver_items(api, "m1")
        assert await stream.read_titles(1) == ["m1"]
    await deliver_items(api, "m2", "m3")
    delivery_task = asyncio.create_task(deliver_items(api, "m4"))
    async with open_stream(api, stream.last_id, replica) as stream:
        assert await stream.read_titles(3) == ["m2", "m3", "m4"]
        await delivery_task
        await deliver_items(api, "m5")
        assert await stream.read_titles(1) == ["m5"]


async def test_stream_resumed_before_first_item_returns_complete_backlog(api):
    async with open_stream(api) as stream:
        await stream.read_event("counts")
    backlog = [str(number) for number in range(250)]
    await deliver_items(api, *backlog)
    async with open_stream(api, stream.last_id) as stream:
        assert await stream.read_titles(250) == backlog


async def test_stream_preserves_order_when_a_commit_is_slow(api):
    runtime = api.stack.runtimes["inbox"]
    async with open_stream(api) as stream:
        async with runtime.transaction() as tx:
            await commands.add_items(tx, [build_delivery(api, "slow")])
            second_delivery = asyncio.create_task(deliver_items(api, "quick"))
            await wait_until(lambda: runtime.db.fetch("SELECT FROM pg_locks WHERE NOT granted"))
        await second_delivery
        assert await stream.read_titles(2) == ["slow", "quick"]


async def test_workspace_token_stream_excludes_other_workspaces(api):
    async with open_stream(await create_recipient_client(api, workspace="acme")) as stream:
        await deliver_items(api, "beta", workspace="beta")
        await deliver_items(api, "acme", workspace="acme")
        assert await stream.read_titles(1) == ["acme"]


async def test_stream_ends_when_token_expires(api):
    async with open_stream(await create_recipient_client(api, expires_after="1s")) as stream:
        assert await stream.read_event("item") is None


async def test_stream_ends_when_key_is_revoked(api):
    await api.stack.admin.put(f"/v1/tenants/{api.tenant}", {})
    key = await api.stack.admin.post("/v1/keys", {"tenant": api.tenant, "scopes": ["manage"]})
    async with open_stream(await create_recipient_client(api.with_key(key["key"]))) as stream:
        await api.stack.admin.delete(f"/v1/keys/{key['id']}")
        assert await stream.read_event("item") is None


async def test_stream_ends_cleanly_on_replica_shutdown(api):
    async with run_replica(api.stack) as replica, open_stream(api, replica=replica) as stream:
        await stream.read_event("counts")
        replica.runtimes["inbox"].stopping.set()
        assert await stream.read_event("item") is None


async def test_malformed_last_event_id_is_rejected(api):
    response = await api.request("GET", "/v1/inbox/ana/stream", headers={"Last-Event-ID": "m1"})
    assert (response.status_code, list(response.json()["errors"])) == (400, ["Last-Event-ID"])


async def test_stream_emits_counts_when_a_read_item_is_deleted(api):
    [read_id, _] = await deliver_items(api, "read", "unread")
    await api.post(f"/v1/inbox/ana/{read_id}/read")
    async with open_stream(api) as stream:
        await stream.read_event("counts")
        await api.delete(f"/v1/inbox/ana/{read_id}")
        assert await stream.read_event("counts") == {"unread": 1, "unseen": 1}


async def test_stream_continues_from_last_event_id_of_a_page(api):
    await deliver_items(api, "listed")
    page = await api.get("/v1/inbox/ana")
    await deliver_items(api, "later")
    async with open_stream(api, page["last_event_id"]) as stream:
        assert await stream.read_titles(1) == ["later"]


async def test_stream_key_depends_only_on_tenant_recipient_and_workspace(api):
    async def get_stream_key(caller, recipient="ana", **query):
        return (await caller.get(f"/v1/inbox/{recipient}", **query))["stream_key"]

    keys = [
        await get_stream_key(api),
        await get_stream_key(api, workspace="acme"),
        await get_stream_key(api, "ben"),
        await get_stream_key(await api.stack.create_tenant()),
    ]
    assert len({*keys}) == 4
    assert await get_stream_key(await create_recipient_client(api), category="orders") == keys[0]
    assert await get_stream_key(await create_recipient_client(api, workspace="acme")) == keys[1]
