"""Converts JSON Schema to TypeScript types. Keywords that types cannot express are ignored."""

import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from textwrap import indent
from typing import Any

from tocsin.models.base import Json

_PRIMITIVE_TYPES = {
    "string": "string",
    "integer": "number",
    "number": "number",
    "boolean": "boolean",
    "null": "null",
}
_IMPLIED_TYPES = {
    "object": {"properties", "required", "additionalProperties", "patternProperties"},
    "array": {"items", "prefixItems"},
}


def to_pascal_case(name: str) -> str:
    return "".join(word[0].upper() + word[1:] for word in re.findall("[A-Za-z0-9]+", name))


def format_comment(text: str | None) -> str:
    """Return `text` as a documentation comment that ends with a newline, or "" if it is empty."""
    match (text or "").replace("*/", "*\\/").strip().splitlines():
        case []:
            return ""
        case [line]:
            return f"/** {line} */\n"
        case lines:
            return "/**\n" + "".join(f" * {line}".rstrip() + "\n" for line in lines) + " */\n"


def format_property_name(name: str) -> str:
    return name if re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", name) else json.dumps(name)


def format_members(members: Iterable[str]) -> str:
    return "{\n" + "".join(indent(member, "  ") + ";\n" for member in members) + "}"


def _parenthesize_type(text: str) -> str:
    return f"({text})" if " | " in text or " & " in text else text


def _format_union(types: Iterable[str]) -> str:
    unique_types = list(dict.fromkeys(types))
    return "unknown" if "unknown" in unique_types else " | ".join(unique_types) or "never"


@dataclass(frozen=True)
class TypeFormatter:
    resolve_reference: Callable[[str], str]
    """Returns the type for the value of a `$ref`."""
    extra_property_type: str = "unknown"
    """The type of the properties that an object allows but does not describe."""

    def format_type(self, schema: Any) -> str:
        if not isinstance(schema, dict):
            return "never" if schema is False else "unknown"
        parts = [self._format_own_type(schema), *map(self.format_type, schema.get("allOf", ()))]
        parts += (_format_union(map(self.format_type, schema[k])) for k in ("anyOf", "oneOf") if k in schema)
        if "$ref" in schema:
            parts.append(self.resolve_reference(schema["$ref"]))
        parts = [part for part in parts if part != "unknown"] or ["unknown"]
        return parts[0] if len(parts) == 1 else " & ".join(map(_parenthesize_type, parts))

    def format_declaration(self, name: str, schema: Any) -> str:
        description = schema.get("description") if isinstance(schema, dict) else None
        return f"{format_comment(description)}export type {name} = {self.format_type(schema)};\n"

    def _format_own_type(self, schema: Json) -> str:
        if "const" in schema or "enum" in schema:
            return _format_union(map(json.dumps, [schema["const"]] if "const" in schema else schema["enum"]))
        names = schema.get("type") or [name for name, keys in _IMPLIED_TYPES.items() if keys & schema.keys()]
        types = []
        for name in [names] if isinstance(names, str) else names:
            if name == "object":
                types.append(self._format_object(schema))
            elif name == "array":
                types.append(self._format_array(schema))
            else:
                types.append(_PRIMITIVE_TYPES[name])
        return _format_union(types or ["unknown"])

    def _format_array(self, schema: Json) -> str:
        prefix, rest = schema.get("prefixItems", []), schema.get("items")
        if isinstance(rest, list):  # The syntax for tuples before draft 2020-12.
            prefix, rest = rest, schema.get("additionalItems")
        rest_type = f"{_parenthesize_type(self.format_type(rest))}[]"
        if not prefix:
            return rest_type
        elements = [
            _parenthesize_type(self.format_type(item)) + ("" if index < schema.get("minItems", 0) else "?")
            for index, item in enumerate(prefix)
        ]
        if rest is not False and schema.get("maxItems") != len(prefix):
            elements.append(f"...{rest_type}")
        return f"[{', '.join(elements)}]"

    def _format_object(self, schema: Json) -> str:
        required = dict.fromkeys(schema.get("required", ()), True)
        members = [
            format_comment(value.get("description") if isinstance(value, dict) else None)
            + f"{format_property_name(name)}{'' if name in required else '?'}: {self.format_type(value)}"
            for name, value in (required | schema.get("properties", {})).items()
        ]
        # JSON Schema allows other properties by default. Omitting them makes a misspelled one an error.
        additional = schema.get("additionalProperties", not schema.get("properties"))
        extra_schemas = [*schema.get("patternProperties", {}).values()]
        if additional is not False:
            extra_schemas.append(additional)
        if not extra_schemas:
            return format_members(members) if members else "{ [key: string]: never }"
        # An index signature also applies to the named properties.
        value_type = "unknown" if members else _format_union(map(self.format_type, extra_schemas))
        if value_type == "unknown":
            value_type = self.extra_property_type
        if members:
            return format_members([*members, f"[key: string]: {value_type}"])
        key_schema = schema.get("propertyNames")
        if isinstance(key_schema, dict) and "enum" in key_schema:
            keys = _format_union(json.dumps(key) for key in key_schema["enum"] if isinstance(key, str))
            return f"{{ [key in {keys}]?: {value_type} }}"
        return f"{{ [key: string]: {value_type} }}"
