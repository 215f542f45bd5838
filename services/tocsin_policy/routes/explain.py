"""The routes that explain a trigger, and that supply the data for `tocsin simulate`."""

from functools import partial

from tocsin.models.base import Json
from tocsin.models.policy import Explain, Explanation
from tocsin.models.recipients import Recipient
from tocsin.models.simulation import PolicyData, PolicyDataQuery
from tocsin.models.triggers import serialize_actor
from tocsin_events import ids
from tocsin_events.runs import PolicyRequest, WorkflowRun
from tocsin_policy.evaluation.context import EvaluationContext
from tocsin_policy.evaluation.explain import explain_steps
from tocsin_policy.evaluation.loader import load_contexts
from tocsin_policy.evaluation.requests import expand_request
from tocsin_policy.evaluation.rules import check_run_reaches_step
from tocsin_policy.evaluation.snapshot import fetch_policy_data
from tocsin_policy.routes.recipients import normalize_profile
from tocsin_policy.workspaces.messages import build_workspace_request
from tocsin_runtime.definitions.compiled_workflow import CompiledWorkflow
from tocsin_runtime.definitions.deadlines import compute_expiry
from tocsin_runtime.definitions.replication import wait_for_replication
from tocsin_runtime.http.auth import ReadCaller
from tocsin_runtime.http.problems import build_field_error
from tocsin_runtime.http.routing import create_service_router

router = create_service_router("policy", "Explain")


def _get_message_context(
    context: EvaluationContext, request: PolicyRequest, compiled: CompiledWorkflow
) -> EvaluationContext:
    """Return the context of the workspace's message if the run starts one, and otherwise `context`."""
    if not context.is_for_workspace or check_run_reaches_step(context, request.run.accepted_at):
        return context
    return next(expand_request(build_workspace_request(context, request), compiled)).context


@router.post("/explain")
async def explain_trigger(caller: ReadCaller, body: Explain) -> Explanation:
    """Return the decision, rule and send time of each channel step. No message is sent or counted."""
    runtime, tenant = caller.runtime, caller.tenant
    list_workflows = partial(runtime.definitions.list_current_workflows, runtime.db, tenant, body.workflow)
    if not (workflows := await wait_for_replication(runtime, list_workflows, bool)):
        raise build_field_error("workflow", f"there is no workflow {body.workflow!r}")
    compiled, accepted_at = workflows[0], body.at or runtime.clock.now()
    actor = serialize_actor(body.actor)
    try:
        expires_at = compute_expiry(compiled.workflow, accepted_at, {"data": body.data, "actor": actor})
    except ValueError as error:
        raise build_field_error("data", str(error)) from None
    inline: Json | None = None
    if isinstance(body.to, Recipient):
        recipient, inline = body.to.id, await normalize_profile(caller, body.to, "to.")
    elif isinstance(body.to, str):
        recipient = body.to
    else:
        raise build_field_error("to", "to must be one recipient, not an audience or a segment")
    run = WorkflowRun(
        id=ids.build_run_id(ids.generate_id(), recipient),
        tenant=tenant,
        recipient=recipient,
        workflow=compiled.key,
        version=compiled.version,
        lane="normal",
        accepted_at=accepted_at,
        data=body.data,
        inline=inline,
        actor=actor,
        workspace=body.workspace,
        subjects=body.subjects,
        expires_at=expires_at,
    )
    request = PolicyRequest(run=run, recipient_deadline=accepted_at)
    contexts = [evaluation.context for evaluation in expand_request(request, compiled)]
    async with runtime.transaction() as tx:
        await load_contexts(tx, contexts)
        for context in contexts if inline is not None else ():
            context.recipient.is_known = True  # A real trigger would create the inline recipient.
        message_contexts = [_get_message_context(context, request, compiled) for context in contexts]
        await load_contexts(tx, [context for context in message_contexts if context.request is not request])
    return Explanation(
        workflow=compiled.key,
        recipient=recipient,
        workspace=contexts[0].envelope.workspace,
        time_zone=contexts[0].recipient.time_zone,
        steps=[
            *explain_steps(
                compiled,
                request,
                dict(zip(compiled.channel_steps, message_contexts, strict=True)),
                contexts[0].recipient,
            )
        ],
    )


@router.post("/explain/data")
async def get_policy_data(caller: ReadCaller, body: PolicyDataQuery) -> PolicyData:
    """Return what policy reads about these recipients, workspaces and addresses, for `tocsin simulate`."""
    async with caller.runtime.transaction() as tx:
        return await fetch_policy_data(tx, caller.tenant, body)
