"""Dead-lettering of events: they are stored until an operator retries or discards them."""

from hashlib import blake2b
from typing import Any

from tocsin_events import ids
from tocsin_events.base import CONTROL_LANE, Event
from tocsin_events.control import FailureActionRequest, RecordDeadLettered
from tocsin_events.envelope import Envelope, MessageEvent
from tocsin_events.messages import Hold
from tocsin_events.runs import PolicyRequest
from tocsin_runtime.bus import BusRecord
from tocsin_runtime.database.queries import transpose_rows
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.errors import sanitize_text
from tocsin_runtime.failures.dead_letter_rows import TOPIC_PREFIX, apply_row_action, log_hook_error
from tocsin_runtime.messaging.deduplication import get_processed_key
from tocsin_runtime.privacy.erasure import is_dead_letter_erased

OUTBOX_TOPIC = "outbox"
"""The `dead_letters.topic` value for the unreadable part of an outbox row."""

_UPSERT = """
INSERT INTO dead_letters (id, tenant, recipient, topic, record, envelope, error, at)
VALUES ($1, $2, $3, $4, $5, $6, $7, $8)
ON CONFLICT (id) DO UPDATE SET (topic, record, envelope, error, at) = ($4, $5, $6, $7, $8)
"""
_DELETE_REQUESTED = """
DELETE FROM dead_letters WHERE id = ANY(ARRAY(
    SELECT (SELECT id FROM dead_letters WHERE id = requested.id AND tenant = requested.tenant)
    FROM unnest($1::text[], $2::text[]) AS requested (id, tenant)))
RETURNING *
"""


def fail_message(
    tx: Transaction,
    envelope: Envelope,
    sequence: int,
    retry_event: MessageEvent | PolicyRequest,
    reason: str,
    **details: Any,
) -> None:
    """Report the message as `failed` at `sequence`, and store `retry_event` for an operator's retry."""
    reason = sanitize_text(reason)
    # Clear the approval, so that even an immediate retry is rechecked by policy.
    no_approval = {"approved_at": 0.0} if hasattr(retry_event, "approved_at") else {}
    record = retry_event.replace(sequence=sequence + 1, **no_approval).to_json()
    identity = envelope.id, envelope.tenant, envelope.recipient, retry_event.get_topic_and_lane()[0]
    tx.defer_statement(_UPSERT, *identity, record, envelope.to_stored(), reason, tx.now)
    tx.report_outcome(
        envelope, sequence, "failed", reason=reason, owner_service=tx.runtime.service.name, **details
    )


async def dead_letter_event(tx: Transaction, event: Event, error: str) -> None:
    # A message event with a deduplication key transfers the message to this service, so this service reports
    # the message as failed. A Hold is stored as a record instead, because a retry increments `sequence` and
    # the event nested in the Hold would keep the old value.
    if isinstance(event, MessageEvent) and event.get_deduplication_key() and not isinstance(event, Hold):
        fail_message(tx, event.envelope, event.sequence + 1, event, error)
        return
    await _store_record(
        tx,
        event.get_subject(),
        event.get_topic_and_lane()[0],
        event.to_json(),
        event.get_origin(),
        error,
        event.get_source_id(),
    )


async def dead_letter_unreadable(tx: Transaction, record: BusRecord, error: str) -> None:
    tenant, _, recipient = sanitize_text(record.key.decode(errors="replace"), 400).partition("/")
    tenant = tenant if tenant.isprintable() else ""
    subject = tenant, recipient if recipient.isprintable() and recipient else None
    await _store_record(tx, subject, record.topic, record.value, (record.topic, None, None), error, None)


async def _store_record(
    tx: Transaction,
    subject: tuple[str, str | None],
    topic: str,
    record: bytes,
    origin: tuple[str, int | None, int | None],
    error: str,
    source_id: str | None,
) -> None:
    # The id is derived from the record, so that a redelivery does not create a second row.
    service = tx.runtime.service.name
    id = ids.derive_id(source_id or ids.build_min_id(0), service + blake2b(record).hexdigest())
    if await is_dead_letter_erased(tx, subject[0], id):
        return
    await tx.execute(_UPSERT, id, *subject, topic, record, None, sanitize_text(error), tx.now)
    if topic != RecordDeadLettered.build_topic_name("", CONTROL_LANE):
        tx.emit(
            RecordDeadLettered(
                id=id,
                service=service,
                tenant=subject[0],
                recipient=subject[1],
                topic=origin[0],
                partition=origin[1],
                offset=origin[2],
                error=sanitize_text(error),
                at=tx.now,
            )
        )


async def handle_failure_actions(tx: Transaction, requests: list[FailureActionRequest]) -> None:
    """Retry or discard this service's dead letters. Of several requests for one id, the first applies."""
    requests_by_key = {
        (request.id, request.tenant): request
        for request in reversed(requests)
        if request.service == tx.runtime.service.name
    }
    for row in (
        await tx.fetch(_DELETE_REQUESTED, *transpose_rows([*requests_by_key])) if requests_by_key else ()
    ):
        request = requests_by_key[row["id"], row["tenant"]]
        if row["topic"].startswith(TOPIC_PREFIX):
            await apply_row_action(tx, row, request.action)
        elif row["topic"] == OUTBOX_TOPIC:
            if request.action == "retry":  # The record has no valid topic, so dead-letter it again.
                await dead_letter_unreadable(
                    tx,
                    BusRecord(OUTBOX_TOPIC, request.get_partition_key().encode(), row["record"]),
                    row["error"],
                )
        elif request.action == "retry":
            _retry_record(
                tx,
                BusRecord(row["topic"], request.get_partition_key().encode(), row["record"]),
                row["envelope"],
            )
        elif not row["envelope"]:
            await _discard_record(tx, BusRecord(row["topic"], b"", row["record"]))


async def _discard_record(tx: Transaction, record: BusRecord) -> None:
    """Call the handler's `on_discard`. A permanent error is only logged, so that the discard succeeds."""
    handler = tx.runtime.handlers.get(record.topic.split(".")[1])
    if handler and handler.on_discard:
        try:
            async with tx.savepoint():
                await handler.on_discard(tx, record.decode())
        except Exception as error:
            log_hook_error(tx, record.topic, error)


def _retry_record(tx: Transaction, record: BusRecord, envelope: Any) -> None:
    try:
        event = record.decode()
    except ValueError, LookupError:
        tx.records[CONTROL_LANE].append(
            BusRecord(record.topic, record.key, record.value.replace(b"\n", b" "))
        )
        return
    # Reset `due_since`, so that a pause that was discarded before the retry does not cancel the message.
    if isinstance(event, PolicyRequest):
        event.due_since = ids.get_current_timestamp()
    elif isinstance(event, MessageEvent):
        event.envelope.due_since = ids.get_current_timestamp()
    if envelope and isinstance(event, MessageEvent | PolicyRequest):
        tx.report_outcome(Envelope.from_stored(envelope), event.sequence, "queued", reason="retried")
    tx.defer_statement("DELETE FROM processed_events WHERE deduplication_key = $1", get_processed_key(event))
    tx.emit(event)
