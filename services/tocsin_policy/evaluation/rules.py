"""The policy rules. Each is a pure function, and the first in `RULES` that returns a decision applies."""

from collections.abc import Callable, Container, Sequence
from datetime import datetime
from functools import partial

from tocsin.models.base import format_duration
from tocsin.models.channels import CHANNEL_SPECS
from tocsin.models.workflows import Frequency
from tocsin_events import ids
from tocsin_events.envelope import Envelope
from tocsin_events.messages import DigestEntry, RenderRequest
from tocsin_events.rules.batch_items import remove_stopped_items
from tocsin_events.rules.stops import get_stop_reason
from tocsin_events.runs import WorkflowRun
from tocsin_policy.evaluation.context import ActivePause, Allow, Decision, Defer, Deny, EvaluationContext
from tocsin_policy.evaluation.local_time import (
    find_send_time,
    get_next_digest_time,
    get_next_local_time,
    skip_quiet_hours,
)
from tocsin_policy.preferences.resolution import (
    ResolvedPreference,
    resolve_channel,
    resolve_consent,
    resolve_digest,
    resolve_quiet_hours,
)
from tocsin_runtime.definitions.compiled_workflow import build_expression_context
from tocsin_runtime.definitions.expressions import ExpressionError, evaluate_expression
from tocsin_runtime.shared_data.references import MissingDataError
from tocsin_runtime.validation.allowlist import NOT_ALLOWLISTED

_RULES_BY_STOP_REASON = {
    "cancelled": "its trigger was cancelled",
    "replaced": "its trigger was replaced by a later trigger",
    "read": "stop_on_read: a message of its trigger was read",
}


def check_cancellation(context: EvaluationContext, now: datetime) -> Deny | None:
    envelope = context.envelope
    reason = get_stop_reason(context.tenant.stops, envelope.id, envelope.recipient, envelope.triggers)
    return Deny("cancelled", reason, _RULES_BY_STOP_REASON[reason]) if reason else None


def _list_trigger_ids(envelope: Envelope) -> Sequence[str]:
    return envelope.triggers or [ids.get_trigger_id(envelope.id)]


def _matches_pause(envelope: Envelope, pause: ActivePause) -> bool:
    scope = pause.scope
    fields = {"workflow": envelope.workflow, "channel": envelope.channel, "campaign": envelope.campaign}
    if "trigger_id" in scope and scope["trigger_id"] not in _list_trigger_ids(envelope):
        return False
    return all(scope.get(name, value) == value for name, value in fields.items())


def get_step_timestamp(envelope: Envelope) -> int:
    """Return the timestamp at which the run reached the message's step.

    A discarded pause cancels the message only if it was discarded after this timestamp.
    """
    return envelope.due_since or ids.get_id_timestamp(envelope.id)


def _find_discards(context: EvaluationContext) -> dict[str | None, ActivePause]:
    """Return the matching pauses that were discarded while the message was pending, by `trigger_id`."""
    reached_at = get_step_timestamp(context.digest_envelope or context.envelope)
    return {
        pause.scope.get("trigger_id"): pause
        for pause in context.tenant.pauses
        if pause.discarded_at and reached_at < pause.discarded_at and _matches_pause(context.envelope, pause)
    }


def _is_trigger_cancelled(
    context: EvaluationContext, discards: Container[str | None], trigger_id: str
) -> bool:
    stop_reason = get_stop_reason(context.tenant.stops, trigger_id, context.envelope.recipient, None)
    return bool(stop_reason) or trigger_id in discards


def _find_muted_subject(context: EvaluationContext, trigger_id: str) -> str | None:
    """Return a subject of the trigger `trigger_id` that the recipient has muted, or None."""
    envelope = context.envelope
    subjects = *(envelope.subjects or ()), *(envelope.item_subjects or {}).get(trigger_id, ())
    return next((subject for subject in subjects if subject in context.muted_subjects), None)


def _is_trigger_removed(context: EvaluationContext, discards: Container[str | None], trigger_id: str) -> bool:
    is_muted = bool(context.muted_subjects and _find_muted_subject(context, trigger_id))
    return is_muted or _is_trigger_cancelled(context, discards, trigger_id)


def remove_cancelled_items[B: (WorkflowRun, RenderRequest, DigestEntry)](
    context: EvaluationContext, batch: B
) -> B:
    """Return `batch` without the items that are muted, or were stopped or discarded after it was closed."""
    if not batch.items:
        return batch
    return remove_stopped_items(batch, partial(_is_trigger_removed, context, _find_discards(context)))


def check_discard(context: EvaluationContext, now: datetime) -> Deny | None:
    if not (context.tenant.pauses and (discards := _find_discards(context))):
        return None
    is_cancelled = partial(_is_trigger_cancelled, context, discards)
    if None not in discards and not all(map(is_cancelled, _list_trigger_ids(context.envelope))):
        return None
    pause = discards.get(None) or next(iter(discards.values()))
    return Deny("cancelled", "discarded", f"pause {pause.name}: discarded")


def check_expiry(context: EvaluationContext, now: datetime) -> Deny | None:
    expires_at = context.envelope.expires_at
    return Deny("expired", "expired", "workflow: expiry") if expires_at and expires_at <= now else None


def check_recipient_exists(context: EvaluationContext, now: datetime) -> Defer | Deny | None:
    if context.recipient.is_known or not context.request:
        return None
    if context.is_for_workspace and context.envelope.workspace and not context.condition:
        return None  # The step does not read the recipient's profile.
    # The event that creates the recipient may arrive later, on another topic.
    timeout = context.tenant.settings.unknown_recipient_timeout
    if (deadline := context.request.recipient_deadline or now + timeout) > now:
        return Defer("unknown_recipient", "waiting for the recipient to be created", deadline)
    rule = "the recipient does not exist; create the recipient, or pass an inline profile"
    return Deny("skipped", "unknown_recipient", rule)


def check_mute(context: EvaluationContext, now: datetime) -> Deny | None:
    """Skip a muted message. A batch is skipped if each of its items is muted or cancelled."""
    if not context.muted_subjects:
        return None
    trigger_ids = _list_trigger_ids(context.envelope)
    if not all(map(partial(_is_trigger_removed, context, _find_discards(context)), trigger_ids)):
        return None
    subject = next(filter(None, map(partial(_find_muted_subject, context), trigger_ids)), None)
    return Deny("skipped", "muted", f"recipient: muted {subject}") if subject else None


def check_step_condition(context: EvaluationContext, now: datetime) -> Deny | None:
    if not (context.condition and context.request):
        return None
    run, results = remove_cancelled_items(context, context.request.run), context.request.results or {}
    recipient = context.recipient
    rule = f"step: if {context.condition}"
    try:
        run = context.data_resolver.resolve(run)
        variables = build_expression_context(run, results, recipient.profile, recipient.workspace)
        is_met = evaluate_expression(context.condition, variables)
        return None if is_met else Deny("skipped", "condition", rule)
    except (ExpressionError, MissingDataError) as error:
        return Deny("failed", str(error), rule)


def check_address(context: EvaluationContext, now: datetime) -> Deny | None:
    channel = context.envelope.channel
    if context.is_for_workspace:
        rule = "neither the trigger nor the recipient has a workspace"
        return None if context.envelope.workspace else Deny("skipped", "no_workspace", rule)
    if context.to or not CHANNEL_SPECS[channel].needs_address:
        return None
    return Deny("skipped", "no_address", f"the recipient has no address for {channel}")


def check_allowlist(context: EvaluationContext, now: datetime) -> Deny | None:
    if context.tenant.allowlist and context.to and not context.filter_by_allowlist(context.to):
        return Deny("skipped", NOT_ALLOWLISTED, "tenant: delivery_allowlist")
    return None


def check_suppression(context: EvaluationContext, now: datetime) -> Deny | None:
    if not context.suppressions or context.list_deliverable_addresses(now):
        return None
    match = context.find_blocking_suppression(context.to[0], now)
    return Deny("suppressed", match.reason, f"suppression list: {match.reason}") if match else None


def check_consent(context: EvaluationContext, now: datetime) -> Deny | None:
    if not context.envelope.marketing or not CHANNEL_SPECS[context.envelope.channel].needs_consent:
        return None
    is_granted, rule = resolve_consent(context.recipient.layers, context.envelope.channel)
    return None if is_granted else Deny("skipped", "no_consent", rule)


def _resolve_channel_preference(context: EvaluationContext) -> ResolvedPreference:
    envelope = context.envelope
    if context.is_required:
        return ResolvedPreference(True, f"category {envelope.category}: required")
    if envelope.source_envelopes:
        return ResolvedPreference(True, "digest: its items are allowed")
    return resolve_channel(context.recipient.layers, envelope.workflow, envelope.category, envelope.channel)


def check_channel_preference(context: EvaluationContext, now: datetime) -> Deny | None:
    is_enabled, rule = _resolve_channel_preference(context)
    return None if is_enabled else Deny("skipped", "preference", rule)


def check_pause(context: EvaluationContext, now: datetime) -> Defer | None:
    for pause in context.tenant.pauses:
        # A pause that filters only by channel holds the digest itself, so the digest's items are not held
        # individually.
        holds_digest = context.in_digest and pause.scope.keys() <= {"channel", "note"}
        if not pause.discarded_at and _matches_pause(context.envelope, pause) and not holds_digest:
            return Defer("paused", f"pause {pause.name}")
    return None


def check_campaign_local_time(context: EvaluationContext, now: datetime) -> Defer | None:
    run = context.request.run if context.request else None
    if not (run and run.local_time):
        return None
    due_at = get_next_local_time(run.send_at or run.accepted_at, run.local_time, context.recipient.time_zone)
    return Defer("delay", f"campaign: local_time {run.local_time}", due_at) if due_at > now else None


def _is_interrupting(context: EvaluationContext) -> bool:
    return not context.in_digest and context.envelope.channel in context.tenant.settings.interrupting_channels


def _get_quiet_hours(context: EvaluationContext) -> ResolvedPreference:
    is_exempt = context.envelope.urgent or not _is_interrupting(context)
    return resolve_quiet_hours(() if is_exempt else context.recipient.layers)


def _is_digestible(context: EvaluationContext) -> bool:
    return (
        context.envelope.channel == "email"
        and context.workflow.digest != "never"
        and not (context.is_required or context.envelope.urgent or context.in_digest or not context.request)
    )


def _defer_to_digest(context: EvaluationContext, now: datetime, frequency: Frequency, rule: str) -> Defer:
    settings, time_zone = context.tenant.settings, context.recipient.time_zone
    quiet_hours = _get_quiet_hours(context).value

    def get_release_time(after: datetime) -> datetime:
        due_at = get_next_digest_time(after, frequency, settings.digest_time, settings.digest_day, time_zone)
        return skip_quiet_hours(due_at, quiet_hours, time_zone)

    # Start from `accepted_at`, so that the message still joins a digest that became due after the message was
    # triggered and is being delayed by quiet hours.
    release_at = get_release_time(context.envelope.accepted_at)
    return Defer("digest", rule, release_at if release_at > now else get_release_time(now), frequency)


def check_digest_preference(context: EvaluationContext, now: datetime) -> Defer | None:
    if not _is_digestible(context):
        return None
    envelope = context.envelope
    frequency, rule = resolve_digest(
        context.recipient.layers, envelope.workflow, envelope.category, context.workflow.digest
    )
    return None if frequency == "off" else _defer_to_digest(context, now, frequency, rule)


def check_delivery_window(context: EvaluationContext, now: datetime) -> Defer | None:
    """Check the quiet hours and the send window together, because the send time must satisfy both."""
    window = context.workflow.send_window
    if not (window or context.recipient.layers) or not _is_interrupting(context):
        return None
    (quiet_hours, rule), time_zone = _get_quiet_hours(context), context.recipient.time_zone
    if not window:
        due_at = skip_quiet_hours(now, quiet_hours, time_zone)
        return Defer("quiet_hours", rule, due_at) if due_at > now else None
    due_at, is_outside_quiet_hours = find_send_time(now, window, quiet_hours, time_zone)
    if due_at <= now:
        return None
    if not is_outside_quiet_hours:
        rule = "workflow: send_window, which takes precedence because quiet hours cover all of it"
        return Defer("send_window", rule, due_at)
    if find_send_time(now, window, None, time_zone).send_at <= now:
        return Defer("quiet_hours", rule, due_at)
    return Defer("send_window", "workflow: send_window", due_at)


def check_frequency_cap(context: EvaluationContext, now: datetime) -> Defer | Deny | None:
    cap, usage = context.cap, context.cap_usage
    if not cap or usage is None or context.envelope.id in usage:
        return None
    if sum(approved_at > now - cap.window for approved_at in usage.values()) < cap.limit:
        return None
    rule = f"category {context.envelope.category}: cap of {cap.limit} in {format_duration(cap.window)}"
    if cap.overflow == "digest" and _is_digestible(context):
        return _defer_to_digest(context, now, "daily", rule)
    return Deny("skipped", "cap", rule)


RULES: list[Callable[[EvaluationContext, datetime], Defer | Deny | None]] = [
    check_cancellation,
    check_discard,
    check_expiry,
    check_recipient_exists,
    check_mute,
    check_step_condition,
    check_address,
    check_allowlist,
    check_suppression,
    check_consent,
    check_channel_preference,
    check_pause,
    check_campaign_local_time,
    check_digest_preference,
    check_delivery_window,
    check_frequency_cap,  # Must be last, so that the cap counts only messages that are sent now.
]


def check_run_reaches_step(context: EvaluationContext, now: datetime) -> Defer | Deny | None:
    """Apply the rules that concern the run, for a step whose message goes to the workspace."""
    rules = (
        check_cancellation,
        check_discard,
        check_expiry,
        check_recipient_exists,
        check_step_condition,
        check_address,
    )
    return next(filter(None, (check_rule(context, now) for check_rule in rules)), None)


def evaluate_rules(context: EvaluationContext, now: datetime) -> Decision:
    """Return the decision of the first rule that defers or denies the message, or `Allow`."""
    for check_rule in RULES:
        if decision := check_rule(context, now):
            return decision
    rule = _resolve_channel_preference(context).rule
    if (
        context.workflow.send_window
        and skip_quiet_hours(now, _get_quiet_hours(context).value, context.recipient.time_zone) > now
    ):
        rule += "; send_window takes precedence because quiet hours cover all of it"
    return Allow(rule)
