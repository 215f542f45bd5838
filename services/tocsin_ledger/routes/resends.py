"""The route that sends a message's stored content again."""

from datetime import datetime, timedelta

from tocsin.models.content import Content
from tocsin.models.messages import Message, NoContentReason, ResendOptions
from tocsin_events import ids
from tocsin_events.envelope import Envelope
from tocsin_events.outcomes import Outcome
from tocsin_events.runs import PolicyRequest, Resend, WorkflowRun
from tocsin_ledger.handlers import handle_outcomes
from tocsin_ledger.query.messages import build_message, get_no_content_reason
from tocsin_ledger.routes.messages import find_message
from tocsin_ledger.tables import LedgerEntry, ResendRow
from tocsin_ledger.write.fold import get_latest_value, parse_history
from tocsin_ledger.write.recorder import decrypt_address_digest, lock_recipients
from tocsin_runtime.audit.recording import record_change
from tocsin_runtime.bus import RecordTooLargeError
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.http.auth import Caller, SupportCaller
from tocsin_runtime.http.problems import HttpProblemError
from tocsin_runtime.http.routing import create_service_router
from tocsin_runtime.security.encryption import Vault

router = create_service_router("ledger", "history")

_REPEAT_WINDOW = timedelta(minutes=1)
"""Within this time of a resend, a request without an idempotency key is a repeat of it."""
_SELECT_EARLIER_RESEND = """
SELECT max(id) FROM resends WHERE (tenant, recipient, original_id) = ($1, $2, $3)
    AND coalesce(idempotency_key = $4, $4 IS NULL AND at BETWEEN $5 AND $6)
"""
_CONFLICT_CAUSES: dict[NoContentReason, str] = {
    "not_kept": "its workflow did not set `keep_content`, so its content was not stored",
    "pending": "it is still pending; `keep_content` stores the content when the message ends",
    "not_sent": "it ended before any attempt, so `keep_content` stored no content; trigger it again",
    "not_recorded": "its content was too large for `keep_content`, or its last report was lost",
}


def _build_conflict_error(id: str, cause: str) -> HttpProblemError:
    return HttpProblemError(409, f"message {id} cannot be resent: {cause}")


def build_resend_envelope(original: Envelope, trigger_id: str, now: datetime) -> Envelope:
    """Return `original` as the only message of `trigger_id`. Its expiry period restarts at `now`."""
    return original.replace(
        id=ids.build_message_id(ids.build_run_id(trigger_id, original.recipient), 0),
        resend_of=original.id,
        lane="normal" if original.lane == "bulk" else original.lane,
        accepted_at=now,
        expires_at=original.expires_at and now + (original.expires_at - original.accepted_at),
        source_envelopes=original.source_envelopes
        and [build_resend_envelope(source, trigger_id, now) for source in original.source_envelopes],
        track_links=None,  # The stored content already has tracked links.
        needs_scheduler=None,
        triggers=None,
        item_subjects=None,
        due_since=None,
        idempotency_key=None,
        traceparent=None,
    )


def _build_resend(vault: Vault, entry: LedgerEntry, now: datetime) -> Resend:
    history = parse_history(entry.history)
    if reason := get_no_content_reason(entry, history):
        raise _build_conflict_error(entry.id, _CONFLICT_CAUSES[reason])
    if not (original := get_latest_value(history, "envelope")):
        raise _build_conflict_error(
            entry.id, "Tocsin 0.1.0 did not record whether it needs marketing consent"
        )
    encrypted_digest = get_latest_value(history, "to_digest")
    return Resend(
        envelope=build_resend_envelope(Envelope.from_stored(original), ids.generate_id(), now),
        content=Content.from_stored(get_latest_value(history, "content")),
        address_digest=encrypted_digest and decrypt_address_digest(vault, encrypted_digest),
    )


async def _start_resend(tx: Transaction, caller: Caller, entry: LedgerEntry, key: str | None) -> str:
    """Record a new message with the content of `entry`, pass it to policy, and return its id."""
    resend = _build_resend(tx.runtime.vault, entry, tx.now)
    envelope = resend.envelope
    run = WorkflowRun(
        **envelope.to_dict("tenant", "recipient", "workflow", "version", "lane", "accepted_at"),
        id=ids.get_run_id(envelope.id),
        data={},
        resend=resend,
    )
    try:
        tx.emit(PolicyRequest(run=run))
    except RecordTooLargeError as error:
        raise _build_conflict_error(entry.id, str(error)) from None
    await handle_outcomes(tx, [Outcome(envelope=envelope, sequence=0, at=tx.now, status="queued")])
    fields = envelope.to_dict("tenant", "id", "recipient", "workspace")
    await tx.upsert(
        ResendRow(**fields, original_id=entry.id, idempotency_key=key, actor=caller.actor, at=tx.now)
    )
    record_change(tx, caller, f"recipients/{entry.recipient}/messages/{entry.id}", action="resend")
    return envelope.id


@router.post("/messages/{id}/resend", status_code=202)
async def resend_message(caller: SupportCaller, id: str, body: ResendOptions | None = None) -> Message:
    """Send a message's content again as a new message, which policy evaluates, and return that message.

    The workflow must have had `keep_content`. A repeated request returns the same new message.
    """
    key, recipient = body.idempotency_key if body else None, (await find_message(caller, id)).recipient
    async with caller.runtime.transaction(wait_for_publish=True) as tx:
        await lock_recipients(tx, [(caller.tenant, recipient)])
        entry = await find_message(caller, id, tx)  # It may have been erased before the lock was taken.
        new_id = await tx.fetchval(
            _SELECT_EARLIER_RESEND,
            *entry.recipient_key,
            key,
            tx.now - _REPEAT_WINDOW,
            tx.now + _REPEAT_WINDOW,
        ) or await _start_resend(tx, caller, entry, key)
        return build_message(await find_message(caller, new_id, tx))
