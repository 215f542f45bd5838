"""Finding the saved definitions that `--prune` deletes, and the remaining ones that could depend on them."""

from collections.abc import Collection, Sequence

from tocsin_cli.apply.documents import DefinitionDocument
from tocsin_cli.apply.loader import LoadedDefinition
from tocsin_cli.apply.saved import SavedDefinitions, parse_saved

PRUNED_KINDS = ("category", "layout", "template", "provider", "workflow", "status_webhook", "segment")
_DEPENDENT_KINDS = {
    "layout": ("layout", "template", "branding"),
    "template": ("workflow",),
    "workflow": ("campaign",),
    "segment": ("campaign",),
}


def _list_saved_entries(
    saved: SavedDefinitions, kinds: Collection[str], excluded: Sequence[LoadedDefinition]
) -> list[LoadedDefinition]:
    excluded_identities = {entry.identity for entry in excluded}
    return [
        LoadedDefinition(
            parse_saved(kind, key, fields), DefinitionDocument(f"the saved {kind} {key}".strip())
        )
        for kind in kinds
        for key, fields in saved.list_definitions(kind).items()
        # A campaign without a launch time does not use its workflow or segment again.
        if (kind, key) not in excluded_identities and (kind != "campaign" or fields["next_at"])
    ]


def list_deletions(entries: Sequence[LoadedDefinition], saved: SavedDefinitions) -> list[LoadedDefinition]:
    """Return the saved definitions that `entries` lacks, only of the kinds that `entries` contains."""
    local_kinds = {entry.definition.kind for entry in entries}
    return _list_saved_entries(saved, [kind for kind in PRUNED_KINDS if kind in local_kinds], entries)


def list_possible_dependents(
    entries: Sequence[LoadedDefinition], removals: Sequence[LoadedDefinition], saved: SavedDefinitions
) -> list[LoadedDefinition]:
    """Return the other saved definitions that could use `removals`, which are deleted or lose a field."""
    kinds = {kind for entry in removals for kind in _DEPENDENT_KINDS.get(entry.definition.kind, ())}
    return _list_saved_entries(saved, sorted(kinds), [*entries, *removals])
