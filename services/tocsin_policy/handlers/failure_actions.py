"""The handler for an operator's retry or discard of a dead-lettered record."""

from tocsin_events.base import Event
from tocsin_events.control import FailureActionRequest
from tocsin_events.digests import DigestPage
from tocsin_events.runs import PolicyRequest
from tocsin_policy.handlers.resends import expand_runs_and_resends
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.failures import dead_letter
from tocsin_runtime.messaging.deduplication import get_processed_key

# Exclude rows that have an envelope. Such a row is a single message that already has the final status
# `failed`, so it needs no cancellation.
_LOCK_DEAD_LETTER = """
SELECT topic, record FROM dead_letters WHERE id = $1 AND tenant = $2 AND envelope IS NULL FOR UPDATE
"""
_DELETE_PROCESSED_KEY = "DELETE FROM processed_events WHERE deduplication_key = $1"


async def handle_failure_actions(tx: Transaction, requests: list[FailureActionRequest]) -> None:
    """Cancel the messages of each discarded record, then apply the runtime's handler to `requests`."""
    for request in requests:
        if request.action == "discard" and request.service == tx.runtime.service.name:
            for topic, record in await tx.fetch(_LOCK_DEAD_LETTER, request.id, request.tenant):
                try:
                    event = Event.get_class_for_topic(topic).from_json(record)
                except ValueError:  # The messages of an undecodable record cannot be identified.
                    continue
                await _cancel_messages(tx, event)
    await dead_letter.handle_failure_actions(tx, requests)


async def _cancel_messages(tx: Transaction, event: Event) -> None:
    """Report the messages of `event` as cancelled, so that they and their runs do not stay pending.

    A digest page is emitted again without its items, so that the other pages are still sent.
    """
    requests = [event] if isinstance(event, PolicyRequest) else []
    if isinstance(event, DigestPage):
        requests = event.policy_requests
        if requests and (event.has_more or event.accumulated):
            await tx.execute(_DELETE_PROCESSED_KEY, get_processed_key(event))
            tx.emit(event.replace(policy_requests=[]))
    for context, request, _ in await expand_runs_and_resends(tx, requests):
        rule = "failure queue: its request was discarded"
        tx.report_outcome(context.envelope, request.sequence + 1, "cancelled", reason="discarded", rule=rule)
