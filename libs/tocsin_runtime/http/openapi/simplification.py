"""Rewrites Pydantic's schemas into forms that client generators translate correctly."""

import json
from collections.abc import Iterator
from typing import Any

from tocsin.models.base import Json

_REFERENCE_PREFIX = "#/components/schemas/"
_NULL_SCHEMA = {"type": "null"}


def simplify_document(document: Json) -> None:
    """Modify the schemas of the OpenAPI `document` in place."""
    components = document["components"]["schemas"]
    operations = [operation for methods in document["paths"].values() for operation in methods.values()]
    parameters = [parameter for operation in operations for parameter in operation.get("parameters", ())]
    request_schemas = [parameter["schema"] for parameter in parameters] + [
        schema for operation in operations for schema in _iter_body_schemas(operation.get("requestBody", {}))
    ]
    response_schemas = [
        schema
        for operation in operations
        for response in operation["responses"].values()
        for schema in _iter_body_schemas(response)
    ]
    for name in components.keys() - _find_reachable_names(request_schemas, components):
        _adapt_to_response(components[name])
    for parameter in parameters:  # A URL cannot express null.
        if _NULL_SCHEMA in (alternatives := parameter["schema"].get("anyOf", ())):
            alternatives.remove(_NULL_SCHEMA)
    for root in [*request_schemas, *response_schemas, *components.values()]:
        for schema in [*_iter_schemas(root)]:
            _simplify_schema(schema)
    document["components"]["schemas"] = {_format_name(name): schema for name, schema in components.items()}


def _iter_body_schemas(body: Json) -> Iterator[Json]:
    return (media["schema"] for media in body.get("content", {}).values() if "schema" in media)


def _iter_schemas(schema: Any) -> Iterator[Json]:
    """Yield `schema` and its inline subschemas, innermost first."""
    if not isinstance(schema, dict):
        return
    for keyword in "properties", "patternProperties":
        for child in schema.get(keyword, {}).values():
            yield from _iter_schemas(child)
    for keyword in "anyOf", "oneOf", "allOf", "prefixItems":
        for child in schema.get(keyword, ()):
            yield from _iter_schemas(child)
    for keyword in "items", "additionalProperties", "propertyNames":
        yield from _iter_schemas(schema.get(keyword))
    yield schema


def _find_reachable_names(roots: list[Json], components: Json) -> set[str]:
    names, pending = set[str](), [*roots]
    while pending:
        for schema in _iter_schemas(pending.pop()):
            if (name := schema.get("$ref", "").removeprefix(_REFERENCE_PREFIX)) and name not in names:
                names.add(name)
                pending.append(components[name])
    return names


def _is_nullable(schema: Json) -> bool:
    return _NULL_SCHEMA in schema.get("anyOf", ()) or "null" in schema.get("type", ())


def _adapt_to_response(schema: Json) -> None:
    # A client must accept the fields that a newer server adds.
    if schema.get("additionalProperties") is False:
        del schema["additionalProperties"]
    for name, field in schema.get("properties", {}).items():
        if field.pop("default", None) is not None and not _is_nullable(field):
            schema.setdefault("required", []).append(name)


def _format_name(name: str) -> str:
    """Return a type name for a component: `RunPage` for `Page_Run_`, and `StepInput` for `Step-Input`."""
    generic, *arguments = filter(None, name.replace("-", "").split("_"))
    return "Or".join(argument for argument in arguments if argument != "Union") + generic


def _simplify_schema(schema: Json) -> None:
    schema.pop("title", None)  # Generators would name a type after each title.
    if "$ref" in schema:
        schema["$ref"] = _REFERENCE_PREFIX + _format_name(schema["$ref"].removeprefix(_REFERENCE_PREFIX))
    if len(schema.get("patternProperties", ())) == 1:  # Generators ignore `patternProperties`.
        [(pattern, schema["additionalProperties"])] = schema.pop("patternProperties").items()
        schema.setdefault("propertyNames", {})["pattern"] = pattern
    _collapse_union(schema)
    for name, field in schema.get("properties", {}).items():
        if name not in schema.get("required", ()):
            _mark_optional(field)


def _collapse_union(schema: Json) -> None:
    """Replace an `anyOf` of one type and null, for which generators create a wrapper type."""
    alternatives = [alternative for alternative in schema.get("anyOf", ()) if alternative != _NULL_SCHEMA]
    is_nullable = _is_nullable(schema)
    if len(alternatives) != 1 or (is_nullable and "type" not in alternatives[0]):
        return
    del schema["anyOf"]
    schema.update(alternatives[0] | schema)
    if is_nullable:
        schema["type"] = [schema["type"], "null"]
        if "const" in schema:
            schema["enum"] = [schema.pop("const")]
        if "enum" in schema:
            schema["enum"] = [*schema["enum"], None]


def _mark_optional(field: Json) -> None:
    # Generators make a field with a `default` required, or always send that value.
    if (default := field.pop("default", None)) not in (None, [], {}):
        field["description"] = f"{field.get('description', '')} Default: `{json.dumps(default)}`.".strip()
    # Go clients would send null for a field that is not set, and in a PATCH null clears the stored value.
    if _is_nullable(field):
        field["x-omitempty"] = True
