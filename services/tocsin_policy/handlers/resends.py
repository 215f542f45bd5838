"""The evaluation of a resend, which is a new message with the content of an earlier one."""

from collections.abc import Sequence

from tocsin.models.workflows import ChannelStep, Workflow
from tocsin_events.envelope import BUILT_IN_VERSION
from tocsin_events.runs import PolicyRequest, Resend
from tocsin_policy.evaluation.context import Deny, EvaluationContext
from tocsin_policy.evaluation.requests import PendingEvaluation, expand_requests
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.validation.address_masks import compute_address_digest

_OTHER_ADDRESS = Deny(
    "skipped", "address_changed", "resend: the trigger supplied an address that the profile does not have"
)


async def _build_evaluation(tx: Transaction, request: PolicyRequest, resend: Resend) -> PendingEvaluation:
    envelope = resend.envelope.replace()  # Loading the context modifies the envelope.
    if envelope.version == BUILT_IN_VERSION:
        workflow = Workflow(steps=[ChannelStep(channel=envelope.channel)])
    else:
        workflow_id = envelope.tenant, envelope.workflow, envelope.version
        workflow = (await tx.runtime.definitions.get_workflow(tx, *workflow_id)).workflow
    # A digest renders each item from its data, which a resend lacks.
    context = EvaluationContext(envelope, workflow.model_copy(update={"digest": "never"}), request)
    return PendingEvaluation(context, request, envelope.workflow)


async def expand_runs_and_resends(
    tx: Transaction, requests: Sequence[PolicyRequest]
) -> list[PendingEvaluation]:
    """Return an evaluation for each channel step of `requests`. A resend has one, without a condition."""
    evaluations = await expand_requests(tx, [request for request in requests if not request.run.resend])
    for request in requests:
        if resend := request.run.resend:
            evaluations.append(await _build_evaluation(tx, request, resend))
    return evaluations


def check_resend_address(context: EvaluationContext, resend: Resend) -> Deny | None:
    """Deny a resend to the profile's address if the original went to another one, which its run supplied.

    The content, such as a link that verifies that other address, may not be meant for the profile's address.
    """
    envelope = context.envelope
    if envelope.address_source != "run" or not context.to:
        return None
    is_same = compute_address_digest(envelope.tenant, context.to[0]) == resend.address_digest
    return None if is_same else _OTHER_ADDRESS
