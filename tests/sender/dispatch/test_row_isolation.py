"""A failing row is dead-lettered, and the dispatcher and the timer task continue."""

from contextlib import asynccontextmanager
from datetime import timedelta

import asyncpg
import pytest

from tests.sender.accounts.test_provider_changes import retry_message
from tests.sender.dispatch.test_replicas import expire_leases
from tests.support.sinks import DISCONNECT, HANG, build_smtp_provider
from tests.support.stack import wait_until
from tocsin_events.control import RecordDeadLettered


@asynccontextmanager
async def reject_updates(tenant, message_id, condition):
    """Make PostgreSQL reject each UPDATE of the message's row that matches `condition`."""
    connection = await asyncpg.connect(tenant.stack.settings.database_url)
    await connection.execute(
        f"""ALTER TABLE tocsin_sender.deliveries ADD CONSTRAINT injected_error
            CHECK (id <> '{message_id}' OR NOT ({condition})) NOT VALID"""
    )
    try:
        yield
    finally:
        await connection.execute("ALTER TABLE tocsin_sender.deliveries DROP CONSTRAINT injected_error")
        await connection.close()


async def update_row(tenant, message_id, assignment):
    sql = f"UPDATE deliveries SET {assignment} WHERE id = $1"
    await tenant.stack.runtimes["sender"].db.execute(sql, message_id)


async def create_retrying_pair(tenant, sink, **options):
    sink.queue_responses(503, 503)
    message_ids = [await tenant.send("webhook", sink.url, **options) for _ in range(2)]
    for message_id in message_ids:
        await tenant.wait_for_status(message_id, "retrying")
    return message_ids


@pytest.mark.parametrize(
    "condition",
    ["state = 'ready'", "requested_at IS NOT NULL", "token > 0"],
    ids=["release", "renew", "claim"],
)
async def test_failing_row_is_dead_lettered_and_can_be_retried(tenant, sink, condition):
    bad_id, good_id = await create_retrying_pair(tenant, sink)
    async with reject_updates(tenant, bad_id, condition):
        tenant.stack.advance_clock("2m")
        await tenant.wait_for_status(good_id, "sent")
        failed = await tenant.wait_for_status(bad_id, "failed")
    assert failed.owner_service == "sender" and "CheckViolation" in failed.reason
    await retry_message(tenant, bad_id)
    await tenant.wait_for_status(bad_id, "sent", attempts=2)


@pytest.mark.parametrize("assignment", ["queue = queue || '/extra'", """retry_state = '{"attempts": "x"}'"""])
async def test_corrupt_row_is_reported_as_failed(tenant, sink, assignment):
    bad_id, good_id = await create_retrying_pair(tenant, sink)
    await update_row(tenant, bad_id, assignment)
    tenant.stack.advance_clock("2m")
    await tenant.wait_for_status(good_id, "sent")
    await tenant.wait_for_status(bad_id, "failed")


async def test_expiry_error_does_not_block_other_rows(tenant, sink):
    expires_at = tenant.stack.host.clock.now() + timedelta(seconds=30)
    bad_id, good_id = await create_retrying_pair(tenant, sink, expires_at=expires_at)
    await update_row(tenant, bad_id, "retry_state = '{\"pinned\": 7}'")
    tenant.stack.advance_clock("31s")
    await tenant.wait_for_status(good_id, "expired")
    await tenant.wait_for_status(bad_id, "failed")


async def test_failing_recheck_does_not_block_other_rows(tenant, sink):
    bad_id, good_id = await create_retrying_pair(tenant, sink)
    tenant.set_policy_response("end", status="cancelled")
    # Make the recheck request for `bad_id` exceed the maximum event size.
    await update_row(tenant, bad_id, "retry_state = jsonb_build_object('to', ARRAY[repeat('x', 5000000)])")
    await tenant.stack.runtimes["sender"].db.execute(
        """INSERT INTO rechecks (id, tenant, after_id, before_id, due_at)
           SELECT id, tenant, left(id, -1), id || '0', now() FROM deliveries WHERE tenant = $1""",
        tenant.tenant,
    )
    await tenant.wait_for_status(good_id, "cancelled")
    assert [parked.topic for parked in await tenant.wait_for_events(RecordDeadLettered)] == ["table:rechecks"]


async def test_row_stays_pinned_after_lease_recovery_error(tenant, smtp_server, backup_server):
    await tenant.put("/v1/providers/main", build_smtp_provider(smtp_server))
    smtp_server.queue_responses("DATA", HANG, HANG)
    bad_id, good_id = await tenant.send("email"), await tenant.send("email")
    await wait_until(lambda: len(smtp_server.received) == 2)
    async with reject_updates(tenant, bad_id, "token = 0"):
        await expire_leases(tenant.stack, tenant)
        await tenant.wait_for_status(good_id, "sent")
        await tenant.wait_for_status(bad_id, "failed")
    await tenant.put("/v1/providers/preferred", build_smtp_provider(backup_server, priority=0))
    await retry_message(tenant, bad_id)
    assert (await tenant.wait_for_status(bad_id, "sent")).provider == "main"
    assert [attempt.outcome for attempt in tenant.list_attempts(bad_id)] == ["unknown", "accepted"]
    smtp_server.drop_connections()


async def test_row_stays_pinned_after_recording_error(tenant, smtp_server, backup_server):
    await tenant.put("/v1/providers/main", build_smtp_provider(smtp_server))
    smtp_server.queue_responses("DATA", DISCONNECT)
    delivery = tenant.build_delivery("email")
    async with reject_updates(tenant, delivery.envelope.id, "token = 0"):
        await tenant.stack.emit(delivery)
        await tenant.wait_for_status(delivery.envelope.id, "failed")
    await tenant.put("/v1/providers/preferred", build_smtp_provider(backup_server, priority=0))
    await retry_message(tenant, delivery.envelope.id)
    assert (await tenant.wait_for_status(delivery.envelope.id, "sent")).provider == "main"
