"""Formatting of CSV cells, so that a spreadsheet does not evaluate them as formulas."""

import json
import re
from typing import Any

# Match leading apostrophes too, so that text that already starts with one survives a round trip.
FORMULA_START = re.compile(r"'*(?:[\t\r\n]|\s*[=+\-@＝＋－＠])")


def format_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, separators=(",", ":"))


def escape_formula(text: str) -> str:
    """Prefix formula-like `text` with an apostrophe, which makes a spreadsheet treat it as text."""
    return f"'{text}" if FORMULA_START.match(text) else text


def format_cell(value: Any) -> str:
    return escape_formula("" if value is None else value if isinstance(value, str) else format_json(value))
