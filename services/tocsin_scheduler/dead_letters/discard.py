"""Cancelling the runs and messages that depend on a discarded dead letter."""

import time
from collections.abc import Iterable
from datetime import UTC, datetime

import asyncpg
from pydantic import ValidationError

from tocsin.models.statuses import PENDING_STATUSES
from tocsin_events import ids
from tocsin_events.control import PolicyChanged
from tocsin_events.digests import DigestPageRequest
from tocsin_events.envelope import BUILT_IN_VERSION, Envelope, build_minimal_envelope
from tocsin_events.messages import Hold, HoldReleased, RecheckDenied, SenderHold
from tocsin_events.outcomes import DELIVERED_SEQUENCE, StepProgress, UnreportedSteps
from tocsin_events.runs import ScheduleRunRequest, WorkflowRun
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.errors import TransientError
from tocsin_scheduler.runs import store
from tocsin_scheduler.runs.state import ChannelStepState, RunState
from tocsin_scheduler.runs.state_machine import RunExecution, build_run_report
from tocsin_scheduler.steps.batch import remove_batch_members
from tocsin_scheduler.tables import build_row_key

DISCARDED = "discarded"
_FINAL_SEQUENCE = DELIVERED_SEQUENCE - 1
"""The `sequence` that cancels a run whose state is undecodable. It exceeds that of any earlier report."""

_RELEASE_PAUSED = """
UPDATE holds SET due_at = $2, digest = NULL
WHERE tenant = $1 AND closing_digest_id IS NULL AND (due_at IS NULL OR reason = 'paused')
"""
_RELEASE_CLOSING = """
UPDATE holds SET closing_digest_id = NULL, due_at = $4
WHERE tenant = $1 AND recipient = $2 AND closing_digest_id = $3
"""


async def discard_run_request(tx: Transaction, request: ScheduleRunRequest) -> None:
    await _cancel_states(tx, [RunState.from_run(request.run)])


async def discard_hold(tx: Transaction, hold: Hold) -> None:
    _cancel_held_message(tx, hold.envelope, hold.sequence, is_in_sender=isinstance(hold, SenderHold))


async def discard_progress(tx: Transaction, progress: StepProgress) -> None:
    # Discarding a pending status needs no action, because a StepProgress with a final status follows it.
    if progress.status not in PENDING_STATUSES:
        await cancel_stored_run(tx, progress.envelope.tenant, ids.get_run_id(progress.envelope.id))


async def discard_unreported_steps(tx: Transaction, request: UnreportedSteps) -> None:
    await cancel_stored_run(tx, request.tenant, request.run_id)


async def discard_policy_change(tx: Transaction, change: PolicyChanged) -> None:
    await release_paused_holds(tx, change.tenant)


def _get_acceptance_time(id: str) -> datetime:
    return datetime.fromtimestamp(ids.get_id_timestamp(id) / 1e6, UTC)


def _read_state(row: asyncpg.Record) -> RunState:
    """Decode the `state` column of `row`, a row of `runs`.

    If it is undecodable, build a state from the other columns that is sufficient to cancel the run.
    """
    try:
        return RunState.from_json(row["state"])
    except ValueError:
        run = WorkflowRun(
            **{name: row[name] for name in ("id", "tenant", "recipient", "lane", "workspace")},
            workflow=row["workflow"] or "",
            version=row["version"] or BUILT_IN_VERSION,
            accepted_at=_get_acceptance_time(row["id"]),
            data={},
        )
        mask = row["started_steps"] or 0
        started = {index: ChannelStepState() for index in range(mask.bit_length()) if mask >> index & 1}
        return RunState(
            run=run, step_due_at=run.accepted_at, sequence=_FINAL_SEQUENCE - 1, started_steps=started
        )


async def _cancel_states(tx: Transaction, states: Iterable[RunState]) -> None:
    executions = []
    for state in states:
        run = state.run
        try:
            compiled = await tx.runtime.definitions.get_workflow(tx, run.tenant, run.workflow, run.version)
        except TransientError, ValidationError:
            # Without the workflow, the run's messages cannot be enumerated, so only the run is cancelled.
            tx.emit(build_run_report(run, state.sequence + 1, tx.now, "cancelled", reason=DISCARDED))
            continue
        state.position = min(state.position, len(compiled.refs) - 1)
        executions.append(RunExecution(state, compiled, tx.now, ids.get_current_timestamp(), {}))
        executions[-1].finish("cancelled", "cancelled", DISCARDED)
    await remove_batch_members(tx, executions)
    await store.save_runs(tx, executions, is_resumed=False)


async def cancel_run_rows(tx: Transaction, rows: Iterable[asyncpg.Record]) -> None:
    """Cancel the runs in `rows` and their unstarted messages. The rows are already deleted from `runs`."""
    await _cancel_states(tx, map(_read_state, rows))


async def cancel_stored_run(tx: Transaction, tenant: str, run_id: str) -> None:
    rows = await tx.fetch("DELETE FROM runs WHERE row_key = $1 RETURNING *", build_row_key(tenant, run_id))
    await cancel_run_rows(tx, rows)


def _cancel_held_message(tx: Transaction, envelope: Envelope, sequence: int, *, is_in_sender: bool) -> None:
    """Cancel a held message.

    If `is_in_sender` is true, the sender stores the message's content, so the sender is asked to cancel it.
    """
    if not is_in_sender:
        tx.report_outcome(envelope, sequence + 1, "cancelled", reason=DISCARDED)
        return
    tx.emit(
        RecheckDenied(
            envelope=envelope,
            sequence=sequence,
            requested_at=time.time(),
            status="cancelled",
            reason=DISCARDED,
            policy_revision=0,
        )
    )


async def cancel_hold_row(tx: Transaction, row: asyncpg.Record) -> None:
    """Cancel the message in `row` from its columns alone, because `record` may be undecodable."""
    envelope = build_minimal_envelope(row["id"], row["tenant"], row["recipient"], row["channel"], row["lane"])
    envelope.workspace, envelope.workflow = row["workspace"], row["workflow"] or ""
    is_in_sender = row["topic"] == HoldReleased.build_topic_name(row["channel"], row["lane"])
    _cancel_held_message(tx, envelope, row["sequence"], is_in_sender=is_in_sender)


async def discard_digest_request(tx: Transaction, request: DigestPageRequest) -> None:
    """Cancel the items already read into the digest. The remaining holds form a new digest."""
    await tx.execute(_RELEASE_CLOSING, request.tenant, request.recipient, request.id, tx.now)
    for entry in request.accumulated.entries if request.accumulated else ():
        tx.report_outcome(entry.envelope, entry.sequence + 1, "cancelled", reason=DISCARDED)
    # Cancel the digest message too. Items that it counts but does not list refer to it by `digest_id`.
    if request.source_envelopes:
        envelope = request.source_envelopes[0].replace(
            workflow="tocsin.digest", version=BUILT_IN_VERSION, step=request.frequency
        )
        tx.report_outcome(envelope, 1, "cancelled", reason=DISCARDED)


async def release_paused_holds(tx: Transaction, tenant: str) -> None:
    """Make the paused holds of `tenant` due, because a discarded change may have ended their pause."""
    await tx.execute(_RELEASE_PAUSED, tenant, tx.now)
