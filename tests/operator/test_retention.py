from tests.operator.stored_data import run_cleanups, wait_for_tables

_TABLES_WITH_SEPARATE_RETENTION = {
    "processed_events",
    "tombstones",
    "idempotency_keys",
    "cancellables",
    "stops",
    "invalidations",
    "pending_receipts",
}
"""These tables store only ids, and retain them while an event, cancellation or receipt can still arrive."""


async def test_retention_deletes_finished_data_and_preserves_pending_runs(api, smtp_server):
    await api.patch("/v1/settings", {"retention": "2d"})
    await api.create_recipient()
    await api.create_workflow("note", "in_app", "email", keep_content=True, stop_on_read=True)
    await api.create_workflow("broken", "email")
    await api.put("/v1/templates/broken", {"channels": {"email": {"subject": "{{ 1 // 0 }}", "text": "Hi"}}})
    await api.create_workflow("staged", {"batch": {"window": "1m", "max_items": 1}}, "email")
    await api.create_workflow("reminder", {"delay": "4d"}, "email")
    finished = [await api.trigger(workflow) for workflow in ("note", "broken", "staged")]
    item, *_ = await api.wait_for_messages(4)
    await api.post(f"/v1/inbox/ana/{item['id']}/read")
    smtp_server.queue_responses("RCPT", "550 5.7.1 Relaying denied")
    finished.append(await api.trigger("note"))
    await api.wait_for_messages(6)
    await api.trigger("reminder", data={"text": "Still here"})

    api.stack.advance_clock("3d")
    await run_cleanups(api.stack)
    await wait_for_tables(
        api.stack,
        finished,
        lambda tables: {table.partition(".")[2] for table in tables} <= _TABLES_WITH_SEPARATE_RETENTION,
    )
    api.stack.advance_clock("1d")
    await api.wait_for_messages(1, "sent")
    assert smtp_server.received[-1].message["Subject"] == "Still here"
