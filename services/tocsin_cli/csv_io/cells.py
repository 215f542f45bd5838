"""Parsing of cell values."""

import json
import re
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tocsin.utils.spreadsheets import FORMULA_START
from tocsin_cli.csv_io.numbers import DecimalSeparator, parse_number, parse_plain_number
from tocsin_cli.csv_io.timestamps import DateOrder

_QUOTED_FORMULA = re.compile(r'="([^"]*)"')
_SPREADSHEET_ERRORS = {"#N/A", "#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!", "#ERROR!"}
_SCIENTIFIC_NOTATION = re.compile(r"[+-]?[0-9](?:[.,][0-9]+)?[eE]\+[0-9]+")
_INTEGER_WITH_DECIMALS = re.compile(r"[+-]?[0-9]+[.,]00?")
_BOOLEANS = dict.fromkeys(("true", "yes", "y", "t", "1", "on"), True) | dict.fromkeys(
    ("false", "no", "n", "f", "0", "off"), False
)


@dataclass(frozen=True)
class CellFormats:
    """How to read the cells that are ambiguous on their own."""

    date_order: DateOrder | None = None
    decimal_separator: DecimalSeparator | None = None
    get_time_zone: Callable[[], str] = lambda: "UTC"
    """Called only for a time without an offset, because it may need a request to the server."""


def unescape_formula(cell: str) -> str:
    if cell[0] == "'" and FORMULA_START.match(cell, 1):
        return cell[1:]
    # Some exports write ="007" to preserve leading zeros.
    if cell[0] == "=" and (quoted := _QUOTED_FORMULA.fullmatch(cell)):
        return quoted[1]
    if cell in _SPREADSHEET_ERRORS:
        raise ValueError(f"{cell} is a spreadsheet error value; fix the formula or clear the cell")
    return cell


def parse_text(cell: str) -> str:
    """Normalize `cell` to NFC. macOS may save decomposed accents, which would not match in conditions."""
    return unicodedata.normalize("NFC", cell)


def parse_identifier(cell: str) -> str:
    """Return an id or a phone number. Raise ValueError if a spreadsheet reformatted it as a number."""
    if _SCIENTIFIC_NOTATION.fullmatch(cell) or _INTEGER_WITH_DECIMALS.fullmatch(cell):
        raise ValueError(f"a spreadsheet converted the value to the number {cell}; format the column as text")
    return cell


def parse_boolean(cell: str) -> bool:
    if (value := _BOOLEANS.get(cell.lower())) is None:
        raise ValueError(f"expected yes or no (or true, false, 1, 0), got {cell[:40]!r}")
    return value


def parse_json(cell: str) -> Any:
    try:
        value = json.loads(cell, parse_constant=parse_plain_number, parse_float=parse_plain_number)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"not JSON: {error}") from None
    return value


def parse_json_object(cell: str) -> dict[str, Any]:
    if not isinstance(value := parse_json(cell), dict):
        raise ValueError('expected a JSON object, such as {"plan": "pro"}')
    return value


PARSERS_BY_TYPE: dict[str, Callable[[str], Any]] = {
    "text": parse_text,
    "number": parse_number,
    "boolean": parse_boolean,
    "json": parse_json,
}
"""The parser for each type suffix of an attribute header, as in `seats:number`."""


def infer_cell_type(value: Any) -> str:
    """Return the type suffix under which `value` survives an export and import unchanged."""
    if isinstance(value, str):
        is_plain = value and value == parse_text(value.strip()) and value not in _SPREADSHEET_ERRORS
        return "text" if is_plain else "json"
    return "boolean" if isinstance(value, bool) else "number" if isinstance(value, int | float) else "json"
