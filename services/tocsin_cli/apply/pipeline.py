"""The validation and planning stages of `tocsin apply`, without terminal output."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tocsin import Client
from tocsin.definitions import BaseDefinition
from tocsin_cli.apply.documents import DefinitionDocument, DefinitionIssue, InvalidDefinitionsError
from tocsin_cli.apply.loader import LoadedDefinition, load_definitions
from tocsin_cli.apply.plan import PlannedChange, plan_change, save_changes, sort_by_dependency
from tocsin_cli.apply.prune import list_deletions, list_possible_dependents
from tocsin_cli.apply.saved import SavedDefinitions
from tocsin_cli.apply.validation import DefinitionValidator

_KINDS_WITH_LAYOUTS = ("layout", "template", "branding")
_ACCOUNTLESS_PROVIDER_TYPES = ("disabled", "console", "webhook")
"""Provider types that `apply_for_tests` always applies.

It omits the other providers by default, so that their messages go to the sandbox. These types have no
external account, and omitting them would not route messages to the sandbox.
"""


@dataclass
class ApplyPlan:
    changes: list[PlannedChange]
    missing_content: list[DefinitionIssue]
    """Steps without template content. These are warnings, since the template may be saved separately."""


def validate_files(entries: Sequence[LoadedDefinition], client: Client | None) -> list[DefinitionIssue]:
    """Validate `entries` over the saved definitions or, if `client` is None, alone. Return the warnings.

    Raise InvalidDefinitionsError with all errors. No secret and no admin key is needed.
    """
    offline_validator = DefinitionValidator(entries, None)
    validator = DefinitionValidator(entries, SavedDefinitions(client)) if client else offline_validator
    issues = []
    for entry in entries:  # Only the admin key can check a source's tenant.
        issues += (
            offline_validator if entry.definition.kind == "source" else validator
        ).validate_definitions([entry])
    if issues:
        raise InvalidDefinitionsError(issues)
    return [
        *validator.find_missing_references(entries),
        *validator.find_preference_conflicts(entries),
        *validator.find_missing_content(entries),
    ]


def _plan_changes(
    entries: Sequence[LoadedDefinition], saved: SavedDefinitions, issues: list[DefinitionIssue]
) -> list[PlannedChange]:
    for kind in {entry.definition.kind for entry in entries}:
        saved.prefetch(kind, [entry.definition.key for entry in entries if entry.definition.kind == kind])
    changes = []
    for entry in entries:
        try:
            changes.append(plan_change(entry, saved))
        except InvalidDefinitionsError as error:
            issues += error.issues
    return changes


def _removes_layout_field(change: PlannedChange) -> bool:
    return change.entry.definition.kind == "layout" and any(
        difference.action == "removed" and difference.path != "description"
        for difference in change.differences
    )


def prepare_plan(entries: Sequence[LoadedDefinition], client: Client, prune: bool = False) -> ApplyPlan:
    """Plan the changes and validate them, without writing to the server.

    Raise InvalidDefinitionsError with all validation errors.
    """
    saved, issues = SavedDefinitions(client), list[DefinitionIssue]()
    deletions = list_deletions(entries, saved) if prune else []
    changes = _plan_changes(entries, saved, issues)
    reduced_layouts = [change.entry for change in changes if _removes_layout_field(change)]
    dependents = list_possible_dependents(entries, [*deletions, *reduced_layouts], saved)
    changed = [change.entry for change in changes if change.action != "unchanged"]
    # An unchanged definition was validated when it was saved, and only a layout can invalidate it.
    # The server has already validated the providers, with its own plug-ins.
    to_validate = [entry for entry in changed if entry.definition.kind != "provider"]
    if any(entry.definition.kind == "layout" for entry in (*changed, *deletions)):
        unchanged = [change.entry for change in changes if change.action == "unchanged"]
        to_validate += [
            entry for entry in (*unchanged, *dependents) if entry.definition.kind in _KINDS_WITH_LAYOUTS
        ]
    validator = DefinitionValidator(entries, saved, deletions)
    issues += validator.validate_definitions(to_validate)
    issues += validator.find_missing_references(changed)
    issues += validator.find_pruned_references([*entries, *dependents])
    if issues:
        raise InvalidDefinitionsError(sorted(issues, key=lambda issue: (issue.origin, issue.line or 0)))
    deletion_changes = sort_by_dependency([PlannedChange(entry, "delete") for entry in deletions])[::-1]
    return ApplyPlan(sort_by_dependency(changes) + deletion_changes, validator.find_missing_content(entries))


def _is_external_provider(document: DefinitionDocument) -> bool:
    content = document.content
    fields = (
        content if isinstance(content, dict) else dict(content) if isinstance(content, BaseDefinition) else {}
    )
    return fields.get("kind") == "provider" and fields.get("type") not in _ACCOUNTLESS_PROVIDER_TYPES


def apply_for_tests(
    client: Client, sources: Sequence[str | Path | BaseDefinition], real_providers: bool
) -> None:
    """Apply `sources` for the pytest fixture, treating a step without content as an error."""
    entries = load_definitions(
        sources, os.environ, lambda document: not real_providers and _is_external_provider(document)
    )
    apply_plan = prepare_plan(entries, client)
    if apply_plan.missing_content:
        raise InvalidDefinitionsError(apply_plan.missing_content)
    save_changes(apply_plan.changes, client)
