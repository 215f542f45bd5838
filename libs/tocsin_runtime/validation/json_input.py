"""Parsing of untrusted JSON. It rejects values that PostgreSQL or downstream JSON parsers cannot handle."""

import math
import re
from typing import Any

from pydantic_core import from_json

from tocsin.utils.nesting import CONTAINER_TYPES, MAX_DEPTH

MAX_CONTAINERS = 500_000
"""The limit on objects and lists per document. Two bytes of input can allocate up to 200 bytes."""

_TOO_MANY_CONTAINERS = re.compile(
    rb'(?:(?:[^"[{]++|"(?:[^"\\]++|\\.)*+")*+[\[{]){%d}+' % (MAX_CONTAINERS + 1)
)
_NUL = re.compile(rb"(?<!\\)(?:\\\\)*+\\u0000")
# Mapping every digit to 0 lets _HUGE_EXPONENT start with a literal, which makes the search 50 times faster.
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789E", b"000000000e")
_HUGE_EXPONENT = re.compile(rb"0e\+?00++\s*+(?:[,\]}]|$)")


def parse_json(raw: bytes) -> Any:
    """Parse `raw`. Raise ValueError if it is invalid JSON or exceeds a limit."""
    # Counting brackets is fast but includes those inside strings, so the regex confirms the result.
    if (
        len(raw) > MAX_CONTAINERS
        and raw.count(b"{") + raw.count(b"[") > MAX_CONTAINERS
        and _TOO_MANY_CONTAINERS.match(raw)
    ):
        raise ValueError(
            f"the JSON is limited to {MAX_CONTAINERS:,} objects and lists; split it into several requests"
        )
    try:
        value = from_json(raw.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False, cache_strings="keys")
    except ValueError as error:
        cause = str(error)
        if "hex escape" in cause:
            cause = f"a lone surrogate or a broken \\u escape ({cause})"
        elif "recursion" in cause:
            cause = f"it is nested too deep; data may be nested {MAX_DEPTH} deep"
        raise ValueError(f"not valid JSON: {cause}") from None
    if b"\\u0000" in raw and _NUL.search(raw):
        raise ValueError("the JSON contains a NUL character (\\u0000), which text cannot contain; remove it")
    zeroed_digits = raw.translate(_DIGITS_TO_ZERO)
    if (_HUGE_EXPONENT.search(zeroed_digits) or b"0" * 200 in zeroed_digits) and _has_infinity(value):
        raise ValueError("the JSON contains a number too large for a 64-bit float; send it as a string")
    return value


def _has_infinity(value: Any) -> bool:
    if isinstance(value, CONTAINER_TYPES):
        return any(map(_has_infinity, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float) and math.isinf(value)
