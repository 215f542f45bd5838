"""Storage of stops. A stop cancels a trigger's pending messages after a cancellation or a message read."""

from tocsin.models.base import MAX_DELAY
from tocsin_events.control import StopRequest
from tocsin_events.envelope import BUILT_IN_VERSION
from tocsin_events.outcomes import MessageRead
from tocsin_events.rules.stops import build_read_stops
from tocsin_policy.invalidation import emit_policy_changes
from tocsin_runtime.database.queries import transpose_rows
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.privacy.retention import RetentionCleanup

_UPSERT_STOPS = """
INSERT INTO stops (trigger_id, recipient, tenant, reason, at)
SELECT *, greatest(now(), $5) FROM unnest($1::text[], $2::text[], $3::text[], $4::text[])
ON CONFLICT (trigger_id, recipient, tenant) DO UPDATE SET reason = excluded.reason
WHERE excluded.reason = 'batch_read' AND stops.reason <> 'batch_read'
RETURNING trigger_id, recipient, tenant, reason
"""


async def handle_stop_requests(tx: Transaction, stops: list[StopRequest]) -> None:
    reasons: dict[tuple[str, str, str], str] = {}
    for stop in stops:
        key = stop.trigger_id, stop.recipient or "", stop.tenant
        if key not in reasons or stop.reason == "batch_read":
            reasons[key] = stop.reason
    rows = sorted((*key, reason) for key, reason in reasons.items())
    stored = await tx.fetch(_UPSERT_STOPS, *transpose_rows(rows), tx.now)
    await emit_policy_changes(
        tx,
        [
            (tenant, {"trigger_id": trigger_id, "recipient": recipient or None, "stop": reason})
            for trigger_id, recipient, tenant, reason in stored
        ],
    )


async def handle_message_reads(tx: Transaction, reads: list[MessageRead]) -> None:
    stops = []
    for read in reads:
        if read.version == BUILT_IN_VERSION:
            continue
        compiled = await tx.runtime.definitions.get_workflow(tx, read.tenant, read.workflow, read.version)
        stops += build_read_stops(read, compiled.workflow)
    if stops:
        await handle_stop_requests(tx, stops)


# A stop is retained for the maximum retry delay plus the retention period of a failed message, because an
# operator can retry that message.
delete_expired_stops = RetentionCleanup(
    "stops", since=f"at + interval '{MAX_DELAY.days} days'", workspace="NULL"
)
