"""Telegram: text in the subset of HTML that the Bot API accepts."""

import html
from dataclasses import replace

from tocsin.models.base import Json
from tocsin.models.content import Content
from tocsin_renderer.channels.base import ChannelRenderer, extract_subject_and_text
from tocsin_renderer.engine.compiler import RenderMode
from tocsin_renderer.engine.escaping import HTML_ESCAPING, escape_html_text, sanitize_url
from tocsin_renderer.engine.html.tokenizer import (
    LINE_ELEMENTS,
    PARAGRAPH_ELEMENTS,
    HtmlToken,
    tokenize_html,
    unescape_html,
)
from tocsin_renderer.engine.syntax import split_words
from tocsin_renderer.formatting.truncation import count_utf16_units, truncate_text
from tocsin_renderer.pipeline.template_fields import TemplateFields

_MAX_TEXT_CHARACTERS = 4096
_HTML_MODE = RenderMode(replace(HTML_ESCAPING, inlines_css=False))
_ALLOWED_TAGS = split_words("a b blockquote code del em i ins pre s strike strong tg-emoji tg-spoiler u")
_ALLOWED_ATTRIBUTES = {"a": "href", "code": "class", "tg-emoji": "emoji-id"}
_BLOCK_ELEMENTS = PARAGRAPH_ELEMENTS | LINE_ELEMENTS


class TelegramRenderer(ChannelRenderer):
    def render_template(self, fields: TemplateFields) -> Json:
        return {"text": fields.render_text("text", _HTML_MODE)}

    def format_raw_content(self, content: Content) -> Json:
        subject, text = map(html.escape, extract_subject_and_text(content))
        return {"text": f"<b>{subject}</b>\n{text}" if subject else text}

    def apply_limits(self, values: Json) -> Json:
        return {"text": sanitize_telegram_html(values["text"])}


def sanitize_telegram_html(markup: str) -> str:
    """Return `markup` with only the allowed tags, correctly nested, and its text truncated to the limit."""
    output: list[str] = []
    open_tags: list[str] = []
    remaining_length = _MAX_TEXT_CHARACTERS
    tokens = [(token, _extract_text(token)) for token in tokenize_html(markup.strip())]
    if sum(count_utf16_units(text) for _, text in tokens) > remaining_length:
        remaining_length -= len("…")
    for token, text in tokens:
        if count_utf16_units(text) > remaining_length:
            output.append(escape_html_text(truncate_text(text, remaining_length, suffix="")) + "…")
            break
        remaining_length -= count_utf16_units(text)
        output.append(escape_html_text(text))
        is_spoiler = token.name == "span" and (
            token.is_end_tag or token.get_attribute("class") == "tg-spoiler"
        )
        name = "tg-spoiler" if is_spoiler else token.name
        if token.is_end_tag:
            while name in open_tags:
                output.append(f"</{open_tags.pop()}>")
        elif name in _ALLOWED_TAGS and name not in open_tags and not text:
            attribute = _ALLOWED_ATTRIBUTES.get(name, "")
            value = sanitize_url(unescape_html(token.get_attribute(attribute)))
            if value or name != "a":
                open_tags.append(name)
                output.append(f'<{name} {attribute}="{html.escape(value)}">' if value else f"<{name}>")
    return "".join(output).strip() + "".join(f"</{name}>" for name in reversed(open_tags))


def _extract_text(token: HtmlToken) -> str:
    """Return the visible text of `token`.

    An unknown tag is returned as text. `<br>` and the end tag of a block element become a newline.
    """
    if token.is_comment or token.name in _ALLOWED_TAGS:
        return ""
    if not token.is_known_tag():
        return unescape_html(token.source)
    return "\n" if token.name == "br" or (token.is_end_tag and token.name in _BLOCK_ELEMENTS) else ""


RENDERER = TelegramRenderer()
