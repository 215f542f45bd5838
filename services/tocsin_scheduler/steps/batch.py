"""The storage of the batch step. Runs with the same group key wait, and are merged into the oldest run."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from datetime import datetime
from itertools import chain
from typing import NamedTuple

from tocsin.models.base import Json
from tocsin.models.workflows import Batch, BatchStep
from tocsin_events import ids
from tocsin_events.rules.batch_items import interleave_by_subjects, merge_subjects
from tocsin_events.runs import MAX_ITEM_BYTES, MAX_ITEMS, BatchItem, WorkflowRun
from tocsin_runtime.database.queries import transpose_rows
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.shared_data.references import measure_resolved_size
from tocsin_scheduler.batch_limits import (
    GRACE_PERIOD,
    MAX_PAGE_BYTES,
    MAX_PAGE_ROWS,
    limit_by_size,
)
from tocsin_scheduler.flow_control import Capacities, limit_by_capacity
from tocsin_scheduler.runs import store
from tocsin_scheduler.runs.state_machine import RunExecution
from tocsin_scheduler.steps.group_key import compute_group_key

MAX_TRIGGERS = 1000
"""The maximum number of trigger ids in a merged run. Every event of the run includes all of these ids."""
_NON_ADDRESS_FIELDS = ("name", "locale", "time_zone", "attributes")

_INSERT = """
INSERT INTO batches (id, tenant, recipient, lane, step, group_key, due_at, max_due_at, count)
SELECT * FROM unnest($1::text[], $2::text[], $3::text[], $4::text[], $5::text[], $6::bytea[],
                     $7::timestamptz[], $8::timestamptz[], $9::bigint[])
"""
# The no-op update makes a concurrent insert wait for the other transaction's batch, and return it.
_OPEN = f"""{_INSERT} ON CONFLICT (group_key) DO UPDATE SET count = batches.count
RETURNING id, tenant, recipient, lane, step, group_key, due_at, max_due_at, count"""
_SAVE = f"""{_INSERT} ON CONFLICT (id) DO UPDATE
SET (group_key, due_at, count) = (excluded.group_key, excluded.due_at, excluded.count)"""
# This statement skips a due batch to avoid a deadlock. The caller has locked member runs, and the transaction
# that closes a batch locks the batch before its members.
_DECREMENT_COUNT = "UPDATE batches SET count = count - $2 WHERE id = $1 AND due_at > $3"
_DUE = """
SELECT locked.* FROM unnest($1::text[]) WITH ORDINALITY AS requested (batch_id, number), LATERAL (
    SELECT id, tenant, recipient, step, due_at FROM batches WHERE id = batch_id FOR UPDATE SKIP LOCKED
) AS locked WHERE locked.due_at <= $2 ORDER BY number
"""
_MEMBERS = """
SELECT batch_id, row_key, size FROM unnest($1::text[]) AS due (batch_id), LATERAL (
    SELECT row_key, octet_length(state) AS size FROM runs WHERE batch = batch_id ORDER BY id LIMIT $2
) AS member
"""


class _BatchMember(NamedTuple):
    row_key: str
    size: int


@dataclass
class OpenBatch:
    """A row of `batches`."""

    id: str
    tenant: str
    recipient: str
    lane: str
    step: str
    group_key: bytes | None
    due_at: datetime
    max_due_at: datetime
    count: int = 0

    @classmethod
    def from_execution(cls, execution: RunExecution, options: Batch, key: bytes) -> OpenBatch:
        run, step_due_at = execution.run, execution.state.step_due_at
        due_at = max(step_due_at + options.window, execution.now + min(options.window, GRACE_PERIOD))
        max_due_at = max(due_at, step_due_at + (options.max_window or options.window))
        return cls(
            execution.step_id,
            run.tenant,
            run.recipient,
            run.lane,
            f"{run.workflow}/{execution.ref}",
            key,
            due_at,
            max_due_at,
        )

    def can_accept(self, execution: RunExecution, options: Batch) -> bool:
        """Return whether the run of `execution` can join this batch.

        It cannot if `due_at` is later than the window in `options` allows. That happens if the batch was
        opened with a longer window, or before the test clock was set back.
        """
        horizon = execution.now + (options.max_window or options.window) + GRACE_PERIOD
        return self.group_key is not None and execution.state.step_due_at < self.due_at <= horizon

    def add(self, execution: RunExecution, options: Batch) -> None:
        self.count += execution.run.count or 1
        self.due_at = min(max(self.due_at, execution.state.step_due_at + options.window), self.max_due_at)
        if options.max_items and self.count >= options.max_items:
            self.group_key, self.due_at = None, min(self.due_at, execution.now)
        execution.state.batch = self.id
        execution.report_waiting("batch", self.max_due_at if self.group_key else self.due_at)


def _get_address_overrides(run: WorkflowRun) -> Json:
    """Return the run's inline and fetched addresses.

    Runs that differ in these are not merged, so that no run's data is sent to another run's address.
    """
    profile = (run.inline or {}) | (run.fetched or {})
    return {name: value for name, value in profile.items() if name not in _NON_ADDRESS_FIELDS}


def get_partition(run: WorkflowRun) -> tuple[object, ...]:
    """Return the values of `run` that a batch's group key includes in addition to the common parts.

    `version` is included because a merged run uses the oldest run's steps, category and consent rule, which a
    newer workflow version may have changed.
    """
    return _get_address_overrides(run), run.campaign, run.version


async def execute_batch_steps(tx: Transaction, steps: list[tuple[RunExecution, BatchStep]]) -> None:
    """Add each run to the open batch for its group key, opening a new batch where necessary."""
    keyed = [
        (key, execution, step.batch)
        for execution, step in steps
        if (
            key := compute_group_key(
                tx.runtime.vault, execution, step.batch.key, *get_partition(execution.run)
            )
        )
    ]
    if not keyed:
        return
    new_batches = {
        key: astuple(OpenBatch.from_execution(execution, options, key))
        for key, execution, options in reversed(keyed)
    }
    rows = await tx.fetch(_OPEN, *transpose_rows([new_batches[key] for key in sorted(new_batches)]))
    current = {row["group_key"]: OpenBatch(*row) for row in rows}
    modified = [*current.values()]
    for key, execution, options in keyed:
        if current[key].id != execution.step_id and not current[key].can_accept(execution, options):
            current[key].group_key = None
            modified.append(OpenBatch.from_execution(execution, options, key))
            current[key] = modified[-1]
        current[key].add(execution, options)
    await tx.execute(_SAVE, *transpose_rows([astuple(batch) for batch in modified]))


async def remove_batch_members(tx: Transaction, executions: Iterable[RunExecution]) -> None:
    """Subtract finished runs from their batch's count, so that they do not count towards `max_items`."""
    removed_counts: Counter[str] = Counter()
    for execution in executions:
        if execution.is_finished and execution.state.batch:
            removed_counts[execution.state.batch] += execution.run.count or 1
    if removed_counts:
        await tx.connection.executemany(
            _DECREMENT_COUNT, [(id, removed_counts[id], tx.now) for id in sorted(removed_counts)]
        )


def merge_runs(leader: RunExecution, others: list[RunExecution]) -> None:
    """Merge the items of `others` into `leader`, and finish `others` as `batched`."""
    runs = [execution.run for execution in (leader, *others)]
    has_mixed_subjects = any(run.item_subjects or run.subjects != runs[0].subjects for run in runs)
    items: list[BatchItem] = []
    for run in runs:
        item = BatchItem(
            trigger_id=ids.get_trigger_id(run.id),
            created_at=run.accepted_at,
            **run.to_dict("data", "actor", "shared_data"),
        )
        items += run.items or [item]
        if not has_mixed_subjects and (len(items) >= MAX_ITEMS or len(run.items or ()) < (run.count or 0)):
            break
    expiries = [run.expires_at for run in runs if run.expires_at]
    candidates = interleave_by_subjects(runs, items) if has_mixed_subjects else items
    listed_ids = {
        item.trigger_id
        for item in limit_by_size(candidates[:MAX_ITEMS], measure_resolved_size, MAX_ITEM_BYTES)
    }
    items = [item for item in items if item.trigger_id in listed_ids]
    trigger_ids = [item.trigger_id for item in items] + [
        trigger_id
        for run in runs
        for trigger_id in run.get_batch_trigger_ids() or [ids.get_trigger_id(run.id)]
        if trigger_id and trigger_id not in listed_ids
    ]
    subjects, item_subjects = merge_subjects(runs, trigger_ids[:MAX_TRIGGERS])
    leader.update_run(
        subjects=subjects,
        item_subjects=item_subjects,
        items=items,
        unlisted_triggers=trigger_ids[len(items) : MAX_TRIGGERS] or None,
        count=sum(run.count or 1 for run in runs),
        # Use the latest expiry, so that newer items do not expire with the oldest.
        expires_at=max(expiries) if len(expiries) == len(runs) else None,
    )
    for execution in others:
        execution.finish(
            "batched", "skipped" if execution.state.retried else None, "batched", merged_into=leader.run.id
        )


async def merge_due_batches(
    tx: Transaction, batch_ids: list[str], capacities: Capacities
) -> tuple[int, list[RunExecution]]:
    """Merge one page of each due batch's members, and return the number of batches and their runs."""
    due_times, step_by_recipient = {}, dict[tuple[str, str], str]()
    for id, tenant, recipient, step, due_at in await tx.fetch(_DUE, batch_ids, tx.now):
        # Close the batches of only one step per recipient in a transaction, because a run that leaves one
        # batch step may join a due batch of a later step.
        if step_by_recipient.setdefault((tenant, recipient), step) == step:
            due_times[id] = due_at
    if not due_times:
        return 0, []
    page_size = max(10, 2 * MAX_PAGE_ROWS // len(due_times))
    members: defaultdict[str, list[_BatchMember]] = defaultdict(list)
    for id, *member in await tx.fetch(_MEMBERS, [*due_times], page_size + 1):
        members[id].append(_BatchMember(*member))
    candidates = [(id, _select_page(members[id], page_size)) for id in due_times]
    pages = dict(
        limit_by_size(candidates, lambda entry: sum(member.size for member in entry[1]), MAX_PAGE_BYTES)
    )
    executions = await store.lock_runs(tx, (member.row_key for page in pages.values() for member in page))
    batch_members = defaultdict(list)
    for execution in executions.values():
        batch_members[execution.state.batch].append(execution)
    releasable = dict(
        limit_by_capacity(batch_members.items(), lambda entry: entry[1][0].get_max_weight(), capacities)
    )
    pages = {id: page for id, page in pages.items() if id in releasable or id not in batch_members}
    selected = [*chain.from_iterable(releasable.values())]
    active_members = defaultdict(list)
    for execution in selected:
        if not execution.apply_stops_and_expiry():
            active_members[execution.state.batch].append(execution)
    closed = [id for id, page in pages.items() if len(page) == len(members[id])]
    for id, (leader, *others) in active_members.items():
        merge_runs(leader, others)
        if id in closed:
            leader.complete_step(due_times[id])
    await tx.execute("DELETE FROM batches WHERE id = ANY($1)", closed)
    if len(closed) < len(pages):
        await tx.execute("UPDATE batches SET group_key = NULL WHERE id = ANY($1)", [*pages])
    return len(pages), selected


def _select_page(members: list[_BatchMember], page_size: int) -> list[_BatchMember]:
    """Return the members to merge next: at least two, or a batch of large runs would never shrink."""
    page = limit_by_size(members[:page_size], lambda member: member.size, MAX_PAGE_BYTES)
    return members[: max(2, len(page))]
