"""Persists transitions: updates or deletes the delivery's row, and reports the message's status."""

import random
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from tocsin_events import ids
from tocsin_events.control import AddressReport, CreditReturned
from tocsin_runtime.bus import RecordTooLargeError
from tocsin_runtime.database.leases import RELEASE_LEASE_SQL, LeaseManager
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.failures import dead_letter
from tocsin_runtime.runtime import Runtime
from tocsin_runtime.validation.address_masks import build_address_details
from tocsin_sender.accounts.cache import ProviderCache, SandboxProvider
from tocsin_sender.deliveries import receipts, sandbox
from tocsin_sender.deliveries.models import ClaimedAttempt, QueuedDelivery
from tocsin_sender.deliveries.transitions import (
    Pending,
    Terminal,
    Transition,
    decide_after_call,
    decide_after_receipt,
    requeue_delivery,
)
from tocsin_sender.devices.ownership import spare_ambiguous_tokens
from tocsin_sender.devices.routes import switch_route
from tocsin_sender.providers import Accepted, DeadAddress, Unknown
from tocsin_sender.receipts.polling import schedule_receipt_polls
from tocsin_sender.tables import MARK_READY_SQL

_UPDATE_DELIVERY = f"""
UPDATE deliveries
SET (sequence, retry_state, destination, state, approved_at, due_at) = ($2, $3, $4, $5, $6, $7),
    requested_at = CASE WHEN $6::float8 > 0 THEN requested_at END, {RELEASE_LEASE_SQL}, {MARK_READY_SQL}
WHERE id = $1
"""


def create_delivery_leases(_: Runtime) -> LeaseManager:
    return LeaseManager("deliveries")


async def apply_transitions(
    tx: Transaction, transitions: Sequence[tuple[QueuedDelivery, Transition]]
) -> set[QueuedDelivery]:
    """Persist each transition whose lease token is still valid, and return the deliveries updated.

    A delivery without a lease has token 0, and the caller must have locked its row.
    """
    transitions = [
        (job, await switch_route(tx, job, transition) if job.retry_state.other_routes else transition)
        for job, transition in transitions
    ]
    leases = tx.runtime.get_component(create_delivery_leases)
    valid_leases = await leases.delete_held_rows(
        tx, [job.lease for job, transition in transitions if isinstance(transition, Terminal)]
    )
    valid_leases |= await leases.lock_held_rows(
        tx, [job.lease for job, transition in transitions if isinstance(transition, Pending)]
    )
    applied, updates, pending_receipts = set(), [], []
    for job, transition in transitions:
        if job.lease not in valid_leases:
            continue
        applied.add(job)
        if isinstance(transition, Pending):
            updates.append(
                _build_update_arguments(job, _report_pending_status(tx, job, transition), transition)
            )
            continue
        report_terminal_status(tx, job, transition)
        if pinned_provider := transition.pinned_provider or job.pinned_provider:
            pending_receipts.append((job.envelope, pinned_provider))
    if updates:
        await tx.connection.executemany(_UPDATE_DELIVERY, updates)
    await receipts.store_pending_receipts(tx, pending_receipts)
    return applied


def _report_pending_status(tx: Transaction, job: QueuedDelivery, pending: Pending) -> int:
    """Report `pending.status`, if it is set, and return the row's new sequence number."""
    if not pending.status:
        return job.sequence
    tx.report_outcome(
        job.envelope,
        job.sequence + 1,
        pending.status,
        reason=pending.reason,
        rule=pending.rule,
        release_at=pending.release_at,
        attempts=pending.attempts,
        provider=pending.provider,
        warnings=pending.warnings,
        **_describe_rechecked_address(job, pending.retry_state.to),
    )
    return job.sequence + 1


def _describe_rechecked_address(job: QueuedDelivery, rechecked_to: list[str] | None) -> dict[str, Any]:
    """Return an Outcome's address fields, if a recheck may have changed the address that policy reported."""
    if rechecked_to or job.delivery.digest or job.delivery.batch_render_request:
        return build_address_details(job.envelope, rechecked_to or job.to)
    return {}


def _build_update_arguments(job: QueuedDelivery, sequence: int, pending: Pending) -> tuple[Any, ...]:
    return (
        job.envelope.id,
        sequence,
        pending.retry_state.to_stored(),
        pending.destination,
        pending.state,
        pending.approved_at,
        pending.due_at,
    )


def report_terminal_status(tx: Transaction, job: QueuedDelivery, terminal: Terminal) -> None:
    """Report the final status of `job`. It is `sent` if an earlier attempt was accepted for any device."""
    retry_state = job.retry_state
    if retry_state.accepted_by and terminal.status != "sent":
        terminal = Terminal(
            "sent",
            attempts=terminal.attempts,
            provider=retry_state.accepted_by,
            provider_message_id=retry_state.provider_message_id,
        )
    if job.envelope.keep_content:
        with suppress(RecordTooLargeError):
            _emit_terminal_outcome(tx, job, terminal, content=job.delivery.content)
            return
    _emit_terminal_outcome(tx, job, terminal)


def _emit_terminal_outcome(tx: Transaction, job: QueuedDelivery, terminal: Terminal, **details: Any) -> None:
    details.update(attempts=terminal.attempts, provider=terminal.provider)
    details.update(_describe_rechecked_address(job, job.retry_state.to))
    if terminal.status == "failed":
        pinned_provider = terminal.pinned_provider or job.pinned_provider
        retry = job.delivery.replace(
            retries_exhausted=True,
            provider=pinned_provider,
            provider_type=terminal.pinned_type or job.pinned_type,
            address_pinned=bool(pinned_provider) or job.delivery.address_pinned,
            to=job.to,
        )
        dead_letter.fail_message(tx, job.envelope, job.sequence + 1, retry, terminal.reason or "", **details)
        return
    details.update(
        reason=terminal.reason,
        rule=terminal.rule,
        provider_message_id=terminal.provider_message_id,
        warnings=terminal.warnings,
    )
    tx.report_outcome(job.envelope, job.sequence + 1, terminal.status, **details)


async def record_attempts(
    tx: Transaction, provider_cache: ProviderCache, attempts: list[ClaimedAttempt]
) -> bool:
    """Decide and persist a transition for each finished attempt. Return whether any of them is Pending."""
    unknown_ids = [
        attempt.job.envelope.id
        for attempt in attempts
        if any(isinstance(result, Unknown) for result in attempt.results)
    ]
    confirmed_ids = await receipts.find_confirmed_ids(tx, unknown_ids)
    transitions: list[tuple[QueuedDelivery, Transition]] = []
    for attempt in attempts:
        job = attempt.job
        if job.delivery.credit:
            tx.emit(CreditReturned(tenant=job.envelope.tenant, credit=job.delivery.credit))
        if job.envelope.id in confirmed_ids:
            transitions.append((job, decide_after_receipt(job, attempt.started_at or tx.now)))
        elif attempt.started_at:
            chain = job.get_failover_chain(provider_cache[job.envelope.tenant])
            if job.envelope.channel == "push":
                attempt.results = spare_ambiguous_tokens(attempt, chain)
            transitions.append((job, decide_after_call(attempt, chain, tx.now, random.random())))
        else:
            transitions.append((job, requeue_delivery(job)))
    applied = await apply_transitions(tx, transitions)

    calls = [attempt for attempt in attempts if attempt.started_at and attempt.job in applied]
    await receipts.store_pending_receipts(
        tx, [(call.job.envelope, call.account.key) for call in calls if _is_receipt_expected(call)]
    )
    await schedule_receipt_polls(tx, calls)
    await sandbox.store_sandbox_items(
        tx, [call.job for call in calls if isinstance(call.account.provider, SandboxProvider)]
    )
    for call in calls:
        for index, result in enumerate(call.results):
            if isinstance(result, DeadAddress):
                _report_address(tx, call, call.job.addresses[index], result)
    return any(isinstance(transition, Pending) for _, transition in transitions)


def _is_receipt_expected(attempt: ClaimedAttempt) -> bool:
    """Return whether the provider sends receipts and may have accepted the message."""
    return attempt.account.guarded.attributes.supports_callbacks and any(
        isinstance(result, Accepted | Unknown) for result in attempt.results
    )


def _report_address(tx: Transaction, attempt: ClaimedAttempt, address: str, result: DeadAddress) -> None:
    envelope, account = attempt.job.envelope, attempt.account
    sender = account.guarded.attributes.sender_id if result.report_type == "opt_out" else None
    # Policy orders reports by real time, so remove the test clock's offset.
    called_at = (attempt.started_at or tx.now) - tx.runtime.clock.offset
    report = AddressReport(
        id=ids.derive_id(envelope.id, f"{envelope.id}/{attempt.job.sequence}/{address}"),
        tenant=envelope.tenant,
        recipient=envelope.recipient,
        channel=envelope.channel,
        address=address,
        report_type=result.report_type,
        sender=sender,
        provider=account.key,
        workspace=receipts.get_report_workspace(account, sender),
        at=int((result.invalid_since or called_at.timestamp()) * 1e6),
    )
    tx.emit(report)
