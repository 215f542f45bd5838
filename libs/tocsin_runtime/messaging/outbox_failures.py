"""Handling of corrupt outbox rows, and of records that the bus rejects."""

import re
import time
from functools import partial

from tocsin_events.control import RecordDeadLettered
from tocsin_runtime.background.task import retry_transient_errors
from tocsin_runtime.bus import BusRecord
from tocsin_runtime.errors import format_unexpected_error, get_log_fields, is_invalid_input
from tocsin_runtime.failures.bisection import bisect_batch
from tocsin_runtime.failures.dead_letter import OUTBOX_TOPIC, dead_letter_event, dead_letter_unreadable
from tocsin_runtime.telemetry.metrics import DEAD_LETTERS, UNEXPECTED_ERRORS
lazy from tocsin_runtime.runtime import Runtime

_RECORD = re.compile(rb"^(tocsin\.[\w.-]+)\n(.*)\n(\{.*\})(?:\n|\Z)", re.MULTILINE)
_TENANT = re.compile(rb'"tenant":"([^"]{1,128})"')


async def recover_records(runtime: Runtime, packed: bytes, error: Exception) -> list[BusRecord]:
    """Return the intact records of a corrupt row, and dead-letter the remaining bytes."""
    runtime.log.error("outbox.unreadable", **get_log_fields(error))
    remainder = _RECORD.sub(b"", packed)
    tenant = _TENANT.search(remainder) or _TENANT.search(packed)
    async with runtime.transaction() as tx:
        record = BusRecord(OUTBOX_TOPIC, tenant[1] if tenant else b"", remainder)
        await dead_letter_unreadable(
            tx, record, f"an outbox row is corrupt: {format_unexpected_error(error)}"
        )
    runtime.metrics.increment(UNEXPECTED_ERRORS)
    runtime.metrics.increment(DEAD_LETTERS, OUTBOX_TOPIC)
    return [BusRecord(topic.decode(), key, value) for topic, key, value in _RECORD.findall(packed)]


async def publish_isolated(runtime: Runtime, records: list[BusRecord]) -> None:
    """Publish `records`, and dead-letter each record that also fails when published individually.

    Raise if the circuit breaker opens.
    """
    breaker = runtime.breakers[OUTBOX_TOPIC,]

    async def publish_subset(subset: list[BusRecord]) -> None:
        await retry_transient_errors(runtime, partial(runtime.bus.publish, subset))
        breaker.record_success(len(subset), map(_get_tenant, subset), time.monotonic())

    async def handle_failure(record: BusRecord, error: Exception) -> None:
        runtime.metrics.increment(UNEXPECTED_ERRORS)
        failure = _get_tenant(record), str(hash(record.value)), type(error).__name__, time.monotonic()
        if not (is_invalid_input(error) or breaker.record_failure(*failure)):
            raise error
        await retry_transient_errors(runtime, partial(_dead_letter_record, runtime, record, error))

    if records:
        await bisect_batch(records, publish_subset, handle_failure)


def _get_tenant(record: BusRecord) -> str:
    return record.key.partition(b"/")[0].decode(errors="replace")


async def _dead_letter_record(runtime: Runtime, record: BusRecord, error: Exception) -> None:
    cause = f"the record could not be published: {format_unexpected_error(error)}"
    async with runtime.transaction() as tx:
        try:
            event = record.decode()
        except ValueError, LookupError:
            await dead_letter_unreadable(tx, record, cause)
        else:
            if isinstance(event, RecordDeadLettered):
                # Do not dead-letter a RecordDeadLettered event: the ledger would never list the record that
                # it describes.
                raise error from None
            await dead_letter_event(tx, event, cause)
    runtime.log.error("record.parked", topic=record.topic, **get_log_fields(error))
    runtime.metrics.increment(DEAD_LETTERS, OUTBOX_TOPIC)
