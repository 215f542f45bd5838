from tests.scheduler.support import wait_for_runs
from tests.support.stack import wait_until
from tocsin_events.outcomes import StepProgress
from tocsin_scheduler.runs import store


async def test_progress_batch_is_split_if_runs_exceed_size_limit(api, monkeypatch):
    await api.create_recipient()
    await api.create_workflow("w", "sms", {"delay": "1h"}, "email")
    for _ in range(4):
        await api.trigger("w", data={"filler": "x" * 10_000})
    await wait_for_runs(api, 4, reason="delay")
    lock, batch_sizes = store.lock_runs, []

    async def record_lock(tx, row_keys):
        batch_sizes.append(len(row_keys))
        return await lock(tx, row_keys)

    monkeypatch.setattr(store, "lock_runs", record_lock)
    monkeypatch.setattr(store, "_MAX_LOCKED_BYTES", 25_000)
    await api.stack.emit(*api.list_published_events(StepProgress))
    await wait_until(lambda: sum(batch_sizes) >= 4)
    assert batch_sizes == [2, 2]
