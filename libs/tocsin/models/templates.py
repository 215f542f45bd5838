"""Templates, layouts and branding. Their string fields are Jinja source unless documented otherwise."""

import re
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, Discriminator, Field, Tag, create_model, model_validator

from tocsin.models.base import CHANNELS, Channel, Id, Json, Key, Locale, MaxEntries, Model, Timestamp
from tocsin.models.channels import CHANNEL_SPECS
from tocsin.models.content import Content
from tocsin.models.recipients import Recipient

TemplateSource = Annotated[str, Field(max_length=256 * 1024)]
ShortTemplateSource = Annotated[str, Field(max_length=2000)]
Subject = Annotated[str, Field(max_length=500)]


def _validate_media_type(text: str) -> str:
    if not re.fullmatch(r"[\w.+-]{1,127}/[\w.+-]{1,127}(; ?[\w-]{1,40}=[\w.+-]{1,60}){0,4}", text, re.ASCII):
        raise ValueError("write a media type, such as application/pdf or text/calendar; method=REQUEST")
    return text


class AttachmentTemplate(Model):
    """An email attachment. It is omitted if its URL or content renders to an empty string."""

    filename: ShortTemplateSource
    content_type: Annotated[str, AfterValidator(_validate_media_type)]
    url: ShortTemplateSource | None = None
    content: TemplateSource | None = None
    content_base64: TemplateSource | None = Field(default=None, description="A binary file, in Base64.")
    content_id: ShortTemplateSource | None = Field(
        default=None,
        description="Makes this an inline image, which the HTML references as `cid:CONTENT_ID`. "
        "A `cid:` URL that equals `filename` needs no `content_id`.",
    )

    @model_validator(mode="after")
    def _validate_url_or_content(self) -> Self:
        if [self.url, self.content, self.content_base64].count(None) != 2:
            raise ValueError("set exactly one of `url`, `content` and `content_base64`")
        return self


MAX_COPIES = 49
"""The limit for `cc` and `bcc` together. SES and Postmark allow 50 recipients per email."""

# These headers determine an email's recipients, identity or structure, or are added in transit.
_RESERVED_HEADER = re.compile(
    r"to|sender|date|message-id|mime-version|content-(?!language$).*|received|return-path|resent-.*"
    r"|dkim-signature|x-smtpapi|x-msys-api|x-mc-bccaddress",
    re.IGNORECASE,
)


def _validate_header_names(headers: dict[str, str]) -> dict[str, str]:
    for name in headers:
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,75}", name):
            raise ValueError(f"{name[:80]!r} is not a header name: use up to 76 letters, digits and - _ .")
        if name.lower() in ("from", "cc", "bcc", "subject", "reply-to"):
            raise ValueError(f"set the field `{name.lower().replace('-', '_')}` instead of the header {name}")
        if _RESERVED_HEADER.fullmatch(name):
            raise ValueError(f"the header {name} is reserved")
    if len({name.lower() for name in headers}) < len(headers):
        raise ValueError("two header names differ only in case")
    return headers


Headers = Annotated[dict[str, ShortTemplateSource], MaxEntries(30), AfterValidator(_validate_header_names)]


class EmailTemplate(Model):
    subject: Subject | None = None
    html: TemplateSource | None = None
    mjml: TemplateSource | None = None
    text: TemplateSource | None = Field(default=None, description="Default: derived from the HTML.")
    from_: ShortTemplateSource | None = Field(
        default=None, alias="from", description="Default: the provider's `from`."
    )
    reply_to: ShortTemplateSource | None = None
    cc: list[ShortTemplateSource] | None = Field(
        default=None,
        max_length=MAX_COPIES,
        description="Each entry renders to one address, to a list of addresses, or to nothing.",
    )
    bcc: list[ShortTemplateSource] | None = Field(
        default=None, max_length=MAX_COPIES, description="Like `cc`, but hidden from the other recipients."
    )
    headers: Headers | None = Field(
        default=None, description="Custom headers. One that renders to an empty string is omitted."
    )
    attachments: list[AttachmentTemplate] | None = Field(default=None, max_length=10)

    @model_validator(mode="after")
    def _validate_html_or_mjml(self) -> Self:
        if self.html is not None and self.mjml is not None:
            raise ValueError("set `html` or `mjml`, not both")
        return self


class TextTemplate(Model):
    text: TemplateSource | None = None


class WhatsAppTemplate(TextTemplate):
    content_sid: ShortTemplateSource | None = Field(
        default=None, description="An approved Twilio content template."
    )
    variables: dict[str, ShortTemplateSource] | None = Field(default=None, fail_fast=True)


class NoticeTemplate(TextTemplate):
    """The fields that an inbox item and a push notification share."""

    title: ShortTemplateSource | None = None
    url: ShortTemplateSource | None = None
    data: Json | None = None


class InAppTemplate(NoticeTemplate):
    group_key: ShortTemplateSource | None = Field(
        default=None, description="Replace the recipient's unread item with this key, and add to its count."
    )


class PushTemplate(NoticeTemplate):
    badge: Annotated[int, Field(ge=0, strict=True)] | ShortTemplateSource | None = Field(
        default=None, description="The number on the app's icon. 0 removes it."
    )
    sound: ShortTemplateSource | None = Field(
        default=None, description="The name of a sound file in the app, or `default`."
    )
    image: ShortTemplateSource | None = Field(default=None, description="The URL of an image.")
    channel_id: ShortTemplateSource | None = Field(
        default=None, description="The Android notification channel."
    )


class ChatTemplate(TextTemplate):
    blocks: list[Json] | None = Field(
        default=None, max_length=50, description="Slack blocks, or a Teams card body."
    )


class WebhookTemplate(Model):
    payload: Any = Field(default=None, alias="json", description="Default: the trigger's data.")


class ConsoleTemplate(TextTemplate):
    subject: Subject | None = None


if TYPE_CHECKING:
    from tocsin.models.channel_types import ChannelContentFields
else:
    ChannelContentFields = create_model(
        "ChannelContentFields",
        __base__=Model,
        **{name: (globals()[spec.template_model] | None, None) for name, spec in CHANNEL_SPECS.items()},
    )


class Channels(ChannelContentFields):
    """A template's content, with one optional field per channel."""


def _validate_required_fields(channels: Channels) -> Channels:
    contents = {channel: content for channel in CHANNELS if (content := getattr(channels, channel))}
    if not contents:
        raise ValueError(f"add content for at least one of: {', '.join(CHANNELS)}")
    for channel, content in contents.items():
        for group in CHANNEL_SPECS[channel].required_fields:
            if not any(getattr(content, name) for name in group):
                raise ValueError(f"{channel} needs {' or '.join(f'`{name}`' for name in group)}")
    return channels


class Template(Model):
    description: str | None = Field(default=None, max_length=1000)
    channels: Annotated[Channels, AfterValidator(_validate_required_fields)]
    locales: Annotated[dict[Locale, Channels], MaxEntries(100)] = Field(
        default={}, description="Translations by locale. Omitted fields fall back to `channels`."
    )
    default_locale: Locale = Field(
        default="en",
        description="The language of `channels`. A translation is used only if it matches at least as well.",
    )
    missing: Literal["fail", "keep"] = Field(
        default="fail",
        description="Whether a missing variable fails the message or is output as the original tag.",
    )
    sample: Json | None = Field(default=None, description="The default `data` for previews.")

    @model_validator(mode="after")
    def _validate_locales(self) -> Self:
        for locale, channels in self.locales.items():
            for channel in CHANNELS:
                if getattr(channels, channel) and not getattr(self.channels, channel):
                    raise ValueError(f"locales.{locale} has {channel}; add its default to `channels` too")
        return self

    def resolve_content_channel(self, channel: Channel) -> Channel | None:
        """Return `channel` if it has content, or else its first fallback channel that does, or None."""
        if getattr(self.channels, channel):
            return channel
        candidates = CHANNEL_SPECS[channel].fallback_channels
        return next((name for name in candidates if getattr(self.channels, name)), None)


class SavedTemplate(Template):
    key: str
    version: int
    built_in: bool = Field(
        default=False, description="Whether this is a built-in template. Saving the same key overrides it."
    )


class Layout(Model):
    """A layout or partial. A template's `html`, `mjml` or `text` uses the layout field of the same name."""

    description: str | None = Field(default=None, max_length=1000)
    html: TemplateSource | None = None
    mjml: TemplateSource | None = None
    text: TemplateSource | None = None

    @model_validator(mode="after")
    def _validate_not_empty(self) -> Self:
        if self.html is None and self.mjml is None and self.text is None:
            raise ValueError("set `html`, `mjml` or `text`")
        return self


class SavedLayout(Layout):
    key: str
    version: int
    built_in: bool = False


class Override(Model):
    """Replaces fields of a template's email content. It cannot change who sends or receives the email."""

    subject: Subject | None = None
    html: TemplateSource | None = None
    text: TemplateSource | None = None


def _normalize_https_url(url: str) -> str:
    scheme, _, remainder = url.strip().partition("://")
    if scheme.lower() != "https" or not remainder or remainder[0] in "/?#" or not remainder.isprintable():
        raise ValueError("write an https URL, such as https://example.com/logo.png")
    return f"https://{remainder.replace(' ', '%20')}"


def _validate_color(color: str) -> str:
    if not re.fullmatch("#[0-9A-Fa-f]{6}", color):
        raise ValueError('write a color as #RRGGBB, such as "#0B5FFF" (in YAML, with the quotes)')
    return color


StyleName = Annotated[str, Field(pattern=r"^[A-Za-z][A-Za-z0-9_]*$", max_length=100)]


def _validate_style_value(value: Any) -> Any:
    if isinstance(value, dict | list) or len(str(value)) > 2000:
        raise ValueError("a style variable is a number, a boolean or a string of up to 2,000 characters")
    return value


StyleValue = Annotated[Any, AfterValidator(_validate_style_value)]


class Branding(Model):
    """The branding of a tenant or a workspace. Each omitted field is inherited."""

    logo_url: Annotated[str, Field(max_length=2000), AfterValidator(_normalize_https_url)] | None = None
    brand_color: Annotated[str, AfterValidator(_validate_color)] | None = None
    footer: str | None = Field(default=None, max_length=1000, description="Plain text.")
    style: Annotated[dict[StyleName, StyleValue], MaxEntries(100)] = Field(
        default={}, description="Custom scalar values, which are not Jinja source."
    )
    templates: Annotated[dict[Key, Override], MaxEntries(100)] = Field(default={})

    @model_validator(mode="after")
    def _validate_style_names(self) -> Self:
        if reserved_names := sorted(self.style.keys() & {"logo_url", "brand_color", "footer"}):
            raise ValueError(f"move `{reserved_names[0]}` out of `style`: it is a top-level field")
        return self


class SavedBranding(Branding):
    workspace: str | None = None
    version: int = Field(description="0 if no branding is saved.")


class PreviewWorkspace(Model):
    id: Id
    name: str | None = None
    parent: Id | None = None


class PreviewItem(Model):
    """One item of a batch or, with `template`, of a digest."""

    data: Json = Field(default={})
    actor: Json | None = None
    created_at: Timestamp | None = None
    template: Key | None = None


# Tags in angle brackets are omitted from the field paths of validation errors.
_OBJECT_OR_ID = Discriminator(lambda value: "<object>" if isinstance(value, dict | Model) else "<id>")
_TaggedId = Annotated[Id, Tag("<id>")]
RecipientOrId = Annotated[Annotated[Recipient, Tag("<object>")] | _TaggedId, _OBJECT_OR_ID]
WorkspaceOrId = Annotated[Annotated[PreviewWorkspace, Tag("<object>")] | _TaggedId, _OBJECT_OR_ID]


class PreviewRequest(Model):
    data: Json | None = Field(default=None, description="Default: the template's `sample`.")
    recipient: RecipientOrId | None = Field(
        default=None, description="If only an id is set, a sample profile is used."
    )
    actor: Json | None = None
    workspace: WorkspaceOrId | None = None
    workflow: Key | None = Field(
        default=None,
        description="Sets link tracking and the category. Default: the first workflow with this template.",
    )
    locale: Locale | None = Field(default=None, description="Default: the recipient's locale.")
    channels: list[Channel] | None = Field(
        default=None, fail_fast=True, description="Default: all channels of the template."
    )
    items: list[PreviewItem] | None = Field(default=None, max_length=100)
    template: Template | None = Field(
        default=None, description="A draft to render instead of the saved template."
    )


class Preview(Model):
    channels: dict[Channel, Content]
    warnings: list[str] = Field(default=[])
