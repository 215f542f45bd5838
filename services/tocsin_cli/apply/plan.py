"""Comparison of local definitions with those saved on the server."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from typing import Literal

from pydantic_core import to_json

from tocsin import Client
from tocsin.definitions import DEFINITION_CLASSES, BaseDefinition, Layout, Settings, Workspace
from tocsin.diff import dump_fields, list_changes
from tocsin.errors import ApiError, Conflict, Forbidden, TocsinError
from tocsin.models.base import KEEP, Json
from tocsin.models.versions import Diff, FieldChange
from tocsin_cli.apply.documents import InvalidDefinitionsError
from tocsin_cli.apply.loader import LoadedDefinition
from tocsin_cli.apply.saved import SavedDefinitions, parse_saved, request_definition
from tocsin_cli.apply.variables import ALLOWLIST, URL_FIELDS, has_credentials
lazy from tocsin_policy.preferences.store import prune_document
lazy from tocsin_renderer.engine.layouts import list_required_layouts
lazy from tocsin_runtime.validation.addresses import AddressNormalizer

Action = Literal["create", "update", "delete", "unchanged"]

# `paused` can hide the status `failed`, so only the server can decide for it.
_EDITABLE_CAMPAIGN_STATUSES = ("draft", "failed", "paused")


@dataclass
class PlannedChange:
    entry: LoadedDefinition
    action: Action
    differences: list[FieldChange] = field(default_factory=list)

    def save(self, client: Client) -> None:
        definition = self.entry.definition
        if self.action == "delete":
            request_definition(client, "DELETE", definition.kind, definition.key)
        elif self.action != "unchanged":
            request_definition(client, "PUT", definition.kind, definition.key, definition.to_request_body())


class SaveError(TocsinError):
    def __init__(self, change: PlannedChange, cause: TocsinError) -> None:
        super().__init__(f"the {change.entry}: {cause}")
        self.change = change
        self.cause = cause


def _save_with_removed_fields(layout: Layout, client: Client) -> None:
    """Save `layout` but keep the fields that it removes, so that dependents can switch to its new fields."""
    saved_fields = request_definition(client, "GET", "layout", layout.key)
    before = parse_saved("layout", layout.key, saved_fields)
    merged = before.model_copy(update=layout.model_dump(exclude_none=True))
    if merged != before:
        request_definition(client, "PUT", "layout", layout.key, merged.to_request_body())


def _try_save(change: PlannedChange, client: Client) -> SaveError | None:
    """Save `change`. Return an error if it removes part of a layout that is in use, and raise any other."""
    layout = change.entry.definition
    try:
        try:
            change.save(client)
        except Conflict as conflict:
            if not isinstance(layout, Layout):
                raise
            if change.action == "update":
                _save_with_removed_fields(layout, client)
            return SaveError(change, conflict)
    except TocsinError as error:
        raise SaveError(change, error) from None
    return None


def save_changes(
    changes: Sequence[PlannedChange], client: Client, on_saved: Callable[[PlannedChange], None] | None = None
) -> None:
    """Save `changes` in order, or raise SaveError. A layout that is in use is retried after the others."""
    while changes:
        conflicts = []
        for change in changes:
            if conflict := _try_save(change, client):
                conflicts.append(conflict)
            elif on_saved:
                on_saved(change)
        if len(conflicts) == len(changes):
            raise conflicts[0]
        changes = [conflict.change for conflict in conflicts]


def plan_change(entry: LoadedDefinition, saved: SavedDefinitions) -> PlannedChange:
    """Raise InvalidDefinitionsError if `entry` cannot be applied to what is saved."""
    kind, key = entry.definition.kind, entry.definition.key
    saved_fields = saved.get(kind, key)
    if kind in ("provider", "source"):
        differences = _request_differences(entry, saved.client)
    else:
        entry = _fill_from_saved(entry, saved_fields or {})
        differences = [] if saved_fields is None else _compare_fields(entry.definition, saved_fields)
    if saved_fields is None:
        return PlannedChange(entry, "create")
    status = saved_fields.get("status")
    if (
        kind == "campaign"
        and differences
        and not saved_fields["next_at"]
        and status not in _EDITABLE_CAMPAIGN_STATUSES
    ):
        message = f"the campaign is {status}; save the change under a new key"
        raise InvalidDefinitionsError([entry.document.build_issue("", message)])
    return PlannedChange(entry, "update" if differences else "unchanged", differences)


def _request_differences(entry: LoadedDefinition, client: Client) -> list[FieldChange]:
    """Let the server compare a definition that has secrets, since only it can read the stored ones."""
    definition = entry.definition
    try:
        body = definition.to_request_body()
        return Diff.from_stored(
            request_definition(client, "POST", definition.kind, definition.key, body, action="diff")
        ).changes
    except Forbidden as error:
        raise TocsinError(f"the {entry}: {error}; with a read key, write each secret as {KEEP}") from error
    except ApiError as error:
        if not error.errors:
            raise
        raise InvalidDefinitionsError(entry.document.build_issues(error.errors)) from None


def resolve_settings(settings: Settings, unresolved: set[str], saved_fields: Json) -> Settings:
    """Return the settings that result from applying `settings` to `saved_fields`.

    The allowlist entries whose paths are in `unresolved` stand for the saved URLs that have credentials.
    """
    settings, saved_patterns = settings.merge_with_saved(saved_fields), saved_fields.get(ALLOWLIST) or []
    if not (unresolved and settings.delivery_allowlist):
        return settings
    patterns = [
        pattern
        for index, pattern in enumerate(settings.delivery_allowlist)
        if f"{ALLOWLIST}.{index}" not in unresolved
    ]
    patterns += [
        pattern for pattern in saved_patterns if has_credentials(pattern) and pattern not in patterns
    ]
    # The placeholder does not record the indexes of its URLs, so another order is not a change.
    return settings.model_copy(
        update={ALLOWLIST: saved_patterns if {*patterns} == {*saved_patterns} else patterns}
    )


def _fill_from_saved(entry: LoadedDefinition, saved_fields: Json) -> LoadedDefinition:
    definition = entry.definition
    if isinstance(definition, Settings):
        if entry.unresolved and not any(map(has_credentials, saved_fields.get(ALLOWLIST) or ())):
            message = f"{KEEP} needs a stored URL with credentials, and the list has none; write the URL"
            raise InvalidDefinitionsError([entry.document.build_issue(min(entry.unresolved), message)])
        settings = resolve_settings(definition, entry.unresolved, saved_fields)
        return replace(entry, definition=settings, unresolved=set())
    names = [name for name in URL_FIELDS.get(definition.kind, ()) if getattr(definition, name) == KEEP]
    message = f"{KEEP} needs a stored URL, and this field has none; set its value"
    if issues := [entry.document.build_issue(name, message) for name in names if not saved_fields.get(name)]:
        raise InvalidDefinitionsError(issues)
    if not names:
        return entry
    kept = {name: saved_fields[name] for name in names}
    return replace(entry, definition=definition.model_copy(update=kept), unresolved=set())


def _normalize_fields(kind: str, fields: Json) -> Json:
    """Return `fields` as the server would store them."""
    if kind == "preferences":
        return prune_document(fields)
    if kind == "status_webhook":
        return fields | {"url": fields["url"].strip()}
    if kind == "workspace":
        normalized, _ = AddressNormalizer(None, development=True).normalize_profile(fields)
        return {name: value for name, value in normalized.items() if value is not None}
    return fields


def _is_secret(kind: str, change: FieldChange) -> bool:
    if kind == "settings" and change.path.startswith(ALLOWLIST):
        values = change.before or [], change.after or []
        return any(
            any(map(has_credentials, value if isinstance(value, list) else [value])) for value in values
        )
    return change.path in URL_FIELDS.get(kind, ())


def _compare_fields(definition: BaseDefinition, saved_fields: Json) -> list[FieldChange]:
    before = dump_fields(parse_saved(definition.kind, definition.key, saved_fields))
    after = dump_fields(definition)
    if to_json(before) == to_json(after):  # The usual case, which this makes much faster.
        return []
    return [
        FieldChange(path=change.path, action=change.action, secret=True)
        if _is_secret(definition.kind, change)
        else change
        for change in list_changes(before, _normalize_fields(definition.kind, after))
    ]


def _get_same_kind_dependencies(change: PlannedChange) -> set[str]:
    """Return the keys of the definitions of the same kind that must exist before the one in `change`."""
    match None if change.action == "unchanged" else change.entry.definition:
        case Workspace(parent=str(parent)):
            return {parent}
        case Layout() as layout:
            parts = filter(None, (layout.html, layout.mjml, layout.text))
            return set().union(*map(list_required_layouts, parts)) - {layout.key}
    return set()


def sort_by_dependency(changes: Sequence[PlannedChange]) -> list[PlannedChange]:
    """Return `changes` in topological order, with dependencies first."""
    graph = {
        change.entry.identity: [
            (change.entry.identity[0], key) for key in _get_same_kind_dependencies(change)
        ]
        for change in changes
    }
    order = list(graph)
    # On a dependency cycle, keep the load order. The server rejects the cycle if it is invalid.
    with suppress(CycleError):
        order = list(TopologicalSorter(graph).static_order())
    kinds = list(DEFINITION_CLASSES)
    rank = {identity: (kinds.index(identity[0]), index) for index, identity in enumerate(order)}
    return sorted(changes, key=lambda change: rank[change.entry.identity])
