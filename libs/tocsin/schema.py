"""The JSON Schema of a definition file. `schema.json` beside this file is its published copy."""

import json
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from tocsin.definitions import DEFINITION_CLASSES
from tocsin.models.base import Json


class _UntitledSchemaGenerator(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def build_definition_schema() -> Json:
    models = [(kind, "validation") for kind in DEFINITION_CLASSES.values()]
    references, shared = models_json_schema(models, schema_generator=_UntitledSchemaGenerator)  # type: ignore[arg-type]
    # With if and then, an editor reports the faults of the one kind that was meant.
    by_kind = [
        {
            "if": {"required": ["kind"], "properties": {"kind": {"const": name}}},
            "then": references[kind, "validation"],
        }
        for name, kind in DEFINITION_CLASSES.items()
    ]
    definition = {
        "type": "object",
        "required": ["kind"],
        "properties": {"kind": {"enum": list(DEFINITION_CLASSES)}},
        "allOf": by_kind,
    }
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Tocsin definition",
        "if": {"type": "array"},
        "then": {"items": {"$ref": "#/$defs/Definition"}},
        "else": {"$ref": "#/$defs/Definition"},
        "$defs": {"Definition": definition, **shared["$defs"]},
    }


def format_definition_schema() -> str:
    return json.dumps(build_definition_schema(), indent=2) + "\n"
