"""The console's settings page. A save sends only the edited fields, so that it undoes nobody's change."""

from fastapi import Response
from pydantic_core import to_json

from tocsin.models.base import Json
from tocsin_admin.console.confirmations import needs_confirmation, render_retention_confirmation
from tocsin_admin.console.request_context import ConsoleRequest
from tocsin_admin.web.forms import PostedForm
from tocsin_admin.web.html import build_url
from tocsin_admin.web.routing import create_page_router
from tocsin_runtime.http.problems import HttpProblemError, build_field_error, build_validation_error

router = create_page_router("/console")

_TEXT_FIELDS = ("time_zone", "digest_time", "digest_day", "retention", "unknown_recipient_timeout")
_CHANNEL_FIELDS = ("switchable_channels", "interrupting_channels")


def _parse_form(form: PostedForm) -> Json:
    return {
        **{name: form.get_text(name) or None for name in _TEXT_FIELDS},
        **{name: sorted(form.get(name, [])) for name in _CHANNEL_FIELDS},
        "phone_region": form.get_text("phone_region").upper() or None,
        "origins": [origin.rstrip("/") for origin in form.get_text("origins").replace(",", " ").split()],
        "delivery_allowlist": form.get_text("delivery_allowlist").split() or None,
    }


def _get_form_values(settings: Json) -> Json:
    """Return what `_parse_form` returns for a form that shows `settings` and was not edited."""
    return {
        **{name: settings[name] for name in (*_TEXT_FIELDS, "phone_region", "origins")},
        **{name: sorted(set(settings[name])) for name in _CHANNEL_FIELDS},
        "delivery_allowlist": settings["delivery_allowlist"] or None,
    }


def _build_conflict_error(current_values: Json) -> HttpProblemError:
    errors = {}
    for name, value in current_values.items():
        text = (", ".join(value) if isinstance(value, list) else value) or "nothing"
        errors[name] = [f"Someone else has since changed this to {text}."]
    detail = "someone else changed the marked settings after you opened this page. Save again to replace them"
    return HttpProblemError(412, detail, errors)


def _group_errors_by_field(error: HttpProblemError, values: Json) -> HttpProblemError:
    """Move the error of a list item, such as `origins.1`, to the form's field, and name the item."""
    errors: dict[str, list[str]] = {}
    for path, messages in error.errors.items():
        name, _, index = path.partition(".")
        prefix = f"{values[name][int(index)]}: " if index.isdecimal() else ""
        errors.setdefault(name, []).extend(prefix + message for message in messages)
    return build_validation_error(errors, error.status_code) if errors else error


async def _render_form(console: ConsoleRequest, settings: Json, original: Json) -> Response:
    return await console.render_page("settings.html", settings=settings, original=to_json(original).decode())


@router.get("/settings")
async def render_settings(console: ConsoleRequest) -> Response:
    settings = await console.api.get("/settings")
    return await _render_form(console, settings, _get_form_values(settings))


@router.post("/settings")
async def save_settings(console: ConsoleRequest) -> Response:
    response = await console.api.send("GET", "/settings")
    settings, displayed = response.json(), console.form.parse_json("original")
    if not isinstance(displayed, dict):
        raise build_field_error("original", "must be a JSON object; reload the page")
    current = _get_form_values(settings)
    original = current | displayed
    patch = {
        name: value
        for name, value in _parse_form(console.form).items()
        if value not in (original[name], current[name])
    }
    if conflicts := {name: current[name] for name in patch if current[name] != original[name]}:
        console.problem = _build_conflict_error(conflicts)
        return await _render_form(console, settings, original | conflicts)
    if (
        "retention" in patch
        and needs_confirmation(console)
        and (confirmation := await render_retention_confirmation(console, patch["retention"]))
    ):
        return confirmation
    try:
        api = console.api.with_headers({"If-Match": response.headers["etag"]})
        await api.request("PATCH", "/settings", patch)
    except HttpProblemError as error:
        console.problem = _group_errors_by_field(error, patch)
        return await _render_form(console, settings, original)
    notice = "The settings are saved." if patch else "No setting was changed."
    return console.redirect_with_notice(notice, build_url("settings"))
