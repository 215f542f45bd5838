"""Frequency caps of categories."""

import asyncio
from collections import Counter

from tests.policy.support import SENT, get_timeline_rules, trigger_and_get_outcomes
from tocsin_events import ids
from tocsin_events.runs import PolicyRequest, WorkflowRun
from tocsin_policy.handlers.decisions import handle_policy_requests

CAPPED = ("skipped", "cap")


async def create_capped_category(api, **cap):
    await api.put("/v1/categories/tips", {"cap": {"limit": 3, "window": "7d", **cap}})
    await api.create_recipient()


async def test_cap_skips_messages_over_the_limit_on_capped_channels_only(api):
    await create_capped_category(api, channels=["email"])
    await api.create_recipient("ben")
    for key in "a", "b":
        await api.create_workflow(key, "email", "sms", category="tips")
    await api.create_workflow("alarm", "email", category="tips", urgent=True)
    assert await trigger_and_get_outcomes(api, "alarm") == [SENT]
    for key in "a", "b", "a":
        assert await trigger_and_get_outcomes(api, key, count=2) == [SENT, SENT]
    assert await trigger_and_get_outcomes(api, "b", count=2) == [CAPPED, SENT]
    assert await get_timeline_rules(api, (await api.wait_for_messages(1, "skipped"))[0]) == [
        "category tips: cap of 3 in 7d"
    ]
    assert await trigger_and_get_outcomes(api, "alarm") == [SENT]
    assert await trigger_and_get_outcomes(api, "a", "ben", 2) == [SENT, SENT]
    api.stack.advance_clock("7d")
    assert await trigger_and_get_outcomes(api, "a", count=2) == [SENT, SENT]


async def test_replicas_and_redeliveries_count_each_message_once(api):
    await create_capped_category(api)
    await api.create_workflow("a", "sms", category="tips")
    common_fields = {
        "tenant": api.tenant,
        "recipient": "ana",
        "workflow": "a",
        "version": 1,
        "lane": "normal",
    }
    now = api.stack.host.clock.now()
    runs = [
        WorkflowRun(id=ids.build_run_id(ids.generate_id(), "ana"), accepted_at=now, data={}, **common_fields)
        for _ in range(12)
    ]

    async def handle_in_separate_transaction(run):
        async with api.stack.runtimes["policy"].transaction() as tx:
            await handle_policy_requests(tx, [PolicyRequest(run=run)])

    await asyncio.gather(*map(handle_in_separate_transaction, runs))
    await api.stack.emit(*[PolicyRequest(run=run) for run in runs])
    assert Counter(message["status"] for message in await api.wait_for_messages(12)) == {
        "sent": 3,
        "skipped": 9,
    }
    count = "SELECT count(*) FROM cap_usages WHERE tenant = $1"
    assert await api.stack.runtimes["policy"].db.fetchval(count, api.tenant) == 3


async def test_single_batch_cannot_exceed_a_cap(api_on_each_bus):
    api = api_on_each_bus
    await create_capped_category(api)
    await api.create_workflow("a", "sms", category="tips")
    await api.post("/v1/trigger/batch", {"triggers": [{"workflow": "a", "to": ["ana"]}] * 10})
    assert Counter(message["status"] for message in await api.wait_for_messages(10)) == {
        "sent": 3,
        "skipped": 7,
    }
