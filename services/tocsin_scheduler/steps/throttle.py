"""The storage of the throttle step, which admits at most `limit` runs in any sliding window."""

from bisect import bisect_left, bisect_right, insort
from datetime import UTC, datetime, timedelta

from tocsin.models.workflows import Throttle, ThrottleStep
from tocsin_runtime.background.cleaner import delete_batch
from tocsin_runtime.database.queries import transpose_rows
from tocsin_runtime.database.transaction import Transaction
from tocsin_scheduler.runs.state_machine import RunExecution
from tocsin_scheduler.steps.group_key import compute_group_key

# The no-op update locks and returns an existing row.
_LOCK = """
INSERT INTO throttles (key, tenant, recipient, id, admission_times, expires_at)
SELECT *, '[]', $5 FROM unnest($1::bytea[], $2::text[], $3::text[], $4::text[]) ORDER BY 1
ON CONFLICT (key) DO UPDATE SET id = throttles.id RETURNING key, admission_times
"""
_SAVE = "UPDATE throttles SET id = $2, admission_times = $3, expires_at = $4 WHERE key = $1"


def is_within_limit(admission_times: list[float], at: float, throttle: Throttle) -> bool:
    """Return whether a run at time `at` is within the limit, given the sorted `admission_times`.

    Runs can arrive out of order, so admissions after `at` count too.
    """
    window, limit = throttle.window.total_seconds(), throttle.limit
    nearby_times = admission_times[
        bisect_right(admission_times, at - window) : bisect_left(admission_times, at + window)
    ]
    return all(
        last - first >= window for first, last in zip(nearby_times, nearby_times[limit - 1 :], strict=False)
    )


def apply_throttle(execution: RunExecution, throttle: Throttle, admission_times: list[float]) -> bool:
    """Admit the run, update `admission_times` and return True, or finish the run as `throttled`."""
    at = execution.state.step_due_at.timestamp()
    if not is_within_limit(admission_times, at, throttle):
        execution.finish("throttled", "skipped", "throttled")
        return False
    insort(admission_times, at)
    del admission_times[: bisect_left(admission_times, at - 2 * throttle.window.total_seconds())]
    execution.complete_step()
    return True


async def execute_throttle_steps(tx: Transaction, steps: list[tuple[RunExecution, ThrottleStep]]) -> None:
    """Admit each run that is within its throttle's limit, and finish the others as `throttled`."""
    keyed = [
        (key, execution, step.throttle)
        for execution, step in steps
        if (key := compute_group_key(tx.runtime.vault, execution, step.throttle.key))
    ]
    if not keyed:
        return
    new_rows = {
        key: (key, execution.run.tenant, execution.run.recipient, execution.run.id)
        for key, execution, _ in keyed
    }
    admission_times = {
        row[0]: row[1] for row in await tx.fetch(_LOCK, *transpose_rows([*new_rows.values()]), tx.now)
    }
    updates = {}
    for key, execution, throttle in keyed:
        if apply_throttle(execution, throttle, times := admission_times[key]):
            updates[key] = (
                key,
                execution.run.id,
                times,
                datetime.fromtimestamp(times[-1], UTC) + throttle.window,
            )
    await tx.connection.executemany(_SAVE, updates.values())


async def delete_expired_throttles(tx: Transaction) -> int:
    """Delete the throttle rows that expired over an hour ago.

    The extra hour covers runs that were accepted within the window but have not yet reached the scheduler.
    """
    return await delete_batch(tx, "throttles", "expires_at < $1", tx.now - timedelta(hours=1))
