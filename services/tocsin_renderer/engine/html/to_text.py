"""Converts HTML to plain text, in two passes.

`mark_text_layout` parses the HTML once, at compile time, and writes control characters as markers for
spaces, line breaks and links. Which markers end up adjacent depends on a message's values, so
`resolve_text_layout` replaces them after every render.
"""

import re
from functools import lru_cache

from tocsin_renderer.engine.html.tokenizer import (
    LINE_ELEMENTS,
    PARAGRAPH_ELEMENTS,
    VOID_ELEMENTS,
    HtmlToken,
    tokenize_html,
    unescape_html,
)
from tocsin_renderer.engine.syntax import STATEMENT_PLACEHOLDER

_SPACE, _LINE, _PARAGRAPH, _BREAK, _LINK_START, _LINK_LABEL, _LINK_END = "\x01\x02\x03\x04\x05\x06\x07"
# `re` searches faster for a pattern that starts with a character set than for one that starts with a repeat.
_WHITESPACE_MARKERS = re.compile("([\x01-\x04][\x01-\x04]*)")
_MARKED_LINK = re.compile("\x05([^\x05-\x07]*)\x06([^\x05-\x07]*)\x07")
_UNPAIRED_LINK_MARKERS = re.compile("\x05[^\x05-\x07]*\x06|[\x05-\x07]")
_WHITESPACE = re.compile(r"[ \t\r\n\f]+")
_BOUNDARY_SPACE = re.compile(f"^ | $| (?={STATEMENT_PLACEHOLDER})")
_STATEMENT = re.compile(STATEMENT_PLACEHOLDER)
HIDING_DECLARATION = re.compile(
    r"(?<![\w-])(?:display\s*:\s*none|visibility\s*:\s*hidden|(?:opacity|(?:max-)?height)\s*:\s*0(?![.\d]))",
    re.IGNORECASE,
)
_DECLARATION = re.compile(r"(?<![\w-])([\w-]++)\s*+:\s*+([^\s;!]*+)")
_HIDDEN_ATTRIBUTE = re.compile(r"\shidden(?![\w-])", re.IGNORECASE)
_QUOTED_VALUE = re.compile(r""""[^"]*"|'[^']*'""")
_ONLY_MARKUP = re.compile(
    r"(?:\s++|&nbsp;|<!--.*?(?:-->|\Z)|<(script|style|title)\b(?:[^<]++|<(?!/\1))*+|<[^<>]*+>)*+",
    re.IGNORECASE | re.DOTALL,
)
_IMAGE = re.compile(r"<(?:img|svg|video)\b|\bbackground\s*=|url\(", re.IGNORECASE)
_INVISIBLE_ELEMENTS = ("head", "script", "style", "title")


def convert_html_to_text(html: str, lenient: bool = False) -> str:
    return resolve_text_layout(mark_text_layout(html, lenient))


def is_blank_html(html: str) -> bool:
    """Return whether `html` has neither text nor an image. The search stops at the first text."""
    return bool(_ONLY_MARKUP.fullmatch(html)) and not _IMAGE.search(html)


def mark_text_layout(html: str, lenient: bool = False) -> str:
    """Return the text of `html` with layout markers.

    With `lenient`, treat the input as text that contains some HTML: keep its line breaks and unknown tags.
    """
    output: list[str] = []
    hidden_element, hidden_depth = "", 0
    is_preformatted = lenient
    for token in tokenize_html(html):
        is_tag = token.is_known_tag() if lenient else bool(token.name)
        if hidden_depth or token.is_comment:
            if hidden_depth and token.name == hidden_element:
                hidden_depth += -1 if token.is_end_tag else 1
            output.append(_extract_statements(token.source))
        elif not is_tag:
            output.append(
                unescape_html(token.source) if is_preformatted else _collapse_whitespace(token.source)
            )
        elif _is_hidden(token):
            if token.name not in VOID_ELEMENTS:
                hidden_element, hidden_depth = token.name, 1
            output.append(_extract_statements(token.source))
        else:
            if token.name == "pre":
                is_preformatted = not token.is_end_tag or lenient
            output.append(_convert_tag_to_markers(token))
    return _WHITESPACE_MARKERS.sub(lambda match: _merge_markers(match[0]), "".join(output))


def resolve_text_layout(marked_text: str) -> str:
    """Replace the markers that `mark_text_layout` wrote with whitespace and formatted links."""
    text = _MARKED_LINK.sub(_format_link, marked_text)
    if _LINK_START in text or _LINK_END in text:
        text = _UNPAIRED_LINK_MARKERS.sub("", text)
    parts = _WHITESPACE_MARKERS.split(text)
    parts[1::2] = map(_resolve_whitespace, parts[1::2])
    return "".join(parts).strip()


def _is_hidden(token: HtmlToken) -> bool:
    if token.is_end_tag:
        return False
    if token.name in _INVISIBLE_ELEMENTS or _HIDDEN_ATTRIBUTE.search(_QUOTED_VALUE.sub("", token.source)):
        return True
    if not HIDING_DECLARATION.search(token.source):
        return False
    style = dict(_DECLARATION.findall(token.get_attribute("style").lower()))
    has_no_height = not {"0", "0px"}.isdisjoint([style.get("height"), style.get("max-height")])
    return (
        style.get("display") == "none"
        or style.get("visibility") == "hidden"
        or style.get("opacity") == "0"
        or (has_no_height and style.get("overflow") == "hidden")
    )


def _extract_statements(source: str) -> str:
    """Return the statement placeholders in `source`. Dropping them would leave Jinja blocks unbalanced."""
    return "".join(_STATEMENT.findall(source))


def _collapse_whitespace(text: str) -> str:
    text = _BOUNDARY_SPACE.sub(_SPACE, _WHITESPACE.sub(" ", text))
    return unescape_html(re.sub(f"({STATEMENT_PLACEHOLDER}) ", rf"\1{_SPACE}", text))


def _convert_tag_to_markers(token: HtmlToken) -> str:
    if token.name == "a" and token.is_end_tag:
        return _LINK_END
    if token.name in ("a", "img") and (value := token.get_attribute("href" if token.name == "a" else "alt")):
        before, _, after = token.source.partition(value)
        text = (
            f"{_LINK_START}{unescape_html(value)}{_LINK_LABEL}" if token.name == "a" else unescape_html(value)
        )
        return _extract_statements(before) + text + _extract_statements(after)
    if token.name == "li" and not token.is_end_tag:
        marker = f"{_LINE}-{_SPACE}"
    elif token.name in ("td", "th"):
        marker = _SPACE
    elif token.name == "br":
        marker = _BREAK
    elif token.name in PARAGRAPH_ELEMENTS:
        marker = _PARAGRAPH
    else:
        marker = _LINE if token.name in LINE_ELEMENTS else ""
    return marker + _extract_statements(token.source)


def _merge_markers(markers: str) -> str:
    """Reduce the adjacent `markers` to one, in the precedence order _PARAGRAPH, _LINE, _SPACE.

    If `markers` contains _BREAK, return it unchanged, because each `<br>` adds a line break.
    """
    return markers if _BREAK in markers else max(markers)


@lru_cache(maxsize=64)
def _resolve_whitespace(markers: str) -> str:
    separator = "\n\n" if _PARAGRAPH in markers else "\n" if _LINE in markers else " "
    return "\n" * max(markers.count(_BREAK), len(separator)) if _BREAK in markers else separator


def _format_link(match: re.Match[str]) -> str:
    url, label = match[1].strip(), match[2].strip("\x01\x02\x03\x04 ")
    if not label or not url or url.startswith("#") or label in (url, url.partition(":")[2]):
        return match[2]
    return f"{label} ({url})"
