"""Expansion of policy requests into one evaluation per channel step."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tocsin.models.base import WORKSPACE_RECIPIENT_PREFIX
from tocsin_events.runs import PolicyRequest
from tocsin_policy.evaluation.addressing import get_address_source
from tocsin_policy.evaluation.context import EvaluationContext
from tocsin_policy.recipients.profiles import get_run_overrides
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.definitions.compiled_workflow import CompiledWorkflow


class PendingEvaluation(NamedTuple):
    context: EvaluationContext
    request: PolicyRequest
    template: str


def expand_request(request: PolicyRequest, compiled: CompiledWorkflow) -> Iterator[PendingEvaluation]:
    """Yield an evaluation for each index in `request.steps`, or for every channel step by default."""
    run = request.run
    overrides = get_run_overrides(run)
    workspace = run.workspace or overrides.get("workspace")
    for index in request.steps or compiled.channel_steps:
        step = compiled.channel_steps[index]
        envelope = compiled.build_envelope(run, index, workspace, request.due_since)
        if "time_zone" in overrides:
            envelope.time_zone = overrides["time_zone"]
        envelope.address_source = get_address_source(step.channel, overrides)
        context = EvaluationContext(envelope, compiled.workflow, request, step.if_)
        if step.to and run.recipient.startswith(WORKSPACE_RECIPIENT_PREFIX):
            context.condition = None  # It was true in the run that started the message.
        elif step.to:
            context.is_for_workspace = True
        yield PendingEvaluation(context, request, step.get_template_key(compiled.key))


async def expand_requests(tx: Transaction, requests: Sequence[PolicyRequest]) -> list[PendingEvaluation]:
    """Look up the workflow of each request and return the evaluations of all `requests`."""
    evaluations: list[PendingEvaluation] = []
    for request in requests:
        run = request.run
        if run.raw_content:
            compiled = CompiledWorkflow.from_raw_content(run.workflow, run.raw_content)
        else:
            compiled = await tx.runtime.definitions.get_workflow(tx, run.tenant, run.workflow, run.version)
        evaluations += expand_request(request, compiled)
    return evaluations
