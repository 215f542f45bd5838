import asyncio

import pytest

from tests.ingestion.support import NOTE_TRIGGER, list_runs, save_workflow
from tocsin_events.control import DefinitionChanged

EMAIL_STEP = {"channel": "email"}


async def test_each_change_creates_unique_version(tenant):
    steps = [{"delay": "1h"}, {"channel": "sms", "if": "data.x"}]
    assert [(await save_workflow(tenant, steps=steps))["version"] for _ in range(2)] == [2, 2]
    assert (await tenant.get("/v1/workflows/note"))["steps"] == steps
    await tenant.trigger("note")

    await tenant.delete("/v1/workflows/note")
    await tenant.get("/v1/workflows/note", status=404)
    await tenant.post("/v1/trigger", NOTE_TRIGGER, status=400)
    assert (await tenant.get("/v1/workflows"))["items"] == []

    await save_workflow(tenant)
    await tenant.trigger("note")
    assert sorted(run.version for run in list_runs(tenant)) == [2, 4]
    assert [bool(definition.body) for definition in tenant.list_published_events(DefinitionChanged)] == [
        True,
        True,
        False,
        True,
    ]


async def test_concurrent_saves_get_distinct_versions(tenant):
    saved = await asyncio.gather(*(save_workflow(tenant, "new", category=f"c{n}") for n in range(8)))
    assert sorted(workflow["version"] for workflow in saved) == list(range(1, 9))


async def test_workflows_are_isolated_by_tenant(tenant, ingestion_stack):
    other = await ingestion_stack.create_tenant()
    await other.get("/v1/workflows/note", status=404)
    await other.delete("/v1/workflows/note", status=404)
    assert "no workflow 'note'" in (await other.post("/v1/trigger", NOTE_TRIGGER, status=400))["detail"]


@pytest.mark.parametrize(
    ("fields", "path", "cause"),
    [
        ({"steps": [EMAIL_STEP] * 51}, "steps", "50"),
        ({"steps": [{"delay": "367d"}, EMAIL_STEP]}, "steps.0.delay", "366 days"),
        ({"steps": [EMAIL_STEP | {"if": "dtaa.x"}]}, "steps.0.if", "'dtaa' is not known"),
        ({"steps": [EMAIL_STEP | {"if": "{{ data.x }}"}]}, "steps.0.if", "without {{ }}"),
        ({"steps": [EMAIL_STEP, {"channel": "sms", "if": "steps.emial.read"}]}, "steps.1.if", "mean 'email'"),
        (
            {"steps": [{"delay": "1h", "if": "recipient.email"}, EMAIL_STEP]},
            "steps.0.if",
            "only a channel step",
        ),
        ({"urgent": True, "digest": "daily"}, "body", "urgent"),
        ({"events": [{"type": "t", "to": "ana"}]}, "events.0.to", "quote it"),
        ({"cancel_events": [{"type": "t", "cancellation_key": "("}]}, "cancel_events.0.cancellation_key", ""),
        ({"data_schema": {"type": "objekt"}}, "data_schema", "not a JSON Schema"),
        ({"data_schema": {"$ref": "other.json"}}, "data_schema", "not self-contained"),
        ({"send_window": {"country": "XX"}}, "send_window.country", "ISO code"),
        ({"urgnet": True}, "urgnet", "unknown field"),
    ],
)
async def test_invalid_workflow_is_rejected_on_save(tenant, fields, path, cause):
    problem = await tenant.put("/v1/workflows/w", {"steps": [EMAIL_STEP], **fields}, status=400)
    assert cause in problem["errors"][path][0]


async def test_data_schema_errors_omit_values(tenant):
    lines = {"type": "array", "items": {"properties": {"price": {"type": "number"}}}}
    await save_workflow(tenant, data_schema={"required": ["title"], "properties": {"lines": lines}})

    problem = await tenant.post(
        "/v1/trigger", NOTE_TRIGGER | {"data": {"lines": [{"price": "secret"}]}}, status=400
    )
    assert problem["errors"].keys() == {"data.title", "data.lines.0.price"}
    assert "secret" not in str(problem)
    await tenant.trigger("note", data={"title": "Hi"})
    assert [run.data for run in list_runs(tenant)] == [{"title": "Hi"}]
