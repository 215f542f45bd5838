"""Applies suppressions and the allowlist to `cc` and `bcc`, which are known only after rendering."""

from contextlib import suppress
from copy import copy

from tocsin.models.provider_settings import split_mailbox
from tocsin_policy.evaluation.context import EvaluationContext
from tocsin_policy.restrictions.suppression_matches import load_matches
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.validation.addresses import AddressNormalizer

_NORMALIZER = AddressNormalizer(phone_region=None, development=True)


async def load_suppressed_copies(tx: Transaction, contexts: list[EvaluationContext]) -> None:
    """Set `suppressed_copies` on each of `contexts`, which `load_contexts` has populated."""
    contexts = [
        context
        for context in contexts
        if context.copies and (context.tenant.has_suppressions or context.tenant.allowlist)
    ]
    lookups = [copy(context) for context in contexts]
    for lookup in lookups:
        lookup.to = [_normalize_address(mailbox) for mailbox in lookup.copies]
    await load_matches(tx, lookups)
    for context, lookup in zip(contexts, lookups, strict=True):
        allowlisted = context.filter_by_allowlist(context.copies)
        context.suppressed_copies = [
            mailbox
            for mailbox, address in zip(context.copies, lookup.to, strict=True)
            if mailbox not in allowlisted or lookup.find_blocking_suppression(address, tx.now)
        ]


def _normalize_address(mailbox: str) -> str:
    address = split_mailbox(mailbox)[1]
    with suppress(ValueError):  # An invalid address can still match the entry for its domain.
        return _NORMALIZER.normalize_email(address)
    return address
