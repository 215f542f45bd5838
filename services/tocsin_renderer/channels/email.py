"""Email: HTML or MJML, a plain text alternative, branding overrides, headers and attachments."""

from tocsin.models.base import Channel, Json
from tocsin.models.content import Content
from tocsin_renderer.channels.base import ChannelRenderer, extract_subject_and_text
from tocsin_renderer.engine.compiler import PLAIN_MODE, RenderMode
from tocsin_renderer.engine.errors import RenderError
from tocsin_renderer.engine.escaping import HTML_ESCAPING, NO_ESCAPING, EscapingProfile
from tocsin_renderer.engine.html.to_text import is_blank_html
from tocsin_renderer.formatting.attachments import render_attachments
from tocsin_renderer.formatting.email_headers import render_email_headers
from tocsin_renderer.formatting.truncation import to_single_line
from tocsin_renderer.pipeline.template_fields import TemplateField, TemplateFields

_DERIVED_TEXT = EscapingProfile(html_to_text="always")
_HEADER_FIELDS = frozenset(("from_", "reply_to", "cc", "bcc", "headers"))


class EmailRenderer(ChannelRenderer):
    supports_overrides = True

    def render_template(self, fields: TemplateFields) -> Json:
        values = render_email_body(fields)
        if fields.has_any_field(_HEADER_FIELDS):
            values |= render_email_headers(fields)
        if attachments := render_attachments(fields):
            values["attachments"] = attachments
        return values

    def format_raw_content(self, content: Content) -> Json:
        subject, text = extract_subject_and_text(content)
        return {"subject": subject, "text": text, "html": content.html}

    def build_content(self, channel: Channel, values: Json) -> Content:
        html, is_text_derived = values["html"], values.pop("is_text_derived", False)
        if html and not is_text_derived and is_blank_html(html):
            values["html"] = html = None  # A mail client would show the blank HTML instead of the text.
        if not (values["text"] or "").strip() and (not html or is_blank_html(html)):
            raise RenderError("the rendered email body is empty; use the step's `if` to skip such messages")
        if not values["subject"]:
            raise RenderError("the rendered email subject is empty; give its variables a `default`")
        return super().build_content(channel, values)


def render_email_body(fields: TemplateFields, block: str | None = None) -> Json:
    """Render `subject`, `html` and `text`. If `block` is set, render only that block, without the layout."""

    def build_markup_mode(profile: EscapingProfile, field: TemplateField) -> RenderMode:
        # An MJML fragment does not compile on its own, so MJML is always rendered with its layout.
        return RenderMode(profile, "mjml") if field.name == "mjml" else RenderMode(profile, "html", block)

    def render_with_overrides(name: str, mode: RenderMode) -> tuple[TemplateField | None, str | None]:
        """Return the field `name` and its rendered output, or (None, None) if the field is not set.

        The first branding override that renders without an error replaces the template's own field.
        """
        for location, override in fields.overrides:
            if source := getattr(override, name):
                override_field = TemplateField(name, source, location)
                try:
                    return override_field, fields.render_field(override_field, mode)
                except RenderError as error:
                    fields.warnings.append(f"skipped the override {error}")
        field = fields.find_field("html", "mjml") if name == "html" else fields.find_field(name)
        if field is None or not field.source:
            return None, None
        field_mode = build_markup_mode(HTML_ESCAPING, field) if name == "html" else mode
        return field, fields.render_field(field, field_mode)

    _, subject = render_with_overrides("subject", PLAIN_MODE)
    html_field, html = render_with_overrides("html", RenderMode(HTML_ESCAPING, "html", block))
    _, text = render_with_overrides("text", RenderMode(NO_ESCAPING, "text", block))
    is_text_derived = text is None
    if is_text_derived and html_field:
        text = fields.render_field(html_field, build_markup_mode(_DERIVED_TEXT, html_field))
    return {
        "subject": to_single_line(subject or ""),
        "html": html and html.strip(),
        "text": text and text.strip(),
        "is_text_derived": is_text_derived,
    }


RENDERER = EmailRenderer()
