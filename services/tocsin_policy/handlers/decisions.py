"""The handler for policy requests: it evaluates each channel step and emits the result."""

import time
from hashlib import blake2b

from tocsin_events import ids
from tocsin_events.messages import PolicyHold
from tocsin_events.runs import PolicyRequest
from tocsin_policy.evaluation.approval import NOT_APPROVED, build_content_fields, build_render_request
from tocsin_policy.evaluation.context import Allow, Defer, Deny, EvaluationContext
from tocsin_policy.evaluation.loader import load_contexts
from tocsin_policy.evaluation.rules import check_run_reaches_step, evaluate_rules
from tocsin_policy.handlers.resends import check_resend_address, expand_runs_and_resends
from tocsin_policy.preferences.direct_send_keys import record_direct_send_keys
from tocsin_policy.recipients import profiles
from tocsin_policy.recipients.awaited import HeldMessage, update_awaited_recipients
from tocsin_policy.restrictions import caps
from tocsin_policy.workspaces.messages import start_workspace_messages
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.failures import dead_letter
from tocsin_runtime.flow.batching import iterate_cooperatively
from tocsin_runtime.validation.address_masks import build_address_details


async def handle_policy_requests(tx: Transaction, requests: list[PolicyRequest]) -> None:
    """Emit a render request, a hold or a final outcome for each channel step of `requests`."""
    evaluations = await expand_runs_and_resends(tx, requests)
    created = await profiles.create_inline_recipients(tx, [request.run for request in requests])
    approved_at, approved, held = time.time(), [], []
    contexts = [evaluation.context for evaluation in evaluations]
    await load_contexts(tx, contexts, lock_caps=True)
    await record_direct_send_keys(tx, contexts)
    workspace_steps = []
    async for evaluation in iterate_cooperatively(evaluations):
        context, request, template = evaluation
        evaluate = check_run_reaches_step if context.is_for_workspace else evaluate_rules
        envelope, resend = context.envelope, request.run.resend
        decision = (resend and check_resend_address(context, resend)) or evaluate(context, tx.now)
        if decision is None:
            workspace_steps.append(evaluation)
            continue
        if not isinstance(decision, Allow):
            emit_hold_or_denial(tx, context, request, decision)
            if isinstance(decision, Defer) and decision.reason == "unknown_recipient":
                held.append(
                    HeldMessage(envelope.tenant, envelope.recipient, envelope.id, decision.release_at)
                )
            continue
        sequence, content = request.sequence + 1, build_content_fields(context, request.run, template)
        if resend:
            content["raw_content"] = resend.content
        # Only a recheck evaluates the items of a resent digest.
        approval = NOT_APPROVED if envelope.source_envelopes else approved_at
        tx.emit(build_render_request(tx, context, sequence, approval, **content))
        address = build_address_details(envelope, context.to)
        tx.report_outcome(envelope, sequence, "queued", rule=decision.rule, **address)
        caps.count_message(context, tx.now)
        approved.append(context)
    await caps.store_usage(tx, approved)
    if workspace_steps:
        await start_workspace_messages(tx, workspace_steps)
    await update_awaited_recipients(tx, created=created, held=held)


def emit_hold_or_denial(
    tx: Transaction, context: EvaluationContext, request: PolicyRequest, decision: Defer | Deny
) -> None:
    """Report the outcome of `decision`, and emit a hold if it is a `Defer`.

    A hold or a failed message includes a policy request, with which the message can be evaluated again.
    """
    envelope, sequence, reason, rule = context.envelope, request.sequence + 1, decision.reason, decision.rule
    next_request = request.replace(steps=[ids.get_step_index(envelope.id)], sequence=sequence)
    next_request.has_status = context.is_for_workspace
    details = {
        "rule": rule,
        **build_address_details(envelope, [] if context.is_for_workspace else context.to),
    }
    if isinstance(decision, Deny):
        if decision.status == "failed":
            dead_letter.fail_message(tx, envelope, sequence, next_request, reason, **details)
        else:
            tx.report_outcome(envelope, sequence, decision.status, reason=reason, **details)
        return
    if reason == "unknown_recipient":
        next_request.recipient_deadline = decision.release_at
    tx.report_outcome(envelope, sequence, "held", reason=reason, release_at=decision.release_at, **details)
    tx.emit(
        PolicyHold(
            envelope=envelope,
            sequence=sequence,
            reason=reason,
            release_at=decision.release_at,
            policy_revision=context.tenant.revision,
            policy_request=next_request,
            digest=decision.digest,
            group=_compute_digest_group(context, request, decision) if decision.digest else None,
        )
    )


def _compute_digest_group(context: EvaluationContext, request: PolicyRequest, deferral: Defer) -> str:
    """Hash the workspace, the frequency and any email override. Items with equal hashes share a digest."""
    email = profiles.get_run_overrides(request.run).get("email")
    override = None if email == context.recipient.stored_email else email
    key = context.envelope.workspace, deferral.digest, override
    return blake2b(repr(key).encode(), digest_size=8).hexdigest()
