"""The definitions of one scenario: those that are saved, or those that applying the files would leave."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from tocsin import Client
from tocsin.definitions import Preferences, Settings, Workspace
from tocsin.models.base import Json
from tocsin.models.settings import TenantSettings
from tocsin_cli.apply.loader import LoadedDefinition
from tocsin_cli.apply.plan import resolve_settings
from tocsin_cli.apply.prune import PRUNED_KINDS
from tocsin_policy.preferences.store import prune_document
from tocsin_renderer.built_in import load_built_in_layouts
from tocsin_renderer.definitions.store import merge_with_built_in
from tocsin_renderer.definitions.template_set import TENANT_BRANDING_KEY, TemplateSet
from tocsin_renderer.engine.compiler import LayoutSet
from tocsin_runtime.definitions.compiled_workflow import CompiledWorkflow

TENANT = "simulation"
"""The tenant id in simulated runs. The API key selects the real tenant."""


@dataclass
class DefinitionSet:
    settings: TenantSettings
    models: dict[str, dict[str, Any]]
    """The definitions by kind and key."""
    workspaces: dict[str, Json] = field(default_factory=dict)
    """The fields that replace those of saved workspaces, which are fetched on demand."""
    preferences: dict[str, Json] = field(default_factory=dict)
    """The documents that replace saved defaults, by workspace id. The tenant's has an empty key."""

    @classmethod
    def fetch_saved(cls, client: Client) -> Self:
        brandings = [client.branding.get(), *client.branding.list()]
        models: dict[str, dict[str, Any]] = {
            "workflow": {saved.key: saved for saved in client.workflows.list()},
            "template": {saved.key: saved for saved in client.templates.list()},
            "layout": {saved.key: saved for saved in client.layouts.list()},
            "category": {saved.key: saved for saved in client.categories.list()},
            "segment": {saved.key: saved for saved in client.segments.list()},
            "branding": {saved.workspace or TENANT_BRANDING_KEY: saved for saved in brandings},
        }
        return cls(client.settings.get(), models)

    def apply_files(self, entries: Sequence[LoadedDefinition], *, prune: bool) -> Self:
        """Return the definitions after `tocsin apply`, with or without `--prune`."""
        pruned_kinds = {entry.definition.kind for entry in entries if prune} & {*PRUNED_KINDS}
        models = {kind: {} if kind in pruned_kinds else dict(saved) for kind, saved in self.models.items()}
        result = replace(self, models=models, workspaces={}, preferences={})
        for entry in entries:
            match definition := entry.definition:
                case Settings():
                    saved_fields = self.settings.model_dump(mode="json")
                    result.settings = resolve_settings(definition, entry.unresolved, saved_fields)
                case Preferences():
                    result.preferences[definition.key] = prune_document(definition.to_request_body())
                case Workspace():
                    # An address with an unset ${VARIABLE} keeps its saved value, if there is one.
                    fields = definition.model_dump(mode="json", exclude={"kind", "key"})
                    result.workspaces[definition.key] = {
                        name: UnresolvedText(value) if name in entry.unresolved else value
                        for name, value in fields.items()
                    }
                case _ if definition.kind in models:
                    models[definition.kind][definition.key] = definition
        return result

    @cached_property
    def workflows(self) -> dict[str, CompiledWorkflow]:
        return {
            key: CompiledWorkflow(key, 1, model) for key, model in sorted(self.models["workflow"].items())
        }

    def build_template_set(self) -> TemplateSet:
        layouts = {key: merge_with_built_in(key, layout) for key, layout in self.models["layout"].items()}
        return TemplateSet(
            self.models["template"], self.models["branding"], LayoutSet(load_built_in_layouts() | layouts)
        )


class UnresolvedText(str):
    """A value that still contains a ${VARIABLE}."""
