"""The definitions that `tocsin apply` publishes. YAML documents are parsed into these same classes."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Generic, Literal, Self, TypeVar

from pydantic import Field, TypeAdapter, model_validator

from tocsin.models import (
    audiences,
    messages,
    policy,
    preferences,
    providers,
    recipients,
    settings,
    sources,
    templates,
    workflows,
)
from tocsin.models.base import Id, Json, Key, Model

# A TypeVar, because PEP 695 syntax cannot declare invariance. Without invariance, a type checker would
# widen the type to accept data of the wrong type.
Data = TypeVar("Data", default=Mapping[str, Any])


class BaseDefinition(Model):
    """The body of a PUT request, and the key to save it under."""

    collection: ClassVar[str]
    """The URL path segment after /v1."""

    kind: str
    key: str

    def to_request_body(self) -> Json:
        return self.model_dump(mode="json", exclude={"kind", "key"}, exclude_unset=True)


class Workflow(workflows.Workflow, BaseDefinition, Generic[Data]):
    """A workflow definition. In Python, `Workflow[DealWon]` derives `data_schema` from `DealWon`."""

    collection = "workflows"
    kind: Literal["workflow"] = "workflow"
    key: Key

    @classmethod
    def get_data_type(cls) -> Any:
        """Return `DealWon` for `Workflow[DealWon]` and its subclasses, or None without a type argument."""
        for base in cls.__mro__:
            generic = getattr(base, "__pydantic_generic_metadata__", {})
            if generic.get("origin") is Workflow:
                return generic["args"][0]
        return None

    @model_validator(mode="after")
    def _derive_data_schema(self) -> Self:
        if data_type := self.get_data_type():
            # Use serialization mode, because the server validates the JSON that the client produces.
            schema = TypeAdapter(data_type).json_schema(mode="serialization")
            if self.data_schema not in (None, schema):
                raise ValueError("set either the type argument or data_schema, not both")
            self.data_schema = schema
        return self


class Template(templates.Template, BaseDefinition):
    """The content of a workflow's messages, by channel."""

    collection = "templates"
    kind: Literal["template"] = "template"
    key: Key


class Layout(templates.Layout, BaseDefinition):
    """A layout or partial that templates extend, include or import."""

    collection = "layouts"
    kind: Literal["layout"] = "layout"
    key: Key


class Workspace(recipients.Workspace, BaseDefinition):
    """A workspace, which represents one of the tenant's customers."""

    collection = "workspaces"
    kind: Literal["workspace"] = "workspace"
    key: Id


class Category(policy.Category, BaseDefinition):
    """A group of workflows for which recipients set preferences."""

    collection = "categories"
    kind: Literal["category"] = "category"
    key: Key


class Branding(templates.Branding, BaseDefinition):
    """The email branding of the tenant, or of the workspace whose id is `key`."""

    collection = "branding"
    kind: Literal["branding"] = "branding"
    key: Id | Literal[""] = ""


class Provider(providers.Provider, BaseDefinition):
    """A provider account for one channel. In a YAML file, `settings` may contain ${VARIABLES}."""

    collection = "providers"
    kind: Literal["provider"] = "provider"
    key: Key


class Segment(audiences.Segment, BaseDefinition):
    """A filter that selects recipients by their profiles."""

    collection = "segments"
    kind: Literal["segment"] = "segment"
    key: Key


class Campaign(audiences.Campaign, BaseDefinition):
    """A campaign that runs a workflow for an audience or a segment. Applying it only saves a draft."""

    collection = "campaigns"
    kind: Literal["campaign"] = "campaign"
    key: Key


class Source(sources.Source, BaseDefinition):
    """Assigns a Kafka topic, by default the one named `key`, to one tenant. It requires the admin key."""

    collection = "sources"
    kind: Literal["source"] = "source"
    key: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-][A-Za-z0-9._-]*$", max_length=249)]


class Settings(settings.TenantSettings, BaseDefinition):
    """The tenant's settings. An omitted one gets its default, except `delivery_allowlist` and `retention`."""

    collection = "settings"
    kind: Literal["settings"] = "settings"
    key: Literal[""] = ""

    def merge_with_saved(self, saved: Json) -> Self:
        """Return the settings that result from applying these to `saved`.

        An omission must not remove the allowlist of a staging tenant, or delete history.
        """
        retained = {name: saved[name] for name in ("delivery_allowlist", "retention") if name in saved}
        return self.from_stored(retained | self.to_request_body())


class Preferences(preferences.Preferences, BaseDefinition):
    """The default preferences of the tenant, or of the workspace whose id is `key`."""

    collection = "preferences"
    kind: Literal["preferences"] = "preferences"
    key: Id | Literal[""] = ""


class StatusWebhook(messages.StatusWebhook, BaseDefinition):
    """An endpoint that receives status changes. In a YAML file, `url` may contain ${VARIABLES}."""

    collection = "status-webhooks"
    kind: Literal["status_webhook"] = "status_webhook"
    key: Key


DEFINITION_CLASSES: dict[str, type[BaseDefinition]] = {
    "settings": Settings,
    "workspace": Workspace,
    "category": Category,
    "layout": Layout,
    "template": Template,
    "branding": Branding,
    "provider": Provider,
    "workflow": Workflow,
    "preferences": Preferences,
    "status_webhook": StatusWebhook,
    "segment": Segment,
    "campaign": Campaign,
    "source": Source,
}
"""The definition classes by `kind`, in the order in which `tocsin apply` saves definitions.

A definition may reference definitions of the kinds that are listed before its own.
"""
