"""Finds and replaces the http and https links in HTML and in plain text, in linear time."""

import html
import re
import unicodedata
from collections.abc import Callable
from html.entities import html5

from tocsin_renderer.engine.html.tokenizer import ATTRIBUTE, get_attribute_value, unescape_html

LinkReplacer = Callable[[str], str | None]
"""Returns the replacement of a URL, or None to leave it unchanged."""

# Comments are searched too, because Outlook renders its conditional comments, in which a button is a VML
# shape. A match never fails after the tag's name, so an unclosed tag or quote is scanned only once.
_LINK_TAG = re.compile(r"""<(?:a|area|v:[a-z]++)\s(?:=\s*+"[^"]*+"?|=\s*+'[^']*+'?|[^>])*+""", re.IGNORECASE)
_CHARACTER_REFERENCE = re.compile(r"&(#?\w++;)")
_TEXT_URL = re.compile(r"""(?<![A-Za-z0-9])https?://[^\s<>"]++""", re.IGNORECASE)
_OPENING_BRACKETS = {")": "(", "]": "[", "}": "{"}


def _decode_href(value: str) -> str:
    """Return the URL that a browser reads from the attribute `value`.

    `html.unescape` follows the rules for text, which would turn the query `?a=1&copy=2` into `?a=1©=2`.
    """
    url = _CHARACTER_REFERENCE.sub(
        lambda match: unescape_html(match[0]) if match[1][0] == "#" else html5.get(match[1], match[0]), value
    )
    return re.sub(r"[\t\r\n]", "", url).strip(" ")


def rewrite_html_links(source: str, replace: LinkReplacer) -> tuple[str, set[str]]:
    """Return `source` with its links replaced, and the URLs of the tags that have `data-track="false"`."""
    excluded_urls = set()

    def rewrite_tag(tag: re.Match[str]) -> str:
        # If an attribute is repeated, the first one applies.
        attributes = {match[1].lower(): match for match in reversed([*ATTRIBUTE.finditer(tag[0])])}
        if not (href := attributes.get("href")):
            return tag[0]
        url = _decode_href(get_attribute_value(href))
        if (option := attributes.get("data-track")) and get_attribute_value(option).lower() == "false":
            excluded_urls.add(url)
        elif replacement := replace(url):
            return f'{tag[0][: href.start()]}href="{html.escape(replacement)}"{tag[0][href.end() :]}'
        return tag[0]

    return _LINK_TAG.sub(rewrite_tag, source), excluded_urls


def _strip_trailing_punctuation(url: str) -> str:
    """Remove the punctuation of the surrounding sentence, and closing brackets that `url` does not open."""
    unopened = {
        closing: url.count(closing) - url.count(opening) for closing, opening in _OPENING_BRACKETS.items()
    }
    end = len(url)
    for character in reversed(url):
        if unopened.get(character, 0) > 0:
            unopened[character] -= 1
        elif character not in ".,;:!?'*" and (
            character.isascii() or unicodedata.category(character)[0] != "P"
        ):
            break
        end -= 1
    return url[:end]


def rewrite_text_links(text: str, replace: LinkReplacer) -> str:
    def rewrite_url(match: re.Match[str]) -> str:
        url = _strip_trailing_punctuation(match[0])
        # Characters outside ASCII may be the rest of a sentence, in a language that has no spaces.
        replacement = replace(url) if url.isascii() else None
        return replacement + match[0][len(url) :] if replacement else match[0]

    return _TEXT_URL.sub(rewrite_url, text)
