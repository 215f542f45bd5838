"""Drops the events that were already handled, or whose recipient was erased after they were accepted."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from datetime import timedelta

from tocsin_events.base import Event
from tocsin_runtime.background.cleaner import delete_batch
from tocsin_runtime.database.queries import format_bytea_literal
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.privacy.erasure import filter_erased, hash_subjects
from tocsin_runtime.settings import Settings
lazy from tocsin_runtime.runtime import Runtime

# A concurrent insert of the same key blocks until the first transaction commits. Callers sort the keys to
# prevent a deadlock.
_MARK_PROCESSED = """
INSERT INTO processed_events (deduplication_key, at) SELECT unnest($1::text[]), now()
ON CONFLICT DO NOTHING RETURNING deduplication_key
"""
# The fast path, for a batch with no duplicates and no erased recipients. In any other case it inserts fewer
# rows than there are keys. Its arguments are literals, so it shares the round trip of BEGIN.
PREPARE_MARK_PROCESSED = """
PREPARE mark_all (bytea, bytea) AS INSERT INTO processed_events (deduplication_key, at)
SELECT unnest(string_to_array(convert_from($1, 'utf8'), chr(10))), now() WHERE NOT EXISTS (
    SELECT FROM erasures WHERE subject_hash = ANY(ARRAY(
        SELECT substr($2, start, 16) FROM generate_series(1, length($2), 16) AS start)))
ON CONFLICT DO NOTHING
"""


def get_processed_key(event: Event) -> str | None:
    """Return the key of `event` in `processed_events`, or None if the event is not deduplicated."""
    key = event.get_deduplication_key()
    return key and f"{key}/{event.event_type}"


async def filter_duplicates[E: Event](
    tx: Transaction, events: list[E], get_key: Callable[[E], str | None] = get_processed_key
) -> list[E]:
    """Mark `events` as processed, and return those that are new and whose recipient is not erased."""
    events = await filter_erased(tx, events)
    events_by_key = {key: event for event in events if (key := get_key(event))}
    if not events_by_key:
        return events
    new_keys = {row[0] for row in await tx.fetch(_MARK_PROCESSED, sorted(events_by_key))}
    return [event for key, event in events_by_key.items() if key in new_keys]


@asynccontextmanager
async def begin_batch_transaction[E: Event](
    runtime: Runtime, events: list[E], *, exclusive: bool = False
) -> AsyncIterator[tuple[Transaction, list[E]]]:
    """Yield a transaction and the `events` that are neither duplicates nor erased."""
    keys = sorted([key for event in events if (key := get_processed_key(event)) and "\n" not in key])
    if len(keys) == len(events):
        subject_hashes = hash_subjects(runtime.vault, {event.get_subject() for event in events}).values()
        lines = "\n".join(keys).encode()
        arguments = f"{format_bytea_literal(lines)}, {format_bytea_literal(b''.join(subject_hashes))}"
        statement = f"EXECUTE mark_all({arguments})"
        async with runtime.transaction(exclusive=exclusive, first_statement=statement) as tx:
            if tx.first_statement_row_count == len(keys):
                yield tx, events
                return
            # The row count does not identify the duplicates, so roll back and insert with RETURNING.
            await tx.execute("ROLLBACK AND CHAIN")
    async with runtime.transaction(exclusive=exclusive) as tx:
        yield tx, await filter_duplicates(tx, events)


def get_redelivery_horizon(settings: Settings) -> timedelta:
    """Return the maximum time between the publication of a record and its handling.

    Kafka retains a record for the retention period plus up to a day, and a consumer can defer the record for
    another day.
    """
    return settings.kafka.retention + timedelta(days=2)


async def delete_expired_processed_events(tx: Transaction) -> int:
    horizon = get_redelivery_horizon(tx.runtime.settings)
    return await delete_batch(tx, "processed_events", "at < now() - $1::interval", horizon)
