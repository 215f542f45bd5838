import asyncio
from contextlib import asynccontextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.ingestion.support import (
    NOTE_TRIGGER,
    build_cloud_event,
    build_recipient_ids,
    list_recipients,
    run_replica,
    save_settings,
    save_workflow,
)
from tests.support.stack import TenantApi
from tocsin_ingestion.admission import group_commit
from tocsin_ingestion.admission.rate_limits import build_bucket
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.definitions import cache
from tocsin_runtime.http import auth, bodies, timeouts

EVENT = build_cloud_event("t", {})


def start_request(api, route="trigger", body=NOTE_TRIGGER):
    return asyncio.ensure_future(api.request("POST", f"/v1/{route}", json=body))


@asynccontextmanager
async def block_transactions(stack):
    """Hold the exclusive lock, which blocks every other transaction of ingestion."""
    async with stack.runtimes["ingestion"].transaction(exclusive=True):
        yield


async def test_rate_limit_is_shared_by_replicas_and_exempts_cancels(tenant, ingestion_stack):
    await save_settings(tenant, rate_limit="6/h")
    other = await ingestion_stack.create_tenant()
    await save_workflow(other)
    async with run_replica(ingestion_stack) as second:
        replica_api = TenantApi(second, tenant.tenant, tenant.key)
        responses = await asyncio.gather(*(start_request(api) for api in [tenant, replica_api, other] * 8))
    assert (
        len(list_recipients(tenant) + list_recipients(replica_api)) == 6 and len(list_recipients(other)) == 8
    )

    rejected = [response for response in responses if response.status_code != 202]
    for response in [*rejected, await start_request(tenant, "events", EVENT)]:
        assert response.status_code == 429 and "rate_limit is 6/h" in response.json()["detail"]
        assert 570 < int(response.headers["Retry-After"]) <= 600
    await tenant.post("/v1/cancel", {"trigger_id": "0" * 26})

    await save_settings(tenant, rate_limit="7/h")
    await tenant.trigger("note")


async def test_batch_above_rate_limit_is_accepted_and_delays_next_request(tenant):
    await save_settings(tenant, rate_limit="60/m")
    await tenant.post("/v1/trigger/batch", {"triggers": [NOTE_TRIGGER] * 160})
    assert 70 < int((await start_request(tenant)).headers["Retry-After"]) <= 101


@given(st.integers(1, 50), st.lists(st.floats(0, 5), max_size=200))
def test_token_bucket_admits_at_most_capacity_plus_refill(count, gaps):
    now, full_at, admitted = 0.0, 0.0, 0
    for gap in gaps:
        now += gap
        bucket = build_bucket(f"{count}/m", full_at, now)
        if bucket.wait_seconds <= 1e-6:
            bucket.consume_tokens(1)
            full_at, admitted = bucket.full_at, admitted + 1
    assert min(count, len(gaps)) <= admitted <= count + sum(gaps) * count / 60 + 1e-3


async def test_full_tenant_queue_does_not_block_other_tenants(tenant, ingestion_stack, monkeypatch):
    monkeypatch.setattr(group_commit, "MAX_QUEUED_PER_TENANT", 30)
    other = await ingestion_stack.create_tenant()
    await save_workflow(other)
    async with block_transactions(ingestion_stack):
        requests = [
            start_request(tenant, body=NOTE_TRIGGER | {"to": build_recipient_ids(10)}) for _ in range(30)
        ]
        completions = asyncio.as_completed(requests)
        rejected = [await next(completions) for _ in range(27)]
        other_request = start_request(other)
    assert {(response.status_code, response.headers["Retry-After"]) for response in rejected} == {(429, "1")}
    await asyncio.gather(other_request, *requests)
    assert (len(list_recipients(tenant)), len(list_recipients(other))) == (30, 1)


@pytest.mark.parametrize(("route", "body"), [("trigger", NOTE_TRIGGER), ("events", EVENT)])
async def test_blocked_database_returns_503_and_drops_request(
    tenant, ingestion_stack, monkeypatch, route, body
):
    await save_workflow(tenant, events=[{"type": "t", "to": "'ana'"}])
    with monkeypatch.context() as patch:
        patch.setattr(timeouts, "REQUEST_TIMEOUT_SECONDS", 0.1)
        async with block_transactions(ingestion_stack):
            responses = [await start_request(tenant, route, body) for _ in range(2)]
    assert {(response.status_code, response.headers["Retry-After"]) for response in responses} == {(503, "2")}

    assert (await start_request(tenant, route, body)).status_code == 202
    assert list_recipients(tenant) == ["ana"]


async def test_api_key_lookup_timeout_returns_503(ingestion_stack, monkeypatch):
    api = await ingestion_stack.create_tenant()
    with monkeypatch.context() as patch:
        patch.setattr(auth, "REVOCATION_TIMEOUT_SECONDS", 0.1)
        async with ingestion_stack.runtimes["ingestion"].transaction() as tx:
            await tx.execute("LOCK copies")
            response = await api.request("GET", "/v1/workflows")
    assert (response.status_code, response.headers["Retry-After"]) == (503, "2")
    await api.get("/v1/workflows")


async def test_large_body_limit_does_not_block_small_bodies_or_other_tenants(
    tenant, ingestion_stack, monkeypatch
):
    monkeypatch.setattr(bodies, "MAX_BUFFERED_BYTES_PER_TENANT", 250_000)
    other, large = await ingestion_stack.create_tenant(), NOTE_TRIGGER | {"data": {"x": "x" * 100_000}}
    await save_workflow(other)
    async with block_transactions(ingestion_stack):
        requests = [start_request(tenant, body=large) for _ in range(10)]
        completions = asyncio.as_completed(requests)
        rejected = [await next(completions) for _ in range(8)]
        admitted_requests = [start_request(tenant), start_request(other, body=large)]
    assert {(response.status_code, response.headers["Retry-After"]) for response in rejected} == {(429, "1")}
    await asyncio.gather(*requests)
    admitted_requests.append(start_request(tenant, body=large))
    assert [response.status_code for response in await asyncio.gather(*admitted_requests)] == [202] * 3


async def test_concurrent_callers_share_one_cache_refresh(tenant, ingestion_stack, monkeypatch):
    runtime, query_count = ingestion_stack.runtimes["ingestion"], 0

    class CountingQueries(Queries):
        async def fetchval(self, sql, *args):
            nonlocal query_count
            query_count += 1
            return await super().fetchval(sql, *args)

    monkeypatch.setattr(cache, "_TTL_SECONDS", 3600)
    monkeypatch.setattr(cache, "_REFRESH_SECONDS", 3600)
    definitions, db = cache.DefinitionCache(), CountingQueries(runtime.pool)
    await definitions.get_settings(db, tenant.tenant)
    await asyncio.gather(*(definitions.get_settings(db, tenant.tenant) for _ in range(20)))
    assert query_count == 2
