"""Console pages for recipients: profile, preferences, mutes, held messages and workflow explanation."""

import asyncio

from fastapi import Response
from fastapi.responses import StreamingResponse

from tocsin.models.base import Json
from tocsin.models.channels import ADDRESS_FIELDS
from tocsin_admin.api_client import build_path
from tocsin_admin.console.request_context import ConsoleRequest
from tocsin_admin.console.sending.workflows import load_sample_data
from tocsin_admin.recipient_pages.preference_form import PreferenceForm
from tocsin_admin.routes.exports import stream_export
from tocsin_admin.web.html import build_url
from tocsin_admin.web.routing import create_page_router
from tocsin_runtime.http.problems import HttpProblemError, build_field_error
from tocsin_runtime.validation.json_input import parse_json

router = create_page_router("/console/recipients")

_LATEST_MESSAGE_COUNT = 8


async def _find_messages(console: ConsoleRequest, **filters: str) -> Json | None:
    """Return the latest messages that match `filters`, or None if a filter's value is not valid."""
    try:
        return await console.api.get("/messages", limit=_LATEST_MESSAGE_COUNT, **filters)
    except HttpProblemError as error:
        if error.status_code != 400:
            raise
        return None


@router.get("")
async def render_recipients(console: ConsoleRequest) -> Response:
    """List the recipients, or those that `q` finds. The history also knows people who have no profile."""
    text, context = console.get_query_params("q").get("q"), dict[str, object]()
    with console.capture_errors():
        context["page"] = page = await console.api.get("/recipients", q=text, **console.pagination)
        if text and "cursor" not in console.pagination:
            by_address, by_id = await asyncio.gather(
                _find_messages(console, address=text), _find_messages(console, recipient=text)
            )
            has_profile = any(item["id"] == text for item in page["items"])
            context |= {"address_messages": by_address, "id_messages": None if has_profile else by_id}
    return await console.render_page("recipients.html", text=text, **context)


async def _load_suppressions(console: ConsoleRequest, profile: Json) -> list[Json]:
    addresses = {profile[name] for name in ADDRESS_FIELDS if profile.get(name)}
    lists = await asyncio.gather(
        *(console.api.list_items("/suppressions", address=item) for item in sorted(addresses))
    )
    return [suppression for suppressions in lists for suppression in suppressions]


async def _explain_workflow(console: ConsoleRequest, id: str, workflow: Json) -> Json:
    data_text = console.get_query_params("data").get("data")
    try:
        data = parse_json(data_text.encode()) if data_text else await load_sample_data(console.api, workflow)
    except ValueError as error:
        raise build_field_error("data", str(error)) from None
    request = {"workflow": workflow["key"], "to": id, "data": data, **console.get_query_params("workspace")}
    request["subjects"] = console.get_query_params("subjects").get("subjects", "").replace(",", " ").split()
    return {"data": data, **await console.api.request("POST", "/explain", request)}


@router.get("/{id}")
async def render_recipient(console: ConsoleRequest, id: str) -> Response:
    api = console.api
    profile = await api.find(build_path("recipients", id))
    recipient = profile or {"id": id}
    workspace = console.get_query_params("workspace").get("workspace") or recipient.get("workspace")
    preference_form = profile and await PreferenceForm(api, id, workspace).build_context(
        console.form if console.problem else None
    )
    suppressions, held, recent, devices, workflows, stats = await asyncio.gather(
        _load_suppressions(console, recipient),
        api.get("/messages", recipient=id, status="held", limit=20),
        api.get("/messages", recipient=id, limit=_LATEST_MESSAGE_COUNT),
        api.list_items(build_path("recipients", id, "devices")),
        api.list_items("/workflows"),
        api.get("/stats", recipient=id),
    )
    mutes = await api.get(build_path("recipients", id, "mutes"), **console.pagination)
    explanation = None
    requested_key = console.get_query_params("workflow").get("workflow")
    workflow = next((item for item in workflows if requested_key in (None, item["key"])), None)
    if profile and workflow:
        try:
            explanation = await _explain_workflow(console, id, workflow)
        except HttpProblemError as error:
            if requested_key and not console.problem:
                console.problem = error
            else:  # The user did not request this explanation, so the page itself has not failed.
                explanation = {"error": error.detail}
    return await console.render_page(
        "recipient.html",
        recipient=recipient,
        has_profile=bool(profile),
        suppressions=suppressions,
        workspace=workspace,
        preference_form=preference_form,
        held=held,
        counts=stats["counts"],
        recent=recent,
        devices=devices,
        mutes=mutes,
        workflows=[item["key"] for item in workflows],
        explanation=explanation,
    )


@router.post("/{id}")
async def save_recipient_preferences(console: ConsoleRequest, id: str) -> Response:
    workspace = console.form.get_text("workspace") or None
    with console.capture_errors():
        # The API accepts preferences without a profile, which would store an erased person's id again.
        if not await console.api.find(build_path("recipients", id)):
            raise HttpProblemError(409, "this recipient has been erased, so no preferences were saved")
        await PreferenceForm(console.api, id, workspace).save(console.form)
        return console.redirect_with_notice(
            "The preferences are saved.",
            build_url("recipients", id, **console.get_query_params("workspace", "workflow")),
        )
    return await render_recipient(console, id)


@router.post("/{id}/mutes/{subject}/delete")
async def delete_mute(console: ConsoleRequest, id: str, subject: str) -> Response:
    await console.api.request("DELETE", build_path("recipients", id, "mutes", subject))
    return console.redirect_with_notice("The subject is unmuted.", build_url("recipients", id))


@router.get("/{id}/export")
async def export_recipient(console: ConsoleRequest, id: str) -> StreamingResponse:
    return await stream_export(console.api, id)


@router.post("/{id}/erase")
async def erase_recipient(console: ConsoleRequest, id: str) -> Response:
    await console.api.request("DELETE", build_path("recipients", id))
    return console.redirect_with_notice(
        "The recipient is erased, and their pending messages are cancelled.", build_url("recipients")
    )
