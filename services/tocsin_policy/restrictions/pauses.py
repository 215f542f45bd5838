"""Resuming and discarding of pauses, and replication of the pause state of campaigns."""

from datetime import timedelta

from tocsin.models.base import Json
from tocsin_events import ids
from tocsin_events.control import PauseChange
from tocsin_policy.invalidation import emit_policy_changes
from tocsin_policy.tables import PauseRow
from tocsin_runtime.background.cleaner import delete_batch
from tocsin_runtime.database.transaction import Transaction

_RESUMED_RETENTION = timedelta(days=8)
"""How long the row of a resumed campaign is retained, so that a redelivered pause event is ignored.

A discarded row is never deleted, because a delivery can wait in the sender for an unbounded time.
"""

_UPSERT_IF_NEWER = """
INSERT INTO pauses (tenant, name, body, state, version, created_at) VALUES ($1, $2, $3, $4, $5, $6)
ON CONFLICT (tenant, name) DO UPDATE SET (state, version) = ($4, $5) WHERE pauses.version < $5
"""


def _build_release_fields(scope: Json, *, rate: float | None, discard: bool) -> Json:
    """Return the `PolicyChanged` fields that end the pause with `scope`.

    With `discard`, the event also matches messages that are held for a reason other than a pause.
    """
    filters = {name: value for name, value in scope.items() if name != "note"}
    return filters | {"only_paused": not discard, "rate": rate}


async def end_pause(
    tx: Transaction, row: PauseRow, *, rate: float | None = None, discard: bool = False
) -> None:
    """Release or discard the messages that `row` matches. The caller must have deleted `row`."""
    if discard:
        row.name = f"{row.name}//{ids.generate_id()}"
        row.state, row.version = "discarded", ids.get_current_timestamp()
        await tx.upsert(row)
    await emit_policy_changes(tx, [(row.tenant, _build_release_fields(row.body, rate=rate, discard=discard))])


async def handle_pause_changes(tx: Transaction, changes: list[PauseChange]) -> None:
    releases = []
    for change in sorted(changes, key=lambda change: (change.tenant, change.campaign, change.version)):
        scope = {"campaign": change.campaign}
        row = change.tenant, f"campaign/{change.campaign}", scope, change.state, change.version, tx.now
        if await tx.execute(_UPSERT_IF_NEWER, *row) and change.state != "paused":
            fields = _build_release_fields(scope, rate=change.rate, discard=change.state == "discarded")
            releases.append((change.tenant, fields))
    await emit_policy_changes(tx, releases)


async def delete_resumed_pauses(tx: Transaction) -> int:
    cutoff = ids.get_current_timestamp() - _RESUMED_RETENTION // timedelta(microseconds=1)
    return await delete_batch(tx, "pauses", "state = 'resumed' AND version < $1", cutoff)
