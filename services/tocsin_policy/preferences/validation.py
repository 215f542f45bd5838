"""Validation of preference edits. Only changed fields are checked, so stored values never block an edit."""

from collections.abc import Collection, Iterator
from itertools import islice

from tocsin.models.base import FieldErrors, Json, format_suggestion
from tocsin_policy.preferences.schema import PreferenceSchema
from tocsin_policy.preferences.store import PreferenceScope, iter_leaves

_MAX_SECTION_ENTRIES = 200
"""The maximum number of entries in each of a document's `categories` and `workflows` sections.

An edit by an unsubscribe link is not validated, so that it never fails, and can exceed this limit.
"""
_MAX_UNKNOWN_NAME_ERRORS = 5
"""Bounds the cost of spelling suggestions, which compare each unknown name with every known name."""


def iter_unknown_names(document: Json, schema: PreferenceSchema) -> Iterator[tuple[str, str]]:
    """Yield the field path and an error message for each category or workflow that is not in `schema`."""
    known_names = {"categories": schema.categories.keys(), "workflows": schema.listed_workflows.keys()}
    for section, kind in ("categories", "category"), ("workflows", "workflow"):
        entries = document.get(section)
        for name in entries if schema.has_definitions and isinstance(entries, dict) else ():
            if name not in known_names[section]:
                suggestion = format_suggestion(name, known_names[section])
                yield f"{section}.{name}", f"there is no {kind} {name!r}{suggestion}"


def _find_required_category(path: tuple[str, ...], schema: PreferenceSchema) -> str | None:
    """Return the category that the field at `path` applies to, if that category is required."""
    if path[0] == "workflows" and (workflow := schema.listed_workflows.get(path[1])):
        return (
            workflow.category if schema.is_required(workflow.category) and not workflow.is_marketing else None
        )
    return path[1] if path[0] == "categories" and schema.is_required(path[1]) else None


def validate_edit(
    scope: PreferenceScope,
    before: Json,
    after: Json,
    schema: PreferenceSchema,
    switchable_channels: Collection[str],
) -> FieldErrors:
    """Return the errors in the fields that differ between `before` and `after`."""
    added_names = {
        section: after.get(section, {}).keys() - before.get(section, {}).keys()
        for section in ("categories", "workflows")
    }
    for section, names in added_names.items():
        if names and len(after[section]) > _MAX_SECTION_ENTRIES:
            return {section: [f"{section} is limited to {_MAX_SECTION_ENTRIES} entries; remove some first"]}
    added = {section: dict.fromkeys(sorted(names)) for section, names in added_names.items()}
    unknown_names = islice(iter_unknown_names(added, schema), _MAX_UNKNOWN_NAME_ERRORS)
    errors = {field: [message] for field, message in unknown_names}
    previous_values = dict(iter_leaves(before))
    for path, value in iter_leaves(after):
        if previous_values.get(path) == value:
            continue
        field = ".".join(path)
        if path[0] == "marketing" and not scope.recipient:
            errors[field] = ["marketing consent can be set only in a recipient's preferences"]
        elif path[0] == "time_zone" and not scope.recipient:
            errors[field] = ["set time_zone on the workspace or in the tenant's settings, not in preferences"]
        elif (category := _find_required_category(path, schema)) and value not in (True, "off"):
            errors[field] = [f"the category {category!r} is required: it cannot be turned off or digested"]
        elif path[-2:-1] == ("channels",) and isinstance(value, bool) and path[-1] not in switchable_channels:
            errors[field] = [f"{path[-1]} is not among this tenant's switchable_channels"]
    return errors
