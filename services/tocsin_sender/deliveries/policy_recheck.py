"""Renews the policy approval that every provider call requires.

Policy approves a message before it is rendered, and the approval is valid for `APPROVAL_TTL_SECONDS` (10).
That bounds how long an opt-out, a cancellation or a pause can take to stop a message. A delivery that is sent
promptly needs nothing from this module. One that has been queued, or is being retried, needs a recheck:

1. When a ready delivery is near the head of its queue and its approval is about to expire, the dispatcher
   calls `request_rechecks`. That emits a PolicyRecheckRequest, and repeats it until policy responds. The
   delivery cannot be claimed without an approval, so it is not sent while policy is unavailable.
2. `apply_recheck_responses` applies policy's response:

       RecheckAllowed   The approval is renewed, with the recipient's current addresses.
       RecheckHeld      The delivery is held until `release_held_deliveries`, and is then rechecked again.
       RecheckDenied    The delivery ends with the response's status, such as `skipped` or `cancelled`.
       RecheckReplaced  A digest or batch has lost items. The row is deleted and the rest is rendered again.

A cancellation does not wait for step 1. `schedule_stop_rechecks` and `recheck_stopped_deliveries` recheck the
affected deliveries immediately, so that they end even if they are waiting for a retry.
"""

from collections import defaultdict
from typing import Any

from tocsin_events import ids
from tocsin_events.control import PolicyChanged
from tocsin_events.copy_lookups import format_omitted_copies_warning
from tocsin_events.messages import (
    HoldReleased,
    PolicyRecheckRequest,
    PolicyRecheckResponse,
    RecheckAllowed,
    RecheckDenied,
    RecheckHeld,
    RecheckReplaced,
    SenderHold,
)
from tocsin_runtime.database.queries import transpose_rows
from tocsin_runtime.database.transaction import Transaction
from tocsin_sender.accounts.cache import ProviderCache
from tocsin_sender.accounts.routing import get_provider_key
from tocsin_sender.deliveries.models import (
    DATABASE_NOW_SQL,
    QueuedDelivery,
    get_tenant_channels,
    read_deliveries,
)
from tocsin_sender.deliveries.store import apply_transitions
from tocsin_sender.deliveries.transitions import Pending, Terminal, Transition
from tocsin_sender.tables import MARK_READY_SQL

MIN_APPROVAL_TTL_SECONDS = 1.0
"""A delivery is claimed only if its approval is valid for at least this many more seconds."""
RECHECK_LOOKAHEAD_SECONDS = 2.0
"""Approvals are renewed only for the calls that are expected to start within this time."""
RECHECK_THRESHOLD_SECONDS = MIN_APPROVAL_TTL_SECONDS + RECHECK_LOOKAHEAD_SECONDS
"""An approval is renewed when it is valid for less than this time."""

RECHECK_TIMEOUT_SECONDS = 5.0
"""A recheck request is repeated if policy has not responded within this time."""

_MAX_REQUEST_COUNT = 2000
_STOP_PAGE_SIZE = 200
_ADDRESS_CHANGED = Terminal(
    "skipped",
    reason="address_changed",
    rule="the address changed after an attempt with an unknown outcome, so the message is not sent again",
)

_INSERT_STOP_RANGES = """
INSERT INTO rechecks (id, tenant, after_id, before_id, due_at)
SELECT *, now()
FROM unnest($1::text[], $2::text[], $3::text[], $4::text[]) stop (id, tenant, after_id, before_id)
WHERE EXISTS (SELECT FROM deliveries WHERE id > after_id COLLATE "C" AND id < before_id COLLATE "C" OFFSET 0)
ON CONFLICT DO NOTHING
"""


async def request_rechecks(tx: Transaction, condition: str, *arguments: Any) -> None:
    """Emit a PolicyRecheckRequest for each unclaimed delivery that matches the SQL `condition`."""
    rows = await tx.fetch(
        f"""UPDATE deliveries SET requested_at = (SELECT {DATABASE_NOW_SQL}) WHERE id = ANY(ARRAY(
                SELECT id FROM deliveries WHERE token = 0 AND {condition}
                LIMIT {_MAX_REQUEST_COUNT} FOR UPDATE SKIP LOCKED))
            RETURNING *""",
        *arguments,
    )
    for job in await read_deliveries(tx, rows):
        _emit_recheck_request(tx, job, rows[0]["requested_at"])


async def apply_recheck_responses(
    tx: Transaction, provider_cache: ProviderCache, responses: list[PolicyRecheckResponse]
) -> None:
    """Apply the latest response for each unclaimed delivery.

    A response is ignored if its sequence number differs from the delivery's, or if it was requested before
    the delivery's current approval. A new approval starts at the response's `requested_at`, so a late
    response does not extend the approval's validity.
    """
    latest_responses = {
        (response.envelope.id, response.sequence): response
        for response in sorted(responses, key=lambda response: response.requested_at)
    }
    rows = await tx.fetch(
        "SELECT * FROM deliveries WHERE id = ANY($1) AND token = 0 ORDER BY id FOR UPDATE",
        [message_id for message_id, _ in latest_responses],
    )
    renewed_ids: defaultdict[float, list[str]] = defaultdict(list)
    transitions: list[tuple[QueuedDelivery, Transition]] = []
    for job in await read_deliveries(tx, rows):
        response = latest_responses.get((job.envelope.id, job.sequence))
        if response is None or response.requested_at < job.approved_at:
            continue
        match response:
            case RecheckDenied():
                _report_dropped_entries(tx, response)
                transitions.append(
                    (job, Terminal(response.status, reason=response.reason, rule=response.rule))
                )
            case _ if job.state != "ready":
                pass  # The delivery is rechecked again when it becomes ready.
            case RecheckHeld():
                transitions.append((job, _hold_delivery(tx, job, response)))
            case RecheckReplaced():
                _report_dropped_entries(tx, response)
                await tx.execute("DELETE FROM deliveries WHERE id = $1", job.envelope.id)
                tx.emit(response.replacement.replace(sequence=job.sequence + 1))
            case RecheckAllowed():
                if transition := await _decide_after_approval(tx, provider_cache, job, response):
                    transitions.append((job, transition))
                else:
                    renewed_ids[response.requested_at].append(job.envelope.id)
    await apply_transitions(tx, transitions)
    if renewed_ids:
        sql = "UPDATE deliveries SET approved_at = $1 WHERE id = ANY($2)"
        await tx.connection.executemany(sql, renewed_ids.items())


async def release_held_deliveries(tx: Transaction, releases: list[HoldReleased]) -> None:
    """Make the held deliveries ready. They have no approval, so they are rechecked before they are sent."""
    await tx.connection.executemany(
        f"""UPDATE deliveries SET state = 'ready', {MARK_READY_SQL}
            WHERE id = $1 AND sequence = $2 AND state = 'held'""",
        sorted((release.envelope.id, release.sequence) for release in releases),
    )


async def schedule_stop_rechecks(tx: Transaction, changes: list[PolicyChanged]) -> int:
    """Insert a `rechecks` row for each stopped trigger or run that has deliveries. Return the row count."""
    id_ranges = []
    for change in changes:
        if change.stop and (trigger_id := change.trigger_id):
            prefix = ids.build_run_id(trigger_id, change.recipient) if change.recipient else trigger_id
            id_ranges.append((change.id, change.tenant, *ids.get_id_range(prefix)))
    return await tx.execute(_INSERT_STOP_RANGES, *transpose_rows(id_ranges)) if id_ranges else 0


async def recheck_stopped_deliveries(tx: Transaction, keys: list[str] | None = None) -> int:
    """Request rechecks for one page of the deliveries whose ids are in the ranges in the `rechecks` table.

    If `keys` is not None, only the `rechecks` rows with those ids are read.
    """
    row_count = 0
    for id_range in await tx.fetch(
        f"""SELECT *, {DATABASE_NOW_SQL} AS now FROM rechecks WHERE due_at <= now()
            AND ($1::text[] IS NULL OR id = ANY($1)) ORDER BY due_at LIMIT 50 FOR UPDATE SKIP LOCKED""",
        keys,
    ):
        rows = await tx.fetch(
            f"SELECT * FROM deliveries WHERE id > $1 AND id < $2 ORDER BY id LIMIT {_STOP_PAGE_SIZE}",
            id_range["after_id"],
            id_range["before_id"],
        )
        for job in await read_deliveries(tx, rows):
            if job.envelope.tenant == id_range["tenant"] and job.state != "held":
                _emit_recheck_request(tx, job, id_range["now"])
        if len(rows) < _STOP_PAGE_SIZE:
            await tx.execute("DELETE FROM rechecks WHERE id = $1", id_range["id"])
        else:
            sql = "UPDATE rechecks SET after_id = $2, due_at = now() + interval '100ms' WHERE id = $1"
            await tx.execute(sql, id_range["id"], rows[-1]["id"])
        row_count += len(rows)
        if row_count >= _STOP_PAGE_SIZE:
            break
    return row_count


def _emit_recheck_request(tx: Transaction, job: QueuedDelivery, requested_at: float) -> None:
    # Policy needs these fields to remove items from a digest or a batch. Omit them if the message may already
    # have been delivered, because it must then be resent unchanged.
    sources = {} if _is_address_pinned(job) else job.delivery.to_dict("digest", "batch_render_request")
    tx.emit(
        PolicyRecheckRequest(
            envelope=job.envelope,
            sequence=job.sequence,
            requested_at=requested_at,
            to=job.to,
            copies=job.delivery.content.list_copies() or None,
            **sources,
        )
    )


def _report_dropped_entries(tx: Transaction, response: RecheckDenied | RecheckReplaced) -> None:
    for entry in response.dropped_entries or ():
        tx.report_outcome(entry.envelope, entry.sequence, entry.status, reason=entry.reason, rule=entry.rule)


def _is_address_pinned(job: QueuedDelivery) -> bool:
    """Return whether the message may have been delivered, so that a new address would get a duplicate."""
    state = job.retry_state
    return bool(
        job.pinned_provider or job.delivery.address_pinned or state.accepted_by or state.has_switched_route
    )


async def _decide_after_approval(
    tx: Transaction, provider_cache: ProviderCache, job: QueuedDelivery, response: RecheckAllowed
) -> Transition | None:
    """Return the transition for the addresses in `response`, or None if only `approved_at` changes.

    `_is_address_pinned` is checked here, under the row lock, because policy may have responded before the
    latest attempt was recorded.
    """
    addresses, opted_out_of = job.to if response.to is None else response.to, response.opted_out_of or []
    if addresses != job.to and _is_address_pinned(job):
        addresses = [address for address in job.to if address in addresses]
        if not addresses:
            return _ADDRESS_CHANGED
    was_held = job.retry_state.was_held
    copies = response.suppressed_copies or []
    if (addresses, opted_out_of) == (job.to, job.opted_out_of) and not was_held and not copies:
        return None
    destination = job.destination
    if addresses != job.to:
        await provider_cache.refresh(tx, get_tenant_channels([job]))
        accounts = provider_cache[job.envelope.tenant]
        # If the provider was deleted, the next claim reroutes the delivery.
        if account := accounts.find(job.envelope.channel, get_provider_key(destination)):
            destination = account.get_destination(addresses)
    return Pending(
        job.retry_state.replace(
            to=addresses,
            opted_out_of=opted_out_of,
            suppressed_copies=sorted({*job.retry_state.suppressed_copies, *copies}),
            was_held=False,
        ),
        destination,
        approved_at=response.requested_at,
        status="queued" if was_held or copies else None,
        warnings=[format_omitted_copies_warning(len(copies))] if copies else None,
    )


def _hold_delivery(tx: Transaction, job: QueuedDelivery, response: RecheckHeld) -> Pending:
    """Emit a hold, for which the scheduler later publishes HoldReleased, and return the transition."""
    envelope, sequence, reason = job.envelope, job.sequence + 1, response.reason or "held"
    hold = SenderHold(
        envelope=envelope,
        sequence=sequence,
        reason=reason,
        release_at=response.release_at,
        policy_revision=response.policy_revision,
        release_event=HoldReleased(envelope=envelope, sequence=sequence),
    )
    tx.emit(hold)
    return Pending(
        job.retry_state.replace(was_held=True),
        job.destination,
        state="held",
        status="held",
        reason=reason,
        rule=response.rule,
        release_at=response.release_at,
    )
