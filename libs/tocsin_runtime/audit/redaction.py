"""Removal of secrets and addresses from the values in the audit log."""

import re
from typing import Any

from pydantic import SecretStr

from tocsin_runtime.errors import sanitize_text
from tocsin_runtime.validation.address_masks import mask_address

HIDDEN = "***"

_SECRET_NAME = re.compile(r"(?i)(?:password|secret|token|authorization|(?:api|private)[_-]?key|key_pem)$")
# A placeholder may contain spaces and quotes, and the rest of the URL after it may contain a secret.
_URL = re.compile(r"://((?:\{\{[^{}]*\}\}|[^\s\"<>])+)")
# The lookbehind keeps the search linear, because a match can start only at the start of a word.
_EMAIL = re.compile(r"(?<![\w.%+'=-])([\w.%+'=-])[\w.%+'=-]*+@(?=[\w-]+\.\w)")
_PHONE = re.compile(r"(\+\d\d)[\d ().-]{3,16}(\d\d)")


def _mask_url_remainder(remainder: str) -> str:
    """Return the host of `remainder`, the part of a URL after `://`. Every other part can be a secret."""
    authority, *rest = re.split(r"[/?#\\]", remainder, maxsplit=1)
    _, separator, host = authority.rpartition("@")
    return f"://{HIDDEN + '@' if separator else ''}{host}{'/' + HIDDEN if any(rest) else ''}"


def redact_text(text: str) -> str:
    """Mask the email addresses and phone numbers in `text`, and reduce each URL to its scheme and host."""
    text = _URL.sub(lambda match: _mask_url_remainder(match[1]), sanitize_text(text, len(text)))
    return _PHONE.sub(rf"\1{HIDDEN}\2", _EMAIL.sub(rf"\1{HIDDEN}@", text))


def redact_value(path: tuple[str, ...], value: Any) -> Any:
    """Return the form of `value` that the audit log may store. `value` is a scalar or a list of scalars."""
    if isinstance(value, list):
        return [redact_value(path, item) for item in value]
    if isinstance(value, SecretStr):
        return HIDDEN
    if not isinstance(value, str):
        return value
    if "headers" in path or _SECRET_NAME.search(path[-1]):
        return HIDDEN
    if path[-1].endswith("url") and value.lower().startswith(("http://", "https://")):
        return redact_text(mask_address(value))
    return redact_text(value)
