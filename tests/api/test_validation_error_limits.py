"""Each validation error takes about a kilobyte to report, so the error count per request must be bounded."""

import pytest
from pydantic import TypeAdapter, ValidationError

from tocsin.models.preferences import Preferences
from tocsin.models.settings import TenantSettings
from tocsin.models.templates import Branding
from tocsin.models.triggers import Actor, Trigger
from tocsin_cli.server.runner import load_services

MANY_FIELDS = {f"k{number}": 0 for number in range(20_000)}


def iter_collection_schemas(schema, field=""):
    if isinstance(schema, list):
        for item in schema:
            yield from iter_collection_schemas(item, field)
    elif isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            yield field, schema
        for name, item in schema.items():
            if name not in ("metadata", "serialization", "default"):
                yield from iter_collection_schemas(item, name if "type" not in schema else field)


def is_bounded(schema):
    if schema.get("fail_fast") or schema.get("values_schema", {}).get("type") == "any":
        return True
    return schema.get("max_length") is not None


def test_request_collections_have_size_limit_or_fail_fast():
    routes = [route for service in load_services() for router in service.routers for route in router.routes]
    bodies = [route.body_field.field_info.annotation for route in routes if route.body_field]
    adapters = [TypeAdapter(body) for body in bodies]
    for adapter in adapters:
        adapter.rebuild()
    collections = [item for adapter in adapters for item in iter_collection_schemas(adapter.core_schema)]

    assert {"to", "categories", "locales", "variables"} <= {field for field, _ in collections}
    assert [field for field, schema in collections if not is_bounded(schema)] == []


@pytest.mark.parametrize(
    ("model", "body", "expected_count", "first_location"),
    [
        (Trigger, MANY_FIELDS | {"workflow": "a", "to": "ana"}, 50, ("k0",)),
        (Trigger, {"workflow": "a", "to": ["ana", *[""] * 999]}, 1, ("to", 1, "<id>")),
        (Preferences, {"categories": MANY_FIELDS}, 1, ("categories",)),
        (Preferences, {"channels": MANY_FIELDS}, 1, ("channels", "k0", "[key]")),
        (Branding, {"templates": MANY_FIELDS}, 1, ("templates",)),
        (TenantSettings, {"page_texts": {"en": MANY_FIELDS}}, 1, ("page_texts", "en")),
    ],
)
def test_validation_error_count_is_bounded(model, body, expected_count, first_location):
    with pytest.raises(ValidationError) as raised:
        model.model_validate(body)

    assert raised.value.error_count() == expected_count
    assert raised.value.errors()[0]["loc"] == first_location


def test_actor_accepts_any_number_of_fields():
    assert Actor.model_validate(MANY_FIELDS).model_extra == MANY_FIELDS


async def test_oversized_preference_patch_is_rejected_before_it_is_merged(api):
    await api.create_recipient()
    # A merge would remove every entry, so only a check of the patch itself can reject it.
    patch = {"categories": dict.fromkeys(MANY_FIELDS)}
    problem = await api.patch("/v1/recipients/ana/preferences", patch, status=400)
    assert problem["errors"] == {"categories": ["the limit is 10,000 entries"]}
