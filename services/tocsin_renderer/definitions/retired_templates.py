"""Removed template content, stored so that messages accepted before the removal can still be rendered."""

from datetime import datetime
from typing import get_args

from tocsin.models.base import CHANNELS, Channel, Model
from tocsin.models.templates import Layout, Template
from tocsin_renderer.definitions.validation import iter_sources
from tocsin_renderer.engine.compiler import Markup
from tocsin_renderer.engine.layouts import list_referenced_layouts


class RetiredTemplate(Model):
    """A copy of a template and its layouts, made before the template or one of its channels was deleted."""

    template: Template
    layouts: dict[str, Layout]
    retired_at: datetime


def list_removed_channels(previous: Template, current: Template | None) -> list[Channel]:
    """Return the channels that `previous` can render and `current` cannot.

    `current` is None if the template is deleted.
    """
    return [
        channel
        for channel in CHANNELS
        if previous.resolve_content_channel(channel)
        and not (current and current.resolve_content_channel(channel))
    ]


def select_referenced_layouts(template_json: str, layouts: dict[str, Layout]) -> dict[str, Layout]:
    """Return the entries of `layouts` that the template references, directly or through another layout."""
    selected: dict[str, Layout] = {}
    sources = [source for _, source in iter_sources("template", template_json)]
    while sources:
        for key in (list_referenced_layouts(sources.pop()) & layouts.keys()) - selected.keys():
            selected[key] = layouts[key]
            sources += [getattr(layouts[key], markup) or "" for markup in get_args(Markup)]
    return selected
