"""Console pages for message search and message details."""

from typing import get_args

from fastapi import Response

from tocsin.models.base import Json
from tocsin.models.messages import NO_REASON
from tocsin.models.statuses import Status
from tocsin_admin.api_client import build_path
from tocsin_admin.console.actors import fetch_actor_labels
from tocsin_admin.console.request_context import ConsoleRequest
from tocsin_admin.web import html
from tocsin_admin.web.routing import create_page_router
from tocsin_runtime.security.tokens import Credential

router = create_page_router("/console/messages")

_FILTERS = (
    "recipient",
    "address",
    "workflow",
    "channel",
    "status",
    "status_group",
    "reason",
    "trigger_id",
    "idempotency_key",
    "workspace",
)


@router.get("")
async def render_messages(console: ConsoleRequest) -> Response:
    page, filters = None, console.get_query_params(*_FILTERS)
    if "reason" in filters:  # Accept the label that the list shows.
        filters["reason"] = filters["reason"].lower().replace(" ", "_")
    reasons = {code for counts in (await console.api.get("/stats"))["reasons"].values() for code in counts}
    with console.capture_errors():
        filters |= {
            name: await console.parse_local_time(name, at)
            for name, at in console.get_query_params("since", "until").items()
        }
        page = await console.api.get("/messages", **filters, **console.pagination)
        page["count"] = sum((await console.api.get("/stats", **filters))["counts"].values())
    return await console.render_page(
        "messages.html",
        page=page,
        filters=filters,
        statuses=get_args(Status),
        reasons=sorted(reasons | {NO_REASON, filters.get("reason", NO_REASON)}),
    )


@router.get("/runs/{id}")
async def render_run(console: ConsoleRequest, id: str) -> Response:
    return await console.render_page("run.html", run=await console.api.get(build_path("runs", id)))


async def _load_holding_pause(console: ConsoleRequest, message: Json) -> Json | None:
    """Return the pause that holds `message`. A campaign's own pause has only the field `campaign`."""
    if (message["status"], message["reason"]) != ("held", "paused") or not message["rule"]:
        return None
    name = message["rule"].removeprefix("pause ")
    if name.startswith("campaign/"):
        return {"campaign": name.removeprefix("campaign/")}
    return await console.api.find(build_path("pauses", name))


@router.get("/{id}")
async def render_message(console: ConsoleRequest, id: str) -> Response:
    message = await console.api.get(build_path("messages", id))
    run = await console.api.get(build_path("runs", message["run_id"]))
    for item in message["timeline"]:
        if item.get("key_id") and not item.get("actor"):
            item["actor"] = Credential(item["key_id"]).actor
    return await console.render_page(
        "message.html",
        message=message,
        actor_labels=await fetch_actor_labels(console, (item.get("actor") for item in message["timeline"])),
        run=run,
        pause=await _load_holding_pause(console, message),
        others=[other for other in run["messages"] if other["id"] != id],
        in_sandbox=console.runtime.settings.development
        and bool(await console.api.find(build_path("sandbox", id))),
    )


@router.post("/{id}/resend")
async def resend_message(console: ConsoleRequest, id: str) -> Response:
    options = {"idempotency_key": console.form.get_text("_submit_id") or None}
    message = await console.api.request("POST", build_path("messages", id, "resend"), options)
    return console.redirect_with_notice(
        "This is the new message. Policy decides whether it is sent.",
        html.build_url("messages", message["id"]),
    )


@router.get("/{id}/mail")
async def render_message_email(console: ConsoleRequest, id: str) -> Response:
    content = (await console.api.get(build_path("messages", id)))["content"] or {}
    return html.render_email(content.get("html") or "")
