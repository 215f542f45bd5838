"""Webhooks: an arbitrary JSON payload."""

from tocsin.models.base import Channel, Json
from tocsin.models.content import Content
from tocsin_renderer.channels.base import ChannelRenderer
from tocsin_renderer.pipeline.template_fields import TemplateFields


class WebhookRenderer(ChannelRenderer):
    def render_template(self, fields: TemplateFields) -> Json:
        has_payload = fields.find_field("payload") is not None
        return {"payload": fields.render_json("payload") if has_payload else fields.context.get("data")}

    def format_raw_content(self, content: Content) -> Json:
        return {"payload": content.payload or content.model_dump(mode="json", exclude_none=True)}

    def build_content(self, channel: Channel, values: Json) -> Content:
        """Return the payload unchanged: it cannot be truncated, and an empty payload is valid."""
        return Content(**values)


RENDERER = WebhookRenderer()
