"""Measures and truncates text without splitting a character or leaving markup unbalanced."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Callable

from pydantic_core import to_json

_LINE_BREAKS = re.compile(r"\s*[\x00-\x1f\x7f\x85\u2028\u2029][\s\x00-\x1f\x7f]*")


def count_utf16_units(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode("utf-16-le")) // 2


def count_json_bytes(value: object) -> int:
    return len(to_json(value))


def truncate_text(
    text: str, limit: int, measure: Callable[[str], int] = count_utf16_units, suffix: str = "…"
) -> str:
    """Return `text` if `measure(text)` is at most `limit`, or else a prefix of `text` followed by `suffix`.

    The result is the longest that fits in `limit`. The prefix ends at a grapheme cluster boundary, so
    accents, emoji sequences and flags stay intact.
    """
    if measure(text) <= limit:
        return text
    end = bisect_right(range(1, limit + 1), limit, key=lambda length: measure(text[:length] + suffix))
    # The last cluster contains the first code point that does not fit, so exclude that entire cluster.
    *_, last_cluster = unicodedata.iter_graphemes(text, 0, end + 1)
    return text[: end + 1 - len(str(last_cluster))] + suffix


def to_single_line(text: str, limit: int = 500) -> str:
    """Replace line breaks and control characters with a space, and truncate the result to `limit`."""
    line = text if text.isprintable() else _LINE_BREAKS.sub(" ", text[: 4 * limit])
    return truncate_text(line.strip(), limit)


def close_markdown_span(truncated: str, delimiters: tuple[str, ...]) -> str:
    """Append an ellipsis to `truncated`, and then the first of `delimiters` that is left open."""
    for delimiter in delimiters:
        # Only a code block can span lines.
        searched_text = truncated if delimiter == "```" else truncated.rpartition("\n")[2]
        pattern = rf"(?<![\\\w]){re.escape(delimiter)}|(?<!\\){re.escape(delimiter)}(?!\w)"
        if len(re.findall(pattern, searched_text)) % 2:
            return f"{truncated}…{delimiter}"
    return f"{truncated}…"
