from datetime import UTC, datetime

from tests.ledger.reports import build_envelope, build_outcome, list_all, record_events
from tocsin_events import ids
from tocsin_events.control import RecordDeadLettered
from tocsin_events.losses import RecordsLost


def build_loss(tenant, topic, **fields):
    defaults = {"service": "ingestion", "partition": 0, "first_offset": 4, "at": datetime.now(UTC)}
    return RecordsLost(id=ids.generate_id(), tenant=tenant, topic=topic, **defaults | fields)


async def record_each_failure_kind(api):
    row = {"service": "scheduler", "topic": "table:holds", "error": "KeyError", "at": datetime.now(UTC)}
    await record_events(
        api,
        build_outcome(build_envelope(api), 1, "failed", reason="554 No"),
        RecordDeadLettered(tenant=api.tenant, id=ids.generate_id(), **row),
        build_loss(api.tenant, "shop.orders", last_offset=6),
    )


async def test_list_shows_subject_of_each_failure_kind(api, run_cli):
    await record_each_failure_kind(api)
    output = (await run_cli("failures", "list")).stdout
    assert "note to ana by email: 554 No" in output
    assert "row of the table holds in scheduler: KeyError" in output
    assert "shop.orders, partition 0, offsets 4 to 6: 3 records were deleted" in output
    [row] = await list_all(api, "/v1/failures", kind="record")
    assert (row["table"], row["topic"]) == ("holds", None)


async def test_discard_all_prints_counts_and_requires_confirmation(api, run_cli):
    await record_each_failure_kind(api)
    await run_cli("failures", "discard", code=1)
    declined = await run_cli("failures", "discard", "--all", input="n\n", code=1)
    assert "1 failed message: can no longer be retried" in declined.stderr
    assert "1 unprocessed record: deleted" in declined.stderr
    assert len(await list_all(api, "/v1/failures")) == 3
    assert (await run_cli("failures", "retry", "--all", "--kind", "loss")).stdout == "0 retried.\n"
    assert "3 discarded." in (await run_cli("failures", "discard", "--all", input="y\n")).stdout


async def test_fail_messages_marks_messages_of_internal_loss_as_failed(api, run_cli, monkeypatch):
    await record_events(api, build_outcome(build_envelope(api, channel="teams", lane="urgent"), 1, "queued"))
    await record_events(api, loss := build_loss("", "tocsin.deliveries.teams.urgent"))
    monkeypatch.setenv("TOCSIN_ADMIN_KEY", api.stack.admin.key)
    assert loss.id in (await run_cli("failures", "list", "--admin", "--kind", "loss", "--limit", 100)).stdout
    assert (await run_cli("failures", "fail-messages", loss.id, "--yes")).stdout == "1 failed.\n"
    await api.wait_for_messages(1, "failed")
