"""Read-only views of JSON data.

Given a plain dict, a template could call any of its public methods, and `data.items` would return the dict
method if the key `items` is absent. Event data is shared between messages and can be large, so it is wrapped
on access instead of copied.
"""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from tocsin.models.base import Json

_MAX_INTEGER = 2**127 - 1  # minijinja would round a larger integer to a float.


class SafeString(str):
    """Text that is already escaped. It is several times faster to create than minijinja's safe string."""

    __slots__ = ()
    __html__ = str.__str__


def make_read_only(value: Any) -> Any:
    value_type = type(value)
    if value_type is dict:
        return ReadOnlyMapping(value)
    if value_type is list:
        return ReadOnlySequence(value)
    return str(value) if value_type is int and abs(value) > _MAX_INTEGER else value


def create_view(value: Any, accessed_keys: set[str] | None) -> Any:
    """Return a view through which a template cannot modify `value`.

    If the template reads only the keys in `accessed_keys`, copy those entries into a plain dict, which
    minijinja reads much faster than a ReadOnlyMapping.
    """
    if accessed_keys and type(value) is dict:
        return {
            key: item if type(item := value[key]) is str else make_read_only(item)
            for key in accessed_keys
            if key in value
        }
    return make_read_only(value)


def serialize_json(value: Any) -> str:
    """Return `value`, which may contain views, as JSON."""
    return json.dumps(value, default=lambda view: view._data, ensure_ascii=False, allow_nan=False)


@Sequence.register
class ReadOnlySequence:
    __slots__ = ("_data",)

    def __init__(self, data: list[Any]) -> None:
        self._data = data

    def __getitem__(self, index: int) -> Any:
        return make_read_only(self._data[index])

    def __iter__(self) -> Iterator[Any]:
        return map(make_read_only, self._data)

    def __len__(self) -> int:
        return len(self._data)

    def __str__(self) -> str:
        return str(self._data)


def _define_dict_method(name: str, implementation: Callable[..., Any]) -> property:
    def get_method(mapping: ReadOnlyMapping) -> Callable[..., Any]:
        # For `a.items`, minijinja looks up the key and then the attribute, and the result must be undefined
        # if the key is absent. For the call `a.items()`, it reads only the attribute. So if the last failed
        # key lookup was for `name`, this access is not a call, and the method must not be returned.
        missing_key, mapping._last_missing_key = mapping._last_missing_key, None
        if missing_key == name:
            raise AttributeError(name)
        return lambda *arguments: make_read_only(implementation(mapping._data, *arguments))

    return property(get_method)


@Mapping.register
class ReadOnlyMapping:
    __slots__ = ("_data", "_last_missing_key")

    get = _define_dict_method("get", dict.get)
    keys = _define_dict_method("keys", list)
    values = _define_dict_method("values", lambda data: list(data.values()))
    items = _define_dict_method("items", lambda data: [[key, value] for key, value in data.items()])

    def __init__(self, data: Json) -> None:
        self._data = data
        self._last_missing_key: str | None = None

    def __getitem__(self, key: str) -> Any:
        try:
            return make_read_only(self._data[key])
        except KeyError:
            self._last_missing_key = key
            raise

    def __iter__(self) -> Iterator[str]:
        return iter(self._data)

    def __len__(self) -> int:
        return len(self._data)

    def __str__(self) -> str:
        return str(self._data)
