"""Runs and holds that become due while Tocsin or a service is down."""

from dataclasses import replace
from datetime import timedelta

from tests.scheduler.support import QUIET_HOURS, wait_for_rows
from tests.support.stack import TenantApi, run_stack
from tocsin_events.messages import Delivery
from tocsin_runtime.errors import TransientError


async def test_work_due_during_downtime_is_sent_once_unless_expired(postgres):
    async with run_stack(postgres) as before:
        api = await before.create_tenant()
        await before.admin.put("/v1/clock", {"now": "2036-10-28T06:55:00Z"})
        await api.create_recipient()
        await api.patch("/v1/recipients/ana/preferences", QUIET_HOURS)
        await api.create_workflow("quiet", "sms")
        await api.create_workflow("delayed", {"delay": "5m"}, "sms")
        await api.create_workflow("code", "sms", expires_after="10m")
        for workflow in "quiet", "delayed", "code":
            await api.trigger(workflow)
        await wait_for_rows(api, "holds", 2)
        await wait_for_rows(api, "runs", 1)
        await before.admin.put("/v1/clock", {"now": "2036-10-28T06:00:00Z"}, status=409)
    async with run_stack(postgres, database_url=before.settings.database_url) as after:
        api = TenantApi(after, api.tenant, api.key)
        await after.admin.put("/v1/clock", {"now": "2036-10-28T07:10:00Z"})
        statuses = {message["workflow"]: message["status"] for message in await api.wait_for_messages(3)}
        assert statuses == {"quiet": "sent", "delayed": "sent", "code": "expired"}
        assert len(await api.list_sandbox_items()) == 2
        await after.admin.put("/v1/clock", {"now": "2036-10-28T06:00:00Z"})


async def test_urgent_message_expires_while_sender_is_down(api, monkeypatch):
    handlers = api.stack.runtimes["sender"].handlers
    handler = handlers[Delivery.event_type]
    recovery_at = api.stack.host.clock.now() + timedelta(days=1)

    async def fail_until_recovery(tx, deliveries):
        if tx.now < recovery_at:
            raise TransientError("the sender is down")
        await handler.handle(tx, deliveries)

    monkeypatch.setitem(handlers, Delivery.event_type, replace(handler, handle=fail_until_recovery))
    await api.create_recipient()
    await api.create_workflow("code", "sms", urgent=True, expires_after="10m")
    await api.trigger("code")
    await api.wait_for_events(Delivery)
    api.stack.advance_clock("1d")
    await api.wait_for_messages(1, "expired")
    assert await api.list_sandbox_items() == []
