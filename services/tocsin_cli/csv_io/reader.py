"""Detection of a CSV file's header and separator, and streaming of its rows."""

import codecs
import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, BinaryIO, TextIO

from pydantic import ValidationError

from tocsin.models.recipients import RecipientChange
from tocsin_cli.csv_io.cells import CellFormats
from tocsin_cli.csv_io.columns import ColumnMapping, count_known_headers
from tocsin_runtime.errors import format_field_errors, group_field_errors

SEPARATORS = ",;\t|"
HEADER_SEARCH_LINES = 50
MAX_LINE_LENGTH = 1024 * 1024

_INVALID_CHARACTER = re.compile("[\0\ud800-\udfff]")
_ENCODING_ERROR = (
    "this is not UTF-8 text; save the file as CSV UTF-8, or pass --encoding, such as cp1252 or utf-16"
)


@dataclass(slots=True)
class RecipientCsvRow:
    line: int
    recipient: dict[str, Any]
    size: int


@dataclass(slots=True)
class RejectedRow:
    line: int
    error_message: str


class CsvFileError(Exception):
    def __init__(self, error_message: str, line: int | None = None) -> None:
        super().__init__(error_message)
        self.line = line


def open_as_text(file: BinaryIO, encoding: str | None = None) -> TextIO:
    """Wrap `file` in a decoder. With `surrogateescape`, an invalid byte rejects only its row."""
    try:
        is_utf8 = codecs.lookup(encoding or "utf-8").name == "utf-8"
        return io.TextIOWrapper(file, "utf-8-sig" if is_utf8 else encoding, "surrogateescape", newline="")
    except LookupError:
        raise CsvFileError(f"unknown encoding {encoding!r}; use one such as cp1252 or utf-16") from None


def _iter_lines(file: TextIO) -> Iterator[str]:
    try:
        for line_number, line in enumerate(iter(lambda: file.readline(MAX_LINE_LENGTH + 1), ""), 1):
            if len(line) > MAX_LINE_LENGTH:
                raise CsvFileError("a line is limited to 1 MiB; is this a CSV file?", line_number)
            yield line
    except UnicodeError:
        raise CsvFileError(f"this is not {file.encoding} text; check --encoding") from None


def _find_encoding_error(text: str) -> str | None:
    invalid_match = _INVALID_CHARACTER.search(text)
    return invalid_match and (
        "a cell contains a NUL character; remove it" if invalid_match[0] == "\0" else _ENCODING_ERROR
    )


def _iter_records(lines: Iterable[str], separator: str) -> Iterator[tuple[int, list[str] | str, int]]:
    """Yield each record's first line number, its cells or an error message, and its length."""
    source, line_number = iter(lines), 1
    consumed_lines: list[str] = []
    replay_lines: deque[str] = deque()

    def iter_input_lines() -> Iterator[str]:
        # A quote that is open at the start of a replayed line would fail again, so the input ends there.
        # Otherwise a file in which every line reopens a quote would take quadratic time.
        while not (consumed_lines and replay_lines):
            if not (line := replay_lines.popleft() if replay_lines else next(source, "")):
                return
            consumed_lines.append(line)
            yield line

    while True:
        try:
            for row in csv.reader(
                iter_input_lines(), delimiter=separator, skipinitialspace=True, strict=True
            ):
                text = "".join(consumed_lines)
                yield line_number, _find_encoding_error(text) or row, len(text)
                line_number += len(consumed_lines)
                consumed_lines.clear()
            return
        except csv.Error as error:
            if "field limit" in str(error) and len(consumed_lines) == 1:
                yield line_number, "a cell is limited to 128 KiB", 0
            else:
                yield (
                    line_number,
                    'a quote (") is not closed at the end of its cell; within a cell, double it',
                    0,
                )
            # Parse the consumed lines after the first again, so that an unclosed quote rejects only one row.
            replay_lines.extendleft(reversed(consumed_lines[1:]))
            line_number += 1
            consumed_lines.clear()


class CsvReader:
    def __init__(
        self, file: TextIO, id_column: str | None = None, formats: CellFormats | None = None
    ) -> None:
        lines = _iter_lines(file)
        first_lines = list(islice(lines, HEADER_SEARCH_LINES))
        self.header_line, self._separator, header = _find_header(first_lines, id_column)
        try:
            self.column_mapping = ColumnMapping(header, self._separator, id_column, formats or CellFormats())
        except ValueError as error:
            raise CsvFileError(str(error), self.header_line) from None
        self._lines = chain(first_lines[self.header_line - 1 :], lines)

    def iter_rows(self) -> Iterator[RecipientCsvRow | RejectedRow]:
        for line_number, row, size in islice(_iter_records(self._lines, self._separator), 1, None):
            line = line_number + self.header_line - 1
            if isinstance(row, str):
                yield RejectedRow(line, row)
            elif any(map(str.strip, row)):
                try:
                    if recipient := self.column_mapping.parse_recipient(row):
                        yield RecipientCsvRow(line, recipient, size)
                except ValueError as error:
                    yield RejectedRow(line, str(error))


def validate_row(row: RecipientCsvRow | RejectedRow) -> RecipientCsvRow | RejectedRow:
    """Validate `row` against the request model. Address validation requires the server."""
    if isinstance(row, RecipientCsvRow):
        try:
            RecipientChange.model_validate(row.recipient)
        except ValidationError as error:
            return RejectedRow(row.line, format_field_errors(group_field_errors(error.errors())))
    return row


def _find_header(first_lines: list[str], id_column: str | None) -> tuple[int, str, list[str]]:
    """Return the line number, separator and cells of the first row with the most known column names.

    Lines above that row are treated as a title and skipped.
    """
    candidates = [
        (count_known_headers(row, id_column), line, separator, row)
        for separator in SEPARATORS
        for line, row, _ in _iter_records(first_lines, separator)
        if isinstance(row, list)
    ]
    known_count, line, separator, header = max(
        candidates,
        key=lambda candidate: (candidate[0], -candidate[1], len(candidate[3])),
        default=(0, 0, "", []),
    )
    # A data row is not a header just because one of its cells is `id` or `name`.
    preceding_rows = [
        row
        for _, row_line, row_separator, row in candidates
        if row_separator == separator and row_line == line - 1
    ]
    is_data_row = known_count == 1 and any(1 < len(header) <= sum(map(bool, row)) for row in preceding_rows)
    if known_count and not is_data_row:
        return line, separator, header
    text = "".join(first_lines)
    if text.startswith("PK\x03\x04"):
        raise CsvFileError("this is a workbook or an archive; save the sheet as CSV UTF-8")
    if _INVALID_CHARACTER.search(text):
        raise CsvFileError(_ENCODING_ERROR)
    if not text.strip():
        raise CsvFileError("the file is empty")
    raise CsvFileError(
        f"none of the first {HEADER_SEARCH_LINES} lines is a header such as id,name,email; add one, "
        "or select the recipient id column with --id-column"
    )
