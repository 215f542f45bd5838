"""Error classification, and error formatting that does not expose user data."""

import re
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import asyncpg
from msgspec import DecodeError
from pydantic import ValidationError

from tocsin.models.base import PATTERN_HINTS
from tocsin_runtime.bus import RecordTooLargeError


class TransientError(Exception):
    """A dependency is temporarily unavailable. The operation is retried."""


class MissingDefinitionError(TransientError):
    """A definition is not replicated yet. This blocks only the operations that use the definition."""


# SQLSTATE codes for a NUL or invalid character, an out-of-range value, and an oversized index key.
_INVALID_INPUT_STATES = ("22021", "22P05", "22003", "22008", "54000")
# SQLSTATE prefixes for connection, rollback, resource, shutdown, system, authentication, read-only and lock
# errors, and for a schema that is older than the code.
_TRANSIENT_STATES = ("08", "40", "53", "57", "58", "28", "3D", "3F", "25006", "55", "42P01", "42703", "42501")


def is_transient_error(error: BaseException) -> bool:
    """Return whether a retry may succeed. Otherwise the record or the request caused `error`."""
    if isinstance(error, asyncpg.PostgresError):
        return (error.sqlstate or "").startswith(_TRANSIENT_STATES)
    if isinstance(error, asyncpg.InterfaceError | asyncpg.InternalClientError):
        return not isinstance(error, ValueError)
    return isinstance(error, OSError | TransientError)


def is_invalid_input(error: BaseException) -> bool:
    """Return whether `error` means that a record exceeds a limit, rather than indicating a bug."""
    return isinstance(error, RecordTooLargeError) or getattr(error, "sqlstate", None) in _INVALID_INPUT_STATES


def group_field_errors(errors: Iterable[Mapping[str, Any]]) -> dict[str, list[str]]:
    """Group the messages of the first 50 Pydantic `errors` by dotted path, omitting input values."""
    fields: dict[str, list[str]] = {}
    for error in list(errors)[:50]:
        parts = [str(part) for part in error["loc"]]
        path = ".".join(part for part in parts if not part.startswith(("<", "[key]")))
        message = error["msg"].removeprefix("Value error, ")
        if error["type"] == "extra_forbidden":
            message = "unknown field; check its spelling, or remove it"
        elif error["type"] == "string_pattern_mismatch":
            message = PATTERN_HINTS.get(error["ctx"]["pattern"], message)
        fields.setdefault(path or "body", []).append(message)
    return fields


def format_field_errors(fields: Mapping[str, list[str]]) -> str:
    return "; ".join(f"{path}: {messages[0]}" for path, messages in list(fields.items())[:5])


def format_error(error: BaseException) -> str:
    """Format an expected `error` as one line, removing the input values that libraries include."""
    if isinstance(error, ValidationError):
        return sanitize_text(format_field_errors(group_field_errors(error.errors())))
    first_line = str(error).partition("\n")[0]
    if isinstance(error, DecodeError):
        first_line = re.sub(r"^(Invalid (?:enum )?value) .*(?= - at `\$)", r"\1", first_line)
    if isinstance(error, asyncpg.DataError):
        first_line = re.sub(r'".*"', '"..."', first_line.partition(": ")[0])
    return sanitize_text(f"{type(error).__name__}: {first_line}".removesuffix(": "))


def is_expected_error(error: BaseException) -> bool:
    """Return whether `format_error` supports the type of `error`.

    The message of any other exception type may contain user data.
    """
    expected_types = ValidationError | DecodeError | asyncpg.PostgresError | RecordTooLargeError
    return is_transient_error(error) or isinstance(error, expected_types)


def format_unexpected_error(error: BaseException) -> str:
    """Format any `error`. For an unexpected type, return only the class name and the source location."""
    if is_expected_error(error):
        return format_error(error)
    frames = traceback.extract_tb(error.__traceback__)
    location = f" at {'/'.join(Path(frames[-1].filename).parts[-2:])}:{frames[-1].lineno}" if frames else ""
    return f"{type(error).__name__}{location}"


def get_log_fields(error: BaseException) -> dict[str, str]:
    """Return the description and the stack trace of `error`, omitting any user data in its message."""
    return {
        "error": format_unexpected_error(error),
        "exception": "".join(traceback.format_tb(error.__traceback__)),
    }


def sanitize_text(text: str, max_length: int = 1000) -> str:
    """Truncate `text` to `max_length`, and remove or replace the characters that PostgreSQL rejects."""
    return text[:max_length].replace("\0", "").encode(errors="replace").decode()
