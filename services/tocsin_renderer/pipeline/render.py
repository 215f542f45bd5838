"""Renders one message. The result depends only on the message and the tenant's TemplateSet."""

from tocsin.models.content import Content
from tocsin_events.messages import RenderRequest
from tocsin_renderer.channels import RENDERERS
from tocsin_renderer.definitions.template_set import TemplateSet, get_branding_chain
from tocsin_renderer.engine.errors import RenderError
from tocsin_renderer.engine.filters import LOCALE_VARIABLE
from tocsin_renderer.formatting.inline_images import link_inline_images
from tocsin_renderer.pipeline.context import build_context
from tocsin_renderer.pipeline.digest import limit_digest_attachments, render_digest_entries
from tocsin_renderer.pipeline.template_fields import TemplateFields


def render_message(message: RenderRequest, template_set: TemplateSet) -> tuple[Content, list[str]]:
    """Return the content of `message` and the warnings for its history, or raise RenderError."""
    channel = message.envelope.channel
    renderer = RENDERERS[channel]
    if message.raw_content and not message.digest:
        if message.envelope.resend_of:  # The content is already rendered and escaped.
            return message.raw_content, []
        return renderer.build_content(channel, renderer.format_raw_content(message.raw_content)), []

    key, branding_chain = message.template, get_branding_chain(message.workspace)
    template, layouts = template_set.resolve_template(key, channel, message.envelope.accepted_at)
    content_channel = template.resolve_content_channel(channel)
    if content_channel is None:
        raise RenderError(
            f"the template `{key}` has no content for {channel}; add `channels.{channel}` to it"
        )
    content_renderer = RENDERERS[content_channel]
    context = build_context(message, message, template_set.resolve_style(branding_chain))
    overrides = (
        template_set.list_overrides(branding_chain, key) if content_renderer.supports_overrides else ()
    )
    fields = TemplateFields(template, content_channel, context[LOCALE_VARIABLE], layouts, context, overrides)
    entries = render_digest_entries(message, message.digest, template_set) if message.digest else None
    if entries:
        fields.context |= entries.variables
        fields.warnings += entries.warnings
    try:
        values = content_renderer.render_template(fields)
        if entries and entries.attachments:
            attachments = [*(values.get("attachments") or ()), *entries.attachments]
            values["attachments"] = limit_digest_attachments(attachments, fields.warnings)
        if values.get("attachments") or "cid:" in (values.get("html") or ""):
            html = link_inline_images(values["html"] or "", values.get("attachments", []), fields.warnings)
            values["html"] = html or None
        content = renderer.build_content(channel, values)
    except RenderError as error:
        raise RenderError(error.reason, f"template `{key}`, {error.field}".rstrip(", ")) from None
    if (content.cc or content.bcc) and (message.unsubscribe_url or message.preferences_url):
        # The readers of the copies must not get the recipient's personal links.
        return render_message(message.replace(unsubscribe_url=None, preferences_url=None), template_set)
    return content, fields.warnings


def get_template_keys(message: RenderRequest) -> set[str]:
    """Return the keys of the templates that `render_message` needs for `message`."""
    if message.digest:
        entry_keys = (entry.template for entry in message.digest.entries if not entry.raw_content)
        return {message.template, *entry_keys}
    return set() if message.raw_content else {message.template}
