"""SMS: plain text, with HTML converted to text and the number of segments counted."""

from tocsin.models.base import Json
from tocsin.models.content import Content
from tocsin_renderer.channels.base import ChannelRenderer, extract_subject_and_text
from tocsin_renderer.engine.compiler import RenderMode
from tocsin_renderer.engine.escaping import EscapingProfile
from tocsin_renderer.engine.html.to_text import convert_html_to_text
from tocsin_renderer.engine.html.tokenizer import has_html
from tocsin_renderer.formatting.truncation import truncate_text
from tocsin_renderer.pipeline.template_fields import TemplateFields

MAX_SMS_CHARACTERS = 1600
# One no-break space would switch the message from GSM-7 to UCS-2, which at least doubles the price.
SMS_MODE = RenderMode(EscapingProfile(html_to_text="if_present", uses_ascii_spaces=True))

_GSM_BASIC = frozenset(
    "@£$¥èéùìòÇ\nØø\rÅåΔ_ΦΓΛΩΠΨΣΘΞÆæßÉ !\"#¤%&'()*+,-./0123456789:;<=>?"
    "¡ABCDEFGHIJKLMNOPQRSTUVWXYZÄÖÑÜ§¿abcdefghijklmnopqrstuvwxyzäöñüà"
)
_GSM_EXTENDED = frozenset("\f^{}\\[~]|€")
"""The characters that GSM-7 encodes as two septets."""
_GSM_ALPHABET = _GSM_BASIC | _GSM_EXTENDED


class SmsRenderer(ChannelRenderer):
    def render_template(self, fields: TemplateFields) -> Json:
        return {"text": fields.render_text("text", SMS_MODE)}

    def format_raw_content(self, content: Content) -> Json:
        subject, text = extract_subject_and_text(content)
        return {"text": (convert_html_to_text(text, lenient=True) if has_html(text) else text) or subject}

    def apply_limits(self, values: Json) -> Json:
        # The default suffix, "…", is not in GSM-7 and would more than double the number of segments.
        text = truncate_text(values["text"], MAX_SMS_CHARACTERS, suffix="...")
        return {"text": text, "segments": count_segments(text)}


def count_segments(text: str) -> int:
    if len(text) <= 160 and _GSM_BASIC.issuperset(text):
        return 1
    if _GSM_ALPHABET.issuperset(text):
        sizes = [1 + (character in _GSM_EXTENDED) for character in text]
        single_capacity, multipart_capacity = 160, 153
    else:
        sizes = [1 + (character > "\uffff") for character in text]
        single_capacity, multipart_capacity = 70, 67
    if sum(sizes) <= single_capacity:
        return 1
    segment_count, segment_size = 1, 0
    for size in sizes:
        segment_size += size
        if segment_size > multipart_capacity:  # A two-unit character moves to the next segment unsplit.
            segment_count, segment_size = segment_count + 1, size
    return segment_count


RENDERER = SmsRenderer()
