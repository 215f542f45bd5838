"""Converts the API's preference page to form fields, and the changed fields to its PATCH body."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

from tocsin.models.base import Channel, Json
from tocsin_admin.api_client import InternalApiClient, build_path
from tocsin_admin.web.forms import PostedForm
from tocsin_runtime.http.problems import build_field_error

_INITIAL_VALUES_FIELD = "shown"
"""The hidden field that holds the form's initial values as JSON."""


@cache
def _load_time_zones() -> frozenset[str]:
    """Return the time zones of all countries, without their obsolete aliases."""
    lines = (files("tzdata.zoneinfo") / "zone.tab").read_text(encoding="utf-8").splitlines()
    return frozenset(["UTC", *(line.split("\t")[2] for line in lines if not line.startswith("#"))])


def build_form_fields(page: Json) -> dict[str, str]:
    """Return the value of each editable control of `page`, by field name. An unchecked box is empty."""
    fields = {"time_zone": page["time_zone"]}
    if page["quiet_hours_note"]:
        hours = page["quiet_hours"] or {}
        fields["quiet"] = "on" if hours else ""
        fields |= {f"quiet_{name}": hours.get(name, "") for name in ("start", "end")}
    for category in page["categories"]:
        for switch in category["channels"]:
            if switch["editable"]:
                name = f"channel/{category['category']}/{switch['channel']}"
                fields[name] = "" if switch["state"] == "off" else switch["state"]
        if category["digest"]:
            fields[f"digest/{category['category']}"] = category["digest"]["value"]
    for switch in page["marketing"]:
        if switch["editable"]:
            fields[f"marketing/{switch['channel']}"] = "on" if switch["granted"] else ""
    return fields


def _get_changed_fields(form: PostedForm) -> dict[str, str]:
    """Return the fields that the user changed. The others stay inherited, and keep concurrent edits."""
    initial_values = form.parse_json(_INITIAL_VALUES_FIELD)
    if not isinstance(initial_values, dict):
        raise build_field_error(_INITIAL_VALUES_FIELD, "must be a JSON object; reload the page")
    return {
        name: form.get_text(name) for name, value in initial_values.items() if form.get_text(name) != value
    }


def _build_change(form: PostedForm) -> Json:
    changed = _get_changed_fields(form)
    change: Json = {"categories": {}, "marketing": {}}
    for name, value in changed.items():
        match name.split("/"):
            case ["channel", category, channel]:
                change["categories"].setdefault(category, {}).setdefault("channels", {})[channel] = bool(
                    value
                )
            case ["digest", category]:
                change["categories"].setdefault(category, {})["digest"] = value
            case ["marketing", channel]:
                change["marketing"][channel] = bool(value)
            case ["time_zone"]:
                change["time_zone"] = value
            case ["quiet" | "quiet_start" | "quiet_end"]:
                change["quiet_hours"] = None if changed.get("quiet") == "" else _read_quiet_hours(form)
    return change


def _read_quiet_hours(form: PostedForm) -> Json:
    """Return the entered times. Entering them turns quiet hours on, even if the box stays unchecked."""
    start, end = form.get_text("quiet_start"), form.get_text("quiet_end")
    if not (start and end):  # The API rejects an empty range with a translated sentence.
        start = end = "00:00"
    return {"start": start, "end": end}


@dataclass(frozen=True)
class PreferenceForm:
    """The preference form of `recipient` in `workspace`."""

    api: InternalApiClient
    recipient: str
    workspace: str | None
    locales: Sequence[str] = ("en",)
    include_channels: Sequence[Channel] = ()

    async def _request_page(self, method: str, change: Json | None = None) -> Json:
        page: Json = await self.api.request(
            method,
            build_path("recipients", self.recipient, "preference-page"),
            change,
            workspace=self.workspace,
            locale=self.locales,
            include_channel=self.include_channels,
        )
        return page

    async def fetch_page(self) -> Json:
        return await self._request_page("GET")

    async def build_context(self, posted: PostedForm | None = None) -> Json:
        """Return the template context for preference_form.html.

        If `posted` is set, as after a failed save, the fields that it changed keep its values.
        """
        page = await self.fetch_page()
        fields = build_form_fields(page)
        changed = _get_changed_fields(posted) if posted else {}
        return {
            "page": page,
            "time_zones": sorted(_load_time_zones() | {page["time_zone"]}),
            "fields": {name: changed.get(name, value) for name, value in fields.items()},
            "initial_values": json.dumps(fields),
        }

    async def save(self, form: PostedForm) -> None:
        await self._request_page("PATCH", _build_change(form))
