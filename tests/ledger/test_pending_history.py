"""Retention preserves the complete history of a pending message."""

from tests.ledger.reports import build_envelope, build_outcome, list_all, record_events, run_cleaner


async def expire_history(api):
    api.stack.advance_clock("40d")
    await run_cleaner(api.stack.runtimes["ledger"])


async def test_retention_preserves_retry_audit_of_pending_message(ledger_api):
    pending, sent = build_envelope(ledger_api), build_envelope(ledger_api)
    await record_events(
        ledger_api,
        *(
            build_outcome(entry, 1, "failed", reason="554", owner_service="sender")
            for entry in (pending, sent)
        ),
    )
    await ledger_api.post("/v1/failures/retry", {})
    await record_events(
        ledger_api, build_outcome(pending, 2, "held", reason="paused"), build_outcome(sent, 2, "sent")
    )
    await expire_history(ledger_api)
    assert [entry["failure_id"] for entry in await list_all(ledger_api, "/v1/failures/audit")] == [pending.id]


async def test_retention_preserves_digested_message_until_digest_finishes(ledger_api):
    item, digest = build_envelope(ledger_api), build_envelope(ledger_api)
    await record_events(
        ledger_api, build_outcome(item, 2, "digested", digest_id=digest.id), build_outcome(digest, 1, "held")
    )
    await expire_history(ledger_api)
    assert {entry["id"] for entry in await list_all(ledger_api)} == {item.id, digest.id}

    await record_events(ledger_api, build_outcome(digest, 2, "sent"))
    await expire_history(ledger_api)
    assert await list_all(ledger_api) == []
