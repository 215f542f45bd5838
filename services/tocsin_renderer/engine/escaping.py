"""Escaping profiles, which stop a substituted value from being interpreted as markup.

This module has the profiles for general formats. A channel with a format of its own defines the profile in
its module under `tocsin_renderer.channels`.
"""

import html
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tocsin_renderer.engine.html.tokenizer import (
    ATTRIBUTE,
    STYLE_ELEMENT,
    TAG,
    get_attribute_value,
    unescape_html,
)
from tocsin_renderer.engine.read_only import SafeString, serialize_json
from tocsin_renderer.engine.syntax import OUTPUT_PLACEHOLDER, PLACEHOLDER_START, TagPlaceholders

_IGNORED_URL_CHARACTERS = re.compile(r"[\x00-\x20]+")
_UNSAFE_SCHEME = re.compile(r"javascript:|vbscript:|file:|data:(?!image/(?:png|gif|jpeg|webp)[;,])", re.I)
_SAFE_URL_PREFIX = re.compile(r"https?:|mailto:|tel:|[/#?]", re.IGNORECASE)
_URL_ATTRIBUTES = ("action", "background", "data", "formaction", "href", "poster", "src", "xlink:href")
_OUTPUT = re.compile(OUTPUT_PLACEHOLDER)
_UNSAFE_CSS_CHARACTER = re.compile(r"[;{}<>\\]")


@dataclass(frozen=True, eq=False)
class EscapingProfile:
    """The rules for substituting values into one output format.

    Profiles are compared by identity in cache keys, so define each profile as a module constant. Profiles are
    pickled for the sandbox process, so every function in a profile must be defined at module level.
    """

    escape: Callable[[str], str] | None = None
    """Applied to every substituted value."""
    insert_filters: Callable[[str, TagPlaceholders], str] | None = None
    """Runs at compile time, and wraps values in `filters` where `escape` is not sufficient, as in a URL."""
    filters: Mapping[str, Callable[[Any], Any]] = field(default_factory=dict)
    """The filters that `insert_filters` uses. Names start with `__`, which templates cannot reference."""
    postprocess: Callable[[str], str] | None = None
    """Applied to the output of every render."""
    html_to_text: Literal["never", "always", "if_present"] = "never"
    """When to convert the source from HTML to text. Unless "never", values marked safe are converted too."""
    inlines_css: bool = False
    uses_ascii_spaces: bool = False
    """Whether the date and number filters replace no-break spaces with U+0020."""
    outputs_json: bool = False
    """Whether values are serialized as JSON."""


def sanitize_url(url: str) -> str:
    """Return `url`, or "" if its scheme can execute code or read a file. Custom app schemes are allowed."""
    return "" if _UNSAFE_SCHEME.match(_IGNORED_URL_CHARACTERS.sub("", url)) else url.strip()


def escape_html_text(text: str) -> str:
    """Escape `&`, `<` and `>`, but not quotes."""
    return html.escape(text, quote=False)


def _insert_html_filters(source: str, placeholders: TagPlaceholders) -> str:
    """Quote every attribute that contains a `{{ }}` tag, and add filters that sanitize URL and CSS values."""

    def wrap_css_values(css: str, filter_name: str) -> str:
        return _OUTPUT.sub(lambda output: placeholders.add_output_filter(output[0], filter_name), css)

    def rewrite_attribute(match: re.Match[str]) -> str:
        name, value = match[1].lower(), get_attribute_value(match)
        if not _OUTPUT.search(value):
            return match[0]
        if name in _URL_ATTRIBUTES and _OUTPUT.fullmatch(value):
            value = placeholders.add_output_filter(value, "__url")
        elif name in _URL_ATTRIBUTES and not _SAFE_URL_PREFIX.match(value):
            value = placeholders.wrap_in_filter(value, "__href")
        elif name == "style":
            value = wrap_css_values(value, "__style_attribute")
        quote = "'" if '"' in value else '"'
        return f"{match[1]}={quote}{value}{quote}"

    def rewrite_tag(tag: re.Match[str]) -> str:
        return ATTRIBUTE.sub(rewrite_attribute, tag[0]) if PLACEHOLDER_START in tag[0] else tag[0]

    source = STYLE_ELEMENT.sub(
        lambda style: style[1] + wrap_css_values(style[2], "__style") + style[3], source
    )
    return TAG.sub(rewrite_tag, source)


def _sanitize_href(escaped: str) -> str:
    return SafeString(escaped if escaped.startswith("http") or sanitize_url(unescape_html(escaped)) else "")


def _to_unescaped_text(value: Any) -> str:
    if isinstance(value, str):
        return unescape_html(value) if hasattr(value, "__html__") else value
    return "" if value is None else serialize_json(value)


def _sanitize_url_value(value: Any) -> Any:
    is_http = type(value) is str and value.startswith("http")
    return value if is_http or sanitize_url(_to_unescaped_text(value)) else ""


def _sanitize_css_value(value: Any) -> str:
    # Removing a character can join `/` and `*`, so comment delimiters are split afterwards.
    return _UNSAFE_CSS_CHARACTER.sub("", _to_unescaped_text(value)).replace("/*", "/ *")


def _sanitize_style_element(value: Any) -> str:
    return SafeString(_sanitize_css_value(value))


NO_ESCAPING = EscapingProfile()
JSON_ESCAPING = EscapingProfile(outputs_json=True)
HTML_ESCAPING = EscapingProfile(
    escape=html.escape,
    insert_filters=_insert_html_filters,
    filters={
        "__href": _sanitize_href,
        "__url": _sanitize_url_value,
        "__style": _sanitize_style_element,
        "__style_attribute": _sanitize_css_value,
    },
    inlines_css=True,
)
