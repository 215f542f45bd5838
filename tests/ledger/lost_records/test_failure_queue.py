"""Lost offset ranges in the failure queue, and failing the messages that they carried."""

from datetime import UTC, datetime, timedelta
from itertools import count

import pytest

from tests.audit.support import wait_for_entries
from tests.ledger.reports import (
    build_envelope,
    build_outcome,
    build_run_report,
    get_counts,
    list_all,
    record_events,
    run_cleaner,
    store_definition,
)
from tests.support.stack import run_stack, wait_until
from tocsin_events import ids
from tocsin_events.losses import RecordsLost
from tocsin_events.outcomes import StepProgress, UnreportedSteps
from tocsin_events.statuses import StatusEvent
from tocsin_ledger.failure_queue.presumed_failures import OverdueChecker
from tocsin_runtime.bus.kafka.producer import choose_partition


@pytest.fixture(scope="module")
async def ledger(postgres):
    """A ledger stack with its own database, because failing lost messages affects every tenant."""
    async with run_stack(postgres, names=["ledger"]) as stack:
        yield stack


@pytest.fixture(autouse=True)
async def empty_tables(ledger):
    await ledger.runtimes["ledger"].db.execute(
        "DELETE FROM entries; DELETE FROM counts; DELETE FROM failures"
    )


async def record_loss(api, topic, **fields):
    defaults = {"id": ids.generate_id(), "tenant": "", "service": "sender", "at": datetime.now(UTC)}
    offsets = {"partition": 0, "first_offset": 10, "last_offset": 19}
    await record_events(api, loss := RecordsLost(topic=topic, **defaults | offsets | fields))
    return loss


async def fail_messages(api, topic, **fields):
    loss = await record_loss(api, topic, **fields)
    return await api.stack.admin.post(f"/v1/failures/{loss.id}/fail-messages")


async def get_failed_ids(api):
    return {item["id"] for item in await list_all(api, status="failed")}


def find_recipient(api, partition):
    names = (f"user{index}" for index in count())
    return next(
        name for name in names if choose_partition(f"{api.tenant}/{name}".encode(), [0, 1]) == partition
    )


async def test_source_loss_is_listed_for_tenant_and_internal_loss_for_admin_key(ledger_api):
    admin = ledger_api.stack.admin
    source = await record_loss(ledger_api, "shop.orders", tenant=ledger_api.tenant, service="ingestion")
    internal = await record_loss(ledger_api, "tocsin.deliveries.email.normal")

    [failure] = await list_all(ledger_api, "/v1/failures")
    assert (failure["id"], failure["kind"], failure["offset"], failure["last_offset"]) == (
        source.id,
        "loss",
        10,
        19,
    )
    assert failure["error"] == "10 records were deleted before ingestion read them"
    assert len(await list_all(admin, "/v1/failures", kind="loss")) == 2
    assert [item["id"] for item in await list_all(admin, "/v1/failures", internal=True)] == [internal.id]

    await ledger_api.post(f"/v1/failures/{internal.id}/fail-messages", status=403)
    assert "source" in (await admin.post(f"/v1/failures/{source.id}/fail-messages", status=409))["detail"]
    assert "fail-messages" in (await admin.post(f"/v1/failures/{internal.id}/retry", status=409))["detail"]


async def test_bulk_actions_and_retention_skip_internal_loss(ledger_api):
    admin = ledger_api.stack.admin
    loss = await record_loss(ledger_api, "tocsin.cleared.normal")
    for action in "retry", "discard":
        assert await admin.post(f"/v1/failures/{action}", {}) == {"count": 0, "more": False}
    ledger_api.stack.advance_clock("40d")
    await run_cleaner(ledger_api.stack.runtimes["ledger"])
    await admin.post(f"/v1/failures/{loss.id}/discard")
    assert await list_all(admin, "/v1/failures") == []


async def test_only_messages_matching_topic_partition_and_time_fail(ledger_api):
    now = datetime.now(UTC)
    recipient = find_recipient(ledger_api, partition=1)
    affected = build_envelope(ledger_api, recipient=recipient)
    await record_events(
        ledger_api,
        build_outcome(affected, 1, "queued", at=now - timedelta(minutes=2)),
        *(
            build_outcome(
                build_envelope(ledger_api, **{"recipient": recipient} | fields),
                1,
                status,
                at=now - timedelta(minutes=2),
            )
            for status, fields in [
                ("queued", {"channel": "sms"}),
                ("queued", {"lane": "urgent"}),
                ("queued", {"lane": "bulk"}),
                ("queued", {"recipient": find_recipient(ledger_api, partition=0)}),
                ("retrying", {}),
                ("held", {}),
                ("sent", {}),
            ]
        ),
        build_outcome(build_envelope(ledger_api, recipient=recipient), 1, "queued", at=now),
    )
    bounds = {"partition": 1, "partition_count": 2, "latest_time": now - timedelta(minutes=1)}
    result = await fail_messages(ledger_api, "tocsin.deliveries.email.normal", **bounds)

    assert result == {"count": 1, "deferred_count": 0, "more": False}
    [failure] = await list_all(ledger_api, "/v1/failures")
    assert (failure["id"], failure["error"], failure["service"]) == (affected.id, "records_lost", None)
    assert await list_all(ledger_api.stack.admin, "/v1/failures") == []
    action, *_ = await list_all(ledger_api.stack.admin, "/v1/failures/audit")
    [entry] = await wait_for_entries(ledger_api.stack.admin, 1, resource=f"failures/{action['failure_id']}")
    assert action["action"] == entry["action"] == "fail_messages"
    [progress] = await ledger_api.wait_for_events(StepProgress)
    assert (progress.envelope.id, progress.status) == (affected.id, "failed")
    assert await ledger_api.post("/v1/failures/retry", {}) == {"count": 0, "more": False}


async def test_message_recorded_long_before_lost_range_is_not_selected(ledger_api):
    await record_events(ledger_api, build_outcome(build_envelope(ledger_api), 1, "queued"))
    later = datetime.now(UTC) + timedelta(hours=1)
    assert (await fail_messages(ledger_api, "tocsin.cleared.normal", earliest_time=later, at=later))[
        "count"
    ] == 0


async def test_later_outcome_replaces_presumed_failure_with_higher_sequence(ledger_api):
    await store_definition(ledger_api, "settings", publish_statuses=True)
    await record_events(
        ledger_api, queued := build_outcome(envelope := build_envelope(ledger_api), 1, "queued")
    )
    await fail_messages(ledger_api, "tocsin.cleared.normal")
    await record_events(ledger_api, queued)
    assert await get_counts(ledger_api) == {"failed": 1}

    await record_events(ledger_api, build_outcome(envelope, 2, "sent"))
    assert await get_counts(ledger_api) == {"sent": 1}
    assert await list_all(ledger_api, "/v1/failures") == []
    changes = [
        (item.data.sequence, item.data.event) for item in await ledger_api.wait_for_events(StatusEvent, 3)
    ]
    assert sorted(changes) == [(1, "queued"), (2, "failed"), (3, "sent")]


async def test_held_message_fails_only_when_overdue(ledger_api):
    release_at = ledger_api.stack.host.clock.now() + timedelta(hours=5)
    lost, released = build_envelope(ledger_api), build_envelope(ledger_api)
    await record_events(
        ledger_api, *(build_outcome(item, 1, "held", release_at=release_at) for item in (lost, released))
    )
    result = await fail_messages(ledger_api, "tocsin.holds.normal")
    assert result == {"count": 0, "deferred_count": 2, "more": False}

    await record_events(ledger_api, build_outcome(released, 2, "queued"))
    ledger_api.stack.advance_clock("5h5m")
    await ledger_api.stack.runtimes["ledger"].get_component(OverdueChecker).run_once()
    assert await get_failed_ids(ledger_api) == set()
    ledger_api.stack.advance_clock("6m")
    assert await wait_until(lambda: get_failed_ids(ledger_api)) == {lost.id}


async def test_loss_scan_covers_several_pages_and_tenants(ledger_api):
    other = await ledger_api.stack.create_tenant()
    await record_events(
        ledger_api,
        *(build_outcome(build_envelope(ledger_api, lane="bulk"), 1, "queued") for _ in range(1100)),
    )
    await record_events(other, build_outcome(build_envelope(other, lane="bulk"), 1, "queued"))
    assert (await fail_messages(ledger_api, "tocsin.cleared.bulk"))["count"] == 1101
    assert (await get_counts(ledger_api), await get_counts(other)) == ({"failed": 1100}, {"failed": 1})


async def test_lost_outcomes_and_run_reports_fail_with_status_lost(ledger_api):
    envelope = build_envelope(ledger_api)
    await record_events(
        ledger_api, build_outcome(envelope, 1, "retrying"), build_run_report(envelope, 1, "running")
    )
    await fail_messages(ledger_api, "tocsin.outcomes.normal")
    await fail_messages(ledger_api, "tocsin.runs.normal")
    [run] = await list_all(ledger_api, "/v1/runs")
    assert (run["status"], run["reason"], run["messages"][0]["reason"]) == ("failed", *["status_lost"] * 2)
    assert ledger_api.list_published_events(StepProgress) == []


async def test_lost_progress_is_republished_without_failing_messages(ledger_api):
    envelope = build_envelope(ledger_api)
    await record_events(
        ledger_api, build_outcome(envelope, 3, "sent"), build_run_report(envelope, 1, "running")
    )
    assert (await fail_messages(ledger_api, "tocsin.progress.normal"))["count"] == 0
    [progress] = await ledger_api.wait_for_events(StepProgress)
    assert (progress.envelope.id, progress.sequence, progress.status) == (envelope.id, 3, "sent")


async def test_lost_policy_requests_make_scheduler_check_waiting_runs(ledger_api):
    envelope = build_envelope(ledger_api, position=1)
    await record_events(
        ledger_api, build_outcome(envelope, 3, "sent"), build_run_report(envelope, 1, "running")
    )
    await fail_messages(ledger_api, "tocsin.decisions.normal")
    [request] = await ledger_api.wait_for_events(UnreportedSteps)
    assert (request.run_id, request.reported_steps) == (ids.get_run_id(envelope.id), [1])


@pytest.mark.parametrize("topic", ["tocsin.verdicts.email", "tocsin.reads", "tocsin.future-topic"])
async def test_loss_on_topic_without_pending_messages_fails_nothing(ledger_api, topic):
    await record_events(ledger_api, build_outcome(build_envelope(ledger_api), 1, "queued"))
    assert await fail_messages(ledger_api, topic) == {"count": 0, "deferred_count": 0, "more": False}
