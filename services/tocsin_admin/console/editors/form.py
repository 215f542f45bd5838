"""A form over a JSON document: its inputs, their conversion to values, and the commands of its buttons.

Only an input whose text was changed is written to the document. A value that the form does not show, or
cannot represent exactly, is therefore saved as it was loaded.
"""

import dataclasses
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any
from zoneinfo import ZoneInfo

from tocsin.models.base import FieldErrors, Json
from tocsin_admin.console.editors.schema import FieldKind, FormField
from tocsin_runtime.validation.json_input import parse_json

type FieldPath = tuple[str | int, ...]

# Invalid JSON stays in the document as {_INVALID_KEY: text}. No definition has this key: the API rejects NUL.
_INVALID_KEY = "\0"


def format_path(path: FieldPath) -> str:
    return ".".join(map(str, path))


def _format_scalar(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value)


def _normalize_newlines(text: str) -> str:
    return re.sub(r"\r\n?", "\n", text)


def _split_lines(text: str) -> list[str]:
    return [line.strip() for line in _normalize_newlines(text).split("\n") if line.strip()]


@dataclasses.dataclass
class FormNode:
    """A field with its value at one path of the document."""

    field: FormField
    path: FieldPath
    value: Any
    zone: str
    children: list[FormNode] = dataclasses.field(default_factory=list)
    errors: list[str] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return format_path(self.path)

    @property
    def kind(self) -> FieldKind:
        """The field's kind, or a more general one if that cannot show the value."""
        kind, value = self.field.kind, self.value
        if kind == "text" and isinstance(value, str) and re.search("[\r\n]", value):
            return "multiline"
        if kind == "lines" and value and (isinstance(value, dict) or _split_lines("\n".join(value)) != value):
            return "json"
        return kind

    @property
    def is_primary(self) -> bool:
        has_value = self.value not in (None, [], {})
        return self.field.is_required or self.field.presentation.is_primary or has_value or bool(self.errors)

    @property
    def is_absent(self) -> bool:
        return self.kind == "object" and self.value is None

    @property
    def primary_nodes(self) -> list[FormNode]:
        """The children to show at once: required inputs first, and nested objects and lists last."""
        return sorted(
            (child for child in self.children if child.is_primary),
            key=lambda node: (
                node.kind in ("object", "list"),
                not node.field.is_required,
                not node.field.presentation.is_primary,
            ),
        )

    @property
    def secondary_nodes(self) -> list[FormNode]:
        return [child for child in self.children if not child.is_primary]

    @property
    def options(self) -> list[str]:
        """The texts of the allowed values, and of any other value that is stored."""
        is_optional = self.kind == "select" and not self.field.is_required and self.field.default is None
        return [*dict.fromkeys([""] * is_optional + [*map(_format_scalar, self.field.options), *self.texts])]

    @property
    def texts(self) -> list[str]:
        """The texts that a browser posts for the unchanged input."""
        value = self.value
        match self.kind:
            case "secret":
                return [""]
            case "checkbox":
                return ["true"] if (self.field.default if value is None else value) else []
            case "checkboxes":
                return [*map(_format_scalar, (self.field.default or []) if value is None else value)]
            case "select":
                return [_format_scalar(self.field.default if value is None else value)]
            case "lines":
                return ["\n".join(value or [])]
            case "json" if isinstance(value, dict) and _INVALID_KEY in value:
                return [value[_INVALID_KEY]]
            case "json" if value is not None:
                return [json.dumps(value, indent=2, ensure_ascii=False)]
            case "datetime" if value:
                try:
                    return [f"{datetime.fromisoformat(value).astimezone(ZoneInfo(self.zone)):%Y-%m-%dT%H:%M}"]
                except ValueError, OverflowError:
                    return [value]
        return [_normalize_newlines(_format_scalar(value))]

    def parse_texts(self, texts: Sequence[str]) -> Any:
        """Return the value of the posted `texts`, or None if the input is empty.

        An invalid text is returned as it is, so that the API reports the error and the form keeps the text.
        """
        options = {_format_scalar(option): option for option in self.field.options}
        if self.kind == "checkbox":
            return bool(texts)
        if self.kind == "checkboxes":
            return [options.get(text, text) for text in texts] or ([] if self.field.default else None)
        text = texts[0]
        if not text.strip():
            return None
        match self.kind:
            case "multiline":
                return text
            case "secret":
                return text.strip("\n")
            case "select":
                return options.get(text, text)
            case "lines":
                return _split_lines(text)
            case "json":
                try:
                    return parse_json(text.encode())
                except ValueError:
                    return {_INVALID_KEY: text}
            case "number" if re.fullmatch(r"-?[0-9]{1,18}", text.strip()):
                return int(text)
            case "datetime":
                try:
                    return datetime.fromisoformat(text).replace(tzinfo=ZoneInfo(self.zone)).isoformat()
                except ValueError:
                    return text
        return text.strip()

    def iter_nodes(self) -> Iterator[FormNode]:
        yield self
        for child in self.children:
            yield from child.iter_nodes()


def build_node(field: FormField, path: FieldPath, value: Any, zone: str) -> FormNode:
    node = FormNode(field, path, value, zone)
    if field.kind == "object" and value is not None:
        for name, child in field.children.items():
            if child.kind == "object" and child.is_required:  # Such as the options of a step.
                node.children += build_node(child, (*path, name), value.get(name) or {}, zone).children
            else:
                node.children.append(build_node(child, (*path, name), value.get(name), zone))
    elif field.kind == "list":
        node.children = [
            build_node(variant, (*path, index), item, zone)
            for index, item in enumerate(value or [])
            if (variant := field.find_variant(item))
        ]
    return node


def set_value(document: Json, path: FieldPath, value: Any) -> None:
    """Set the field at `path`, and create its missing parents. If `value` is None, remove the field."""
    parent: Any = document
    for name in path[:-1]:
        parent = parent[name] if isinstance(name, int) else parent.setdefault(name, {})
    if value is None:
        parent.pop(path[-1], None)
    else:
        parent[path[-1]] = value


def read_inputs(nodes: Iterable[FormNode], posted: Mapping[str, list[str]], document: Json) -> None:
    """Write each input of `nodes` that differs in `posted` to `document`."""
    for node in nodes:
        if node.kind in ("object", "list") or node.name not in posted:
            continue
        texts = [*map(_normalize_newlines, posted[node.name])]
        if node.kind in ("checkbox", "checkboxes"):
            texts = [*filter(None, texts)]  # An empty hidden input shows that the checkboxes were posted.
        if sorted(texts) == sorted(node.texts):
            continue
        value = node.parse_texts(texts)
        if value is None and node.kind == "secret":
            continue
        if value is None and node.field.is_required:
            value = node.field.build_initial_value()  # The field may be the one that identifies its step.
        set_value(document, node.path, None if node.field.is_default(value) else value)


def apply_command(nodes: Iterable[FormNode], command: str, document: Json) -> str:
    """Apply a button's `command`, such as `up steps.1`, to `document`. Return the id to focus, or ""."""
    verb, name, variant_name, *_ = [*command.split(" "), "", ""]
    nodes_by_name = {node.name: node for node in nodes if node.path}
    if not (node := nodes_by_name.get(name)):
        return ""
    *parent_path, index = node.path
    parent_name = format_path(tuple(parent_path))
    if isinstance(index, int):
        parent = nodes_by_name[parent_name]
        items = parent.value
        if verb == "remove":
            del items[index]
            if not items and not parent.field.is_required:
                set_value(
                    document, parent.path, None
                )  # In a locale, an empty list would override the default.
            return f"add-{parent_name}"
        new_index = index + {"up": -1, "down": 1}.get(verb, 0)
        if 0 <= new_index < len(items):
            items.insert(new_index, items.pop(index))
        return f"{verb}-{parent_name}.{new_index}"
    if verb == "remove" and not node.field.is_required:
        set_value(document, node.path, None)
        return f"add-{name}" if node.kind == "object" else f"field-{name}"
    if verb == "add" and node.kind == "object" and node.value is None:
        set_value(document, node.path, node.field.build_initial_value())
    elif verb == "add" and node.kind == "list":
        for variant in node.field.variants:
            if variant.name == variant_name:
                set_value(document, node.path, [*(node.value or []), variant.build_initial_value()])
                return f"field-{name}.{len(node.value or [])}"
    return f"field-{name}"


def find_invalid_json(value: Any, path: FieldPath = ()) -> FieldErrors:
    """Return the syntax error of each JSON input in the document `value`."""
    if isinstance(value, dict) and _INVALID_KEY in value:
        try:
            parse_json(value[_INVALID_KEY].encode())
        except ValueError as error:
            return {format_path(path): [str(error)]}
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return {
        name: messages
        for key, item in items
        for name, messages in find_invalid_json(item, (*path, key)).items()
    }


def attach_errors(nodes: Iterable[FormNode], errors: FieldErrors) -> list[Json]:
    """Add each of `errors` to the closest of `nodes`, and return the entries of the error summary."""
    nodes_by_name = {node.name: node for node in nodes}
    summary = []
    for path, (message, *_) in errors.items():
        name = "" if path == "body" else path
        # An error about several fields of an object belongs to the first one that it names.
        named_fields = [f"{name}.{word}".removeprefix(".") for word in re.findall(r"`(\w+)", message)]
        parts = name.split(".")
        ancestors = [".".join(parts[:length]) for length in range(len(parts), 0, -1)]
        node = next(
            (nodes_by_name[key] for key in named_fields + ancestors if key and key in nodes_by_name), None
        )
        if node and node.name == name and node.field.is_required and node.value in (None, ""):
            message = "this field is required"
        if node and not node.errors:
            node.errors.append(message)
        summary.append({"name": node and node.name, "path": node.name if node else name, "message": message})
    return summary
