"""Copies the CSS of `<style>` elements into `style` attributes, for mail clients that ignore stylesheets.

Only those elements and attributes change. Nothing is read from the file system or the network.
"""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import NamedTuple

from tocsin_renderer.engine.html.cascade import Element, plan_inlining
from tocsin_renderer.engine.html.selectors import SelectorMatcher, SplitDocument, parse_match_list
from tocsin_renderer.engine.html.stylesheet import Declaration, Stylesheet, parse_declarations
from tocsin_renderer.engine.html.to_text import HIDING_DECLARATION, convert_html_to_text
from tocsin_renderer.engine.html.tokenizer import (
    COMMENT_REST,
    STYLE_CONTENT,
    STYLE_ELEMENT,
    TAG_ATTRIBUTES,
    HtmlToken,
    unescape_html,
)
from tocsin_renderer.engine.sandbox import require_sandbox
from tocsin_renderer.engine.syntax import split_words

INLINE_ONLY_STYLE = "<style data-inline-only>"
"""If a document has this start tag, only that element is inlined, and it is then removed."""

# The output size can be the product of the number of tags and the number of declarations.
_MAX_IN_PROCESS_SIZE = 32 * 1024
_MAX_IN_PROCESS_WORK = 100_000
_UNSTYLED_ELEMENTS = split_words("base head link meta script title")
_COMMENT_OR_STYLE = re.compile(
    rf"<(?=[!s])(?:(?P<start_tag>style\b{TAG_ATTRIBUTES}>)(?P<css>{STYLE_CONTENT})(?P<end_tag></style\s*>|\Z)"
    rf"|!--(?!\[if\b|\s*<!\[endif){COMMENT_REST}"
    r"|(?P<condition>!(?:--)?\[if\b[^\]<]*+\]>|!\[endif\]))",
    re.IGNORECASE,
)
_HIDDEN_MARKUP = re.compile(r"<!--\[if\b((?:[^-]++|-(?!->))*+)", re.IGNORECASE)
_VISIBILITY_PROPERTY = re.compile(r"(?:display|visibility|opacity|height|overflow)\s*:", re.IGNORECASE)
_GAP = "\ufdd2"
_VALUE_START = r""">|"(?:(?<= href=")|(?<= src=")|(?<= alt=")|(?<= title="))"""
_IDENTIFIER_START = r'"(?<= id=")|d(?<= d)ata-(?!css-inline)[\w-]++="'
_VALUE = r"""(?<=>)\s*+[^\s<>][^<>]*+(?=<)|(?<=")[^"<>]++(?=")"""
_UNMATCHED_VALUE = re.compile(f"({_VALUE_START})({_VALUE})")
_UNMATCHED_VALUE_OR_IDENTIFIER = re.compile(f"({_VALUE_START}|{_IDENTIFIER_START})({_VALUE})")
# Any `#` may start an id selector, unless it starts a color at the end of a declaration.
_IDENTIFIER_SELECTOR = re.compile(r"\[\s*(?i:id|data-)|#(?!\w++\s*+[;}!])")
_STYLE_START = re.compile(r"<style", re.IGNORECASE)
_VALUE_SELECTOR = re.compile(r"\[\s*(?i:href|src|alt|title)")
_NAME = re.compile(r"[\w-]+")

_Sources = tuple[tuple[str, bool], ...]
"""The CSS of each `<style>` element, and whether the element is conditional."""
_ElementKey = tuple[str, str | None]
"""An element's match list, and its `style` attribute. The attribute is None if there is no start tag."""


class StyleElement(NamedTuple):
    start_tag: str
    css: str
    end_tag: str
    span: tuple[int, int]
    is_conditional: bool


def iter_style_elements(html: str) -> Iterator[StyleElement]:
    """Yield the `<style>` elements of `html`, including those in conditional comments."""
    is_in_condition = False
    for match in _COMMENT_OR_STYLE.finditer(html):
        if match["start_tag"]:
            tag = f"<{match['start_tag']}"
            is_conditional = is_in_condition or _is_excluded_from_inlining(tag)
            yield StyleElement(tag, match["css"], match["end_tag"], match.span(), is_conditional)
        elif match["condition"]:
            is_in_condition = match[0].lower() != "<![endif]"


def _is_excluded_from_inlining(start_tag: str) -> bool:
    if start_tag == "<style>":
        return False
    media = HtmlToken(start_tag).get_attribute("media").strip().lower()
    return media not in ("", "all", "screen") or "data-css-inline" in start_tag


def extract_inlined_css(html: str, only_marked: bool) -> str:
    """Return the CSS of the `<style>` elements or, with `only_marked`, that of INLINE_ONLY_STYLE."""
    styles = iter_style_elements(html)
    return "".join(style.css for style in styles if not only_marked or style.start_tag == INLINE_ONLY_STYLE)


def inline_css(html: str) -> str:
    """Return `html` with inline styles, and with only the rules that inline styles cannot replace."""
    # The messages of one template usually differ only in their text, URLs, ids and `data-` attributes. So
    # remove those that no selector reads, and cache the result for the remaining markup.
    start = html.rfind("</style")
    if (
        start < 0
        or _GAP in html
        or _STYLE_START.search(html, start)
        or _VALUE_SELECTOR.search(html, 0, start)
    ):
        return _inline_document(html)
    pattern = (
        _UNMATCHED_VALUE if _IDENTIFIER_SELECTOR.search(html, 0, start) else _UNMATCHED_VALUE_OR_IDENTIFIER
    )
    parts = pattern.split(html[start:])
    values, parts[2::3] = parts[2::3], [_GAP] * (len(parts) // 3)
    markup = _inline_markup(html[:start] + "".join(parts))
    output = [""] * (len(markup) + len(values))
    output[::2], output[1::2] = markup, values
    return "".join(output)


@lru_cache(maxsize=32)
def _inline_markup(html: str) -> list[str]:
    return _inline_document(html).split(_GAP)


def _inline_document(html: str) -> str:
    styles = list(iter_style_elements(html))
    if INLINE_ONLY_STYLE in html:
        styles = [style for style in styles if style.start_tag == INLINE_ONLY_STYLE]
        return STYLE_ELEMENT.sub(
            lambda style: "" if style[1] == INLINE_ONLY_STYLE else style[0],
            _apply_styles(html, styles, ignores_conditions=True)[0],
        )
    html, stylesheets = _apply_styles(html, styles, ignores_conditions=False)
    output, position = [], 0
    for css, style in zip(stylesheets, iter_style_elements(html), strict=False):
        output += [html[position : style.span[0]], f"{style.start_tag}{css}{style.end_tag}" if css else ""]
        position = style.span[1]
    return "".join(output) + html[position:]


def extract_visibility_css(html: str) -> str:
    """Return the unconditional rules that decide which elements are hidden, or "" if none hides any."""
    styles = list(iter_style_elements(html))
    if not any(HIDING_DECLARATION.search(style.css) for style in styles):
        return ""
    sources = _list_sources(styles)
    with _limit_resources(html, sources):
        selectors = _compile_stylesheet(sources, True)[0].selectors
    rules = {selector.rule: None for selector in selectors if not selector.is_conditional}
    css = "".join(rule.source for rule in rules if _VISIBILITY_PROPERTY.search(rule.source))
    return css if HIDING_DECLARATION.search(css) else ""


def inline_unconditional_css(html: str) -> str:
    """Return `html` with the inline styles that apply if no media query or other condition is met."""
    return _apply_styles(html, list(iter_style_elements(html)), ignores_conditions=True)[0]


def convert_styled_html_to_text(html: str) -> str:
    """Return the text of `html`, without the elements that its stylesheets hide."""
    return convert_html_to_text(inline_unconditional_css(html) if extract_visibility_css(html) else html)


def _list_sources(styles: list[StyleElement]) -> _Sources:
    return tuple((style.css, style.is_conditional) for style in styles)


def _limit_resources(html: str, sources: _Sources) -> AbstractContextManager[None]:
    css = "".join([source for source, _ in sources])
    work = html.count("<") * css.count(":") * (1 + css.count(",") // 16)
    is_cheap = len(html) <= _MAX_IN_PROCESS_SIZE and work <= _MAX_IN_PROCESS_WORK
    return nullcontext() if is_cheap else require_sandbox(css)


def _apply_styles(html: str, styles: list[StyleElement], ignores_conditions: bool) -> tuple[str, list[str]]:
    """Return `html` with new `style` attributes, and the new CSS for each of `styles`."""
    sources = _list_sources(styles)
    with _limit_resources(html, sources):
        return _write_attributes(html, sources, ignores_conditions)


def _write_attributes(html: str, sources: _Sources, ignores_conditions: bool) -> tuple[str, list[str]]:
    document = SplitDocument(html)
    keys_by_index: dict[int, _ElementKey] = {}
    implied_keys: list[_ElementKey] = []
    for match_list, index in _compile_stylesheet(sources, ignores_conditions)[1].find_matches(document):
        if index is None:
            implied_keys.append((match_list, None))
        elif document.get_tag_name(index) not in _UNSTYLED_ELEMENTS:
            keys_by_index[index] = match_list, document.get_attribute(index, "style")
    attributes, stylesheets = _plan_styles(
        sources,
        ignores_conditions,
        frozenset([*keys_by_index.values(), *implied_keys]),
        "".join(_HIDDEN_MARKUP.findall(html)),
    )
    for index, key in keys_by_index.items():
        if style := attributes[key]:
            document.set_attribute(index, "style", style)
    return document.serialize(), stylesheets


# A template that is inlined for each message has the same CSS, and usually the same elements, every time.
@lru_cache(maxsize=32)
def _compile_stylesheet(sources: _Sources, ignores_conditions: bool) -> tuple[Stylesheet, SelectorMatcher]:
    stylesheet = Stylesheet()
    for css, is_conditional in sources:
        stylesheet.add_element(css, is_conditional)
    if any("keyframes" in css for css, _ in sources):  # An `!important` declaration overrides animations.
        for selector in stylesheet.selectors:
            selector.rule.is_promotable = False
    return stylesheet, SelectorMatcher(
        (number, selector.pattern)
        for number, selector in enumerate(stylesheet.selectors)
        if not (ignores_conditions and selector.is_conditional)
    )


@lru_cache(maxsize=64)
def _plan_styles(
    sources: _Sources, ignores_conditions: bool, keys: frozenset[_ElementKey], hidden_markup: str
) -> tuple[dict[_ElementKey, str], list[str]]:
    """Return the new `style` attribute for each of `keys`, and the new CSS for each of `sources`."""
    stylesheet = _compile_stylesheet(sources, ignores_conditions)[0]
    plan = plan_inlining(
        {
            (match_list, style): Element(
                [stylesheet.selectors[number] for number in parse_match_list(match_list)],
                None if style is None else parse_declarations(unescape_html(style)),
            )
            for match_list, style in keys
        }
    )
    # The elements in a conditional comment get no inline styles, so keep the rules that could match them.
    if hidden_names := {*_NAME.findall(STYLE_ELEMENT.sub("", hidden_markup).lower())} - {"if", "endif"}:
        for selector in stylesheet.selectors:
            compounds = re.split(r"[\s>+~]+", re.sub(r":[\w-]+(?:\(.*?\))?", "", selector.pattern.lower()))
            if any(hidden_names.issuperset(_NAME.findall(compound)) for compound in compounds):
                plan.removed.discard(selector.rule)
    attributes = {key: _format_attribute(items, key[1] or "") for key, items in plan.inlined.items()}
    return attributes, stylesheet.serialize_elements(plan.removed, plan.promoted)


def _format_attribute(declarations: list[Declaration], own_style: str) -> str:
    """Return the `style` attribute that combines `declarations` with `own_style`, or "" to leave it as is."""

    def serialize_declarations(is_important: bool) -> str:
        texts = (item.serialize() for item in declarations if item.is_important == is_important)
        # Single quotes need no character reference, which some mail clients do not decode in CSS.
        return "".join(text if "'" in text else text.replace('"', "'") for text in texts).replace(
            "&", "&amp;"
        )

    if not declarations:
        return ""
    normal, important = serialize_declarations(False), serialize_declarations(True)
    separator = ";" if important and own_style.strip() else ""
    return normal + own_style + separator + important
