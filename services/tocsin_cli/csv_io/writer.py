"""Writing of CSV files that are safe to open in a spreadsheet and that `tocsin import` can read."""

import csv
import json
import tempfile
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TextIO

from tocsin.models.recipients import Profile
from tocsin.utils.spreadsheets import format_cell, format_json
from tocsin_cli.csv_io import cells
from tocsin_cli.csv_io.columns import ATTRIBUTE_PREFIX
from tocsin_cli.terminal import escape_control_characters

MAX_ATTRIBUTE_COLUMNS = 500

_FIELDS = ["id", *(name for name in Profile.model_fields if name != "attributes")]


def create_row_writer(file: TextIO) -> Callable[[Iterable[Any]], None]:
    # Quote every cell, because a spreadsheet may also split on semicolons or tabs.
    writer = csv.writer(file, quoting=csv.QUOTE_ALL)
    escape_text = escape_control_characters if file.isatty() else str

    def write_row(row: Iterable[Any]) -> None:
        writer.writerow([escape_text(format_cell(value)) for value in row])

    return write_row


def write_recipients(recipients: Iterable[dict[str, Any]], file: TextIO) -> int:
    """Write `recipients` to `file` and return their count.

    The columns are known only after the last recipient, so rows are spooled to a temporary file.
    """
    types: dict[str, str] = {}
    channels: set[str] = set()
    has_overflow, recipient_count = False, 0
    with tempfile.TemporaryFile("w+", encoding="utf-8") as spool:
        for recipient in recipients:
            channels.update(recipient.get("marketing") or ())
            for key, value in (recipient.get("attributes") or {}).items():
                if key in types or (len(types) < MAX_ATTRIBUTE_COLUMNS and _is_valid_header_key(key)):
                    cell_type = cells.infer_cell_type(value)
                    types[key] = cell_type if types.get(key, cell_type) == cell_type else "json"
                else:
                    has_overflow = True
            print(json.dumps(recipient), file=spool)
            recipient_count += 1
        types, consent_channels = dict(sorted(types.items())), sorted(channels)
        write_row = create_row_writer(file)
        header = [*_FIELDS, *(f"marketing.{channel}" for channel in consent_channels)]
        header += [
            f"{ATTRIBUTE_PREFIX}{key}:{cell_type}".removesuffix(":text") for key, cell_type in types.items()
        ]
        write_row([*header, "attributes"] if has_overflow else header)
        spool.seek(0)
        for line in spool:
            write_row(_build_row(json.loads(line), consent_channels, types, has_overflow))
    return recipient_count


def _is_valid_header_key(key: str) -> bool:
    return bool(key) and key == key.strip() and key.isprintable() and ":" not in key


def _build_row(
    recipient: dict[str, Any], consent_channels: Sequence[str], types: dict[str, str], has_overflow: bool
) -> list[Any]:
    attributes, marketing = recipient.get("attributes") or {}, recipient.get("marketing") or {}
    row = [*map(recipient.get, _FIELDS), *map(marketing.get, consent_channels)]
    for key, cell_type in types.items():
        row.append(
            format_json(attributes[key]) if cell_type == "json" and key in attributes else attributes.get(key)
        )
    if has_overflow:
        row.append({key: value for key, value in attributes.items() if key not in types} or None)
    return row
