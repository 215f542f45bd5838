"""Reading a page of a source's past records. The consumer joins no group, so no offset moves."""

import re
import time
from contextlib import aclosing
from datetime import UTC, datetime

lazy from aiokafka import AIOKafkaConsumer, TopicPartition

from tocsin.models.simulation import PreviewedRecord, RecordFormat, SourcePreview, SourcePreviewQuery
from tocsin.models.sources import Source
from tocsin_ingestion.events.accept import format_event_error
from tocsin_ingestion.sources.clusters import NO_CLUSTER_ERROR, get_kafka_settings
from tocsin_ingestion.sources.definition import load_definition
from tocsin_ingestion.sources.parsing import RecordDecoder, parse_record
from tocsin_ingestion.sources.source_record import SourceRecord
from tocsin_ingestion.tables import SourceRow
from tocsin_runtime.errors import TransientError
from tocsin_runtime.flow.batching import iterate_cooperatively
from tocsin_runtime.http.problems import HttpProblemError, build_field_error
from tocsin_runtime.runtime import Runtime
lazy from tocsin_runtime.bus.kafka.clients import translate_kafka_errors
lazy from tocsin_runtime.bus.kafka.inspection import TopicInspector

MAX_PAGE_RECORDS = 5000
_MAX_PAGE_BYTES = 4 * 1024 * 1024
_MAX_PAGE_PARTITIONS = 8
"""The consumer fetches ahead on each assigned partition, and the end of the page discards that data."""
_MAX_PAGE_SECONDS = 10
_REGISTRY_TIMEOUT_SECONDS = 10
_CURSOR_ENTRY = re.compile(r"([0-9]{1,9}):([0-9]{1,19}):([0-9]{1,19})")

_OffsetRanges = dict[int, range]
"""The unread offsets by partition. Their ends are fixed by the first page, so that paging terminates."""


def _parse_cursor(cursor: str) -> _OffsetRanges:
    ranges = {}
    for entry in cursor.split(","):
        if not (match := _CURSOR_ENTRY.fullmatch(entry)):
            raise build_field_error("after", "pass the `next` value of the previous page")
        ranges[int(match[1])] = range(int(match[2]), int(match[3]))
    return ranges


def _format_cursor(ranges: _OffsetRanges) -> str | None:
    entries = (f"{index}:{offsets.start}:{offsets.stop}" for index, offsets in ranges.items() if offsets)
    return ",".join(entries) or None


async def _find_ranges(inspector: TopicInspector, topic: str, query: SourcePreviewQuery) -> _OffsetRanges:
    requested = _parse_cursor(query.after) if query.after else None
    if not (states := {state.partition: state for state in await inspector.inspect_partitions([topic])}):
        raise HttpProblemError(409, f"the topic {topic} does not exist")
    if requested is None:
        since_ms = int(query.since.timestamp() * 1000)
        first_records = await inspector.find_records({(topic, index): since_ms for index in states})
        requested = {
            index: range(record.offset, states[index].end_offset)
            for (_, index), record in first_records.items()
        }
    # Retention may have deleted records since the previous page.
    return {
        index: offsets
        for index, state in sorted(states.items())
        if index in requested
        and (
            offsets := range(
                max(requested[index].start, state.start_offset), min(requested[index].stop, state.end_offset)
            )
        )
    }


def _convert_record(record: SourceRecord, source: Source) -> PreviewedRecord:
    timestamp = datetime.fromtimestamp(min(max(0, record.timestamp) / 1000, time.time()), UTC)
    item = PreviewedRecord(partition=record.partition, offset=record.offset, timestamp=timestamp)
    try:
        event = parse_record(record, source)
        item.event = event.model_dump(mode="json") if event else None
    except ValueError as error:
        item.error = format_event_error(error)
    return item


async def _read_records(
    consumer: AIOKafkaConsumer, row: SourceRow, source: Source, ranges: _OffsetRanges
) -> list[PreviewedRecord]:
    """Return one page of the records in `ranges`, and remove their offsets from `ranges`."""
    partitions = [TopicPartition(row.topic, index) for index in ranges][:_MAX_PAGE_PARTITIONS]
    consumer.assign(partitions)
    for key in partitions:
        consumer.seek(key, ranges[key.partition].start)
    items: list[PreviewedRecord] = []
    size_bytes, deadline = 0, time.monotonic() + _MAX_PAGE_SECONDS
    async with aclosing(RecordDecoder(source, _REGISTRY_TIMEOUT_SECONDS)) as decoder:
        while partitions and time.monotonic() < deadline:
            batches = await consumer.getmany(*partitions, timeout_ms=100, max_records=500)
            for key in partitions:
                end_offset = ranges[key.partition].stop
                async for raw in iterate_cooperatively(batches.get(key, ())):
                    if raw.offset >= end_offset:
                        break
                    record = SourceRecord.from_kafka(row, raw)
                    record.decoded = await decoder.decode(record)
                    items.append(_convert_record(record, source))
                    size_bytes += max(record.decoded.size, len(raw.value or b""))
                    if (
                        len(items) >= MAX_PAGE_RECORDS
                        or size_bytes >= _MAX_PAGE_BYTES
                        or time.monotonic() > deadline
                    ):
                        ranges[key.partition] = range(raw.offset + 1, end_offset)
                        return items
                # The position also passes transaction markers and aborted records.
                ranges[key.partition] = range(await consumer.position(key), end_offset)
            partitions = [key for key in partitions if ranges[key.partition]]
    return items


async def read_preview_page(runtime: Runtime, row: SourceRow, query: SourcePreviewQuery) -> SourcePreview:
    """Raise TransientError if the cluster or the schema registry is unavailable."""
    saved = load_definition(runtime.vault, row)
    if not (settings := get_kafka_settings(runtime, saved)).bootstrap_servers:
        raise HttpProblemError(409, NO_CLUSTER_ERROR)
    source = saved.model_copy(update=dict(query.format)) if query.format else saved
    inspector, items = TopicInspector(settings, "read_committed"), []
    try:
        if ranges := await _find_ranges(inspector, row.topic, query):
            initial_ranges = dict(ranges)
            with translate_kafka_errors():
                items = await _read_records(await inspector.get_client(), row, source, ranges)
            if ranges == initial_ranges:
                raise TransientError(
                    f"Kafka returned no record of {row.topic} in {_MAX_PAGE_SECONDS} seconds"
                )
    finally:
        await inspector.close()
    return SourcePreview(
        key=row.name,
        format=RecordFormat(envelope=saved.envelope, event=saved.event),
        recipients=saved.recipients,
        items=items,
        next=_format_cursor(ranges),
        remaining=sum(map(len, ranges.values())),
    )
