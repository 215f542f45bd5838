"""The handler for due digests: it evaluates each page of items and combines the allowed ones in one email."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from tocsin.models.workflows import ChannelStep, Workflow
from tocsin_events import ids
from tocsin_events.digests import DigestPage, DigestPageRequest
from tocsin_events.envelope import BUILT_IN_VERSION, Envelope
from tocsin_events.messages import Digest, DigestEntry, RenderRequest
from tocsin_events.runs import MAX_ITEM_BYTES, MAX_ITEMS
from tocsin_policy.evaluation.approval import NOT_APPROVED, build_content_fields, build_render_request
from tocsin_policy.evaluation.context import Allow, Defer, EvaluationContext
from tocsin_policy.evaluation.loader import load_contexts
from tocsin_policy.evaluation.requests import PendingEvaluation, expand_requests
from tocsin_policy.evaluation.rules import evaluate_rules
from tocsin_policy.handlers.decisions import emit_hold_or_denial
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.flow.batching import iterate_cooperatively
from tocsin_runtime.shared_data.references import measure_resolved_size
from tocsin_runtime.validation.address_masks import build_address_details

DIGEST_WORKFLOW_KEY = "tocsin.digest"
DEFAULT_WORKFLOW = Workflow(steps=[ChannelStep(channel="email")])
"""A workflow with default options, for evaluating a message that has no saved workflow."""

_MAX_SOURCE_ENVELOPES = 100


class DigestSourceKey(NamedTuple):
    """Digest items with equal keys share one entry in the digest's `source_envelopes`."""

    workflow: str
    category: str
    marketing: bool | None


def get_source_key(envelope: Envelope) -> DigestSourceKey:
    return DigestSourceKey(envelope.workflow, envelope.category, envelope.marketing)


async def handle_digest_pages(tx: Transaction, pages: list[DigestPage]) -> None:
    """Request the next page of each digest, or emit its render request after the last page."""
    approved_at = time.time()
    evaluations_by_page = [await expand_requests(tx, page.policy_requests) for page in pages]
    item_contexts = [evaluation.context for evaluations in evaluations_by_page for evaluation in evaluations]
    for context in item_contexts:
        context.in_digest = True
    await load_contexts(tx, item_contexts)
    completed = []
    async for page, evaluations in iterate_cooperatively(zip(pages, evaluations_by_page, strict=True)):
        state = _accumulate_page(tx, page, evaluations)
        if page.has_more:
            tx.emit(state)
        elif state.accumulated and state.source_envelopes:
            context = _build_digest_context(state, state.source_envelopes)
            completed.append((context, state.accumulated, tx.take_credit(page)))
    await load_contexts(tx, [context for context, _, _ in completed])
    for context, digest, credit in completed:
        # A digest that is not allowed is still rendered. The sender's recheck then holds or denies it.
        is_allowed = isinstance(evaluate_rules(context, tx.now), Allow)
        request = build_digest_request(tx, context, 1, approved_at if is_allowed else NOT_APPROVED, digest)
        tx.emit(request.replace(credit=credit))
        rule, envelope = f"{digest.frequency} digest of {digest.count}", context.envelope
        tx.report_outcome(envelope, 1, "queued", rule=rule, **build_address_details(envelope, context.to))


def build_digest_request(
    tx: Transaction, context: EvaluationContext, sequence: int, approved_at: float, digest: Digest
) -> RenderRequest:
    return build_render_request(tx, context, sequence, approved_at, template="digest", data={}, digest=digest)


def _build_digest_id(page: DigestPage | DigestPageRequest) -> str:
    return ids.build_message_id(ids.build_run_id(page.id, page.recipient), 0)


def _build_source_envelope(item: Envelope, digest_id: str) -> Envelope:
    """Copy `item` without its per-message fields, so that its stop, mute or expiry cannot deny a digest."""
    cleared = dict.fromkeys(
        (
            "expires_at",
            "triggers",
            "subjects",
            "item_subjects",
            "campaign",
            "needs_scheduler",
            "idempotency_key",
        )
    )
    return item.replace(**cleared, id=digest_id, due_since=ids.get_current_timestamp())


def _accumulate_page(
    tx: Transaction, page: DigestPage, evaluations: Sequence[PendingEvaluation]
) -> DigestPageRequest:
    """Add the allowed items of `page` to the accumulated digest, and return the request for the next page."""
    digest_id, to, address_source = _build_digest_id(page), page.to, page.address_source
    entries, count = (list(page.accumulated.entries), page.accumulated.count) if page.accumulated else ([], 0)
    sources = {get_source_key(source): source for source in page.source_envelopes or ()}
    size_bytes = sum(map(measure_resolved_size, entries))
    for context, request, template in evaluations:
        if not isinstance(decision := evaluate_rules(context, tx.now), Allow):
            emit_hold_or_denial(tx, context, request, decision)
            continue
        if count and context.to != to:
            # The profile changed after the items were grouped, so this item moves to a separate digest.
            deferral = Defer("digest", "digest: grouped again by address", tx.now, page.frequency)
            emit_hold_or_denial(tx, context, request, deferral)
            continue
        envelope, sequence, to = context.envelope, request.sequence + 1, context.to
        if not count or envelope.address_source == "profile":
            address_source = envelope.address_source
        tx.report_outcome(envelope, sequence, "digested", rule=decision.rule, digest_id=digest_id)
        if len(entries) == count < MAX_ITEMS:
            content = build_content_fields(context, request.run, template)
            entry = DigestEntry(envelope=envelope, sequence=sequence, **content)
            size_bytes += measure_resolved_size(entry)
            if size_bytes <= MAX_ITEM_BYTES or not entries:
                entries.append(entry)
        count += 1
        if (key := get_source_key(envelope)) not in sources and len(sources) < _MAX_SOURCE_ENVELOPES:
            sources[key] = _build_source_envelope(envelope, digest_id)
    return DigestPageRequest(
        **page.to_dict("id", "tenant", "recipient", "lane", "frequency"),
        page=page.page + 1,
        accumulated=Digest(frequency=page.frequency, entries=entries, count=count),
        to=to,
        address_source=address_source,
        source_envelopes=[*sources.values()],
    )


def _build_digest_context(state: DigestPageRequest, sources: list[Envelope]) -> EvaluationContext:
    """Build the context of the digest email from the `state` after its last page."""
    first = sources[0]
    has_one_category = all(source.category == first.category for source in sources)
    envelope = Envelope(
        id=_build_digest_id(state),
        tenant=state.tenant,
        recipient=state.recipient,
        workspace=first.workspace,
        workflow=DIGEST_WORKFLOW_KEY,
        version=BUILT_IN_VERSION,
        category=first.category if has_one_category else "digest",
        step=state.frequency,
        channel="email",
        lane=state.lane,
        accepted_at=first.accepted_at,
        keep_content=all(source.keep_content for source in sources) or None,
        track_links=all(source.track_links for source in sources) or None,
        source_envelopes=sources,
        due_since=ids.get_current_timestamp(),
        time_zone=first.time_zone,
        address_source=state.address_source,
        traceparent=first.traceparent,
    )
    return EvaluationContext(envelope, DEFAULT_WORKFLOW, to=state.to or [])
