"""Construction of the render request for an approved message: its template variables and signed links."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from tocsin.models.base import WORKSPACE_RECIPIENT_PREFIX
from tocsin_events.envelope import Envelope
from tocsin_events.messages import RenderRequest
from tocsin_events.runs import WorkflowRun
from tocsin_policy.evaluation.context import EvaluationContext
from tocsin_policy.evaluation.rules import remove_cancelled_items
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.security.tokens import EVERY_CATEGORY, UnsubscribeClaims

NOT_APPROVED = 0.0
"""An `approved_at` value that is always expired, so the sender requests a recheck before it sends."""

_MAX_CATEGORIES_LENGTH = 300
"""The limit on an unsubscribe token's category list, so that the URL fits in one line of an email header."""


def _build_unsubscribe_claims(context: EvaluationContext) -> UnsubscribeClaims:
    """Build the claims of the message's unsubscribe link.

    The link of a marketing message unsubscribes from all marketing, and that of any other message from its
    category. The link of a digest covers all of its items.
    """
    envelope = context.envelope
    if context.is_required:
        return UnsubscribeClaims(envelope.tenant, envelope.recipient, envelope.workspace)
    sources: Sequence[Envelope] = envelope.source_envelopes or (envelope,)
    non_marketing = [source.category for source in sources if not source.marketing]
    categories, has_marketing = ",".join(sorted({*non_marketing})), len(non_marketing) < len(sources)
    if len(categories) > _MAX_CATEGORIES_LENGTH:
        categories = EVERY_CATEGORY
    return UnsubscribeClaims(
        envelope.tenant, envelope.recipient, envelope.workspace, categories or None, has_marketing
    )


def build_render_request(
    tx: Transaction, context: EvaluationContext, sequence: int, approved_at: float, **content: Any
) -> RenderRequest:
    """Build the request to render the message of `context`.

    Read `approved_at` from the clock before loading the context, so that a slow evaluation does not extend
    the validity of the approval.
    """
    token = tx.runtime.keys.issue_link_token(_build_unsubscribe_claims(context))
    return assemble_render_request(
        context,
        tx.now,
        tx.runtime.settings.public_url,
        token,
        sequence=sequence,
        approved_at=approved_at,
        **content,
    )


def assemble_render_request(
    context: EvaluationContext, now: datetime, public_url: str, token: str, **fields: Any
) -> RenderRequest:
    """Build a render request whose links contain `token`."""
    # A link would let any reader of a shared channel change the preferences.
    has_links = not context.envelope.recipient.startswith(WORKSPACE_RECIPIENT_PREFIX)
    return RenderRequest(
        envelope=context.envelope,
        to=context.list_deliverable_addresses(now),
        opted_out_of=context.list_opted_out_senders(now),
        recipient=context.recipient.profile,
        workspace=context.recipient.workspace,
        unsubscribe_url=None
        if context.is_required or not has_links
        else f"{public_url}/v1/unsubscribe/{token}",
        preferences_url=f"{public_url}/preferences/{token}" if has_links else None,
        **fields,
    )


def build_content_fields(context: EvaluationContext, run: WorkflowRun, template: str) -> dict[str, Any]:
    """Return the content fields that `RenderRequest` and `DigestEntry` have in common."""
    run = remove_cancelled_items(context, run)
    content: dict[str, Any] = {
        "template": template,
        "data": run.data,
        "actor": run.actor,
        "shared_data": run.shared_data,
    }
    if context.request and (results := context.request.results):
        waits = {ref: result for ref, result in results.items() if result.status in ("received", "timed_out")}
        content |= {"steps": waits or None}
    if run.raw_content:
        return content | {"raw_content": run.raw_content.content}
    return content if run.items is None else content | run.to_dict("items", "count", "unlisted_triggers")
