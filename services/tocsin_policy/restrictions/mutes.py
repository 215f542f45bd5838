"""Loading the mutes that apply to a batch of messages."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain

from tocsin_events.envelope import Envelope
from tocsin_policy.evaluation.context import EvaluationContext
from tocsin_runtime.database.queries import Queries, transpose_rows

_SELECT_MUTES = """
SELECT mute.* FROM unnest($1::text[], $2::text[], $3::text[]) AS requested (tenant, recipient, subject),
LATERAL (
    SELECT tenant, recipient, subject, workspace FROM mutes
    WHERE (tenant, recipient, subject) = (requested.tenant, requested.recipient, requested.subject) OFFSET 0
) AS mute
"""


def _list_subjects(envelope: Envelope) -> set[str]:
    return {*(envelope.subjects or ()), *chain.from_iterable((envelope.item_subjects or {}).values())}


def can_be_muted(context: EvaluationContext) -> bool:
    has_subjects = bool(context.envelope.subjects or context.envelope.item_subjects)
    return has_subjects and not (context.is_required or context.is_for_workspace)


def assign_mutes(context: EvaluationContext, mutes: Iterable[tuple[str, str | None]]) -> None:
    """Set `context.muted_subjects` from the subject and the workspace of each of the recipient's mutes."""
    context.muted_subjects = {
        subject
        for subject, workspace in mutes
        if not workspace or context.envelope.workspace in (None, workspace)
    }


async def load_mutes(db: Queries, contexts: Sequence[EvaluationContext]) -> None:
    """Set `muted_subjects` in each of `contexts`, whose workspace must already be resolved."""
    keys = {
        (context.envelope.tenant, context.envelope.recipient, subject)
        for context in contexts
        for subject in _list_subjects(context.envelope)
    }
    if not keys:
        return
    mutes = defaultdict(list)
    for tenant, recipient, subject, workspace in await db.fetch(_SELECT_MUTES, *transpose_rows([*keys])):
        mutes[tenant, recipient].append((subject, workspace))
    for context in contexts:
        assign_mutes(context, mutes.get((context.envelope.tenant, context.envelope.recipient), ()))
