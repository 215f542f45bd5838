"""The built-in templates and layouts, which apply unless a tenant saves one with the same key."""

from functools import cache
from importlib.resources import files

import yaml

from tocsin.models.templates import Layout, Template


@cache
def load_built_in_templates() -> dict[str, Template]:
    return {
        file.name.removesuffix(".yaml"): Template.model_validate(
            yaml.load(file.read_bytes(), yaml.CSafeLoader)
        )
        for file in (files(__name__) / "templates").iterdir()
    }


@cache
def load_built_in_layouts() -> dict[str, Layout]:
    def read_layout_file(name: str) -> str:
        return (files(__name__) / "layouts" / name).read_text("utf-8")

    return {
        "default": Layout(
            description="A responsive email layout with the branding's logo, color and footer.",
            html=read_layout_file("default.html"),
            text=read_layout_file("default.txt"),
        ),
        "calendar-event": Layout(
            description="An iCalendar file for the event that the data describes.",
            text=read_layout_file("calendar-event.txt"),
        ),
        "event-details": Layout(
            description="The time and location of the event that the data describes.",
            html=read_layout_file("event-details.html"),
            text=read_layout_file("event-when.txt"),
        ),
    }
