import asyncio
from itertools import permutations

from tests.ledger.reports import build_envelope, build_outcome, list_all, record_events
from tocsin_events import ids
from tocsin_events.control import FailureActionRequest, RecordDeadLettered
from tocsin_events.outcomes import DELIVERED_SEQUENCE, ProviderAttempt


def build_failure(envelope, sequence=3, reason="554 No", owner_service="sender", **details):
    return build_outcome(envelope, sequence, "failed", reason=reason, owner_service=owner_service, **details)


def build_dead_letter(api, **fields):
    defaults = {"tenant": api.tenant, "id": ids.generate_id(), "at": api.stack.host.clock.now()}
    origin = {"service": "ingestion", "topic": "crm.events", "partition": 1, "offset": 2**40}
    return RecordDeadLettered(**defaults | origin | {"error": "Invalid JSON"} | fields)


async def test_concurrent_retries_emit_one_request_and_one_audit_entry(ledger_api):
    envelope = build_envelope(ledger_api)
    await record_events(ledger_api, failure := build_failure(envelope))
    assert (await ledger_api.get(f"/v1/messages/{envelope.id}"))["retryable"]
    responses = await asyncio.gather(
        *(ledger_api.request("POST", f"/v1/messages/{envelope.id}/retry") for _ in range(5))
    )
    assert sorted(response.status_code for response in responses) == [202, 409, 409, 409, 409]
    [request] = await ledger_api.wait_for_events(FailureActionRequest)
    assert (request.id, request.service, request.action) == (envelope.id, "sender", "retry")

    await record_events(ledger_api, failure, build_outcome(envelope, 1, "queued"))
    assert await list_all(ledger_api, "/v1/failures") == []
    [entry] = await list_all(ledger_api, "/v1/failures/audit")
    assert (entry["failure_id"], entry["action"], entry["key_id"]) == (
        envelope.id,
        "retry",
        ledger_api.tenant,
    )
    detail = await ledger_api.get(f"/v1/messages/{envelope.id}")
    assert (detail["timeline"][-1]["event"], detail["retryable"]) == ("retry", False)


async def test_failure_queue_follows_highest_sequence_in_any_order(ledger_api):
    for order in permutations(range(3)):
        failing, recovered = (
            build_envelope(ledger_api, workflow="again"),
            build_envelope(ledger_api, workflow="mended"),
        )
        steps = [
            (build_failure(failing), build_failure(recovered)),
            (build_outcome(failing, 4, "queued"), build_outcome(recovered, 4, "queued")),
            (build_failure(failing, 6, "550 Gone"), build_outcome(recovered, 6, "sent")),
        ]
        for position in order:
            await record_events(ledger_api, *steps[position])
    failures = await list_all(ledger_api, "/v1/failures", limit=4)
    assert [(item["workflow"], item["error"]) for item in failures] == [("again", "550 Gone")] * 6
    assert ledger_api.list_published_events(FailureActionRequest) == []


async def test_receipt_removes_failure_and_discards_payload(ledger_api):
    for step in 1, -1:
        envelope = build_envelope(ledger_api)
        for report in [build_failure(envelope), build_outcome(envelope, DELIVERED_SEQUENCE, "delivered")][
            ::step
        ]:
            await record_events(ledger_api, report)
    assert await list_all(ledger_api, "/v1/failures") == []
    assert [request.action for request in await ledger_api.wait_for_events(FailureActionRequest, 2)] == [
        "discard"
    ] * 2


async def test_bulk_action_affects_only_matching_failures(ledger_api):
    other = await ledger_api.stack.create_tenant()
    await record_events(
        ledger_api,
        *(build_failure(build_envelope(ledger_api), reason="Timed OUT at 50%") for _ in range(2100)),
    )
    await record_events(
        ledger_api,
        build_failure(unmatched := build_envelope(ledger_api)),
        build_failure(build_envelope(other), reason="timed out at 50%"),
        build_dead_letter(ledger_api),
    )
    assert await ledger_api.get("/v1/failures/count", error="out at 50%") == {"count": 2100}
    assert await ledger_api.post("/v1/failures/retry", {"error": "out at 50%"}) == {
        "count": 2100,
        "more": False,
    }
    assert (
        len({request.id for request in await ledger_api.wait_for_events(FailureActionRequest, 2100)}) == 2100
    )
    assert await ledger_api.post("/v1/failures/discard", {"kind": "record"}) == {"count": 1, "more": False}
    assert [
        item["id"]
        for item in await list_all(ledger_api, "/v1/failures", trigger_id=ids.get_trigger_id(unmatched.id))
    ] == [unmatched.id]
    assert await ledger_api.get("/v1/failures/count") == await other.get("/v1/failures/count") == {"count": 1}


async def test_bulk_action_requires_explicit_valid_filter_and_manage_scope(ledger_api):
    await record_events(ledger_api, build_failure(envelope := build_envelope(ledger_api)))
    await ledger_api.post("/v1/failures/discard", status=400)
    await ledger_api.post("/v1/failures/discard", {"workflw": "note"}, status=400)
    await ledger_api.post("/v1/failures/discard", {}, workflow="other", status=400)
    reader = ledger_api.with_key(ledger_api.stack.keys.issue_api_key("reader", ledger_api.tenant, ["read"]))
    await reader.post(f"/v1/failures/{envelope.id}/discard", status=403)
    await (await ledger_api.stack.create_tenant()).post(f"/v1/failures/{envelope.id}/discard", status=404)
    assert (await reader.get(f"/v1/failures/{envelope.id}"))["error"] == "554 No"


async def test_rejected_retry_states_the_reason(ledger_api):
    sent, lost = build_envelope(ledger_api), build_envelope(ledger_api)
    await record_events(ledger_api, build_outcome(sent, 2, "sent"), build_failure(lost, owner_service=None))
    assert "is sent" in (await ledger_api.post(f"/v1/messages/{sent.id}/retry", status=409))["detail"]
    assert (
        "no stored payload" in (await ledger_api.post(f"/v1/messages/{lost.id}/retry", status=409))["detail"]
    )
    assert (await ledger_api.post("/v1/failures/retry", {}))["count"] == 0
    await ledger_api.post(f"/v1/failures/{lost.id}/discard")
    assert (await ledger_api.get(f"/v1/messages/{lost.id}"))["status"] == "failed"


async def test_discarded_dead_letter_is_listed_again_only_after_new_failure(ledger_api):
    await record_events(ledger_api, first := build_dead_letter(ledger_api))
    [failure] = await list_all(ledger_api, "/v1/failures")
    assert (failure["kind"], failure["topic"], failure["offset"]) == ("record", "crm.events", 2**40)
    await ledger_api.post(f"/v1/failures/{first.id}/discard")
    await record_events(ledger_api, first)
    assert await list_all(ledger_api, "/v1/failures") == []
    await record_events(ledger_api, build_dead_letter(ledger_api, id=first.id))
    assert len(await list_all(ledger_api, "/v1/failures")) == 1


async def test_admin_key_accesses_dead_letter_without_tenant_but_not_messages(ledger_api):
    admin = ledger_api.stack.admin
    await record_events(
        ledger_api,
        internal_record := build_dead_letter(ledger_api, tenant=""),
        build_failure(envelope := build_envelope(ledger_api)),
    )
    assert internal_record.id in [item["id"] for item in await list_all(admin, "/v1/failures")]
    await admin.get(f"/v1/failures/{envelope.id}", status=404)
    await admin.post(f"/v1/failures/{internal_record.id}/retry")
    assert [item["failure_id"] for item in await list_all(admin, "/v1/failures/audit")] == [
        internal_record.id
    ]


async def test_error_text_is_stored_in_full_and_counted_by_reason_code(ledger_api):
    def build_attempts(attempt_outcome):
        return [ProviderAttempt(at=ledger_api.stack.host.clock.now(), outcome=attempt_outcome, error="no\0")]

    await record_events(
        ledger_api,
        build_failure(build_envelope(ledger_api), reason="554 \0No", attempts=build_attempts("rejected")),
        build_failure(build_envelope(ledger_api), reason="HTTP 503", attempts=build_attempts("retry")),
        build_failure(build_envelope(ledger_api), reason="line 3: undefined value", owner_service="renderer"),
    )
    reasons = (await ledger_api.get("/v1/stats"))["reasons"]
    assert reasons == {"failed": {"rejected": 1, "exhausted": 1, "render_error": 1}}
    assert [item["reason"] for item in await list_all(ledger_api, reason="exhausted")] == ["HTTP 503"]
