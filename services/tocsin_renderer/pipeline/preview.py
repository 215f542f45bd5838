"""Previews: builds a sample message and renders it with the same code as a real message."""

from dataclasses import replace
from datetime import datetime
from functools import partial

from tocsin.models.base import CHANNELS, WORKSPACE_RECIPIENT_PREFIX, Channel, Json
from tocsin.models.recipients import Recipient
from tocsin.models.templates import Preview, PreviewItem, PreviewRequest, PreviewWorkspace
from tocsin_events import ids
from tocsin_events.envelope import BUILT_IN_VERSION, Envelope
from tocsin_events.messages import Digest, DigestEntry, RenderRequest
from tocsin_events.runs import BatchItem
from tocsin_renderer.definitions.loader import RequiredDefinitions, TemplateSetLoader
from tocsin_renderer.definitions.template_set import TemplateSet, get_branding_chain
from tocsin_renderer.definitions.validation import validate_template
from tocsin_renderer.engine.errors import RenderError
from tocsin_renderer.links.tokens import LinkCipher
from tocsin_renderer.links.tracking import track_links
from tocsin_renderer.pipeline.preview_copies import omit_suppressed_copies
from tocsin_renderer.pipeline.render import render_message
from tocsin_renderer.workers.pool import call_with_limits
from tocsin_runtime.definitions.cache import fetch_latest_body
from tocsin_runtime.definitions.compiled_workflow import CompiledWorkflow
from tocsin_runtime.definitions.replication import wait_for_replication
from tocsin_runtime.http.auth import Caller
from tocsin_runtime.http.problems import HttpProblemError, build_not_found_error, build_validation_error

_SAMPLE_PROFILE = {"name": "Ana Silva", "email": "ana@example.com", "phone": "+15555550100"}
_SAMPLE_MESSAGE_ID = ids.build_message_id(ids.build_run_id("0" * ids.TRIGGER_ID_LENGTH, "preview"), 0)
"""No message has this id, so a click on a preview's tracked link is not counted."""
_SAMPLE_DIGEST = [PreviewItem(template="booking-reminder"), PreviewItem(template="follow-up")]


async def render_preview(caller: Caller, key: str, request: PreviewRequest) -> Preview:
    runtime, tenant = caller.runtime, caller.tenant
    profile = request.recipient or "ana"
    if isinstance(profile, str):
        profile = Recipient.model_validate({"id": profile, **_SAMPLE_PROFILE})
    workspace, zone = await _resolve_workspace(caller, request.workspace or profile.workspace)
    zone = zone or (await runtime.definitions.get_settings(runtime.db, tenant)).time_zone
    recipient = profile.model_dump(mode="json", exclude_unset=True) | {
        "time_zone": profile.time_zone or zone,
        "locale": request.locale or profile.locale,
    }
    items = request.items or (_SAMPLE_DIGEST if key == "digest" else [])

    required = RequiredDefinitions(
        {key, *(item.template for item in items if item.template)}, {*get_branding_chain(workspace)}
    )
    loader = runtime.get_component(TemplateSetLoader)
    template_set = (await loader.load_template_sets(runtime.db, {tenant: required}))[tenant]
    if request.template:
        if errors := await call_with_limits(
            tenant, validate_template, request.template, template_set.layouts
        ):
            raise build_validation_error({f"template.{field}": reasons for field, reasons in errors.items()})
        template_set = replace(template_set, templates=template_set.templates | {key: request.template})
    try:
        template = template_set.get_template(key)
        sample = _build_sample_message(key, request, items, template_set, runtime.clock.now())
    except RenderError as error:
        raise HttpProblemError(404, error.reason) from None

    workflow = await _find_workflow(caller, key, request.workflow)
    envelope = sample.envelope.replace(tenant=tenant, workspace=workspace["id"] if workspace else None)
    if workflow:
        envelope = envelope.replace(category=workflow.category, marketing=workflow.workflow.marketing or None)
        # Only required categories are replicated.
        if not envelope.marketing and await fetch_latest_body(
            runtime.db, tenant, "category", envelope.category
        ):
            sample.unsubscribe_url = None

    result, errors_by_channel = Preview(channels={}), {}
    for channel in request.channels or [name for name in CHANNELS if getattr(template.channels, name)]:
        message = sample.replace(
            envelope=envelope.replace(channel=channel), recipient=recipient, workspace=workspace
        )
        if workflow and _is_sent_to_workspace(workflow, key, channel):
            message = _address_to_workspace(message, zone)
        try:
            content, warnings = await call_with_limits(tenant, render_message, message, template_set)
        except RenderError as error:
            errors_by_channel[f"channels.{channel}"] = [str(error)]
            continue
        if workflow and workflow.workflow.track_links:
            content, warnings = track_links(runtime.get_component(LinkCipher), message, content, warnings)
        content, warnings = await omit_suppressed_copies(runtime, message.envelope, content, warnings)
        result.channels[channel] = content
        result.warnings = list(dict.fromkeys([*result.warnings, *warnings]))
    if errors_by_channel:
        raise build_validation_error(errors_by_channel)
    return result


async def _find_workflow(caller: Caller, template_key: str, key: str | None) -> CompiledWorkflow | None:
    """Return the workflow `key`, or by default the first workflow that uses the template."""
    runtime = caller.runtime
    list_workflows = partial(runtime.definitions.list_current_workflows, runtime.db, caller.tenant, key)
    if key is None:
        matches = (
            workflow
            for workflow in await list_workflows()
            for step in workflow.channel_steps.values()
            if step.get_template_key(workflow.key) == template_key
        )
        return next(matches, None)
    if not (workflows := await wait_for_replication(runtime, list_workflows, bool)):
        raise build_not_found_error("workflow", key)
    return workflows[0]


def _is_sent_to_workspace(workflow: CompiledWorkflow, template_key: str, channel: Channel) -> bool:
    """Return whether the first step that sends the template on `channel` has `to: workspace`."""
    for step in workflow.channel_steps.values():
        if (step.channel, step.get_template_key(workflow.key)) == (channel, template_key):
            return step.to == "workspace"
    return False


def _address_to_workspace(message: RenderRequest, time_zone: str) -> RenderRequest:
    """Return `message` as policy builds it for a workspace: with no personal profile and no personal link."""
    recipient = message.recipient
    if workspace := message.workspace:
        recipient = {
            "id": f"{WORKSPACE_RECIPIENT_PREFIX}{workspace['id']}",
            "name": workspace["name"],
            "workspace": workspace["id"],
            "time_zone": time_zone,
        }
    return message.replace(recipient=recipient, unsubscribe_url=None, preferences_url=None)


async def _resolve_workspace(
    caller: Caller, requested: PreviewWorkspace | str | None
) -> tuple[Json | None, str | None]:
    """Return the `workspace` variable and its time zone, using saved values where `requested` has none."""
    if requested is None:
        return None, None
    requested = PreviewWorkspace(id=requested) if isinstance(requested, str) else requested
    saved = await fetch_latest_body(caller.runtime.db, caller.tenant, "workspace", requested.id) or {}
    defaults = {"name": saved.get("name"), "parent": saved.get("parent")}
    return defaults | requested.model_dump(exclude_unset=True), saved.get("time_zone")


def _build_sample_envelope(key: str, accepted_at: datetime) -> Envelope:
    return Envelope(
        id=_SAMPLE_MESSAGE_ID,
        tenant="",
        recipient="",
        workflow=key,
        version=BUILT_IN_VERSION,
        category=key,
        step=key,
        channel="email",
        lane="normal",
        accepted_at=accepted_at,
    )


def _build_sample_message(
    key: str, request: PreviewRequest, items: list[PreviewItem], template_set: TemplateSet, now: datetime
) -> RenderRequest:
    message = RenderRequest(
        envelope=_build_sample_envelope(key, now),
        sequence=0,
        approved_at=0,
        to=[],
        template=key,
        data=request.data if request.data is not None else template_set.get_template(key).sample or {},
        recipient={},
        actor=request.actor,
        unsubscribe_url="https://example.com/unsubscribe/sample-token",
        preferences_url="https://example.com/preferences/sample-token",
    )
    if entries := [
        DigestEntry(
            envelope=_build_sample_envelope(item.template, item.created_at or now),
            sequence=0,
            template=item.template,
            data=item.data or template_set.get_template(item.template).sample or {},
            actor=item.actor,
        )
        for item in items
        if item.template
    ]:
        message.digest = Digest(frequency="daily", entries=entries, count=len(entries))
    elif items:
        message.items = [
            BatchItem(trigger_id="", created_at=item.created_at or now, data=item.data, actor=item.actor)
            for item in items
        ]
    return message
