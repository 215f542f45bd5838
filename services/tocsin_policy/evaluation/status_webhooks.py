"""Rechecks of status webhook deliveries, which use the webhook's current URL."""

from collections.abc import Mapping, Sequence
from datetime import datetime

from tocsin.models.base import Json
from tocsin_policy.evaluation.context import Allow, Decision, Deny, EvaluationContext
from tocsin_policy.evaluation.rules import check_allowlist, check_cancellation
from tocsin_policy.recipients.profiles import TenantKey
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.definitions.cache import fetch_latest_bodies


def is_system_message(context: EvaluationContext) -> bool:
    """Return whether Tocsin generated the message for a status webhook rather than for a recipient."""
    return context.envelope.workflow.startswith("tocsin.") and not context.envelope.source_envelopes


async def fetch_status_webhooks(
    db: Queries, contexts: Sequence[EvaluationContext]
) -> dict[TenantKey, Json | None]:
    """Return the webhooks of the system messages in `contexts`.

    A deleted webhook maps to None. A webhook that version 0.1.0 saved was not replicated, and is absent.
    """
    keys = {
        (context.envelope.tenant, context.envelope.recipient)
        for context in contexts
        if is_system_message(context)
    }
    return await fetch_latest_bodies(db, "status_webhook", keys) if keys else {}


def evaluate_system_message(
    context: EvaluationContext, webhooks: Mapping[TenantKey, Json | None], now: datetime
) -> Decision:
    """Return the decision for a system message, and set `context.to` to its status webhook's current URL."""
    # Erasing a recipient cancels the system messages that contain the recipient's id.
    if denial := check_cancellation(context, now):
        return denial
    if (key := (context.envelope.tenant, context.envelope.recipient)) in webhooks:
        if (webhook := webhooks[key]) is None:
            return Deny("cancelled", "webhook_deleted", "its status webhook was deleted")
        context.to = [webhook["url"]]
    return check_allowlist(context, now) or Allow("system message")
