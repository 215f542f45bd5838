"""Derives form fields from a JSON Schema."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

from tocsin.models.base import Json

type FieldKind = Literal[
    "object",
    "list",
    "text",
    "multiline",
    "secret",
    "number",
    "datetime",
    "checkbox",
    "select",
    "checkboxes",
    "lines",
    "json",
]

_ACRONYMS = {"api", "arn", "ca", "ehlo", "html", "id", "json", "mjml", "sid", "sns", "tls", "uri", "url"}
_MAX_SINGLE_LINE_LENGTH = 2000


@dataclass(frozen=True)
class Presentation:
    """The properties of a field that its schema does not define. Each has a default."""

    label: str = ""
    hint: str = ""
    placeholder: str = ""
    is_primary: bool = False
    """Whether to show an optional field while it is empty, instead of under "More options"."""
    item_label: str = ""
    suggestions: str = ""
    """The API collection whose keys the field suggests."""
    icon: str = ""
    kind: FieldKind | None = None


class FormSchema:
    def __init__(self, schema: Json, presentations: Mapping[str, Presentation]) -> None:
        """The keys of `presentations` are `Model.field`, `field` for every model, or `Model`."""
        self.definitions: Json = schema.get("$defs", {})
        self.presentations = presentations
        self.root = FormField(self, "", schema)

    def list_alternatives(self, schema: Json) -> list[Json]:
        """Return the alternatives of `schema` other than null, with references and nested unions resolved."""
        if "$ref" in schema:
            return self.list_alternatives(self.definitions[schema["$ref"].rpartition("/")[2]])
        if members := schema.get("anyOf") or schema.get("oneOf"):
            return [alternative for member in members for alternative in self.list_alternatives(member)]
        return [] if schema.get("type") == "null" else [schema]


class FormField:
    """One property of a schema. Nested fields are created on first use, because steps are recursive."""

    def __init__(
        self, form: FormSchema, name: str, schema: Json, owner: str = "", is_required: bool = True
    ) -> None:
        self._form = form
        self._alternatives = form.list_alternatives(schema)
        self._schema = (self._alternatives[0] if len(self._alternatives) == 1 else {}) | schema
        self.name = name
        self.is_required = is_required
        self.presentation = (
            form.presentations.get(f"{owner}.{name}") or form.presentations.get(name) or Presentation()
        )

    @property
    def label(self) -> str:
        words = [word.upper() if word in _ACRONYMS else word for word in self.name.split("_")]
        label = " ".join(words).replace("oauth", "OAuth")
        return self.presentation.label or label[:1].upper() + label[1:]

    @property
    def hint(self) -> str:
        description = "" if self.kind == "object" else self._schema.get("description", "")
        return self.presentation.hint or description

    @property
    def placeholder(self) -> str:
        if self.default not in (None, "") and self.kind in ("text", "number"):
            return str(self.default)
        example = self.presentation.placeholder or next(iter(self._schema.get("examples", [])), "")
        return f"Such as {example}" if example else ""

    @cached_property
    def default(self) -> Any:
        return self._schema.get("default")

    @property
    def min_items(self) -> int:
        return int(self._schema.get("minItems", 0))

    @cached_property
    def options(self) -> list[Any]:
        """The allowed values of the field or of its items. Empty if they cannot be enumerated."""
        options: list[Any] = []
        for schema in self._item_alternatives or self._alternatives:
            if schema.get("type") == "boolean" and "const" not in schema:
                options += [False, True]
            elif "enum" in schema or "const" in schema:
                options += schema.get("enum") or [schema["const"]]
            else:
                return []
        return options

    @cached_property
    def _item_alternatives(self) -> list[Json]:
        return self._form.list_alternatives(self._schema["items"]) if self._schema.get("items") else []

    @cached_property
    def kind(self) -> FieldKind:
        types = {schema.get("type") for schema in self._alternatives}
        if self.presentation.kind:
            return self.presentation.kind
        if any(schema.get("writeOnly") for schema in self._alternatives):
            return "secret"
        if "properties" in self._schema:
            return "object"
        if items := self._item_alternatives:
            if all("properties" in item for item in items):
                return "list"
            is_text = all(item.get("type") == "string" for item in items)
            return "checkboxes" if self.options else "lines" if is_text else "json"
        if self.options:
            return "checkbox" if types == {"boolean"} and self.default is not None else "select"
        if types <= {"integer", "number"}:
            return "number"
        if not types <= {"string", "integer", "number", "boolean"}:
            return "json"
        if self._schema.get("format") == "date-time":
            return "datetime"
        return "multiline" if self._schema.get("maxLength", 0) > _MAX_SINGLE_LINE_LENGTH else "text"

    @cached_property
    def children(self) -> dict[str, FormField]:
        """The fields of an object."""
        model = self._alternatives[0]
        return {
            name: FormField(
                self._form, name, schema, model.get("title", ""), name in model.get("required", ())
            )
            for name, schema in model["properties"].items()
        }

    @cached_property
    def variants(self) -> list[FormField]:
        """The models that the items of a list can have."""
        return [FormField(self._form, schema.get("title", ""), schema) for schema in self._item_alternatives]

    def find_variant(self, item: Any) -> FormField | None:
        """Return the model of the list item `item`. In a union, its required fields identify it."""
        for variant in self.variants if isinstance(item, dict) else ():
            required_names = {name for name, child in variant.children.items() if child.is_required}
            if len(self.variants) == 1 or required_names <= item.keys():
                return variant
        return None

    def build_initial_value(self) -> Any:
        """Return a value that has only the required fields, for a user to fill in."""
        match self.kind:
            case "object":
                required = [child for child in self.children.values() if child.is_required]
                return {child.name: child.build_initial_value() for child in required}
            case "list":
                return [self.variants[0].build_initial_value() for _ in range(self.min_items)]
            case "checkboxes" | "lines":
                return []
            case "select":
                return self.options[0]
        return ""

    def remove_defaults(self, value: Any) -> Any:
        """Return `value` without the fields that equal their defaults. Unknown fields are kept."""
        if self.kind == "list" and isinstance(value, list):
            return [
                variant.remove_defaults(item) if (variant := self.find_variant(item)) else item
                for item in value
            ]
        if self.kind != "object" or not isinstance(value, dict):
            return value
        return {
            name: child.remove_defaults(item) if child else item
            for name, item in value.items()
            if not (child := self.children.get(name)) or not child.is_default(item)
        }

    def is_default(self, value: Any) -> bool:
        return "default" in self._schema and type(value) is type(self.default) and value == self.default
