"""Mapping of CSV headers to recipient fields, and conversion of rows to recipients."""

import re
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tocsin.models.base import CHANNELS, format_suggestion
from tocsin.models.channels import ADDRESS_FIELDS
from tocsin.models.recipients import RecipientChange
from tocsin_cli.csv_io import cells
from tocsin_cli.csv_io.numbers import parse_number
from tocsin_cli.csv_io.timestamps import normalize_timestamp


def _normalize_header(header: str) -> str:
    return re.sub(r"[\W_]+", "", header.casefold())


_FIELDS = {_normalize_header(name): name for name in RecipientChange.model_fields if name != "marketing"}
_CONSENT_CHANNELS = {_normalize_header(f"marketing.{channel}"): channel for channel in CHANNELS}
# A synonym applies only if the file has no column with the field's exact name.
_SYNONYMS = {
    "recipientid": "id",
    "userid": "id",
    "fullname": "name",
    "emailaddress": "email",
    "phonenumber": "phone",
    "workspaceid": "workspace",
}
_FIELD_PARSERS: dict[str, Callable[[str], Any]] = {
    "id": cells.parse_identifier,
    "name": cells.parse_text,
    "workspace": cells.parse_identifier,
    **{
        name: cells.parse_identifier
        for name, field in ADDRESS_FIELDS.items()
        if field.format in ("phone", "id")
    },
    "attributes": cells.parse_json_object,
}
_TOTAL_LABEL = re.compile(r"(?i)(?:(?:grand |sub)?totals?|sum)(?:[\s:].*)?|\W+")
ATTRIBUTE_PREFIX = "attributes."


@dataclass(frozen=True)
class CsvColumn:
    index: int
    header: str
    field: str
    key: str | None = None
    """The key within `marketing` or `attributes`."""
    parse: Callable[[str], Any] = str

    @property
    def path(self) -> str:
        return self.field if self.key is None else f"{self.field}.{self.key}"


def count_known_headers(row: Sequence[str], id_column: str | None) -> int:
    """Return the number of recognized column names in `row`, as a score for header detection."""
    names = {_normalize_header(cell) for cell in row}
    known = {*_FIELDS, *_CONSENT_CHANNELS, *_SYNONYMS, _normalize_header(id_column or "id")}
    return 0 if any("@" in cell for cell in row) and len(names & known) < 2 else len(names & known)


class ColumnMapping:
    """The recipient field of each column. Raises ValueError for an invalid header or row."""

    def __init__(
        self, header: Sequence[str], separator: str, id_column: str | None, formats: cells.CellFormats
    ) -> None:
        self._normalized_header = [_normalize_header(cell) for cell in header]
        explicit_fields = {_FIELDS[name] for name in self._normalized_header if name in _FIELDS} | (
            {"id"} if id_column else set()
        )
        columns = [
            _parse_column(index, cell.strip(), explicit_fields)
            for index, cell in enumerate(header)
            if cell.strip()
        ]
        if id_column:
            id_candidates = [
                CsvColumn(column.index, column.header, "id", None, _FIELD_PARSERS["id"]) for column in columns
            ]
            columns = [column for column in columns if column.field != "id"]
            columns += [
                column
                for column in id_candidates
                if _normalize_header(column.header) == _normalize_header(id_column)
            ]
        by_path: dict[str, CsvColumn] = {}
        for column in columns:
            if (first := by_path.setdefault(column.path, column)) is not column:
                raise ValueError(
                    f"columns {first.index + 1} ({first.header}) and {column.index + 1} ({column.header}) "
                    f"are both `{column.path}`; rename or remove one"
                )
        if "id" not in by_path:
            headers = ", ".join(column.header for column in columns)
            raise ValueError(
                f"there is no column `{id_column or 'id'}` among {headers}; "
                "select the recipient id column with --id-column"
            )
        self.columns = [_apply_formats(column, separator, formats) for column in columns]
        self._sorted_columns = sorted(self.columns, key=lambda column: column.index)
        self._id_column = by_path["id"]
        self._unnamed_indexes = [index for index, cell in enumerate(header) if not cell.strip()]
        self._header_length = len(header)

    def parse_recipient(self, row: list[str]) -> dict[str, Any] | None:
        """Return the recipient in `row`, or None if the row repeats the header.

        Empty cells are omitted, so that they do not clear stored values.
        """
        row_length = len(row)
        if row_length > self._header_length or self._unnamed_indexes:
            self._reject_cells_without_header(row)
        recipient: dict[str, Any] = {}
        for column in self._sorted_columns:
            if column.index >= row_length:
                break
            if cell := row[column.index].strip():
                try:
                    value = column.parse(cells.unescape_formula(cell))
                except ValueError as error:
                    if self._is_header(row):
                        return None
                    raise ValueError(f"{column.path}: {error}") from None
                if column.key is not None:
                    recipient.setdefault(column.field, {})[column.key] = value
                elif column.field == "attributes":
                    recipient["attributes"] = value | recipient.get("attributes", {})
                elif value:
                    recipient[column.field] = value
        if "id" not in recipient:
            raise ValueError("id: the cell is empty")
        if recipient["id"].casefold() == self._id_column.header.casefold() and self._is_header(row):
            return None
        if recipient.keys() <= {"id", "attributes"} and self._is_note(recipient["id"], row):
            raise ValueError("this looks like a note or a total, not a recipient; remove the line")
        return recipient

    def _is_note(self, id: str, row: list[str]) -> bool:
        is_only_cell = self._header_length > 1 and sum(bool(cell.strip()) for cell in row) == 1
        return bool(_TOTAL_LABEL.fullmatch(id)) or (is_only_cell and (" " in id or id.startswith("#")))

    def _is_header(self, row: list[str]) -> bool:
        return [_normalize_header(cell) for cell in row] == self._normalized_header

    def _reject_cells_without_header(self, row: list[str]) -> None:
        unnamed_indexes = self._unnamed_indexes[: bisect_left(self._unnamed_indexes, len(row))]
        for index in (*unnamed_indexes, *range(self._header_length, len(row))):
            if row[index].strip():
                raise ValueError(
                    f"cell {index + 1} has no header; name its column, "
                    "or put quotes around a cell that contains the separator"
                )


def _apply_formats(column: CsvColumn, separator: str, formats: cells.CellFormats) -> CsvColumn:
    if column.field == "consent_at":
        return replace(
            column,
            parse=partial(
                normalize_timestamp, date_order=formats.date_order, get_time_zone=formats.get_time_zone
            ),
        )
    if column.parse is parse_number:
        # Locales that separate cells with semicolons use a decimal comma, so a point may group digits.
        return replace(
            column,
            parse=partial(
                parse_number, decimal_separator=formats.decimal_separator, prefers_point=separator != ";"
            ),
        )
    return column


def _parse_column(index: int, header: str, explicit_fields: set[str]) -> CsvColumn:
    name = _normalize_header(header)
    if not header.startswith(ATTRIBUTE_PREFIX):
        if field := _FIELDS.get(name) or (_SYNONYMS.get(name) not in explicit_fields and _SYNONYMS.get(name)):
            return CsvColumn(index, header, field, None, _FIELD_PARSERS.get(field, str))
        if name in _CONSENT_CHANNELS:
            return CsvColumn(index, header, "marketing", _CONSENT_CHANNELS[name], cells.parse_boolean)
        # Reject a marketing column without a valid channel. If imported as an attribute, it would appear to
        # record consent but have no effect.
        if name == "marketing" or header.lower().startswith("marketing."):
            hint = format_suggestion(header.lower(), (f"marketing.{channel}" for channel in CHANNELS))
            raise ValueError(f"the column {header} needs a channel, as in marketing.email{hint}")
    key, colon, kind = header.rpartition(":")
    if not colon or kind.strip().lower() not in cells.PARSERS_BY_TYPE:
        key, kind = header, "text"
    if key.startswith(ATTRIBUTE_PREFIX):
        key = key.removeprefix(ATTRIBUTE_PREFIX)
    else:
        key = re.sub(r"[\s_-]+", "_", cells.parse_text(key).strip().lower().removeprefix(ATTRIBUTE_PREFIX))
    return CsvColumn(index, header, "attributes", key, cells.PARSERS_BY_TYPE[kind.strip().lower()])
