"""Console actions that create, resume and discard pauses."""

from fastapi import Response

from tocsin.models.base import Json
from tocsin_admin.api_client import InternalApiClient, build_path
from tocsin_admin.console.confirmations import needs_confirmation, render_discard_confirmation
from tocsin_admin.console.request_context import ConsoleRequest
from tocsin_admin.web.routing import create_page_router
from tocsin_events import ids

router = create_page_router("/console/pauses")

_SCOPE_FIELDS = ("workflow", "campaign", "channel", "trigger_id")


def _get_scope(pause: Json) -> dict[str, str]:
    return {name: pause[name] for name in _SCOPE_FIELDS if pause.get(name)}


def format_resume_notice(resumed: Json, remaining: list[Json]) -> str:
    """Return the notice for the end of the pause `resumed`, while the pauses in `remaining` continue."""
    scope, others = _get_scope(resumed), [*map(_get_scope, remaining)]
    if any(other.items() <= scope.items() for other in others):
        return "That pause has ended, but another pause still holds all of its messages."
    if any(all(scope.get(name, value) == value for name, value in other.items()) for other in others):
        return "Resumed. The held messages are being released, except those that another pause holds."
    return "Resumed. The held messages are being released."


async def _list_remaining_pauses(api: InternalApiClient, resumed: Json) -> list[Json]:
    """Also return the paused campaigns that overlap `resumed`, which /v1/pauses does not list."""
    return await api.list_items("/pauses") + [
        {"campaign": campaign["key"]}
        for campaign in await api.list_items("/campaigns")
        if campaign["status"] == "paused" and resumed.get("workflow") in (None, campaign["workflow"])
    ]


@router.post("")
async def create_pause(console: ConsoleRequest) -> Response:
    scope = console.form.get_filled_fields("workflow", "channel")
    # A second pause with the same scope would need a second Resume.
    if scope in map(_get_scope, await console.api.list_items("/pauses")):
        return console.redirect_with_notice("That was already paused.", console.page_url)
    await console.api.request("PUT", build_path("pauses", f"console-{ids.generate_id()}"), scope)
    return console.redirect_with_notice(
        "Paused. Messages are held until you resume, or until they expire.", console.page_url
    )


@router.post("/{key}")
async def end_pause(console: ConsoleRequest, key: str) -> Response:
    if not (pause := await console.api.find(build_path("pauses", key))):
        notice = "That pause had already ended, so nothing was changed."
    elif not console.form.get_text("discard"):
        options = console.form.get_filled_fields("rate")
        await console.api.request("POST", build_path("pauses", key, "resume"), options)
        notice = format_resume_notice(pause, await _list_remaining_pauses(console.api, pause))
    elif needs_confirmation(console):
        return await render_discard_confirmation(console, pause)
    else:
        await console.api.request("POST", build_path("pauses", key, "discard"))
        notice = "The pause has ended, and the pending messages in its scope are cancelled."
    return console.redirect_with_notice(notice, console.page_url)
