"""The differences between two versions of a resource, redacted and limited in size."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import zip_longest
from typing import Any

from pydantic import BaseModel

from tocsin_events.audit import FieldChange
from tocsin_runtime.audit.redaction import redact_text, redact_value

type ResourceState = Mapping[str, Any] | BaseModel | None
"""The editable fields of a resource, or None if it does not exist.

A mapping contains JSON values, with a `SecretStr` in place of each secret. A model must contain no secret.
"""

MAX_TEXT_LENGTH = 1000
MAX_CHANGES_BYTES = 64 * 1024
_CONTEXT_LENGTH = 80
_MAX_WHOLE_LIST_LENGTH = 20

type _Difference = tuple[tuple[str, ...], Any, Any]


def dump_state(state: ResourceState) -> Mapping[str, Any] | None:
    return state.model_dump(mode="json", exclude_none=True) if isinstance(state, BaseModel) else state


def _is_container(value: Any) -> bool:
    """Return whether `value` is compared element by element. A short list of scalars is one value."""
    if isinstance(value, list):
        return len(value) > _MAX_WHOLE_LIST_LENGTH or any(isinstance(item, dict | list) for item in value)
    return isinstance(value, dict) and bool(value)


def _count_common_prefix(before: Sequence[Any], after: Sequence[Any]) -> int:
    pairs = enumerate(zip(before, after, strict=False))
    return next((index for index, (old, new) in pairs if old != new), min(len(before), len(after)))


def _iter_differences(path: tuple[str, ...], before: Any, after: Any) -> Iterator[_Difference]:
    if before == after:
        return
    if not (_is_container(before) or _is_container(after)):
        yield path, before, after
    elif isinstance(before, dict | None) and isinstance(after, dict | None):
        before, after = before or {}, after or {}
        for name in before | after:
            yield from _iter_differences((*path, name), before.get(name), after.get(name))
    elif isinstance(before, list | None) and isinstance(after, list | None):
        before, after = before or [], after or []
        # Ignore the common suffix, so that an inserted step does not list every later step as changed.
        suffix_length = _count_common_prefix(before[::-1], after[::-1])
        pairs = zip_longest(before[: len(before) - suffix_length], after[: len(after) - suffix_length])
        for index, (old, new) in enumerate(pairs):
            yield from _iter_differences((*path, str(index)), old, new)
    else:
        yield from _iter_differences(path, before, None)
        yield from _iter_differences(path, None, after)


def _truncate_value(value: Any, start: int = 0, suffix_length: int = 0) -> Any:
    if isinstance(value, list):
        return [_truncate_value(item) for item in value]
    if not isinstance(value, str):
        return value
    end = min(start + MAX_TEXT_LENGTH, len(value) - suffix_length)
    return f"{'…' if start else ''}{value[start:end]}{'…' if end < len(value) else ''}"


def _build_change(path: tuple[str, ...], before: Any, after: Any) -> FieldChange:
    # Redact first: an excerpt could start inside a URL or an address, which would then not be recognized.
    before, after, start, suffix_length = redact_value(path, before), redact_value(path, after), 0, 0
    if isinstance(before, str) and isinstance(after, str) and max(len(before), len(after)) > MAX_TEXT_LENGTH:
        prefix_length = _count_common_prefix(before, after)
        start = max(0, prefix_length - _CONTEXT_LENGTH)
        suffix_length = _count_common_prefix(before[prefix_length:][::-1], after[prefix_length:][::-1])
        suffix_length = max(0, suffix_length - _CONTEXT_LENGTH)
    return FieldChange(
        path=_truncate_value(redact_text(".".join(path))),
        before=_truncate_value(before, start, suffix_length),
        after=_truncate_value(after, start, suffix_length),
    )


def list_changes(
    before: Mapping[str, Any] | None, after: Mapping[str, Any] | None
) -> tuple[list[FieldChange], int]:
    """Return the changed fields, up to about MAX_CHANGES_BYTES, and the number of further changed fields."""
    changes: list[FieldChange] = []
    size = omitted_count = 0
    for path, old, new in _iter_differences((), dict(before or {}), dict(after or {})):
        if (before is None and new in ([], {})) or (after is None and old in ([], {})):
            continue
        if size >= MAX_CHANGES_BYTES:
            omitted_count += 1
            continue
        changes.append(change := _build_change(path, old, new))
        size += len(change.to_json())
    return changes, omitted_count
