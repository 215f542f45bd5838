"""A status webhook message that is waiting for a retry uses the webhook's current definition."""

import pytest

from tests.support.sinks import HttpSink

WEBHOOKS = {"workflow": "tocsin.status-webhook"}


@pytest.fixture
async def old_server(api):
    """An endpoint that has responded to one status webhook message with a 503."""
    async with HttpSink() as server:
        server.default_response = 503
        await api.put("/v1/status-webhooks/crm", {"url": server.url, "events": ["sent"]})
        await api.create_workflow("note", "in_app")
        await api.create_recipient()
        await api.trigger("note")
        await api.wait_for_messages(1, "retrying", **WEBHOOKS)
        yield server


async def test_retry_uses_current_url(api, old_server):
    async with HttpSink() as new_server:
        await api.put("/v1/status-webhooks/crm", {"url": new_server.url, "events": ["sent"]})
        api.stack.advance_clock("1h")
        await new_server.wait_for_requests(1, timeout=5)
    assert len(old_server.received) == 1


async def test_retry_is_cancelled_when_webhook_is_deleted(api, old_server):
    await api.delete("/v1/status-webhooks/crm")
    old_server.default_response = 204
    api.stack.advance_clock("1h")
    [delivery] = await api.wait_for_messages(1, **WEBHOOKS)
    assert (delivery["status"], delivery["reason"]) == ("cancelled", "webhook_deleted")
    assert len(old_server.received) == 1
