"""A discarded pause or a cancellation still applies to a message that is rechecked much later."""

from datetime import timedelta

from tests.operator.stored_data import run_cleanups
from tocsin.models.content import Content
from tocsin_events import ids
from tocsin_events.control import PolicyChanged
from tocsin_events.messages import Delivery

DAY_MICROSECONDS = timedelta(days=1) // timedelta(microseconds=1)


async def test_discard_cancels_a_delivery_that_is_rechecked_a_year_later(api):
    await api.create_recipient()
    await api.put("/v1/pauses/all", {})
    await api.post("/v1/pauses/all/discard")
    # Discard timestamps use the system clock, which the test clock does not affect.
    sql = "UPDATE pauses SET version = version - $2 WHERE tenant = $1"
    await api.stack.runtimes["policy"].db.execute(sql, api.tenant, 365 * DAY_MICROSECONDS)
    await run_cleanups(api.stack)
    for age_days in (366, 364):
        envelope = api.build_envelope(due_since=ids.get_current_timestamp() - age_days * DAY_MICROSECONDS)
        content = Content(subject="Hello", text="Hello")
        await api.stack.emit(
            Delivery(envelope=envelope, sequence=1, approved_at=0.0, to=["ana@example.test"], content=content)
        )
    actual = [(message["status"], message["reason"]) for message in await api.wait_for_messages(2)]
    assert actual == [("cancelled", "discarded"), ("sent", None)]


async def test_cancel_applies_to_a_failed_message_for_as_long_as_it_is_retained(api, smtp_server):
    await api.patch("/v1/settings", {"retention": "1000d"})
    await api.create_recipient()
    await api.create_workflow("note", "email")
    smtp_server.queue_responses("RCPT", "550 5.7.1 Rejected by policy")
    trigger_id = await api.trigger("note")
    [message] = await api.wait_for_messages(1, "failed")
    await api.post("/v1/cancel", {"trigger_id": trigger_id})
    await api.wait_for_events(PolicyChanged, where=lambda change: change.stop)
    sql = "UPDATE stops SET at = at - interval '900 days' WHERE tenant = $1"
    db = api.stack.runtimes["policy"].db
    await db.execute(sql, api.tenant)
    await run_cleanups(api.stack)
    await api.post(f"/v1/failures/{message['id']}/retry")
    await api.wait_for_messages(1, "cancelled")
    assert smtp_server.received == []

    await db.execute(sql, api.tenant)
    await run_cleanups(api.stack)
    assert await db.fetchval("SELECT count(*) FROM stops WHERE tenant = $1", api.tenant) == 0
