"""Connects the `cid:` URLs in an email's HTML to its attachments."""

import re
from hashlib import blake2b
from urllib.parse import unquote

from tocsin.models.content import Attachment
from tocsin_renderer.engine.html.tokenizer import unescape_html

_CID_URL = re.compile(r"""(["'])cid:([^<>\n]{1,1000}?)\1|(?<=[(=])cid:([^\s"'<>)]+)""")
# Every provider accepts these ids, and they need no escaping in a header or a URL.
_PORTABLE_ID = re.compile(r"[A-Za-z0-9._@+=-]{1,200}")
_UNMATCHED_WARNING = "the HTML has a `cid:` URL that is not the `content_id` or `filename` of an attachment"


def link_inline_images(
    html: str, attachments: list[Attachment], warnings: list[str], *, replace_ids: bool = False
) -> str:
    """Set the `content_id` of each attachment that `html` references, and return `html` with those ids.

    With `replace_ids`, derive every id from the attachment, so that the items of a digest cannot collide.
    """
    by_reference = {attachment.filename: attachment for attachment in reversed(attachments)}
    by_reference |= {item.content_id: item for item in reversed(attachments) if item.content_id}

    def assign_id(attachment: Attachment, name: str) -> str:
        if replace_ids or not _PORTABLE_ID.fullmatch(name):
            name = blake2b(
                attachment.model_dump_json(exclude={"content_id"}).encode(), digest_size=10
            ).hexdigest()
        attachment.content_id = name
        return name

    def rewrite_url(url: re.Match[str]) -> str:
        reference = unescape_html(url[2] or url[3])
        if not (attachment := by_reference.get(reference) or by_reference.get(unquote(reference))):
            if _UNMATCHED_WARNING not in warnings:
                warnings.append(_UNMATCHED_WARNING)
            return url[0]
        quote = url[1] or ""
        return f"{quote}cid:{attachment.content_id or assign_id(attachment, attachment.filename)}{quote}"

    for attachment in attachments:
        if attachment.content_id and html:
            assign_id(attachment, attachment.content_id)
        else:
            attachment.content_id = None
    return _CID_URL.sub(rewrite_url, html) if "cid:" in html else html
