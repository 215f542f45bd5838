"""The handler that tells a preview which `cc` and `bcc` addresses a recheck would remove."""

from tocsin_events.copy_lookups import CopyLookup, CopyLookupResult
from tocsin_policy.evaluation.context import EvaluationContext
from tocsin_policy.evaluation.loader import load_contexts
from tocsin_policy.handlers.digests import DEFAULT_WORKFLOW
from tocsin_policy.restrictions.copies import load_suppressed_copies
from tocsin_runtime.database.transaction import Transaction


async def handle_copy_lookups(tx: Transaction, lookups: list[CopyLookup]) -> None:
    contexts = [
        EvaluationContext(lookup.envelope, DEFAULT_WORKFLOW, copies=lookup.copies) for lookup in lookups
    ]
    await load_contexts(tx, contexts)
    await load_suppressed_copies(tx, contexts)
    for lookup, context in zip(lookups, contexts, strict=True):
        omitted = context.suppressed_copies or ()
        indexes = [index for index, mailbox in enumerate(lookup.copies) if mailbox in omitted]
        tx.emit(CopyLookupResult(tenant=lookup.tenant, id=lookup.id, omitted_indexes=indexes))
