"""Helpers shared by the client commands: API access, terminal output and option parsing."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import typer
lazy from pydantic_core import to_jsonable_python

lazy from tocsin import Client, TocsinError
lazy from tocsin.models.base import parse_timestamp

# The first two ranges are control characters, which could move the cursor or set the window title. The last
# two are line separators and bidirectional overrides.
_UNSAFE_CODE_POINTS = (*range(0x20), *range(0x7F, 0xA0), *range(0x2028, 0x202F), *range(0x2066, 0x206A))
_ESCAPES = {code: ascii(chr(code))[1:-1] for code in _UNSAFE_CODE_POINTS}


def escape_control_characters(text: object) -> str:
    return str(text).translate(_ESCAPES).encode(errors="backslashreplace").decode()


def print_line(text: object, color: str | None = None, *, err: bool = False) -> None:
    """Print `text` as one line, with control characters escaped."""
    typer.secho(escape_control_characters(text), fg=color, err=err)


def exit_with_error(message: object) -> NoReturn:
    print_line(f"tocsin: {message}", "red", err=True)
    raise typer.Exit(1)


def format_count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


@contextmanager
def open_client() -> Iterator[Client]:
    """Yield a client. On a TocsinError, print its message and exit with status 1."""
    try:
        with Client() as client:
            yield client
    except TocsinError as error:
        exit_with_error(error)


def parse_json_option(option: str, text: str | None) -> dict[str, Any] | None:
    """Parse the JSON object of `option`, passed inline, as @FILE, or as @- for standard input."""
    if text is None:
        return None
    try:
        source: str | bytes = text
        if text.startswith("@"):
            source = typer.get_binary_stream("stdin").read() if text == "@-" else Path(text[1:]).read_bytes()
        value = json.loads(source)
        json.dumps(value, allow_nan=False)  # Reject NaN, which the client would send as null.
        to_jsonable_python(value)  # Reject values nested too deeply for the client to serialize.
    except OSError as error:
        exit_with_error(f"{option}: cannot read {text[1:]}: {error.strerror}")
    except (ValueError, RecursionError) as error:
        exit_with_error(
            f"""{option} is not JSON ({error}); expected an object such as '{{"order": "A-1001"}}'"""
        )
    if not isinstance(value, dict):
        exit_with_error(f"""{option} must be a JSON object, such as '{{"order": "A-1001"}}'""")
    return value


def parse_timestamp_option(option: str, text: str | None) -> datetime | None:
    try:
        return None if text is None else parse_timestamp(text)
    except ValueError as error:
        exit_with_error(f"{option}: {error}")
