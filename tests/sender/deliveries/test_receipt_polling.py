"""Receipts that the sender polls from a provider."""

from importlib.metadata import EntryPoint

import pytest

from tests.support.stack import wait_until
from tocsin_events.control import AddressReport, RecordDeadLettered
from tocsin_sender.providers import Accepted, Provider, Receipt, Retry, load_provider_types

DELIVERED = {"status": "delivered"}
DEAD = {"status": "bounced", "report_type": "dead_device", "error": "token-b is not registered"}


class PolledPlugin(Provider):
    channels = ("push",)
    receipt_poll_delay = 60
    receipt_poll_batch_size = 1

    async def deliver(self, call):
        return Retry("busy", 3600, True) if call.address == "busy" else Accepted(f"ticket/{call.address}")

    async def poll_receipts(self, provider_message_ids):
        [id] = provider_message_ids
        self.polled_ids.append(id)
        fields = self.receipts[id.removeprefix("ticket/")]
        return [Receipt(id=id, channel="push", provider_message_id=id, **fields)] if fields else []


@pytest.fixture
async def receipts(tenant, monkeypatch):
    """Return the plug-in's receipt fields by token. None means not ready, and a missing token raises."""
    monkeypatch.setitem(load_provider_types(), "polled", EntryPoint("polled", f"{__name__}:PolledPlugin", ""))
    monkeypatch.setattr(PolledPlugin, "receipts", {}, raising=False)
    monkeypatch.setattr(PolledPlugin, "polled_ids", [], raising=False)
    await tenant.put("/v1/providers/main", {"channel": "push", "type": "polled"})
    return PolledPlugin.receipts


async def poll_until_complete(tenant):
    async def is_complete():
        return not await tenant.count_rows("receipt_polls")

    tenant.stack.advance_clock("16m")
    await wait_until(is_complete)


@pytest.mark.parametrize(("first", "expected"), [(DELIVERED, "delivered"), (DEAD, "bounced")])
async def test_message_is_bounced_only_if_every_device_bounced(tenant, receipts, first, expected):
    receipts.update({"token-a": None, "token-b": DEAD})
    message_id = await tenant.send("push", "token-a", "token-b")
    await tenant.wait_for_status(message_id, "sent")
    assert not PolledPlugin.polled_ids

    tenant.stack.advance_clock("61s")
    [report] = await tenant.wait_for_events(AddressReport)
    assert (report.report_type, report.address, report.recipient) == ("dead_device", "token-b", "ana")

    receipts["token-a"] = first
    await poll_until_complete(tenant)
    await tenant.wait_for_status(message_id, expected)
    assert [outcome.status for outcome in tenant.list_outcomes(message_id)] == ["sent", expected]
    assert PolledPlugin.polled_ids.count("ticket/token-b") == 1


async def test_message_is_not_bounced_while_another_device_is_retried(tenant, receipts):
    receipts["token-b"] = DEAD
    message_id = await tenant.send("push", "busy", "token-b")
    await tenant.wait_for_status(message_id, "retrying")
    await poll_until_complete(tenant)
    await tenant.wait_for_events(AddressReport)
    assert [outcome.status for outcome in tenant.list_outcomes(message_id)] == ["retrying"]


async def test_failed_poll_is_repeated_and_error_is_redacted(tenant, receipts):
    message_id = await tenant.send("push", "token-b")
    await tenant.wait_for_status(message_id, "sent")
    tenant.stack.advance_clock("61s")
    await wait_until(lambda: PolledPlugin.polled_ids)
    receipts["token-b"] = DEAD
    await poll_until_complete(tenant)
    assert (await tenant.wait_for_status(message_id, "bounced")).reason == "*** is not registered"


@pytest.mark.parametrize("assignment", ["envelope = '{}'", "addresses = '[1]'"])
async def test_invalid_row_is_dead_lettered_and_other_receipts_are_applied(tenant, receipts, assignment):
    receipts.update({"token-a": DELIVERED, "token-b": DELIVERED})
    invalid_id, valid_id = [await tenant.send("push", token) for token in receipts]
    for message_id in invalid_id, valid_id:
        await tenant.wait_for_status(message_id, "sent")
    await tenant.stack.runtimes["sender"].db.execute(
        f"UPDATE receipt_polls SET {assignment} WHERE envelope->>'id' = $1", invalid_id
    )
    await poll_until_complete(tenant)
    await tenant.wait_for_status(valid_id, "delivered")
    [dead_letter] = await tenant.wait_for_events(RecordDeadLettered)
    assert (dead_letter.topic, dead_letter.recipient) == ("table:receipt_polls", "ana")
