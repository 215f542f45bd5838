"""Merges two users' concurrent changes to a definition."""

import json
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from tocsin.models.base import Json

_ABSENT: Any = object()


class MergeResult(NamedTuple):
    document: Json
    conflicts: list[str]
    """The paths that both sides changed differently. `document` has the local value there."""


def merge_documents(base: Json, local: Json, remote: Json) -> MergeResult:
    """Apply the changes from `base` to `remote` to `local`."""
    conflicts: list[str] = []
    return MergeResult(_merge_values(base, local, remote, "", conflicts), conflicts)


def _serialize_value(value: Any) -> str:
    """Return a text to compare `value` by, because in Python 1 equals True."""
    return "" if value is _ABSENT else json.dumps(value, sort_keys=True)


def _merge_values(base: Any, local: Any, remote: Any, path: str, conflicts: list[str]) -> Any:
    if _serialize_value(remote) in (_serialize_value(base), _serialize_value(local)):
        return local
    if _serialize_value(local) == _serialize_value(base):
        return remote
    if isinstance(local, dict) and isinstance(remote, dict):
        base = base if isinstance(base, dict) else {}
        merged = {
            name: _merge_values(
                base.get(name, _ABSENT),
                local.get(name, _ABSENT),
                remote.get(name, _ABSENT),
                f"{path}.{name}".removeprefix("."),
                conflicts,
            )
            for name in local | remote
        }
        return {name: value for name, value in merged.items() if value is not _ABSENT}
    has_conflict = True
    if isinstance(local, list) and isinstance(remote, list):
        local, has_conflict = _merge_sequences(base if isinstance(base, list) else [], local, remote)
    elif all(isinstance(side, str) and "\n" in side for side in (base, local, remote)):
        lines, has_conflict = _merge_sequences(base.split("\n"), local.split("\n"), remote.split("\n"))
        local = "\n".join(lines)
    if has_conflict:
        conflicts.append(path)
    return local


class _Edit(NamedTuple):
    """Replaces `base[start:end]` with `items`."""

    start: int
    end: int
    items: list[Any]


def _list_edits(base: Sequence[Any], changed: Sequence[Any]) -> list[_Edit]:
    matcher = SequenceMatcher(None, [*map(_serialize_value, base)], [*map(_serialize_value, changed)])
    return [
        _Edit(start, end, list(changed[changed_start:changed_end]))
        for operation, start, end, changed_start, changed_end in matcher.get_opcodes()
        if operation != "equal"
    ]


def _merge_sequences(base: list[Any], local: list[Any], remote: list[Any]) -> tuple[list[Any], bool]:
    """Return the merged items, and whether an edit of `remote` was omitted because it overlaps a local one.

    Items are not merged with each other, since two steps at the same index may be different steps.
    """
    local_edits, accepted_edits, has_conflict = _list_edits(base, local), [], False
    for edit in _list_edits(base, remote):
        if edit in local_edits:
            continue
        if any(edit.start < other.end and other.start < edit.end for other in local_edits):
            has_conflict = True
        else:
            accepted_edits.append(edit)
    merged = list(base)
    for edit in sorted(local_edits + accepted_edits, key=lambda edit: (edit.start, edit.end), reverse=True):
        merged[edit.start : edit.end] = edit.items
    return merged, has_conflict
