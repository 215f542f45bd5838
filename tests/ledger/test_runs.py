from tests.ledger.reports import (
    build_envelope,
    build_outcome,
    build_run_report,
    get_counts,
    get_json,
    list_all,
    record_events,
)
from tocsin_events import ids


async def test_run_without_reports_is_derived_from_its_messages(ledger_api):
    trigger = ids.generate_id()
    statuses_by_recipient = {
        "ana": ["sent", "failed"],
        "ben": ["sent", "held"],
        "cy": ["skipped", "failed"],
        "dee": ["cancelled", "cancelled"],
        "eve": ["skipped", "skipped"],
    }
    for name, statuses in statuses_by_recipient.items():
        envelopes = [
            build_envelope(ledger_api, trigger, name, position, step=f"s{position}") for position in (0, 1)
        ]
        await record_events(ledger_api, *map(build_outcome, envelopes, [1, 1], statuses, strict=True))
    runs = {run["recipient"]: run for run in await list_all(ledger_api, "/v1/runs", limit=2)}
    assert {name: (run["status"], run["step"]) for name, run in runs.items()} == {
        "ana": ("completed", None),
        "ben": ("running", "s1"),
        "cy": ("failed", "s1"),
        "dee": ("cancelled", "s0"),
        "eve": ("completed", None),
    }
    assert [message["status"] for message in runs["ana"]["messages"]] == ["sent", "failed"]
    assert await ledger_api.get(f"/v1/runs/{runs['ana']['id']}") == runs["ana"]
    for status in "completed", "running", "failed", "cancelled", "batched":
        matching_runs = await list_all(ledger_api, "/v1/runs", status=status, limit=1)
        assert matching_runs == [run for run in runs.values() if run["status"] == status]
    await ledger_api.get(f"/v1/runs/{trigger}", status=404)


async def test_waiting_run_shows_current_step_and_is_not_listed_as_message(ledger_api):
    envelope = build_envelope(ledger_api, idempotency_key="order-1")
    waiting = build_run_report(
        envelope, 2, "running", step="wait", reason="delay", release_at="2030-01-01T00:00:00Z"
    )
    await record_events(ledger_api, waiting, build_run_report(envelope, 1, "running", step="fetch"))
    [run] = await list_all(ledger_api, "/v1/runs", status="running", idempotency_key="order-1")
    assert (run["step"], run["reason"], run["release_at"]) == ("wait", "delay", "2030-01-01T00:00:00Z")
    assert await list_all(ledger_api) == await list_all(ledger_api, recipient="ana") == []
    assert await get_counts(ledger_api) == {}
    await ledger_api.get(f"/v1/messages/{run['id']}", status=404)

    await record_events(
        ledger_api, build_run_report(envelope, 3, "completed"), build_outcome(envelope, 1, "queued")
    )
    assert (await ledger_api.get(f"/v1/runs/{run['id']}"))["status"] == "running"
    await record_events(ledger_api, build_outcome(envelope, 3, "sent"), waiting)
    assert (await ledger_api.get(f"/v1/runs/{run['id']}"))["status"] == "completed"


async def test_batched_run_references_the_run_it_merged_into(ledger_api):
    batch_run_id = ids.get_run_id(build_envelope(ledger_api).id)
    await record_events(
        ledger_api, build_run_report(build_envelope(ledger_api), 1, "batched", merged_into=batch_run_id)
    )
    [run] = await list_all(ledger_api, "/v1/runs", status="batched", recipient="ana")
    assert (run["merged_into"], run["messages"]) == (batch_run_id, [])


async def test_cursor_continues_run_search_after_scan_limit(ledger_api, monkeypatch):
    monkeypatch.setattr("tocsin_ledger.query.runs._MAX_SCANNED_ENTRIES", 4)
    await record_events(ledger_api, build_outcome(build_envelope(ledger_api, recipient="ben"), 1, "failed"))
    for trigger in [ids.generate_id() for _ in range(12)]:
        await record_events(
            ledger_api,
            build_outcome(build_envelope(ledger_api, trigger), 1, "failed"),
            build_outcome(build_envelope(ledger_api, trigger, position=1), 1, "sent"),
        )
    assert (await get_json(ledger_api, "/v1/runs", status="failed", limit=1))["items"] == []
    assert [run["recipient"] for run in await list_all(ledger_api, "/v1/runs", status="failed", limit=1)] == [
        "ben"
    ]
