"""Sanitizes the JSON blocks of chat messages: Slack blocks and the elements of a Teams card."""

import re
from typing import Any

from tocsin_renderer.engine.escaping import sanitize_url
from tocsin_renderer.formatting.truncation import close_markdown_span, count_utf16_units, truncate_text

_DEFAULT_TEXT_LIMIT = 3000
_TEXT_LIMITS_BY_PARENT = {"header": 150, "button": 75, "fields": 2000}


def sanitize_blocks(node: Any, parent: str = "") -> Any:
    """Return a copy of `node` with unsafe URLs emptied and Block Kit text objects truncated.

    `parent` is the type of the enclosing block, or "fields" for the fields of a section.
    """
    if isinstance(node, list):
        return [sanitize_blocks(item, parent) for item in node]
    if not isinstance(node, dict):
        return node
    block_type = str(node.get("type"))
    result = {
        key: sanitize_blocks(value, key if key == "fields" else block_type) for key, value in node.items()
    }
    for key, value in result.items():
        if key.lower().endswith("url") and isinstance(value, str):
            result[key] = sanitize_url(value)
    if isinstance(text := node.get("text"), str):
        limit = _TEXT_LIMITS_BY_PARENT.get(parent, _DEFAULT_TEXT_LIMIT)
        if block_type == "plain_text":
            result["text"] = truncate_text(text, limit)
        elif block_type == "mrkdwn":
            result["text"] = truncate_mrkdwn(text, limit)
            result.setdefault("verbatim", True)  # Otherwise Slack parses "@channel" in a value as a mention.
    return result


def truncate_mrkdwn(text: str, limit: int) -> str:
    """Truncate Slack mrkdwn to `limit`, without ending inside a link, an entity or a formatted span."""
    if count_utf16_units(text) <= limit:
        return text
    prefix = truncate_text(text, limit - len("…```"), suffix="")
    return close_markdown_span(re.sub(r"<[^<>]*\Z|&\w*\Z", "", prefix), ("```", "`", "*", "_", "~"))
