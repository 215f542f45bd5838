import asyncio

from tests.ingestion.support import NOTE_TRIGGER, list_stops, run_replica, save_workflow
from tests.support.stack import TenantApi

BY_KEY = {"workflow": "note", "cancellation_key": "deal-1"}


async def post_cancel(api, **fields):
    return (await api.post("/v1/cancel", fields, status=202))["trigger_ids"]


async def test_cancel_stops_only_earlier_matching_triggers(tenant, ingestion_stack):
    other = await ingestion_stack.create_tenant()
    await save_workflow(other)
    await save_workflow(tenant, "another")
    before = [await tenant.trigger(**BY_KEY) for _ in range(2)]
    await tenant.trigger("note", cancellation_key="deal-2")
    await tenant.trigger("another", cancellation_key="deal-1")
    await other.trigger(**BY_KEY)

    assert await post_cancel(tenant, **BY_KEY) == before
    after = await tenant.trigger(**BY_KEY)
    assert list_stops(tenant) == [(trigger_id, None, "cancelled") for trigger_id in before]
    assert list_stops(other) == []
    assert await post_cancel(tenant, **BY_KEY) == [after]
    assert await post_cancel(tenant, **BY_KEY) == []


async def test_retried_cancel_does_not_stop_later_trigger(tenant):
    first = await tenant.trigger(**BY_KEY)
    assert await post_cancel(tenant, **BY_KEY, idempotency_key="c") == [first]
    await tenant.trigger(**BY_KEY)
    assert (await tenant.post("/v1/cancel", BY_KEY | {"idempotency_key": "c"}))["duplicate"]
    assert list_stops(tenant) == [(first, None, "cancelled")]


async def test_cancel_with_recipients_stops_only_their_triggers(tenant):
    both, ben = await tenant.trigger(to=["ana", "ben"], **BY_KEY), await tenant.trigger(to="ben", **BY_KEY)

    assert await post_cancel(tenant, **BY_KEY, to=["ana", "cy"]) == [both]
    assert await post_cancel(tenant, **BY_KEY, to="ben", reason="read") == [both, ben]
    assert list_stops(tenant) == [(both, "ana", "cancelled"), (both, "ben", "read"), (ben, "ben", "read")]
    assert await post_cancel(tenant, **BY_KEY) == [both]


async def test_trigger_without_key_is_cancelled_by_id(tenant):
    trigger_id = await tenant.trigger("note", ["ana", "ben"])
    assert await post_cancel(tenant, trigger_id=trigger_id, to="ana") == [trigger_id]
    assert await post_cancel(tenant, trigger_id=trigger_id) == [trigger_id]
    assert list_stops(tenant) == [(trigger_id, "ana", "cancelled"), (trigger_id, None, "cancelled")]
    assert "either" in (await tenant.post("/v1/cancel", {"workflow": "note"}, status=400))["detail"]


async def test_other_tenant_cannot_cancel_by_id(tenant, ingestion_stack):
    trigger_id = await tenant.trigger(**BY_KEY)
    await post_cancel(await ingestion_stack.create_tenant(), trigger_id=trigger_id)
    assert list_stops(tenant) == []
    assert await post_cancel(tenant, **BY_KEY) == [trigger_id]


async def test_stop_on_read_anyone_stops_all_recipients(tenant):
    await save_workflow(tenant, stop_on_read="anyone")
    trigger_id = await tenant.trigger("note", ["ana", "ben"])
    assert await post_cancel(tenant, trigger_id=trigger_id, to="a-stranger", reason="read") == []
    await post_cancel(tenant, trigger_id=trigger_id, to="ben", reason="read")
    assert list_stops(tenant) == [(trigger_id, None, "read")]


async def test_replace_follows_batch_order_and_ignores_retries(tenant):
    triggers = [NOTE_TRIGGER | BY_KEY | {"replace": True, "idempotency_key": key} for key in "abca"]
    items = (await tenant.post("/v1/trigger/batch", {"triggers": triggers}))["items"]
    a, b, c, _ = (item["trigger_id"] for item in items)
    await tenant.post("/v1/trigger", triggers[0])

    assert list_stops(tenant) == [(a, None, "replaced"), (b, None, "replaced")]
    assert await post_cancel(tenant, **BY_KEY) == [c]


async def test_concurrent_replaces_on_two_replicas_leave_one_trigger(tenant, ingestion_stack):
    async with run_replica(ingestion_stack) as second:
        replica_api = TenantApi(second, tenant.tenant, tenant.key)
        accepted = await asyncio.gather(
            *(api.trigger(**BY_KEY, replace=True) for api in [tenant, replica_api] * 10)
        )
    replaced = [trigger_id for trigger_id, *_ in list_stops(tenant) + list_stops(replica_api)]
    [remaining_id] = await post_cancel(tenant, **BY_KEY)
    assert sorted([*replaced, remaining_id]) == sorted(accepted)
