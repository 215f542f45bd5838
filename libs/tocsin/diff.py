"""Field-by-field comparison of definitions."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal
lazy from difflib import unified_diff

from tocsin.models.base import Json, Model
from tocsin.models.versions import FieldChange

_MISSING: Any = object()
_ORDERED_PATH = ".webhook.json"
"""A webhook's payload is sent with its keys in the template's order. Elsewhere, order has no effect."""
_MIN_EXPONENT_FLOAT = 1e16
"""From this value on, JSON has a float with an exponent, which PostgreSQL returns as an integer."""
_MAX_MATCHED_LINES = 2000
"""Matching lines takes quadratic time, so longer text gets one hunk, from its first change to its last."""


def dump_fields(definition: Model) -> Json:
    """Return the form of `definition` in which an omitted field equals its default."""
    return definition.model_dump(mode="json", exclude_none=True, exclude={"kind", "key"})


def list_changes(before: Json, after: Json) -> list[FieldChange]:
    return list(_iter_changes("", before, after))


def list_secret_changes(before: Mapping[str, str], after: Mapping[str, str]) -> list[FieldChange]:
    """Compare two sets of secrets by path, and withhold their values."""
    return [
        FieldChange(path=path, action=_get_action(path in before, path in after), secret=True)
        for path in sorted({*before, *after})
        if before.get(path) != after.get(path)
    ]


def _get_action(existed: bool, exists: bool) -> Literal["added", "removed", "changed"]:
    return "changed" if existed and exists else "added" if exists else "removed"


def _is_same_value(before: Any, after: Any) -> bool:
    if type(before) is type(after):
        return bool(before == after) and not isinstance(before, dict)
    if {type(before), type(after)} == {int, float}:
        return abs(before) >= _MIN_EXPONENT_FLOAT and float(str(before)) == float(str(after))
    return False


def _is_reordered(path: str, before: Json, after: Json) -> bool:
    return _ORDERED_PATH in path and [*filter(after.__contains__, before)] != [
        *filter(before.__contains__, after)
    ]


def _iter_changes(path: str, before: Any, after: Any) -> Iterator[FieldChange]:
    if isinstance(before, list) and isinstance(after, list):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if isinstance(before, dict) and isinstance(after, dict) and not _is_reordered(path, before, after):
        for name in before | after:
            yield from _iter_changes(f"{path}.{name}", before.get(name, _MISSING), after.get(name, _MISSING))
    elif not _is_same_value(before, after):
        is_multiline = isinstance(before, str) and isinstance(after, str) and "\n" in before + after
        yield FieldChange(
            path=path[1:],
            action=_get_action(before is not _MISSING, after is not _MISSING),
            before=None if before is _MISSING else before,
            after=None if after is _MISSING else after,
            patch=_format_patch(before.split("\n"), after.split("\n")) if is_multiline else None,
        )


def _count_equal_lines(before: list[str], after: list[str]) -> int:
    pairs = enumerate(zip(before, after, strict=False))
    return next((index for index, (old, new) in pairs if old != new), min(len(before), len(after)))


def _format_patch(before: list[str], after: list[str]) -> str:
    if max(len(before), len(after)) <= _MAX_MATCHED_LINES:
        return "\n".join([*unified_diff(before, after, lineterm="")][2:])
    start = _count_equal_lines(before, after)
    suffix_length = _count_equal_lines(before[start:][::-1], after[start:][::-1])
    removed, added = before[start : len(before) - suffix_length], after[start : len(after) - suffix_length]
    header = f"@@ -{start + bool(removed)},{len(removed)} +{start + bool(added)},{len(added)} @@"
    return "\n".join([header, *(f"-{line}" for line in removed), *(f"+{line}" for line in added)])
