"""The properties of the OpenAPI document that client generators depend on."""

import json
import re

import jsonschema_rs
import pytest

from tocsin_cli.server.runner import build_openapi_document


@pytest.fixture(scope="module")
def document():
    return build_openapi_document()


def test_schema_names_are_type_names_and_references_resolve(document):
    names = document["components"]["schemas"].keys()
    assert [name for name in names if not re.fullmatch(r"[A-Z][A-Za-z0-9]*", name)] == []
    assert {*re.findall(r'"#/components/schemas/([^"]+)"', json.dumps(document))} == names


def test_optional_fields_have_no_default_and_maps_have_value_types(document):
    schemas = document["components"]["schemas"]
    fields = [field for schema in schemas.values() for field in schema.get("properties", {}).values()]
    assert [field for field in fields if "default" in field] == []
    assert schemas["Trigger"]["required"] == ["workflow", "to"]
    assert schemas["Trigger"]["properties"]["replace"]["description"].endswith("Default: `false`.")
    assert "patternProperties" not in json.dumps(document)


def test_default_duration_is_written_as_the_api_accepts_it(document):
    retention = document["components"]["schemas"]["TenantSettings"]["properties"]["retention"]
    assert retention["description"].endswith('Default: `"30d"`.')


def test_parameters_are_not_nullable(document):
    operations = [operation for methods in document["paths"].values() for operation in methods.values()]
    parameters = [parameter for operation in operations for parameter in operation.get("parameters", ())]
    assert [parameter for parameter in parameters if '"null"' in json.dumps(parameter["schema"])] == []


@pytest.mark.parametrize(
    ("name", "value", "is_valid"),
    [
        (
            "Preferences",
            {"digest": None, "quiet_hours": None, "categories": {"a": {"digest": "daily"}}},
            True,
        ),
        ("Preferences", {"digest": "yearly"}, False),
        ("Preferences", {"categories": {"a b": {}}}, False),
        ("Preferences", {"categories": {"a": {"digest": 1}}}, False),
        ("Trigger", {"workflow": "a", "to": ["ana"], "unknown": 1}, False),
        ("Accepted", {"trigger_id": "1", "duplicate": False, "added_later": 1}, True),
    ],
)
def test_schemas_accept_the_same_values_as_the_api(document, name, value, is_valid):
    schema = {"$ref": f"#/components/schemas/{name}", "components": document["components"]}
    assert jsonschema_rs.is_valid(schema, value) == is_valid
