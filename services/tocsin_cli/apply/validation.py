"""Client-side validation with the services' validators, so that errors are found before any save.

The validators are imported lazily, because importing them takes longer than an apply without changes.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

from tocsin.definitions import (
    Branding,
    Campaign,
    Layout,
    Preferences,
    Provider,
    Segment,
    Settings,
    Source,
    StatusWebhook,
    Template,
    Workflow,
    Workspace,
)
from tocsin.diff import dump_fields
from tocsin.errors import NotFound
from tocsin.models import templates
from tocsin.models.base import CHANNELS, FieldErrors, Json, format_suggestion
from tocsin.models.policy import Category
from tocsin.models.workflows import ChannelStep
from tocsin_cli.apply.documents import DefinitionIssue
from tocsin_cli.apply.loader import LoadedDefinition
from tocsin_cli.apply.saved import SavedDefinitions, parse_saved, request_definition
from tocsin_cli.apply.variables import drop_placeholder_errors
lazy from tocsin_ingestion.validation.definitions import validate_campaign, validate_source, validate_workflow
lazy from tocsin_policy.preferences.schema import PreferenceSchema, SchemaWorkflow
lazy from tocsin_policy.preferences.store import PreferenceScope, prune_document
lazy from tocsin_policy.preferences.validation import validate_edit
lazy from tocsin_policy.segments.validation import validate_segment
lazy from tocsin_renderer.built_in import load_built_in_layouts, load_built_in_templates
lazy from tocsin_renderer.definitions.store import merge_with_built_in
lazy from tocsin_renderer.definitions.validation import validate_branding, validate_layout, validate_template
lazy from tocsin_renderer.engine.compiler import LayoutSet
lazy from tocsin_renderer.workers.pool import call_with_limits_blocking
lazy from tocsin_runtime.validation.addresses import AddressNormalizer, validate_phone_region
lazy from tocsin_sender.accounts.validation import validate_provider

_MAX_SUGGESTIONS = 20
"""Each spelling suggestion compares a key with every other key."""


def _validate_webhook_url(url: str) -> FieldErrors:
    try:
        AddressNormalizer(None, development=True).normalize_url(url)
    except ValueError as error:
        return {"url": [str(error)]}
    return {}


class DefinitionValidator:
    """Validates definitions as they would be after the apply: local ones merged over saved ones.

    If `saved` is None, there is no server to ask, and only the local and built-in definitions exist.
    """

    def __init__(
        self,
        entries: Sequence[LoadedDefinition],
        saved: SavedDefinitions | None,
        deletions: Sequence[LoadedDefinition] = (),
    ) -> None:
        self._local_definitions = {entry.identity: entry.definition for entry in entries}
        self._saved = saved
        self._deleted = {entry.identity for entry in deletions}
        self._suggestion_count = 0

    def validate_definitions(self, entries: Iterable[LoadedDefinition]) -> list[DefinitionIssue]:
        """Return the errors in `entries`, except for references to missing definitions."""
        return [
            issue
            for entry in entries
            for issue in entry.document.build_issues(
                drop_placeholder_errors(self._validate_entry(entry), entry.unresolved)
            )
        ]

    def _validate_entry(self, entry: LoadedDefinition) -> FieldErrors:
        match definition := entry.definition:
            case Layout():
                return call_with_limits_blocking("cli", validate_layout, definition, self._layouts)
            case Template():
                return call_with_limits_blocking("cli", validate_template, definition, self._layouts)
            case Branding():
                return call_with_limits_blocking("cli", validate_branding, definition, self._layouts)
            case Provider():
                return validate_provider(definition)
            case Workflow() if definition.key.startswith("tocsin."):
                return {"key": ["keys that start with `tocsin.` are reserved"]}
            case Workflow():
                return validate_workflow(definition)
            case Segment():
                return validate_segment(definition)
            case Campaign():
                return validate_campaign(definition)
            case Source():
                return validate_source(definition) | self._validate_tenant_exists(definition)
            case Workspace() if definition.parent == definition.key:
                return {"parent": ["a workspace cannot be its own parent"]}
            case Workspace():
                return AddressNormalizer(None, development=True).normalize_profile(dict(definition))[1]
            case StatusWebhook():
                return _validate_webhook_url(definition.url)
            case Preferences():
                return self._validate_preferences(definition, check_definitions=bool(self._saved))
            case Settings():
                stored_region = self._get_saved_fields("settings", "").get("phone_region")
                return validate_phone_region(definition.phone_region, stored_region)
        return {}

    def _get_saved_fields(self, kind: str, key: str) -> Json:
        return (self._saved and self._saved.get(kind, key)) or {}

    def _list_resulting_definitions(self, kind: str) -> dict[str, Any]:
        """Return the definitions of `kind` that the tenant has after the apply, by key."""
        saved = self._saved.list_definitions(kind) if self._saved else {}
        return {
            key: parse_saved(kind, key, fields)
            for key, fields in saved.items()
            if (kind, key) not in self._deleted
        } | {key: local for (local_kind, key), local in self._local_definitions.items() if local_kind == kind}

    def _validate_preferences(self, preferences: Preferences, *, check_definitions: bool) -> FieldErrors:
        """With `check_definitions`, also validate against the categories, workflows and settings."""
        schema, channels = PreferenceSchema({}, {}, has_definitions=False), [*CHANNELS]
        if check_definitions:
            schema = self._preference_schema
            channels = self._list_resulting_definitions("settings").get("", Settings()).switchable_channels
        before = self._get_saved_fields("preferences", preferences.key)
        after = prune_document(dump_fields(preferences))
        return validate_edit(PreferenceScope(workspace=preferences.key), before, after, schema, channels)

    @cached_property
    def _preference_schema(self) -> PreferenceSchema:
        workflows, categories = map(self._list_resulting_definitions, ("workflow", "category"))
        summaries = [
            SchemaWorkflow(key, workflow.category or key, set(), is_marketing=workflow.marketing)
            for key, workflow in workflows.items()
        ]
        if saved := self._saved:  # Only this response lists the keys that were used with `POST /v1/send`.
            summaries += [
                SchemaWorkflow(key, view["category"], set())
                for view in request_definition(saved.client, "GET", "preferences", "")["categories"]
                for key in view["workflows"]
                if not saved.get("workflow", key)
            ]
        by_category = defaultdict(list)
        for summary in summaries:
            by_category[summary.category].append(summary)
        return PreferenceSchema(
            dict.fromkeys(by_category, Category()) | categories, by_category, bool(workflows or categories)
        )

    def find_preference_conflicts(self, entries: Iterable[LoadedDefinition]) -> list[DefinitionIssue]:
        return [
            issue
            for entry in entries
            if isinstance(entry.definition, Preferences)
            for issue in entry.document.build_issues(
                self._validate_preferences(entry.definition, check_definitions=True)
            )
        ]

    def _validate_tenant_exists(self, source: Source) -> FieldErrors:
        try:
            if self._saved:
                self._saved.client.tenants.get(source.tenant)
        except NotFound as error:
            return {"tenant": [str(error)]}
        return {}

    @cached_property
    def _layouts(self) -> LayoutSet:
        tenant_layouts = self._list_resulting_definitions("layout")
        return LayoutSet(
            load_built_in_layouts()
            | {key: merge_with_built_in(key, layout) for key, layout in tenant_layouts.items()}
        )

    def _format_not_found(self, kind: str, key: str) -> str:
        if (kind, key) in self._deleted:
            return f"--prune would delete the {kind} {key!r}, which this uses"
        self._suggestion_count += 1
        candidates = (local_key for local_kind, local_key in self._local_definitions if local_kind == kind)
        hint = format_suggestion(key, candidates) if self._suggestion_count <= _MAX_SUGGESTIONS else ""
        return f"there is no {kind} {key!r}{'' if self._saved else ' in these files'}{hint}"

    def _iter_references(self, entry: LoadedDefinition) -> Iterator[tuple[str, str, str]]:
        """Yield the field path, kind and key of each workflow and segment that `entry` requires."""
        if isinstance(campaign := entry.definition, Campaign):
            yield "workflow", "workflow", campaign.workflow
            if campaign.segment:
                yield "segment", "segment", campaign.segment

    def find_missing_references(self, entries: Iterable[LoadedDefinition]) -> list[DefinitionIssue]:
        return [
            entry.document.build_issue(path, self._format_not_found(kind, key))
            for entry in entries
            for path, kind, key in self._iter_references(entry)
            if (kind, key) not in self._local_definitions and not self._get_saved_fields(kind, key)
        ]

    def find_pruned_references(self, entries: Iterable[LoadedDefinition]) -> list[DefinitionIssue]:
        """Return an issue for each use of a deleted workflow, segment or template."""
        issues = []
        for entry in entries if self._deleted else ():
            references = [
                *self._iter_references(entry),
                *((path, "template", key) for path, key, _ in self._iter_steps_without_content(entry)),
            ]
            issues += [
                entry.document.build_issue(path, self._format_not_found(kind, key))
                for path, kind, key in references
                if (kind, key) in self._deleted
            ]
        return issues

    def find_missing_content(self, entries: Sequence[LoadedDefinition]) -> list[DefinitionIssue]:
        """Return an issue for each step whose template is missing or has no content for its channel."""
        if self._saved:
            keys = {key for entry in entries for _, key, _ in _iter_channel_steps(entry)}
            self._saved.prefetch(
                "template", [key for key in keys if ("template", key) not in self._local_definitions]
            )
        return [
            entry.document.build_issue(
                path,
                f"the template {key!r} has no content for {step.channel}"
                if self._get_template(key)
                else self._format_not_found("template", key),
            )
            for entry in entries
            for path, key, step in self._iter_steps_without_content(entry)
        ]

    def _iter_steps_without_content(self, entry: LoadedDefinition) -> Iterator[tuple[str, str, ChannelStep]]:
        for path, key, step in _iter_channel_steps(entry):
            if not ((template := self._get_template(key)) and template.resolve_content_channel(step.channel)):
                yield path, key, step

    def _get_template(self, key: str) -> templates.Template | None:
        if isinstance(local_template := self._local_definitions.get(("template", key)), Template):
            return local_template
        if (
            self._saved
            and ("template", key) not in self._deleted
            and (fields := self._saved.get("template", key))
        ):
            return templates.Template.from_stored(fields)
        return load_built_in_templates().get(key)


def _iter_channel_steps(entry: LoadedDefinition) -> Iterator[tuple[str, str, ChannelStep]]:
    """Yield the field path, the template's key and the step, for each channel step of a workflow."""
    for step, path, *_ in entry.definition.list_nodes() if isinstance(entry.definition, Workflow) else ():
        if isinstance(step, ChannelStep):
            yield path, step.get_template_key(entry.definition.key), step
