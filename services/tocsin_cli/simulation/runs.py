"""The scheduler's part of a simulation: its state machine, with throttles and batches in local storage."""

import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from itertools import batched
from typing import Any, NamedTuple, override

from tocsin.models.workflows import Batch, BatchStep, Throttle, ThrottleStep
from tocsin_cli.simulation.definitions import DefinitionSet
from tocsin_cli.simulation.messages import MessageSimulator, PendingMessages, StepUpdate
from tocsin_cli.simulation.recipients import RecipientStore
from tocsin_cli.simulation.results import Results
from tocsin_cli.simulation.storage import DiskMap, TaskQueue
from tocsin_events import ids
from tocsin_events.control import StopRequest
from tocsin_events.outcomes import Outcome, StepProgress
from tocsin_events.profiles import ProfileLookup
from tocsin_events.runs import PolicyRequest, WorkflowRun
from tocsin_runtime.definitions.compiled_workflow import CompiledWorkflow
from tocsin_runtime.definitions.expressions import list_variables
from tocsin_scheduler.batch_limits import MAX_PAGE_ROWS
from tocsin_scheduler.runs.state import RunState
from tocsin_scheduler.runs.state_machine import RunExecution, Stops
from tocsin_scheduler.steps.batch import OpenBatch, get_partition, merge_runs
from tocsin_scheduler.steps.group_key import format_group_key
from tocsin_scheduler.steps.throttle import apply_throttle

_DELIVERY_FAILURES = ("bounced", "failed")


class RunTimer(NamedTuple):
    run_id: str


class BatchTimer(NamedTuple):
    batch_id: str


@dataclass(slots=True)
class _StoredRun:
    state: RunState
    known_steps: set[int] = field(default_factory=set)
    """The steps whose message was certainly denied. Any other message may yet bounce, fail or be read."""
    timer_at: datetime | None = None


class _SimulatedExecution(RunExecution):
    """Ends the run at a step whose effect depends on real delivery or on another system."""

    def __init__(self, stored: _StoredRun, compiled: CompiledWorkflow, now: datetime, stops: Stops) -> None:
        super().__init__(stored.state, compiled, now, 0, stops)
        self.stored = stored
        self.unpredictable_steps: list[int] = []
        self._has_read_unknown_result = False

    def reads_unknown_result(self, variables: Iterable[str]) -> bool:
        unknown_refs = [
            self.compiled.refs[index] for index in self.state.started_steps.keys() - self.stored.known_steps
        ]
        return any(
            name == "steps" or f"{name}.".startswith(f"steps.{ref}.")
            for name in variables
            for ref in unknown_refs
        )

    @override
    def evaluate_expression(self, expression: str) -> Any:
        if self.reads_unknown_result(list_variables(expression)):
            self._has_read_unknown_result = True
            raise ValueError("the expression reads an unknown result")
        return super().evaluate_expression(expression)

    @override
    def fail(self, error: str) -> None:
        if self._has_read_unknown_result:
            self.abandon()
        else:
            super().fail(error)

    def abandon(self) -> None:
        """End the run, and list in `unpredictable_steps` every channel step that it could still reach."""
        state = self.state
        self.unpredictable_steps = [
            index
            for index in self.compiled.channel_steps
            if index > state.position and not self.compiled.nodes[index].is_excluded_by(state.cases)
        ]
        state.wait = None
        self.finish("completed")


def _get_run_key(run_id: str) -> tuple[str, str]:
    return ids.get_trigger_id(run_id), run_id


class RunSimulator:
    def __init__(
        self,
        database: sqlite3.Connection,
        definitions: DefinitionSet,
        recipients: RecipientStore,
        tasks: TaskQueue,
        results: Results,
        messages: MessageSimulator,
    ) -> None:
        self._workflows, self._recipients = definitions.workflows, recipients
        self._tasks, self._results, self._messages = tasks, results, messages
        self._stops = recipients.tenant.stops
        self._runs: DiskMap[tuple[str, str], _StoredRun] = DiskMap(database)
        self._admission_times: DiskMap[tuple[str], list[float]] = DiskMap(database)
        self._batches: DiskMap[tuple[str], OpenBatch] = DiskMap(database)
        self._batch_ids: DiskMap[tuple[str], str] = DiskMap(database)
        """The id of the latest batch for each group key."""
        self._batch_members: DiskMap[tuple[str, str], None] = DiskMap(database)

    def start(self, run: WorkflowRun) -> None:
        if self._workflows[run.workflow].needs_scheduler or run.send_at:
            self._advance(self._build_execution(_StoredRun(RunState.from_run(run))))
        else:
            self._messages.decide(PendingMessages(PolicyRequest(run=run)))

    def resume(self, run_id: str) -> None:
        if execution := self._load_execution(run_id):
            self._advance(execution)

    def stop(self, request: StopRequest) -> None:
        trigger_id, recipient = request.trigger_id, request.recipient
        self._stops.setdefault((trigger_id, recipient or ""), request.reason)
        if recipient:
            self.resume(ids.build_run_id(trigger_id, recipient))
        else:
            for (_, run_id), _ in self._runs.iter_items(trigger_id):
                self.resume(run_id)

    def apply_update(self, update: StepUpdate) -> None:
        envelope, sequence, (status, reason, is_certain) = update
        if not (execution := self._load_execution(ids.get_run_id(envelope.id))):
            return
        index = ids.get_step_index(envelope.id)
        if is_certain and status not in ("sent", "digested", "held"):
            execution.stored.known_steps.add(index)
        elif (status == "sent" or not is_certain) and (fallback := execution.compiled.fallbacks.get(index)):
            # Start a fallback that real delivery could start. Its messages are counted as `depends`.
            status = next(
                (name for name in fallback.on if name in _DELIVERY_FAILURES or not is_certain), status
            )
        progress = StepProgress(
            envelope=envelope, sequence=sequence, at=execution.now, status=status, reason=reason
        )
        execution.state.started_steps[index].apply_progress(progress)
        self._advance(execution)

    def _build_execution(self, stored: _StoredRun) -> _SimulatedExecution:
        return _SimulatedExecution(
            stored, self._workflows[stored.state.run.workflow], self._tasks.now, self._stops
        )

    def _load_execution(self, run_id: str) -> _SimulatedExecution | None:
        stored = self._runs.get(_get_run_key(run_id))
        return self._build_execution(stored) if stored else None

    def _advance(self, execution: _SimulatedExecution) -> None:
        """Execute steps until the run waits or finishes, and then store or delete it."""
        can_continue = True
        while can_continue:
            can_continue = execution.advance()
            match execution.step if can_continue else None:
                case ThrottleStep(throttle=throttle):
                    self._apply_throttle(execution, throttle)
                case BatchStep(batch=options):
                    self._join_batch(execution, options)
                case _ if can_continue or (execution.state.wait and not execution.is_finished):
                    execution.abandon()
            can_continue |= self._handle_events(execution)
        stored, key = execution.stored, _get_run_key(execution.run.id)
        if execution.is_finished or execution.state.failed:
            del self._runs[key]
            if (batch_id := execution.state.batch) and (batch := self._batches.get((batch_id,))):
                batch.count -= execution.run.count or 1
                self._batches[batch_id,] = batch
            return
        if (due_at := execution.due_at) and due_at != stored.timer_at:
            stored.timer_at = due_at
            self._tasks.schedule(RunTimer(execution.run.id), due_at)
        self._runs[key] = stored

    def _handle_events(self, execution: _SimulatedExecution) -> bool:
        """Do what the consumers of the run's events would do. Return whether the run can now continue."""
        events, execution.events, can_continue = execution.events, [], False
        for event in events:
            if isinstance(event, PolicyRequest):
                self._request_decisions(execution, event)
            elif isinstance(event, Outcome) and event.status != "held":
                self._results.count_denial(event.envelope, event.status, event.reason)
            elif isinstance(event, ProfileLookup):
                data = self._recipients.build_context_data(
                    event, self._recipients.get_recipient(event.recipient)
                )
                if result := data.resolve_profile(event, execution.now):
                    execution.apply_profile(result)
                    can_continue = True
        if steps := execution.unpredictable_steps:
            execution.unpredictable_steps = []
            self._messages.count_unpredictable(PolicyRequest(run=execution.run, steps=steps))
        return can_continue

    def _request_decisions(self, execution: _SimulatedExecution, request: PolicyRequest) -> None:
        compiled = execution.compiled
        for index in request.steps or ():
            parent = compiled.nodes[index].fallback_for
            pending = PendingMessages(
                request.replace(steps=[index]),
                has_unknown_condition=execution.reads_unknown_result(compiled.step_variables[index]),
                is_optional=parent is not None and parent not in execution.stored.known_steps,
            )
            self._tasks.run_soon(pending)

    def _apply_throttle(self, execution: RunExecution, throttle: Throttle) -> None:
        if key := format_group_key(execution, throttle.key):
            admission_times = self._admission_times.get((key,), [])
            if apply_throttle(execution, throttle, admission_times):
                self._admission_times[key,] = admission_times

    def _join_batch(self, execution: RunExecution, options: Batch) -> None:
        if not (key := format_group_key(execution, options.key, *get_partition(execution.run))):
            return
        batch = self._batches.get((self._batch_ids.get((key,), ""),))
        if not (batch and batch.can_accept(execution, options)):
            batch = OpenBatch.from_execution(execution, options, key.encode())
            self._batch_ids[key,] = batch.id
        batch.add(execution, options)
        self._batches[batch.id,], self._batch_members[batch.id, execution.run.id] = batch, None
        # Each member has a timer, because it can move `due_at` in either direction.
        self._tasks.schedule(BatchTimer(batch.id), batch.due_at)

    def close_batch(self, batch_id: str) -> None:
        batch = self._batches.get((batch_id,))
        if not batch or batch.due_at > self._tasks.now:
            return
        del self._batches[batch_id,]
        active: list[_SimulatedExecution] = []
        for page in batched(self._batch_members.iter_items(batch_id), MAX_PAGE_ROWS, strict=False):
            for (_, run_id), _ in page:
                execution = self._load_execution(run_id)
                if execution and execution.state.batch == batch_id:
                    if execution.apply_stops_and_expiry():
                        self._advance(execution)
                    else:
                        active.append(execution)
            if active:
                merge_runs(active[0], [*active[1:]])
            while len(active) > 1:
                self._advance(active.pop())
        for leader in active:
            leader.complete_step(batch.due_at)
            self._advance(leader)
