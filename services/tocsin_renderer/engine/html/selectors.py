"""Matches CSS selectors against the start tags of a document, without serializing the document again.

An HTML serializer would alter conditional comments, VML and the position of tag placeholders. So css_inline
is used only as a selector engine, on a copy: each selector sets a custom property that is named after its
index, and the copy's `style` attributes then list the matching selectors in cascade order.
"""

import re
from collections.abc import Iterable
from functools import lru_cache

import css_inline

from tocsin_renderer.engine.html.tokenizer import (
    COMMENT_REST,
    STYLE_CONTENT,
    TAG_ATTRIBUTES,
    find_attribute,
    get_attribute_value,
)
from tocsin_renderer.engine.syntax import PLACEHOLDER_START, STATEMENT_PLACEHOLDER

# Group 2 is a comment or a <style> element. Groups 3 and 4 are a start tag, split after its name. The `<` is
# outside the alternatives, because `re` searches several times faster for a pattern with a literal prefix.
_START_TAG = re.compile(
    rf"(<)(?:(!--{COMMENT_REST}|(?i:style)\b{STYLE_CONTENT})"
    rf"|([A-Za-z][A-Za-z0-9:-]*+)(?=[\s/>{PLACEHOLDER_START}])({TAG_ATTRIBUTES}>))"
)
_MATCHES = re.compile(r' style="((?:--s\d+:0;?)++)(?:--tag: ?(\d+))?')
_STATEMENT = re.compile(STATEMENT_PLACEHOLDER)
_GROUP_COUNT = 5


# The messages of one template have mostly the same start tags.
@lru_cache(maxsize=128)
def _read_attribute(source: str, name: str) -> str:
    match = find_attribute(source, name)
    return get_attribute_value(match) if match else ""


@lru_cache(maxsize=128)
def _write_attribute(source: str, name: str, value: str) -> str:
    attribute = f'{name}="{value.replace('"', "&quot;")}"'
    if match := find_attribute(source, name.lower()):
        return source[: match.start()] + attribute + source[match.end() :]
    is_self_closing = source.endswith(('"/>', "'/>", " />")) or source == "/>"
    end = len(source) - (2 if is_self_closing else 1)
    return f"{source[:end].rstrip()} {attribute}{source[end:]}"


class SplitDocument:
    """A document whose start tags can be edited by index."""

    def __init__(self, html: str) -> None:
        self._parts = [part or "" for part in _START_TAG.split(html)]

    def get_tag_name(self, index: int) -> str:
        return self._parts[index].lower()

    def get_attribute(self, index: int, name: str) -> str:
        return _read_attribute(self._parts[index + 1], name)

    def set_attribute(self, index: int, name: str, value: str) -> None:
        """Add or replace an attribute. `value` must be escaped, except for its quotes."""
        self._parts[index + 1] = _write_attribute(self._parts[index + 1], name, value)

    def build_probe(self) -> str:
        """Return a copy in which each start tag's first `style` attribute holds its index."""
        parts = self._parts.copy()
        # Otherwise _MATCHES would also match text that resembles a match list.
        parts[::_GROUP_COUNT] = [text.replace("--s", "--x") for text in parts[::_GROUP_COUNT]]
        for index in range(3, len(parts), _GROUP_COUNT):
            if parts[index]:
                parts[index] += f' style="--tag:{index}" '
            else:
                parts[index - 2] = parts[index - 1] = ""
        return _STATEMENT.sub("", "".join(parts))

    def serialize(self) -> str:
        return "".join(self._parts)


class SelectorMatcher:
    def __init__(self, patterns: Iterable[tuple[int, str]]) -> None:
        """`patterns` are selectors, each with the number that identifies it in the results."""
        css = "".join(f"{pattern}{{--s{number}:0}}" for number, pattern in patterns)
        self._inliner = css_inline.CSSInliner(
            extra_css=css, style_tags="remove", link_tags="remove", minify_css=True
        )

    def find_matches(self, document: SplitDocument) -> list[tuple[str, int | None]]:
        """Return the match list and the tag index of each element that matches a selector.

        `parse_match_list` decodes a match list. An element without a start tag has the index None.
        """
        matches = _MATCHES.findall(self._inliner.inline(document.build_probe()))
        return [(match_list, int(index) if index else None) for match_list, index in matches]


def parse_match_list(match_list: str) -> list[int]:
    """Return the numbers of the selectors in `match_list`, from the lowest precedence to the highest."""
    return [int(number) for number in re.findall(r"--s(\d+)", match_list)]
