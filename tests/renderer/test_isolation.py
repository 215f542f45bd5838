"""One tenant's templates do not delay another tenant. The tests count rendered messages, and time nothing."""

import asyncio
import json
import math
import os
import time
from functools import partial

import pytest

from tests.renderer.builders import build_request
from tests.support.stack import TenantApi, run_stack, wait_until
from tocsin_events import ids
from tocsin_events.control import Erasure, RecordDeadLettered
from tocsin_events.messages import Delivery, PolicyRecheckRequest
from tocsin_events.outcomes import Outcome
from tocsin_events.runs import DataReference, SharedData
from tocsin_renderer.workers.pool import POOL_SIZE, WorkerPool
from tocsin_renderer.workers.queue import RenderQueueTask, TenantUsage, enqueue_requests
from tocsin_renderer.workers.slow_templates import SlowTemplates

SLOW_TEXT = "{% for n in range(3000) %}{% set amount = n|currency('EUR') %}{% endfor %}Hi"
SANDBOXED_TEXT = "{{ n * 2 }}"
UNBOUNDED_TEXT = (
    "{% set ns = namespace(items=[1]) %}"
    "{% for _ in range(n) %}{% set ns.items = [ns.items, ns.items] %}{% endfor %}{{ ns.items|string|length }}"
)
BACKLOG_SIZE = 300


async def create_tenant(stack, text):
    api = await stack.create_tenant()
    await api.create_recipient()
    await api.create_workflow("note", "email")
    await api.put("/v1/templates/note", {"channels": {"email": {"subject": "Hi", "text": text}}})
    return api


async def submit_backlog(api, size=BACKLOG_SIZE, **data):
    await api.post(
        "/v1/trigger/batch", {"triggers": [{"workflow": "note", "to": ["ana"], "data": data}] * size}
    )


async def send_message(api):
    await api.wait_for_messages(1, "sent", trigger_id=await api.trigger("note", data={"n": 1}))


def count_rendered(api):
    return len(api.list_published_events(Delivery))


async def count_queued(api):
    db = api.stack.runtimes["renderer"].db
    return await db.fetchval("SELECT count(*) FROM render_queue WHERE tenant = $1", api.tenant)


async def erase_backlog(api, recipient="ana"):
    await api.stack.emit(
        Erasure(tenant=api.tenant, recipient=recipient, erased_at=ids.get_current_timestamp())
    )

    async def is_queue_empty():
        return not await count_queued(api)

    await wait_until(is_queue_empty)


async def enqueue_renders(stack, *requests):
    async with stack.runtimes["renderer"].transaction() as tx:
        await enqueue_requests(tx, list(requests))


async def test_other_tenants_overtake_slow_template(stack_on_each_bus):
    slow, ordinary, sandboxed = [
        await create_tenant(stack_on_each_bus, text) for text in (SLOW_TEXT, "Hi", SANDBOXED_TEXT)
    ]
    await submit_backlog(slow)
    await wait_until(lambda: count_queued(slow))
    await send_message(ordinary)
    await send_message(sandboxed)
    assert count_rendered(slow) < BACKLOG_SIZE / 2
    await erase_backlog(slow)
    assert count_rendered(slow) < BACKLOG_SIZE


async def test_other_tenants_overtake_more_slow_tenants_than_workers(stack):
    slow_tenants = [await create_tenant(stack, SLOW_TEXT) for _ in range(POOL_SIZE + 1)]
    sandboxed = await create_tenant(stack, SANDBOXED_TEXT)
    for slow in slow_tenants:
        await submit_backlog(slow, 100)
    await wait_until(lambda: all(map(count_rendered, slow_tenants)))
    await send_message(sandboxed)
    assert max(map(count_rendered, slow_tenants)) < 50
    for slow in slow_tenants:
        await erase_backlog(slow, None)


async def test_urgent_request_overtakes_backlog_of_same_tenant(stack):
    api = await create_tenant(stack, SLOW_TEXT)
    await enqueue_renders(
        stack, *(build_request(api.build_envelope(lane="bulk")) for _ in range(BACKLOG_SIZE))
    )
    await enqueue_renders(stack, build_request(api.build_envelope(lane="urgent")))
    await api.wait_for_events(Delivery, where=lambda delivery: delivery.envelope.lane == "urgent")
    assert count_rendered(api) < BACKLOG_SIZE / 2
    await erase_backlog(api)


async def test_message_with_many_slow_fields_moves_to_worker_pool(api):
    field = "{% for n in range(1000) %}{% set amount = (n + 1000)|currency('EUR') %}{% endfor %}a"
    await api.put("/v1/templates/note", {"channels": {"webhook": {"json": [field] * 100}}})
    await api.stack.emit(build_request(api.build_envelope("webhook")))
    await wait_until(lambda: count_queued(api))
    [delivery] = await api.wait_for_events(Delivery)
    assert delivery.content.payload == ["a"] * 100


async def test_remainder_of_batch_is_queued_and_each_request_is_rendered_once(postgres):
    async with run_stack(postgres, names=["renderer"]) as stack:
        large, small = await stack.create_tenant(), await stack.create_tenant()
        for api, text in [(large, "a" * 100_000), (small, "a")]:
            await api.put("/v1/templates/note", {"channels": {"webhook": {"json": text}}})
        requests = [build_request(api.build_envelope("webhook")) for api in [*[large] * 400, small]]
        await stack.emit(*requests)
        deliveries = await large.wait_for_events(Delivery, 400)
        stored_count = await stack.runtimes["renderer"].db.fetchval("SELECT count(*) FROM processed_events")
    assert 0 < stored_count < 400
    assert len({delivery.envelope.id for delivery in deliveries}) == len(deliveries) == 400
    assert count_rendered(small) == 1


async def test_resource_limit_keeps_finished_renders_and_affects_only_its_tenant(stack):
    api, other = [await create_tenant(stack, UNBOUNDED_TEXT) for _ in range(2)]
    await send_message(other)
    await enqueue_renders(
        stack, *(build_request(api.build_envelope(), {"n": n}) for n in [1, 1, *[60] * 100])
    )
    failures = await api.wait_for_events(Outcome, 100, where=lambda outcome: outcome.status == "failed")
    assert all("too much time or memory" in failure.reason for failure in failures)
    deliveries = api.list_published_events(Delivery)
    assert [delivery.failed_request is None for delivery in deliveries].count(True) == 2
    await send_message(other)


async def test_approval_that_expired_in_queue_is_rechecked_without_second_render(stack):
    api = await create_tenant(stack, SANDBOXED_TEXT)
    request = build_request(api.build_envelope(version=1), {"n": 1})
    await enqueue_renders(stack, request.replace(approved_at=time.time() - 11))
    await api.wait_for_messages(1, "sent")
    assert (len(api.list_published_events(PolicyRecheckRequest)), count_rendered(api)) == (1, 1)


async def test_late_shared_data_delays_only_the_requests_that_refer_to_it(stack):
    api = await create_tenant(stack, "{{ n }}")
    reference = DataReference(id=ids.generate_id(), size=10)
    late = build_request(api.build_envelope(), shared_data=reference)
    await stack.emit(late, build_request(api.build_envelope(), {"n": "inline"}))
    await api.wait_for_events(Delivery)
    await stack.emit(SharedData(tenant=api.tenant, id=reference.id, data={"n": "shared"}))
    assert [delivery.content.text for delivery in await api.wait_for_events(Delivery, 2)] == [
        "inline",
        "shared",
    ]


async def test_undecodable_row_is_dead_lettered(stack):
    api, runtime = await create_tenant(stack, "Hi"), stack.runtimes["renderer"]
    await runtime.db.execute(
        "INSERT INTO render_queue VALUES ($1, 1, $2, 'ana', '{', now())", api.tenant, ids.generate_id()
    )
    await enqueue_renders(stack, build_request(api.build_envelope()))
    await api.wait_for_events(Delivery)
    [dead_letter] = await api.wait_for_events(RecordDeadLettered)
    assert (dead_letter.recipient, await count_queued(api)) == ("ana", 0)


async def test_unexpected_errors_pause_queue_and_resume_after_repair(postgres):
    async with run_stack(postgres, names=["renderer"]) as stack:
        api, runtime = await stack.create_tenant(), stack.runtimes["renderer"]
        template = {"channels": {"sms": {"text": "Hi"}}}
        await api.put("/v1/templates/note", template)
        await runtime.db.execute("UPDATE definitions SET body = '{'")
        await stack.emit(*(build_request(api.build_envelope("sms")) for _ in range(40)))
        await wait_until(lambda: any(problem.task == "render_queue" for problem in runtime.list_problems()))
        await runtime.db.execute("UPDATE definitions SET body = $1", json.dumps(template))
        deliveries = await api.wait_for_events(Delivery, 40)
    assert sum(delivery.content.text == "Hi" for delivery in deliveries) > 20


async def test_queued_requests_survive_restart(postgres):
    async with run_stack(postgres, names=["renderer"]) as stack:
        api = await stack.create_tenant()
        await api.put("/v1/templates/note", {"channels": {"sms": {"text": SANDBOXED_TEXT}}})
        queue = stack.runtimes["renderer"].get_component(RenderQueueTask)
        queue.stop()
        await stack.emit(*(build_request(api.build_envelope("sms"), {"n": n}) for n in range(3)))
        await wait_until(lambda: count_queued(api))
        assert [sample.value for sample in await queue.collect_gauges()] == [3]
    async with run_stack(postgres, names=["renderer"], database_url=stack.settings.database_url) as restarted:
        deliveries = await TenantApi(restarted, api.tenant, api.key).wait_for_events(Delivery, 3)
    assert sorted(delivery.content.text for delivery in deliveries) == ["0", "2", "4"]


def test_cheap_tenant_precedes_unknown_and_expensive_tenants_until_their_usage_decays():
    usage = TenantUsage()
    usage.add_seconds("cheap", 0.01, now=0)
    usage.add_seconds("expensive", 5, now=0)
    tenants = ["expensive", "unknown", "cheap"]
    assert sorted(tenants, key=partial(usage.get_seconds, now=1)) == ["cheap", "unknown", "expensive"]
    usage.add_seconds("cheap", 0.01, now=120)
    assert sorted(tenants, key=partial(usage.get_seconds, now=120)) == ["expensive", "cheap", "unknown"]


def test_template_is_slow_after_consecutive_slow_renders_with_backoff():
    templates, key = SlowTemplates(), ("acme", "note", "email")
    for seconds in [0.07, 0.07, 0.001, 0.07, 0.07]:
        templates.record_render(key, seconds, now=0)
        assert not templates.is_slow(key, now=0)
    for backoff in [1, 2, 4, 8, 16, 32, 60, 60]:
        templates.record_render(key, 0.07, now=0)
        assert templates.is_slow(key, now=backoff - 0.1) and not templates.is_slow(key, now=backoff)
    assert not templates.is_slow(("other", "note", "email"), now=0)
    templates.record_render(key, 0.001, now=0)
    templates.record_render(key, math.inf, now=0)
    assert templates.is_slow(key, now=0.9) and not templates.is_slow(key, now=1)


@pytest.fixture
def pool():
    yield (pool := WorkerPool())
    for worker in pool.idle_workers:
        worker.stop()


async def test_cancelled_call_does_not_affect_next_call(pool):
    cancelled = asyncio.create_task(pool.collect_results("acme", partial(range, 1000)))
    await wait_until(lambda: len(pool.idle_workers) < POOL_SIZE)
    cancelled.cancel()
    await wait_until(lambda: len(pool.idle_workers) == POOL_SIZE)
    assert await pool.collect_results("acme", partial(range, 2)) == [0, 1]


async def test_worker_restarts_after_exit(pool):
    with pytest.raises(Exception, match="worker process exited"):
        await pool.collect_results("acme", partial(os._exit, 1))
    assert await pool.collect_results("acme", partial(range, 2)) == [0, 1]
