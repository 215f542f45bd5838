"""Discarding a dead-lettered report must not leave its message or run pending."""

from tests.ledger.reports import build_envelope, build_outcome, build_run_report, list_all, record_events
from tests.support.stack import wait_until
from tocsin_runtime.failures.dead_letter import dead_letter_event


async def dead_letter_and_discard(api, report):
    async with api.stack.runtimes["ledger"].transaction() as tx:
        await dead_letter_event(tx, report, "KeyError in announcing.py")
    [failure] = await wait_until(lambda: list_all(api, "/v1/failures", kind="record"))
    await api.post(f"/v1/failures/{failure['id']}/discard")


async def test_discarded_outcome_still_sets_status(ledger_api):
    await record_events(ledger_api, build_outcome(envelope := build_envelope(ledger_api), 1, "queued"))
    await dead_letter_and_discard(ledger_api, build_outcome(envelope, 2, "sent", provider="nul\0"))
    await wait_until(lambda: list_all(ledger_api, status="sent"), 5)


async def test_discarded_failure_outcome_is_still_retryable(ledger_api):
    await record_events(ledger_api, build_outcome(envelope := build_envelope(ledger_api), 1, "queued"))
    await dead_letter_and_discard(
        ledger_api, build_outcome(envelope, 2, "failed", reason="554 No", owner_service="sender")
    )
    [failure] = await wait_until(lambda: list_all(ledger_api, "/v1/failures", kind="message"), 5)
    assert (failure["id"], failure["service"]) == (envelope.id, "sender")


async def test_discarded_run_report_still_ends_run(ledger_api):
    await record_events(ledger_api, build_run_report(envelope := build_envelope(ledger_api), 1, "running"))
    await dead_letter_and_discard(ledger_api, build_run_report(envelope, 2, "completed"))
    await wait_until(lambda: list_all(ledger_api, "/v1/runs", status="completed"), 5)


async def test_unstorable_report_can_be_discarded(ledger_api):
    database = ledger_api.stack.runtimes["ledger"].db
    await dead_letter_and_discard(
        ledger_api, build_outcome(build_envelope(ledger_api, workflow="nul\0"), 2, "sent")
    )
    query = "SELECT count(*) = 0 FROM dead_letters WHERE tenant = $1"
    await wait_until(lambda: database.fetchval(query, ledger_api.tenant), 5)
