"""Loads the vendors' schemas and test vectors. They are not redistributed, so they may be absent."""

import json
import os
import warnings
from functools import cache
from pathlib import Path

import jsonschema_rs
import pytest

SPECS = Path(os.environ.get("VENDOR_SPECS") or Path(__file__).parents[3] / "shared/reference/specs")

needs_specs = pytest.mark.skipif(
    not SPECS.is_dir(),
    reason="the vendors' schemas and vectors are absent; set VENDOR_SPECS to their directory",
)


@cache
def load_spec(name):
    return json.loads((SPECS / f"{name}.json").read_text())


def _forbid_unknown_fields(schema):
    """Return `schema` with unknown fields forbidden, so that a misspelled field fails validation."""
    return {**schema, "additionalProperties": False}


def _convert_discovery_schema(node):
    if isinstance(node, list):
        return [_convert_discovery_schema(item) for item in node]
    if not isinstance(node, dict):
        return node
    if "$ref" in node:
        return {"$ref": f"#/$defs/{node['$ref']}"}
    if node.get("type") == "any":
        return {}
    node = {key: _convert_discovery_schema(value) for key, value in node.items() if key != "id"}
    return _forbid_unknown_fields(node) if "properties" in node else node


@cache
def _build_validator(name):
    if name == "fcm":
        schemas = _convert_discovery_schema(load_spec("fcm-v1.discovery")["schemas"])
        return jsonschema_rs.validator_for({"$ref": "#/$defs/SendMessageRequest", "$defs": schemas})
    if name == "sendgrid":
        spec = load_spec("sendgrid-mail-send.openapi")
        schema = spec["components"]["requestBodies"]["PostMailSend"]["content"]["application/json"]["schema"]
    elif name == "twilio":
        spec = load_spec("twilio-messages.openapi")
        [path] = spec["paths"].values()
        schema = path["post"]["requestBody"]["content"]["application/x-www-form-urlencoded"]["schema"]
    else:
        spec = load_spec("resend-emails.openapi")
        schema = spec["components"]["schemas"]["SendEmailRequest" if name == "resend" else name]
    return jsonschema_rs.validator_for({**_forbid_unknown_fields(schema), "components": spec["components"]})


def validate_schema(name, body):
    _build_validator(name).validate(body)


def validate_schema_if_available(name, body):
    """Validate `body` against the vendor schema `name`. If the schemas are absent, only warn."""
    if SPECS.is_dir():
        validate_schema(name, body)
    else:
        warnings.warn(f"the vendor schema {name!r} was not checked; set VENDOR_SPECS", stacklevel=1)
