"""A minimal HTML tokenizer for text with tag placeholders, which a tree-building parser would restructure."""

import re
from collections.abc import Iterator
from html import unescape
from typing import NamedTuple

from tocsin_renderer.engine.syntax import PLACEHOLDER_END, PLACEHOLDER_START, split_words

TAG_ATTRIBUTES = r"""(?:[^<>"']++|"[^"]*+"|'[^']*+')*+"""
TAG = re.compile(rf"<(/?)([A-Za-z][A-Za-z0-9:-]*+)(?=[\s/>{PLACEHOLDER_START}])({TAG_ATTRIBUTES})>")
ATTRIBUTE = re.compile(
    rf"""(?<![^\s/"'{PLACEHOLDER_END}])([A-Za-z][\w:-]*+)\s*+=\s*+(?:"([^"]*+)"|'([^']*+)'|([^\s>]++))"""
)
STYLE_CONTENT = r"(?:[^<]++|<(?!/(?i:style)\s*>))*+"
STYLE_ELEMENT = re.compile(rf"(<style\b{TAG_ATTRIBUTES}>)({STYLE_CONTENT})(</style\s*>|\Z)", re.IGNORECASE)
COMMENT_REST = r"(?:-?>|(?:[^-]++|-(?!->))*+(?:-->|\Z))"
"""Matches what follows the `<!--` of a comment."""
_TAG_OR_COMMENT = re.compile(rf"<!--{COMMENT_REST}|<![^<>]*+>|{TAG.pattern}")
_LONG_REFERENCE = re.compile(r"&#(?=[0-9]{9})0*([0-9]{1,8})[0-9]*+")

VOID_ELEMENTS = split_words("area base br col embed hr img input link meta source track wbr")
PARAGRAPH_ELEMENTS = split_words("blockquote dl h1 h2 h3 h4 h5 h6 hr ol p pre table ul")
"""Elements that are separated by a blank line in plain text."""
LINE_ELEMENTS = split_words("address article center dd div dt footer header li main section tr")
"""Elements that start a new line in plain text."""
_KNOWN_ELEMENTS = split_words(
    "a abbr b big body cite code del em font head html i ins mark s script small span strike strong style "
    "sub sup tbody td tfoot th thead title tt u"
).union(VOID_ELEMENTS, PARAGRAPH_ELEMENTS, LINE_ELEMENTS)


class HtmlToken(NamedTuple):
    """A start tag, an end tag, text or a comment. Only tags have a `name`."""

    source: str
    name: str = ""
    is_end_tag: bool = False
    is_comment: bool = False

    def get_attribute(self, name: str) -> str:
        match = find_attribute(self.source, name)
        return get_attribute_value(match) if match else ""

    def is_known_tag(self) -> bool:
        """Return whether this is a standard HTML tag, and not text such as `<ops>` or `a<b and c>d`."""
        attributes = self.source[len(self.name) + 1 + self.is_end_tag : -1].strip(" /")
        return self.name in _KNOWN_ELEMENTS and (not attributes or "=" in attributes)


def find_attribute(tag: str, name: str) -> re.Match[str] | None:
    """Return the first match of ATTRIBUTE in `tag` that has the lower-case `name`."""
    if name not in tag.lower():
        return None
    return next((match for match in ATTRIBUTE.finditer(tag) if match[1].lower() == name), None)


def get_attribute_value(match: re.Match[str]) -> str:
    """Return the unquoted value from a match of ATTRIBUTE."""
    return match[2] or match[3] or match[4] or ""


def tokenize_html(html: str) -> Iterator[HtmlToken]:
    position = 0
    for match in _TAG_OR_COMMENT.finditer(html):
        if position < match.start():
            yield HtmlToken(html[position : match.start()])
        yield HtmlToken(match[0], (match[2] or "").lower(), bool(match[1]), is_comment=not match[2])
        position = match.end()
    if position < len(html):
        yield HtmlToken(html[position:])


def unescape_html(text: str) -> str:
    """Decode the character references in `text`.

    `html.unescape` raises ValueError for a number with over 4,300 digits, so each number is first truncated.
    Any number with 8 significant digits decodes to U+FFFD.
    """
    return unescape(_LONG_REFERENCE.sub(r"&#\1", text) if "&#" in text else text)


def has_html(text: str) -> bool:
    return "<" in text and any(token.is_known_tag() for token in tokenize_html(text))
