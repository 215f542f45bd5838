"""The provider editor. The fields of `settings` come from the schema of the provider's type."""

from typing import ClassVar

from tocsin.models.base import KEEP, Json
from tocsin.models.providers import Provider, SavedProvider
from tocsin_admin.console.editors import form
from tocsin_admin.console.editors.base import Editor, Section
from tocsin_admin.console.editors.schema import FormField, Presentation
from tocsin_runtime.http.problems import build_not_found_error

_PRIMARY = Presentation(is_primary=True)


class ProviderEditor(Editor):
    kind = "provider"
    model = Provider
    response_model = SavedProvider
    page_template = "editors/provider.html"
    deletion_warning = "Its queued messages go to another provider of the channel, or fail if there is none."
    presentations: ClassVar = {
        **dict.fromkeys(("port", "tls", "username", "password", "bot_token", "priority"), _PRIMARY),
        **dict.fromkeys(("access_key_id", "secret_access_key", "messaging_service_sid"), _PRIMARY),
        "from": Presentation(is_primary=True),
        "SmtpSettings.from": Presentation(placeholder="Acme <hi@acme.example>"),
        "host": Presentation(placeholder="smtp.acme.example"),
        "categories": Presentation(hint="Use the provider only for these categories, one on each line."),
        "retry": Presentation("Retry policy"),
    }

    @classmethod
    def build_document(cls, response: Json) -> Json:
        settings = response["settings"] | dict.fromkeys(response["secrets"], KEEP)
        return super().build_document(response | {"settings": settings})

    async def _find_type(self, name: str) -> Json | None:
        types = await self.console.api.list_items("/provider-types")
        return next((entry for entry in types if entry["type"] == name), None)

    async def build_new_document(self) -> Json:
        query = self.console.get_query_params("type", "channel")
        if not (provider_type := await self._find_type(query.get("type", ""))):
            raise build_not_found_error("provider type", query.get("type", ""))
        channels = provider_type["channels"]
        channel = query["channel"] if query.get("channel") in channels else channels[0]
        return {"channel": channel, "type": provider_type["type"], "settings": {}}

    async def load_schema(self) -> FormField:
        """The result has no settings if the provider's plug-in is no longer installed."""
        draft = self.draft
        provider_type = await self._find_type(draft.document["type"]) or {}
        settings = provider_type.get("settings_schema", {"properties": {}})
        schema = self.build_schema(
            {
                "channel": {"enum": provider_type.get("channels", [draft.document["channel"]])},
                "settings": settings,
            },
            settings.get("$defs"),
        )
        # The API returns every setting that has a default, which would otherwise all be shown.
        for document in (draft.base, draft.document):
            document["settings"] = schema.children["settings"].remove_defaults(document.get("settings", {}))
        return schema

    def build_sections(self) -> list[Section]:
        field, values = self.schema.children["settings"], self.draft.document["settings"]
        settings = form.build_node(field, ("settings",), values, self.zone)
        return [self.build_section("Provider", exclude=("type", "settings")), Section("Settings", settings)]

    async def build_context(self) -> Json:
        return {"stored_secret": KEEP}
