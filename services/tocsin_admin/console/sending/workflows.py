"""Console pages for workflows: their steps, their pauses and a test trigger."""

from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any

from fastapi import Response

from tocsin.models.base import Json, parse_timestamp
from tocsin.models.templates import Template
from tocsin.models.workflows import ChannelStep, SavedWorkflow
from tocsin_admin.api_client import InternalApiClient, build_path
from tocsin_admin.console.editors.versions import add_version_routes
from tocsin_admin.console.editors.workflow import WorkflowEditor
from tocsin_admin.console.request_context import ConsoleRequest
from tocsin_admin.console.sending.workflow_diagram import build_stages
from tocsin_admin.web.html import build_url
from tocsin_admin.web.routing import create_page_router
from tocsin_runtime.http.problems import HttpProblemError, build_field_error

router = create_page_router("/console/workflows")
WorkflowEditor.add_routes(router)
add_version_routes(router, WorkflowEditor)

_PLACEHOLDERS: Json = {"integer": 1, "number": 1, "boolean": True, "array": [], "object": {}}


def _list_channel_steps(workflow: Json) -> list[ChannelStep]:
    return [
        step for step in SavedWorkflow.from_stored(workflow).list_steps() if isinstance(step, ChannelStep)
    ]


async def _load_templates(api: InternalApiClient, workflow: Json) -> dict[str, Json | None]:
    keys = {step.get_template_key(workflow["key"]) for step in _list_channel_steps(workflow)}
    return {key: await api.find(build_path("templates", key)) for key in sorted(keys)}


def _build_example(schema: Any) -> Any:
    schema = schema if isinstance(schema, dict) else {}
    examples = schema.get("examples") or schema.get("enum")
    return examples[0] if examples else _PLACEHOLDERS.get(str(schema.get("type")), "example")


def _build_sample_data(workflow: Json, templates: Mapping[str, Json | None]) -> Json:
    """Merge the samples of `templates`, and add the other fields that the workflow's schema requires."""
    schema = workflow.get("data_schema") or {}
    samples = [template.get("sample") or {} for template in templates.values() if template]
    return {
        **{
            name: _build_example(schema.get("properties", {}).get(name))
            for name in schema.get("required", ())
        },
        **{name: value for sample in samples for name, value in sample.items()},
    }


async def load_sample_data(api: InternalApiClient, workflow: Json) -> Json:
    return _build_sample_data(workflow, await _load_templates(api, workflow))


def _shift_timestamps(data: Json, now: datetime) -> Json:
    """Move the timestamps of `data` by whole days, so that the earliest is one to two days after `now`.

    With a sample's fixed dates, a workflow that waits or expires would eventually skip its messages.
    """
    timestamps = {}
    for name, value in data.items():
        with suppress(ValueError):
            timestamps[name] = parse_timestamp(value)
    if not timestamps or min(timestamps.values()) > now:
        return data
    offset = timedelta(days=(now - min(timestamps.values())).days + 2)
    return data | {name: f"{value + offset:%Y-%m-%dT%H:%M:%SZ}" for name, value in timestamps.items()}


def _find_missing_content(workflow: Json, templates: Mapping[str, Json | None]) -> list[Json]:
    """Return each template that does not exist or lacks a channel that `workflow` sends it on."""
    missing: dict[str, dict[str, None]] = {}
    for step in _list_channel_steps(workflow):
        key = step.get_template_key(workflow["key"])
        if not (
            templates[key] and Template.from_stored(templates[key]).resolve_content_channel(step.channel)
        ):
            missing.setdefault(key, {})[step.channel] = None
    return [
        {"key": key, "channels": [*channels], "exists": bool(templates[key])}
        for key, channels in missing.items()
    ]


def _applies_to_workflow(pause: Json, workflow: Json) -> bool:
    if pause.get("workflow"):
        return bool(pause["workflow"] == workflow["key"])
    channels = {step.channel for step in _list_channel_steps(workflow)}
    return not (pause.get("campaign") or pause.get("trigger_id")) and pause.get("channel") in {
        None,
        *channels,
    }


@router.get("")
async def render_workflows(console: ConsoleRequest) -> Response:
    page = await console.api.get("/workflows", **console.pagination)
    page["items"] = [workflow | {"stages": build_stages(workflow)} for workflow in page["items"]]
    return await console.render_page(
        "workflows.html", page=page, pauses=await console.api.list_items("/pauses")
    )


@router.get("/{key}")
async def render_workflow(console: ConsoleRequest, key: str) -> Response:
    api = console.api
    workflow = await api.get(build_path("workflows", key))
    templates = await _load_templates(api, workflow)
    return await console.render_page(
        "workflow.html",
        workflow=workflow,
        stages=build_stages(workflow),
        pauses=[pause for pause in await api.list_items("/pauses") if _applies_to_workflow(pause, workflow)],
        counts=(await api.get("/stats", workflow=key))["counts"],
        runs=(await api.get("/runs", workflow=key, status="running", limit=5))["items"],
        sample=_shift_timestamps(_build_sample_data(workflow, templates), console.runtime.clock.now()),
        missing_content=_find_missing_content(workflow, templates),
        needs_workspace=any(step.to for step in _list_channel_steps(workflow)),
    )


async def _build_test_recipient(console: ConsoleRequest) -> Json | str:
    """Return the recipient's id, or the profile of a new one. A test must not change a stored profile."""
    id, addresses = console.form.get_text("to"), console.form.get_filled_fields("email", "phone")
    if not id or "/" in id:
        raise build_field_error("to", "enter a recipient's id, which has no slash")
    profile = await console.api.find(build_path("recipients", id))
    if not profile:
        return {"id": id, **addresses} if addresses else id
    for name, address in addresses.items():
        if address != profile.get(name):
            raise build_field_error(name, "this recipient exists; leave this empty, or enter a new id")
    return id


@router.post("/{key}")
async def send_test_trigger(console: ConsoleRequest, key: str) -> Response:
    with console.capture_errors():
        trigger = console.form.get_filled_fields("workspace") | {
            "workflow": key,
            "data": console.form.parse_json("data"),
            "to": [await _build_test_recipient(console)],
        }
        try:
            accepted = await console.api.request("POST", "/trigger", trigger)
        except HttpProblemError as error:
            error.errors = {_get_input_name(path): messages for path, messages in error.errors.items()}
            raise
        return console.redirect_with_notice(
            "The trigger is accepted.", build_url("messages", trigger_id=accepted["trigger_id"])
        )
    return await render_workflow(console, key)


def _get_input_name(path: str) -> str:
    """Return the test form's input for the trigger's field `path`, such as `email` for `to.0.email`."""
    names = path.split(".")
    return names[-1] if names[0] == "to" and names[-1] in ("email", "phone") else names[0]
