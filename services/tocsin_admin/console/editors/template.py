"""The template editor. It shows one channel in one locale, and the draft keeps the others."""

import re
from typing import ClassVar

from fastapi import Response
from pydantic import TypeAdapter, ValidationError

from tocsin.models.base import CHANNELS, FieldErrors, Json, Locale
from tocsin.models.channels import CHANNEL_SPECS
from tocsin.models.templates import SavedTemplate, Template
from tocsin_admin.api_client import build_path
from tocsin_admin.console.editors import form
from tocsin_admin.console.editors.base import Editor, Section
from tocsin_admin.console.editors.draft import Draft
from tocsin_admin.console.editors.schema import Presentation
from tocsin_admin.web import html
from tocsin_runtime.errors import format_field_errors, group_field_errors
from tocsin_runtime.http.problems import HttpProblemError, build_field_error

_PRIMARY = Presentation(is_primary=True)
_FIRST_FIELDS = ("subject", "title")


class TemplateEditor(Editor):
    kind = "template"
    model = Template
    response_model = SavedTemplate
    page_template = "editors/template.html"
    presentations: ClassVar = {
        **dict.fromkeys(("subject", "title", "html", "text", "description", "json"), _PRIMARY),
        "url": Presentation(is_primary=True),
        "mjml": Presentation(hint="In place of HTML."),
        "sample": Presentation(
            "Sample data", "The data of the preview and of test triggers, as JSON.", "", True
        ),
        "missing": Presentation("Missing variables"),
        "cc": Presentation(hint="One entry on each line. Each renders to any number of addresses."),
        "attachments": Presentation(item_label="attachment"),
        "AttachmentTemplate": Presentation("Attachment"),
        "content_type": Presentation(placeholder="application/pdf"),
    }

    async def build_new_document(self) -> Json:
        return {"channels": {name: {} for name in self._list_added_channels() or ["email"]}}

    def _list_added_channels(self) -> list[str]:
        """A workflow's page links to the editor with the channels that the template lacks."""
        return [
            name for name in self.console.request.query_params.get("add", "").split(",") if name in CHANNELS
        ]

    async def load_draft(self) -> Draft:
        draft = await super().load_draft()
        draft.tab = self.console.get_query_params("channel", "locale")
        for channel in reversed(self._list_added_channels()):
            draft.document["channels"].setdefault(channel, {})
            draft.tab = {"channel": channel}
        return draft

    @property
    def channel(self) -> str:
        channels, selected = self.draft.document["channels"], self.draft.tab.get("channel")
        return selected if selected and selected in channels else next(iter(channels), "email")

    @property
    def locale(self) -> str | None:
        selected = self.draft.tab.get("locale")
        return selected if selected in self.draft.document.get("locales", {}) else None

    def build_sections(self) -> list[Section]:
        document, channel, locale = self.draft.document, self.channel, self.locale
        contents = document["locales"][locale] if locale else document["channels"]
        path = ("locales", locale, channel) if locale else ("channels", channel)
        field = self.schema.children["channels"].children[channel]
        content = form.build_node(field, path, contents.get(channel) or {}, self.zone)
        content.children.sort(key=lambda node: node.field.name not in _FIRST_FIELDS)
        details = self.build_section("Template", exclude=("channels", "locales"))
        return [Section("Content", content), details] if self.key else [details, Section("Content", content)]

    async def run_command(self, command: str) -> Response:
        draft, posted = self.draft, self.console.form
        channels, locales = draft.document["channels"], draft.document.get("locales", {})
        match command.split(" "):
            case ["show-email"]:
                return html.render_email((await self._render_preview()).get("content", {}).get("html", ""))
            case ["select-channel" | "add-channel", channel] if channel in CHANNELS:
                channels.setdefault(channel, {})
                draft.tab["channel"] = channel
            case ["remove-channel"] if len(channels) > 1:
                channel = self.channel
                for contents in (channels, *locales.values()):
                    contents.pop(channel, None)
            case ["select-locale", *locale]:
                draft.tab["locale"] = "".join(locale)
                return await self.render_page(focus="locale-tab")
            case ["add-locale"]:
                draft.tab["locale"] = _parse_locale(posted.get_text("new_locale"))
                draft.document.setdefault("locales", {}).setdefault(draft.tab["locale"], {})
                return await self.render_page(focus="locale-tab")
            case ["remove-locale"]:
                locales.pop(self.locale, None)
                return await self.render_page(focus="locale-tab")
            case _:
                return await super().run_command(command)
        return await self.render_page(focus="channel-tab")

    def prepare_errors(self, errors: FieldErrors) -> FieldErrors:
        """Also select the tab of the first error in the content."""
        errors = {_get_content_path(path, messages[0]): messages for path, messages in errors.items()}
        for path in reversed(errors):
            match path.split("."):
                case ["channels", channel, *_]:
                    self.draft.tab = {"channel": channel}
                case ["locales", locale, channel, *_]:
                    self.draft.tab = {"channel": channel, "locale": locale}
        return errors

    async def _render_preview(self) -> Json:
        """Return `content` and `warnings`, or `error`, or nothing while a required field is empty."""
        document, channel = self.draft.document, self.channel
        content = document["channels"].get(channel, {})
        if not all(any(map(content.get, group)) for group in CHANNEL_SPECS[channel].required_fields):
            return {}
        # The other channels are omitted, so that an incomplete one does not prevent this preview.
        template = {name: value for name, value in document.items() if name != "key"} | {
            "channels": {channel: content},
            "locales": {
                locale: {channel: contents[channel]}
                for locale, contents in document.get("locales", {}).items()
                if channel in contents
            },
        }
        if errors := form.find_invalid_json(template):
            return {"error": format_field_errors(errors)}
        request = {"template": template, "channels": [channel], "locale": self.locale}
        try:
            result = await self.console.api.request(
                "POST", build_path("templates", self.key or "draft", "preview"), request
            )
        except HttpProblemError as error:
            return {"error": error.detail.removeprefix("template.")}
        return {"content": result["channels"][channel], "warnings": result["warnings"]}

    async def build_context(self) -> Json:
        return {
            "channel": self.channel,
            "locale": self.locale,
            "preview": await self._render_preview(),
            "new_locale": self.console.form.get_text("new_locale"),
        }

    def get_saved_url(self, key: str) -> str:
        return html.build_url("templates", key, channel=self.channel, locale=self.locale)

    def describe_save(self, saved: Json) -> str:
        return f"Version {saved['version']} is saved. The next message uses it."


def _parse_locale(text: str) -> str:
    try:
        locale: str = TypeAdapter(Locale).validate_python(text)
    except ValidationError as error:
        raise build_field_error("new_locale", group_field_errors(error.errors())["body"][0]) from None
    return locale


def _get_content_path(path: str, message: str) -> str:
    """The API reports a channel's missing field at `channels`, as in "sms needs `text`"."""
    match = re.match(r"(\w+) needs `", message) if path == "channels" else None
    return f"channels.{match[1]}" if match else path
