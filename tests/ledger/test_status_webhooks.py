import pytest

from tests.ledger.reports import build_envelope, build_outcome, get_counts, list_all, record_events
from tocsin_events import ids
from tocsin_events.control import Erasure, FailureActionRequest, StopRequest
from tocsin_events.messages import Delivery
from tocsin_events.statuses import StatusEvent

URL = "http://127.0.0.1/statuses"
"""A webhook URL that receives no requests, because these tests run no sender."""


async def test_webhook_receives_each_subscribed_event_once(ledger_api):
    await ledger_api.put("/v1/status-webhooks/all", {"url": URL})
    await ledger_api.put("/v1/status-webhooks/few", {"url": URL, "events": ["queued"], "workflows": ["deal"]})
    deal, note = build_envelope(ledger_api, workflow="deal"), build_envelope(ledger_api)
    outcomes = [
        build_outcome(event, *step) for event in (deal, note) for step in ((3, "sent"), (1, "queued"))
    ]
    await record_events(ledger_api, *outcomes, *outcomes)
    await record_events(
        ledger_api,
        *outcomes,
        build_outcome(build_envelope(await ledger_api.stack.create_tenant()), 3, "sent"),
    )
    for _ in range(2):
        await ledger_api.post(f"/v1/messages/{note.id}/read")
    deliveries = [
        (event.envelope.recipient.rpartition(".")[2], *map(event.content.payload.get, ("workflow", "event")))
        for event in await ledger_api.wait_for_events(Delivery, 4)
    ]
    assert sorted(deliveries) == [
        ("all", "deal", "sent"),
        ("all", "note", "read"),
        ("all", "note", "sent"),
        ("few", "deal", "queued"),
    ]
    assert ledger_api.list_published_events(StatusEvent) == []


async def test_webhook_messages_trigger_no_webhooks_and_are_hidden_by_default(ledger_api):
    await ledger_api.put("/v1/status-webhooks/all", {"url": URL})
    await record_events(ledger_api, build_outcome(build_envelope(ledger_api), 3, "sent"))
    [delivery] = await ledger_api.wait_for_events(Delivery)
    await record_events(ledger_api, build_outcome(delivery.envelope, 2, "failed", owner_service="sender"))
    assert (len(await list_all(ledger_api)), await get_counts(ledger_api)) == (1, {"sent": 1})
    assert await get_counts(ledger_api, workflow="tocsin.status-webhook") == {"failed": 1}
    await ledger_api.post(f"/v1/failures/{delivery.envelope.id}/retry")
    assert ledger_api.list_published_events(Delivery) == [delivery]


async def test_erasure_cancels_webhook_messages_about_the_recipient(ledger_api):
    await ledger_api.put("/v1/status-webhooks/all", {"url": URL})
    await record_events(
        ledger_api,
        *(
            build_outcome(build_envelope(ledger_api, recipient=name), 3, "sent")
            for name in ["ana"] * 4 + ["ben"]
        ),
    )
    failed, retrying, fails_later, waits_later, other_recipients = (
        event.envelope for event in await ledger_api.wait_for_events(Delivery, 5)
    )
    await record_events(
        ledger_api,
        build_outcome(retrying, 2, "retrying"),
        *(
            build_outcome(envelope, 2, "failed", owner_service="sender")
            for envelope in (failed, other_recipients)
        ),
    )
    await record_events(
        ledger_api, Erasure(tenant=ledger_api.tenant, recipient="ana", erased_at=ids.get_current_timestamp())
    )
    await record_events(
        ledger_api,
        build_outcome(fails_later, 2, "failed", owner_service="sender"),
        build_outcome(waits_later, 2, "retrying"),
    )
    assert [stop.trigger_id for stop in await ledger_api.wait_for_events(StopRequest, 2)] == [
        ids.get_trigger_id(event.id) for event in (retrying, waits_later)
    ]
    assert [request.id for request in await ledger_api.wait_for_events(FailureActionRequest, 2)] == [
        failed.id,
        fails_later.id,
    ]
    assert [event["id"] for event in await list_all(ledger_api, "/v1/failures")] == [other_recipients.id]


async def test_webhooks_are_saved_listed_and_deleted_within_limit(ledger_api):
    assert (
        "url"
        in (await ledger_api.put("/v1/status-webhooks/a", {"url": "example.test"}, status=400))["errors"]
    )
    for number in [*range(10), 0]:
        saved = await ledger_api.put(f"/v1/status-webhooks/w{number}", {"url": URL})
    assert (
        "at most 10" in (await ledger_api.put("/v1/status-webhooks/more", {"url": URL}, status=400))["detail"]
    )
    assert await ledger_api.get("/v1/status-webhooks/w0") == saved
    await ledger_api.delete("/v1/status-webhooks/w0")
    await ledger_api.get("/v1/status-webhooks/w0", status=404)
    assert len(await list_all(ledger_api, "/v1/status-webhooks", limit=4)) == 9


@pytest.mark.parametrize("body", ['{"events": ["sent"]}', '{"url": 7}', "[]"])
async def test_undecodable_webhook_affects_no_other_webhook_or_outcome(ledger_api, body):
    for key in "broken", "valid":
        await ledger_api.put(f"/v1/status-webhooks/{key}", {"url": URL})
    await ledger_api.stack.runtimes["ledger"].db.execute(
        "UPDATE status_webhooks SET body = $2::text::jsonb WHERE tenant = $1 AND name = 'broken'",
        ledger_api.tenant,
        body,
    )

    await record_events(ledger_api, build_outcome(build_envelope(ledger_api), 3, "sent"))

    assert await get_counts(ledger_api) == {"sent": 1}
    [delivery] = await ledger_api.wait_for_events(Delivery)
    assert delivery.envelope.recipient == "tocsin.status-webhook.valid"
    assert [webhook["key"] for webhook in await list_all(ledger_api, "/v1/status-webhooks")] == ["valid"]
    await ledger_api.delete("/v1/status-webhooks/broken")
