"""A row that cannot be processed stops neither the Centrifugo publisher nor the stream notifier."""

import asyncio

import pytest

from tests.inbox.support import create_recipient_client, deliver_items, list_titles, open_stream
from tests.inbox.test_centrifugo import centrifugo  # noqa: F401
from tests.scheduler.fault_injection import execute_sql, reject_rows, resolve_failure, wait_for_failure
from tests.support.stack import run_stack, wait_until


@pytest.fixture(scope="module")
async def stack(postgres):
    async with run_stack(postgres, names=["inbox", "admin", "ledger"]) as stack:
        yield stack


@pytest.mark.parametrize("action", ["retry", "discard"])
@pytest.mark.parametrize("error_source", ["payload", "database"])
async def test_failing_publication_is_dead_lettered(api, centrifugo, error_source, action):  # noqa: F811
    await api.delete("/v1/centrifugo")
    bad_id, good_id = await deliver_items(api, "Bad", "Good")
    await api.put("/v1/centrifugo", {"url": centrifugo.url, "api_key": "s3cret"})
    set_title = "UPDATE items SET content = jsonb_set(content, '{title}', $2) WHERE id = $1"
    if error_source == "payload":
        await execute_sql(api, "inbox", set_title, bad_id, ["not text"])
    condition = f"id = '{bad_id}' AND attempts > 0 AND {error_source == 'database'}"
    async with reject_rows(api, "inbox", "publications", condition):
        sql = """INSERT INTO publications (id, tenant, due_at, expires_at, attempts)
                 SELECT id, tenant, now(), now() + interval '1m', 0 FROM items WHERE tenant = $1"""
        await execute_sql(api, "inbox", sql, api.tenant)
        [new_id] = await deliver_items(api, "New")
        assert (await wait_for_failure(api))["service"] == "inbox"
        await wait_until(lambda: len(centrifugo.calls) == 2)
    await execute_sql(api, "inbox", set_title, bad_id, "Bad")
    await resolve_failure(api, action)
    db = api.stack.runtimes["inbox"].db
    sql = """SELECT NOT EXISTS (SELECT FROM dead_letters WHERE tenant = $1)
             AND NOT EXISTS (SELECT FROM publications WHERE tenant = $1)"""
    await wait_until(lambda: db.fetchval(sql, api.tenant))
    expected = [good_id, new_id] + [bad_id] * (action == "retry")
    assert sorted(call["idempotency_key"] for call in centrifugo.calls) == sorted(expected)
    assert await list_titles(api) == ["New", "Good", "Bad"]


async def test_undecodable_revocation_ends_only_that_tenants_stream(api):
    other_api = await api.stack.create_tenant()
    runtime = api.stack.runtimes["inbox"]
    async with open_stream(api) as stream, open_stream(other_api) as other_stream:
        await stream.read_event("counts")
        await other_stream.read_event("counts")
        # PostgreSQL accepts JSON that is nested 500 deep, but the database client's JSON decoder rejects it.
        sql = """INSERT INTO copies (tenant, kind, name, version, body)
                 VALUES ($1, 'revoked_key', $1, 1, (repeat('[', 500) || repeat(']', 500))::jsonb)"""
        await runtime.db.execute(sql, api.tenant)
        runtime.definitions.invalidate()
        async with asyncio.timeout(10):
            assert await stream.read_event("item") is None
        await deliver_items(other_api, "Hello")
        assert await other_stream.read_titles(1) == ["Hello"]


async def test_workspace_token_cannot_access_items_of_another_workspace(api):
    workspace_api = await create_recipient_client(api, workspace="acme")
    [other_id] = await deliver_items(api, "Earlier", workspace="globex")
    async with open_stream(workspace_api, last_id="0") as stream:
        await deliver_items(api, "Later", workspace="globex")
        await deliver_items(api, "Own", workspace="acme")
        assert await stream.read_titles(1) == ["Own"]
        assert await stream.read_event("counts") == {"unread": 1, "unseen": 1}
    assert await list_titles(workspace_api) == ["Own"]
    for mark in ("read", "unread", "seen"):
        await workspace_api.post(f"/v1/inbox/ana/{other_id}/{mark}", status=404)
    await workspace_api.delete(f"/v1/inbox/ana/{other_id}", status=404)
    await workspace_api.get("/v1/inbox/ana/stream", workspace="globex", status=403)
    for route in ("seen-all", "read-all"):
        await workspace_api.post(f"/v1/inbox/ana/{route}")
    assert await api.get("/v1/inbox/ana/counts") == {"unread": 2, "unseen": 2}
