"""The handler that gives the scheduler the profiles that branch conditions read."""

from tocsin_events.profiles import ProfileLookup
from tocsin_policy.evaluation.loader import ContextData
from tocsin_policy.recipients.profiles import get_run_overrides
from tocsin_runtime.database.transaction import Transaction


async def handle_profile_lookups(tx: Transaction, lookups: list[ProfileLookup]) -> None:
    data = await ContextData.load(
        tx,
        {(lookup.tenant, lookup.recipient) for lookup in lookups},
        {
            (lookup.tenant, workspace)
            for lookup in lookups
            if (workspace := lookup.workspace or get_run_overrides(lookup).get("workspace"))
        },
    )
    for lookup in lookups:
        if result := data.resolve_profile(lookup, tx.now):
            tx.emit(result)
