"""Batched import of CSV rows. A rejected row does not block the other rows."""

import re
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from tocsin import Client
from tocsin.errors import Invalid
from tocsin_cli.csv_io.reader import CsvFileError, RecipientCsvRow, RejectedRow

BATCH_ROWS = 1000
# A character takes up to 6 bytes in JSON, and the request body limit is 10 MiB.
BATCH_CHARACTERS = 1_000_000
# With two batches in flight, the server validates one while the database writes the other.
MAX_IN_FLIGHT_BATCHES = 2

_ROW_FIELD = re.compile(r"recipients\.([0-9]+)\.?(.*)", re.DOTALL)


@dataclass
class ImportBatch:
    rows: list[RecipientCsvRow] = field(default_factory=list)
    rejected_rows: list[RejectedRow] = field(default_factory=list)
    ids: set[str] = field(default_factory=set)
    character_count: int = 0
    last_line: int = 0


def import_rows(
    client: Client, rows: Iterable[RecipientCsvRow | RejectedRow], audience: str | None
) -> Iterator[ImportBatch]:
    """Import `rows` and yield each batch, in file order, after its valid rows are stored."""
    in_flight: deque[tuple[ImportBatch, Future[None]]] = deque()

    def wait_for_oldest_batch() -> ImportBatch:
        batch, future = in_flight.popleft()
        future.result()
        return batch

    with ThreadPoolExecutor(MAX_IN_FLIGHT_BATCHES) as pool:
        try:
            for batch in _iter_batches(rows):
                # Also wait for in-flight batches that share a recipient id with `batch`, so that a
                # recipient's last row in the file takes effect.
                while len(in_flight) >= MAX_IN_FLIGHT_BATCHES or any(
                    not batch.ids.isdisjoint(pending_batch.ids) for pending_batch, _ in in_flight
                ):
                    yield wait_for_oldest_batch()
                in_flight.append((batch, pool.submit(_import_batch, client, batch, audience)))
        except CsvFileError:
            while in_flight:
                yield wait_for_oldest_batch()
            raise
        while in_flight:
            yield wait_for_oldest_batch()


def _iter_batches(rows: Iterable[RecipientCsvRow | RejectedRow]) -> Iterator[ImportBatch]:
    batch = ImportBatch()
    for row in rows:
        batch.last_line = row.line
        if isinstance(row, RejectedRow):
            batch.rejected_rows.append(row)
        else:
            batch.rows.append(row)
            batch.ids.add(row.recipient["id"])
            batch.character_count += row.size
        if (
            len(batch.rows) + len(batch.rejected_rows) >= BATCH_ROWS
            or batch.character_count >= BATCH_CHARACTERS
        ):
            yield batch
            batch = ImportBatch()
    if batch.last_line:
        yield batch


def _import_batch(client: Client, batch: ImportBatch, audience: str | None) -> None:
    batch.rows = _upsert_rows(client, batch.rows, batch.rejected_rows)
    batch.rejected_rows.sort(key=lambda row: row.line)
    if audience and batch.rows:
        client.audiences.add(audience, [row.recipient["id"] for row in batch.rows])


def _upsert_rows(
    client: Client, rows: list[RecipientCsvRow], rejected_rows: list[RejectedRow]
) -> list[RecipientCsvRow]:
    """Upsert `rows`, append invalid ones to `rejected_rows`, and return the stored rows.

    The upsert is atomic, so it is retried without the rows that the server rejected.
    """
    while rows:
        try:
            client.recipients.upsert([row.recipient for row in rows])
            break
        except Invalid as error:
            errors_by_row = _group_errors_by_row(error.errors)
            if errors_by_row:
                rejected_rows += [
                    RejectedRow(rows[index].line, "; ".join(messages))
                    for index, messages in errors_by_row.items()
                ]
                rows = [row for index, row in enumerate(rows) if index not in errors_by_row]
            elif len(rows) == 1:
                rejected_rows.append(RejectedRow(rows[0].line, str(error)))
                return []
            else:  # The error names no row (a body size error, for example), so bisect `rows`.
                midpoint = len(rows) // 2
                return _upsert_rows(client, rows[:midpoint], rejected_rows) + _upsert_rows(
                    client, rows[midpoint:], rejected_rows
                )
    return rows


def _group_errors_by_row(errors: dict[str, list[str]]) -> dict[int, list[str]]:
    errors_by_row: dict[int, list[str]] = {}
    for path, messages in errors.items():
        if match := _ROW_FIELD.fullmatch(path):
            errors_by_row.setdefault(int(match[1]), []).append(f"{match[2] or 'row'}: {messages[0]}")
    return errors_by_row
