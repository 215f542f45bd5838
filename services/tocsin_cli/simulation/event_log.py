"""Reading the events to replay, from a file or from a source's topic, and sorting them by time."""

import codecs
import sqlite3
from collections.abc import Callable, Iterator
from datetime import datetime
from functools import partial
from typing import IO, Literal, NamedTuple

from pydantic_core import from_json, to_json

from tocsin import Client
from tocsin.models.simulation import RecordFormat, SourcePreview, SourcePreviewQuery
from tocsin_cli.simulation.storage import from_microseconds, to_microseconds
from tocsin_ingestion.events.accept import format_event_error
from tocsin_ingestion.events.cloudevents import DomainEvent, parse_structured_event
from tocsin_runtime.http.bodies import MAX_REQUEST_BYTES
from tocsin_runtime.validation.json_input import parse_json

ScenarioName = Literal["current", "proposed"]
ReportProgress = Callable[[int, int | None], None]
"""Takes the number of completed items, and the total if it is known."""

MAX_LINE_ERRORS = 20


class InvalidEventsError(Exception):
    def __init__(self, messages: list[str]) -> None:
        super().__init__("\n".join(messages))
        self.messages = messages


class LoggedEvent(NamedTuple):
    number: int
    accepted_at: datetime
    location: str
    scenario: ScenarioName | None
    """Set if only one scenario gets the event, because the files change the source's format."""
    event: DomainEvent | None
    error: str | None
    """Why a record has no `event`."""


def _parse_line(line: bytes) -> DomainEvent:
    value = parse_json(line)
    if not isinstance(value, dict):
        raise ValueError(
            "expected one CloudEvent, a JSON object, on each line; `jq -c '.[]'` splits an array"
        )
    return parse_structured_event(value)


class EventLog:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        database.execute(
            "CREATE TABLE events (number INTEGER PRIMARY KEY, time INTEGER, location, scenario, event, error)"
        )
        database.execute("CREATE INDEX events_time ON events (time)")

    def _add(
        self,
        accepted_at: datetime,
        location: str,
        event: bytes | None,
        error: str | None = None,
        scenario: ScenarioName | None = None,
    ) -> None:
        row = to_microseconds(accepted_at), location, scenario, event, error
        self._database.execute("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?)", row)

    def read_file(self, file: IO[bytes], name: str, now: datetime, report_progress: ReportProgress) -> None:
        """Add one CloudEvent for each line of `file`. Raise InvalidEventsError if any line is invalid.

        An event without `time` gets that of the previous event, or `now`.
        """
        errors, accepted_at = [], now
        for number, line in enumerate(iter(partial(file.readline, MAX_REQUEST_BYTES + 1), b""), 1):
            location = f"{name}:{number}"
            if len(line) > MAX_REQUEST_BYTES:
                errors.append(f"{location}: a line is limited to 10 MiB; write one CloudEvent on each line")
                break
            if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                errors.append(f"{location}: the file is UTF-16; save it as UTF-8")
                break
            if line := line.removeprefix(codecs.BOM_UTF8).strip():
                try:
                    accepted_at = _parse_line(line).time or accepted_at
                except ValueError as error:
                    # The JSON parser sees only this line, so its own line number is always 1.
                    errors.append(f"{location}: {format_event_error(error).replace('at line 1 ', 'at ')}")
                    if len(errors) == MAX_LINE_ERRORS:
                        break
                else:
                    self._add(accepted_at, location, line)
            report_progress(number, None)
        if errors:
            raise InvalidEventsError(errors)

    def read_source(
        self,
        client: Client,
        key: str,
        since: datetime,
        formats: dict[str, RecordFormat],
        report_progress: ReportProgress,
    ) -> SourcePreview:
        """Add the records of the source or topic `key`, and return its last page.

        If the source's key has a different format in `formats`, read the same offsets again in that format.
        """
        last_offsets: dict[int, int] = {}
        record_count = 0
        for page in self._fetch_pages(client, key, SourcePreviewQuery(since=since)):
            is_reformatted = formats.get(page.key, page.format) != page.format
            self._add_records(page, "current" if is_reformatted else None)
            last_offsets |= {record.partition: record.offset for record in page.items}
            record_count += len(page.items)
            report_progress(record_count, record_count + page.remaining)
        if is_reformatted:
            query = SourcePreviewQuery(since=since, format=formats[page.key])
            for page in self._fetch_pages(client, key, query):
                page.items = [
                    item for item in page.items if item.offset <= last_offsets.get(item.partition, -1)
                ]
                self._add_records(page, "proposed")
        return page

    @staticmethod
    def _fetch_pages(client: Client, key: str, query: SourcePreviewQuery) -> Iterator[SourcePreview]:
        """Yield each page. Timestamps never decrease within a partition, so sorting keeps its order."""
        timestamps: dict[int, datetime] = {}
        while True:
            page = client.simulation.preview_source(key, query)
            for record in page.items:
                previous = timestamps.get(record.partition, record.timestamp)
                record.timestamp = timestamps[record.partition] = max(previous, record.timestamp)
            yield page
            if not page.next:
                return
            query.after = page.next

    def _add_records(self, page: SourcePreview, scenario: ScenarioName | None) -> None:
        for record in page.items:
            if record.event or record.error:
                location = f"partition {record.partition}, offset {record.offset}"
                event = to_json(record.event) if record.event else None
                self._add(record.timestamp, location, event, record.error, scenario)

    def count_events(self, scenario: ScenarioName | None = None) -> int:
        """Count the events that `scenario` gets, or all of them."""
        sql = "SELECT count(*) FROM events WHERE scenario IS NULL OR scenario = coalesce(?, scenario)"
        return int(self._database.execute(sql, [scenario]).fetchone()[0])

    def get_time_range(self) -> tuple[datetime, datetime] | None:
        first, last = self._database.execute("SELECT min(time), max(time) FROM events").fetchone()
        return None if first is None else (from_microseconds(first), from_microseconds(last))

    def get_event(self, number: int) -> LoggedEvent:
        return _decode_row(
            *self._database.execute("SELECT * FROM events WHERE number = ?", [number]).fetchone()
        )

    def iter_pages(self, max_count: int, max_bytes: int) -> Iterator[list[LoggedEvent]]:
        """Yield the events in time order, in lists of up to `max_count` events and about `max_bytes`."""
        page, size_bytes = [], 0
        for row in self._database.execute("SELECT * FROM events ORDER BY time, number"):
            page.append(_decode_row(*row))
            size_bytes += len(row[4] or b"")
            if len(page) == max_count or size_bytes >= max_bytes:
                yield page
                page, size_bytes = [], 0
        if page:
            yield page


def _decode_row(
    number: int, time: int, location: str, scenario: ScenarioName | None, raw: bytes | None, error: str | None
) -> LoggedEvent:
    event = parse_structured_event(from_json(raw)) if raw else None
    return LoggedEvent(number, from_microseconds(time), location, scenario, event, error)
