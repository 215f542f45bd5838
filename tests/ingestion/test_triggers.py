import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from tests.ingestion.support import (
    NOTE_TRIGGER,
    build_recipient_ids,
    list_recipients,
    list_runs,
    run_replica,
    save_settings,
    save_workflow,
    wait_for_fan_outs,
)
from tests.support.stack import TenantApi
from tocsin_events.control import ProfileChange
from tocsin_events.runs import PolicyRequest, ScheduleRunRequest

SEND = {"key": "hi", "to": ["ana"], "channels": ["sms"], "content": {"subject": "S", "text": "{{ x }}"}}


async def test_trigger_starts_one_run_per_recipient(tenant):
    await save_settings(tenant, phone_region="GB")
    to = ["ana", 7, {"id": "ben", "phone": "020 7946 0123"}, "ana", "ben", "cy"]
    trigger_id = await tenant.trigger("note", to, data={"n": None}, actor="cy", exclude="cy", workspace="w")

    started = [event.run for event in tenant.list_published_events(PolicyRequest)]
    assert [(run.recipient, run.inline) for run in started] == [
        ("ana", None),
        ("7", None),
        ("ben", {"phone": "+442079460123"}),
    ]
    assert len({run.id for run in started}) == 3
    for run in started:
        assert run.id.startswith(trigger_id)
        assert (run.data, run.actor, run.workspace, run.lane) == ({"n": None}, {"id": "cy"}, "w", "normal")


async def test_future_send_at_schedules_run_and_creates_inline_recipient(tenant):
    await save_workflow(tenant, "code", urgent=True, expires_after="10m")
    later = datetime.now(UTC) + timedelta(days=1)
    await tenant.trigger("code", {"id": "ana", "name": "Ana"}, send_at=later.isoformat())
    await tenant.trigger("code", send_at="2020-01-01T00:00:00Z")

    [scheduled], [immediate] = (
        tenant.list_published_events(ScheduleRunRequest),
        tenant.list_published_events(PolicyRequest),
    )
    assert (scheduled.run.send_at, scheduled.run.expires_at) == (later, later + timedelta(minutes=10))
    assert immediate.run.expires_at == immediate.run.accepted_at + timedelta(minutes=10)
    assert scheduled.run.lane == immediate.run.lane == "urgent"
    assert [(change.action, change.fields) for change in tenant.list_published_events(ProfileChange)] == [
        ("create", {"name": "Ana"})
    ]


async def test_expires_at_is_evaluated_from_data(tenant):
    await save_workflow(tenant, expires_at="data.until")
    await tenant.trigger("note", data={"until": "2030-01-01T01:00:00+01:00"})
    assert list_runs(tenant)[0].expires_at == datetime(2030, 1, 1, tzinfo=UTC)
    problem = await tenant.post("/v1/trigger", NOTE_TRIGGER | {"data": {"until": "soon"}}, status=400)
    assert "expires_at" in problem["detail"]


async def test_batch_returns_one_result_per_trigger(tenant):
    keyed = NOTE_TRIGGER | {"idempotency_key": "k"}
    triggers = [
        keyed,
        {"workflow": "nope", "to": "x"},
        5,
        keyed,
        keyed | {"to": "ben"},
        NOTE_TRIGGER | {"to": "cy"},
    ]
    items = (await tenant.post("/v1/trigger/batch", {"triggers": triggers}, status=202))["items"]

    assert [item.get("status", item.get("duplicate")) for item in items] == [
        False,
        400,
        400,
        True,
        409,
        False,
    ]
    assert items[0]["trigger_id"] == items[3]["trigger_id"]
    assert list_recipients(tenant) == ["ana", "cy"]


async def test_batch_too_large_for_one_commit_is_fanned_out_completely(tenant):
    triggers = [
        NOTE_TRIGGER | {"to": build_recipient_ids(30, prefix), "data": {"x": "x" * 100_000}}
        for prefix in "abc"
    ]
    await tenant.post("/v1/trigger/batch", {"triggers": triggers})
    await wait_for_fan_outs(tenant)
    await tenant.wait_for_events(PolicyRequest, 90)
    assert sorted(list_recipients(tenant)) == [name for trigger in triggers for name in trigger["to"]]


async def test_send_includes_content_and_requires_idempotency_key(tenant):
    assert "idempotency_key" in (await tenant.post("/v1/send", SEND, status=400))["errors"]
    send = SEND | {"idempotency_key": "k", "channels": ["sms", "email", "sms"]}
    assert [(await tenant.post("/v1/send", send))["duplicate"] for _ in range(2)] == [False, True]

    [run] = list_runs(tenant)
    assert (run.workflow, run.raw_content.category, run.raw_content.channels) == (
        "hi",
        "hi",
        ["sms", "email"],
    )
    assert run.raw_content.content.text == "{{ x }}"


async def test_concurrent_requests_with_one_key_start_one_run_across_replicas(tenant, ingestion_stack):
    async with run_replica(ingestion_stack) as second:
        replica_api = TenantApi(second, tenant.tenant, tenant.key)
        keyed = NOTE_TRIGGER | {"idempotency_key": "k"}
        results = await asyncio.gather(
            *(api.post("/v1/trigger", keyed) for api in [tenant, replica_api] * 10)
        )
    assert len({result["trigger_id"] for result in results}) == 1
    assert sorted(result["duplicate"] for result in results) == [False] + [True] * 19
    assert list_recipients(tenant) + list_recipients(replica_api) == ["ana"]


async def test_idempotency_key_compares_normalized_body(tenant, ingestion_stack):
    first = await tenant.trigger("note", idempotency_key="k", data={"a": 1, "b": {"c": 2, "d": 3}})
    same = NOTE_TRIGGER | {"idempotency_key": "k", "data": {"b": {"d": 3, "c": 2}, "a": 1}}
    assert await tenant.post("/v1/trigger", same | {"to": "ana", "replace": False, "actor": None}) == {
        "trigger_id": first,
        "duplicate": True,
    }
    for change in ({"data": {"a": 2}}, {"to": "ben"}, {"workspace": "w"}, {"to": {"id": "ana", "name": "A"}}):
        assert "idempotency_key" in (await tenant.post("/v1/trigger", same | change, status=409))["errors"]

    await tenant.delete("/v1/workflows/note")
    assert (await tenant.post("/v1/trigger", same))["trigger_id"] == first
    other = await ingestion_stack.create_tenant()
    await save_workflow(other)
    assert not (await other.post("/v1/trigger", same))["duplicate"]


async def test_rejected_trigger_does_not_consume_idempotency_key(tenant):
    await tenant.post("/v1/trigger", {"workflow": "later", "to": "ana", "idempotency_key": "k"}, status=400)
    await save_workflow(tenant, "later")
    await tenant.trigger("later", idempotency_key="k")
    assert list_recipients(tenant) == ["ana"]


@pytest.mark.parametrize(("age", "is_retained"), [("167h", True), ("169h", False)])
async def test_idempotency_key_is_retained_for_seven_days(tenant, ingestion_stack, age, is_retained):
    first = await tenant.trigger("note", idempotency_key="k")
    ingestion_stack.advance_clock(age)
    runtime = ingestion_stack.runtimes["ingestion"]
    for cleanup in runtime.cleanups:
        deleted = 1
        while deleted:
            async with runtime.transaction() as tx:
                deleted = await cleanup(tx)
    assert (await tenant.trigger("note", idempotency_key="k") == first) == is_retained
