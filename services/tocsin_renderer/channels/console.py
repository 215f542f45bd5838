"""The console channel, which writes a subject and a text to the sender's log."""

from tocsin.models.base import Json
from tocsin.models.content import Content
from tocsin_renderer.channels.base import ChannelRenderer, extract_subject_and_text
from tocsin_renderer.formatting.truncation import to_single_line
from tocsin_renderer.pipeline.template_fields import TemplateFields


class ConsoleRenderer(ChannelRenderer):
    def render_template(self, fields: TemplateFields) -> Json:
        return {"subject": fields.render_text("subject"), "text": fields.render_text("text")}

    def format_raw_content(self, content: Content) -> Json:
        subject, text = extract_subject_and_text(content)
        return {"subject": subject, "text": text}

    def apply_limits(self, values: Json) -> Json:
        # `values` may come from a fallback channel, so use its title as the subject and drop other fields.
        subject = to_single_line(values.get("subject") or values.get("title") or "")
        return {"subject": subject or None, "text": values["text"]}


RENDERER = ConsoleRenderer()
