"""Sanitizes and redacts error text from providers before it is stored or displayed."""

import re
from collections.abc import Iterable

MAX_ERROR_LENGTH = 300

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]+")
_URL = re.compile(r"(https?://)(?:[^\s/@]*@)?([^\s/?#\"'<>]*)[^\s\"'<>]*", re.IGNORECASE)
_MAILBOX = re.compile(r"(?<![^\s<(\[\",;:=])[^\s<(\[\",;:=@]+@(?=\w)")
_PHONE = re.compile(r"\+?\b[0-9]{5,13}([0-9]{2})\b")


def replace_control_characters(text: str) -> str:
    return _UNPRINTABLE.sub(" ", text).strip()


def redact_text(text: str, sensitive_values: Iterable[str] = ()) -> str:
    """Return `text` as one truncated line without `sensitive_values`, URL paths or addresses."""
    # Truncate after redacting, because a truncated secret would no longer match.
    for value in sorted(filter(None, sensitive_values), key=len, reverse=True):
        # Redact a short value, such as the chat id 42, only at word boundaries.
        pattern = re.escape(value) if len(value) >= 8 else rf"(?<!\w){re.escape(value)}(?!\w)"
        text = re.sub(pattern, "***", text, flags=re.IGNORECASE)
    text = replace_control_characters(text)[: 4 * MAX_ERROR_LENGTH]
    text = _PHONE.sub(r"***\1", _MAILBOX.sub("***@", _URL.sub(r"\1\2", text)))
    return text if len(text) <= MAX_ERROR_LENGTH else text[: MAX_ERROR_LENGTH - 1] + "…"
