"""Which runs share a batch, and how a cancellation affects items that are counted but not listed."""

import pytest

from tests.scheduler.steps.test_batch_reads import BATCH, DELAY, assert_email_text, save_workflow
from tests.scheduler.support import wait_for_rows, wait_for_runs, wait_for_stops
from tocsin_events.runs import MAX_ITEMS


async def test_run_of_newer_version_does_not_join_older_batch(api):
    await save_workflow(api, BATCH, "email")
    await api.trigger("w", data={"text": "a"})
    await api.put("/v1/workflows/w", {"steps": [BATCH, {"channel": "email"}], "marketing": True})
    await api.trigger("w", data={"text": "b"})
    await wait_for_runs(api, 2, reason="batch")
    api.stack.advance_clock("5m")
    await assert_email_text(api, "1:a")
    [skipped] = await api.wait_for_messages(1, "skipped")
    assert skipped["reason"] == "no_consent"


async def test_batch_continues_after_workflow_and_workspace_are_deleted(api):
    await save_workflow(api, BATCH, "email")
    await api.put("/v1/workspaces/acme", {})
    for text in "ab":
        await api.trigger("w", data={"text": text}, workspace="acme")
    await wait_for_runs(api, 2, reason="batch")
    await api.delete("/v1/workflows/w")
    await api.delete("/v1/workspaces/acme")
    api.stack.advance_clock("5m")
    await assert_email_text(api, "2:ab")


@pytest.mark.parametrize("cancelled_keys", [["unlisted"], ["listed", "unlisted"]])
async def test_cancel_applies_to_unlisted_items(api, cancelled_keys):
    await save_workflow(api, BATCH, DELAY, "email")
    counts = {"listed": MAX_ITEMS, "unlisted": 2}
    for key, count in counts.items():
        trigger = {"workflow": "w", "to": ["ana"], "data": {"text": ""}, "cancellation_key": key}
        await api.post("/v1/trigger/batch", {"triggers": [trigger] * count})
    await wait_for_rows(api, "runs", MAX_ITEMS + 2)
    api.stack.advance_clock("5m")
    await api.wait_for_messages(1, "held")
    for key in cancelled_keys:
        await api.post("/v1/cancel", {"workflow": "w", "cancellation_key": key})
    await wait_for_stops(api, sum(counts[key] for key in cancelled_keys))
    api.stack.advance_clock("1h")
    [message] = await api.wait_for_messages(1)
    if "listed" in cancelled_keys:
        assert message["status"] == "cancelled"
    else:
        await assert_email_text(api, f"{MAX_ITEMS}:")
