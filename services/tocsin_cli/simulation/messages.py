"""Policy's part of a simulation: evaluating the rules for each message, and again after each hold."""

import sqlite3
from datetime import datetime
from typing import NamedTuple

from tocsin.models.base import WORKSPACE_RECIPIENT_PREFIX
from tocsin.models.statuses import Status
from tocsin.models.workflows import Frequency
from tocsin_cli.simulation.definitions import DefinitionSet
from tocsin_cli.simulation.recipients import RecipientStore
from tocsin_cli.simulation.rendering import RenderChecker
from tocsin_cli.simulation.results import Results, SimulatedDecision
from tocsin_cli.simulation.server_data import CapUsage
from tocsin_cli.simulation.storage import DiskMap, TaskQueue
from tocsin_events import ids
from tocsin_events.envelope import Envelope
from tocsin_events.messages import Digest, DigestEntry
from tocsin_events.runs import PolicyRequest
from tocsin_policy.evaluation.approval import NOT_APPROVED, assemble_render_request, build_content_fields
from tocsin_policy.evaluation.context import Allow, Defer, EvaluationContext
from tocsin_policy.evaluation.requests import PendingEvaluation, expand_request
from tocsin_policy.evaluation.rules import check_frequency_cap, check_run_reaches_step, evaluate_rules
from tocsin_policy.workspaces.messages import build_workspace_request

_LINK_TOKEN = "simulation"


class PendingMessages(NamedTuple):
    request: PolicyRequest
    has_unknown_condition: bool = False
    """The step's `if` reads a result that only real delivery determines."""
    is_optional: bool = False
    """The step is a fallback, and only real delivery determines whether it starts."""
    digest: Frequency | None = None
    """Set once the message has been held for a digest."""


class MessageResult(NamedTuple):
    status: Status
    reason: str | None = None
    is_certain: bool = True
    """False if the message's decision is itself uncertain. Even if True, a `sent` message may bounce."""


class StepUpdate(NamedTuple):
    """Notifies a run of its message's result."""

    envelope: Envelope
    sequence: int
    result: MessageResult


class WorkspaceSubscription(NamedTuple):
    """A run's step that waits for the result of the workspace's message `message_id`."""

    envelope: Envelope
    sequence: int
    message_id: str


def build_recipient_tag(recipient: str) -> str:
    """Return the tag of the tasks that wait for `recipient` to be created."""
    return f"recipient/{recipient}"


class MessageSimulator:
    def __init__(
        self,
        database: sqlite3.Connection,
        definitions: DefinitionSet,
        recipients: RecipientStore,
        tasks: TaskQueue,
        results: Results,
        public_url: str,
    ) -> None:
        self._workflows, self._recipients = definitions.workflows, recipients
        self._tasks, self._results, self._public_url = tasks, results, public_url
        self._started_at = tasks.now
        self.renderer = RenderChecker(definitions.build_template_set(), results)
        self._cap_usage: DiskMap[tuple[str, str], list[CapUsage]] = DiskMap(database)
        self._workspace_results: DiskMap[tuple[str], MessageResult | None] = DiskMap(database)
        self._first_sent_times: DiskMap[tuple[str, str], datetime] = DiskMap(database)

    def _expand(self, pending: PendingMessages) -> list[PendingEvaluation]:
        run = pending.request.run
        evaluations = [*expand_request(pending.request, self._workflows[run.workflow])]
        for context, _, _ in evaluations:
            context.in_digest = bool(pending.digest)
            if pending.has_unknown_condition:
                context.condition = None
        self._recipients.populate_contexts(run, [context for context, _, _ in evaluations])
        return evaluations

    def decide(self, pending: PendingMessages) -> None:
        now = self._tasks.now
        for context, _, template in self._expand(pending):
            usage = self._load_cap_usage(context)
            decision = (check_run_reaches_step if context.is_for_workspace else evaluate_rules)(context, now)
            if decision is None:
                self._start_workspace_message(pending, context)
            elif isinstance(decision, Allow):
                self._approve(pending, context, template, usage)
            elif isinstance(decision, Defer):
                self._hold(pending, context, decision)
            else:
                if pending.is_optional:
                    self._results.count_message(context.envelope, "depends")
                else:
                    self._results.count_denial(context.envelope, decision.status, decision.reason)
                is_certain = not (pending.is_optional or pending.has_unknown_condition)
                self._report(
                    pending, context.envelope, MessageResult(decision.status, decision.reason, is_certain)
                )

    def count_unpredictable(self, request: PolicyRequest) -> None:
        """Count the steps of `request` as `depends`, because their run cannot be simulated any further."""
        for context, _, _ in self._expand(PendingMessages(request)):
            if not context.is_for_workspace:
                self._record_cap_usage(context, self._load_cap_usage(context), is_certain=False)
            elif context.envelope.workspace:
                key = (_get_message_id(build_workspace_request(context, request)),)
                if key in self._workspace_results:
                    continue
                self._workspace_results[key] = MessageResult("sent", is_certain=False)
            self._results.count_message(context.envelope, "depends")

    def _hold(self, pending: PendingMessages, context: EvaluationContext, deferral: Defer) -> None:
        envelope, request = context.envelope, pending.request
        if not deferral.release_at:  # A pause. Assume that it ends.
            is_uncertain = pending.is_optional or pending.has_unknown_condition
            self._results.count_message(envelope, "depends" if is_uncertain else "hold")
            self._report(pending, envelope, MessageResult("sent", is_certain=False))
            return
        if deferral.digest:  # A later delay step starts now.
            self._report(pending, envelope, MessageResult("held", "digest"))
        request = request.replace(steps=[ids.get_step_index(envelope.id)], sequence=request.sequence + 1)
        tag = None
        if deferral.reason == "unknown_recipient":
            request.recipient_deadline, tag = deferral.release_at, build_recipient_tag(envelope.recipient)
        release_at = min(deferral.release_at, envelope.expires_at or deferral.release_at)
        self._tasks.schedule(pending._replace(request=request, digest=deferral.digest), release_at, tag)

    def _approve(
        self, pending: PendingMessages, context: EvaluationContext, template: str, usage: list[CapUsage]
    ) -> None:
        envelope, now = context.envelope, self._tasks.now
        may_be_stopped = self._record_send_time(context) < now
        is_certain = not (
            pending.is_optional
            or pending.has_unknown_condition
            or may_be_stopped
            or self._may_exceed_cap(context, usage)
        )
        self._record_cap_usage(context, usage, is_certain=is_certain)
        content = build_content_fields(context, pending.request.run, template)
        decision: SimulatedDecision = "hold" if now > envelope.accepted_at else "send"
        if pending.digest:
            entries = [DigestEntry(envelope=envelope, sequence=0, **content)]
            digest = Digest(frequency=pending.digest, entries=entries, count=1)
            decision, content = "digest", {"template": "digest", "data": {}, "digest": digest}
        request = assemble_render_request(
            context, now, self._public_url, _LINK_TOKEN, sequence=0, approved_at=NOT_APPROVED, **content
        )
        self.renderer.render_and_count(request, decision if is_certain else "depends")
        self._report(
            pending, envelope, MessageResult("digested" if pending.digest else "sent", None, is_certain)
        )

    def _record_send_time(self, context: EvaluationContext) -> datetime:
        """Return when the first message was sent whose read would stop this one, under `stop_on_read`."""
        envelope, now = context.envelope, self._tasks.now
        if not (scope := context.workflow.stop_on_read):
            return now
        key = ids.get_trigger_id(envelope.id), "" if scope == "anyone" else envelope.recipient
        return self._first_sent_times.setdefault(key, now)

    def _load_cap_usage(self, context: EvaluationContext) -> list[CapUsage]:
        """Return the usage in the cap's window, and set `context.cap_usage` to the part that is certain."""
        if not (cap := context.cap):
            return []
        recipient, category = context.envelope.recipient, context.envelope.category
        if (usage := self._cap_usage.get((recipient, category))) is None:
            # Later messages are probably those of the replayed events, which must not count twice.
            usage = [
                entry
                for name, entry in self._recipients.get_recipient(recipient).cap_usage
                if name == category
                and entry.approved_at < self._started_at
                and (not cap.channels or entry.channel in cap.channels)
            ]
        usage = [entry for entry in usage if entry.approved_at > self._tasks.now - cap.window]
        context.cap_usage = {entry.message_id: entry.approved_at for entry in usage if entry.is_certain}
        return usage

    def _may_exceed_cap(self, context: EvaluationContext, usage: list[CapUsage]) -> bool:
        context.cap_usage = {entry.message_id: entry.approved_at for entry in usage}
        return bool(check_frequency_cap(context, self._tasks.now))

    def _record_cap_usage(
        self, context: EvaluationContext, usage: list[CapUsage], *, is_certain: bool
    ) -> None:
        if cap := context.cap:
            envelope = context.envelope
            usage.append(CapUsage(envelope.id, envelope.channel, self._tasks.now, is_certain))
            # The latest `limit` uncertain entries are enough to tell whether the cap may be reached.
            uncertain = [entry for entry in usage if not entry.is_certain][-cap.limit :]
            certain = [entry for entry in usage if entry.is_certain]
            self._cap_usage[envelope.recipient, envelope.category] = certain + uncertain

    def _start_workspace_message(self, pending: PendingMessages, context: EvaluationContext) -> None:
        request = build_workspace_request(context, pending.request)
        message_id = _get_message_id(request)
        if (message_id,) not in self._workspace_results:
            self._workspace_results[message_id,] = None
            self._tasks.run_soon(pending._replace(request=request))
        if context.envelope.needs_scheduler:
            self.relay_result(
                WorkspaceSubscription(context.envelope, pending.request.sequence + 1, message_id)
            )

    def relay_result(self, subscription: WorkspaceSubscription) -> None:
        envelope, sequence, message_id = subscription
        if result := self._workspace_results[message_id,]:
            self._tasks.run_soon(StepUpdate(envelope, sequence, result))
        if not result or result.status == "held":
            self._tasks.schedule(subscription._replace(sequence=sequence + 1), None, message_id)

    def _report(self, pending: PendingMessages, envelope: Envelope, result: MessageResult) -> None:
        if not envelope.needs_scheduler:
            return
        if envelope.recipient.startswith(WORKSPACE_RECIPIENT_PREFIX):
            self._workspace_results[envelope.id,] = result
            self._tasks.wake(envelope.id)
        else:
            self._tasks.run_soon(StepUpdate(envelope, pending.request.sequence + 1, result))


def _get_message_id(request: PolicyRequest) -> str:
    """Return the id of the message of `request`, which has one step."""
    [index] = request.steps or []
    return ids.build_message_id(request.run.id, index)
