"""Finding the suppressions that apply to the addresses of a batch of messages."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

from tocsin_policy.evaluation.context import EvaluationContext, SuppressionMatch
from tocsin_policy.restrictions.suppression_patterns import is_match, list_patterns
from tocsin_policy.restrictions.suppressions import hash_address
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.validation.phone_forms import list_phone_forms

AddressKey = tuple[str, str, str]
"""A tenant, a channel and a normalized address."""

_SELECT_ENTRIES = """
SELECT address_hash, channel, reason, sender, workspace, expires_at FROM suppressions
WHERE address_hash = ANY($1)
"""


class SuppressionEntry(NamedTuple):
    """`sender` and `workspace` are empty unless the entry is limited to one."""

    reason: str
    sender: str
    workspace: str
    expires_at: datetime | None


def list_address_keys(context: EvaluationContext) -> list[AddressKey]:
    return [(context.envelope.tenant, context.envelope.channel, address) for address in context.to]


async def fetch_entries(
    tx: Transaction, keys: Iterable[AddressKey]
) -> dict[AddressKey, list[SuppressionEntry]]:
    """Return the entries that match each of `keys`, omitting the keys that have none."""
    candidates = defaultdict(list)
    for key in keys:
        tenant, channel, address = key
        for pattern in list_patterns(channel, address):
            candidates[hash_address(tx.runtime, tenant, pattern), channel].append((key, pattern))
    entries = defaultdict(list)
    rows = await tx.fetch(_SELECT_ENTRIES, {address_hash for address_hash, _ in candidates})
    for address_hash, channel, *fields in rows:
        entry = SuppressionEntry._make(fields)
        for key, pattern in candidates.get((address_hash, channel), ()):
            if is_match(channel, key[2], pattern, entry.reason):
                entries[key].append(entry)
    return entries


def assign_matches(
    context: EvaluationContext, entries: Mapping[AddressKey, Sequence[SuppressionEntry]]
) -> None:
    """Set `context.suppressions` to those of `entries` that apply to its addresses and its workspace."""
    workspace = context.recipient.workspace
    scopes = ("", workspace["id"], workspace["parent"]) if workspace else ("",)
    matches: dict[str, list[SuppressionMatch]] = {}
    for key in list_address_keys(context) if entries else ():
        for reason, sender, scope, expires_at in entries.get(key, ()):
            for form in list_phone_forms(sender) if scope in scopes else ():
                matches.setdefault(key[2], []).append(SuppressionMatch(reason, form, expires_at))
    context.suppressions = matches or None


async def load_matches(tx: Transaction, contexts: Sequence[EvaluationContext]) -> None:
    if contexts:
        entries = await fetch_entries(tx, {key for context in contexts for key in list_address_keys(context)})
        for context in contexts:
            assign_matches(context, entries)
