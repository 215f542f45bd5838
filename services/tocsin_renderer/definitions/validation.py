"""Validates a template, a layout or branding before it is saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, get_args

from tocsin.models.base import CHANNELS, Channel, FieldErrors, Model
from tocsin.models.templates import Branding, Layout, Template
from tocsin_renderer.channels import RENDERERS
from tocsin_renderer.engine.compiler import PLAIN_MODE, LayoutSet, Markup, RenderMode, compile_template
from tocsin_renderer.engine.errors import RenderError, prefix_error_field
from tocsin_renderer.engine.escaping import HTML_ESCAPING
from tocsin_renderer.engine.layouts import merge_layouts
from tocsin_renderer.engine.validation import validate_source
from tocsin_renderer.pipeline.template_fields import CompileOnlyFields, SourceCollectingFields

MAX_JSON_VALUES = 1000
MAX_JSON_DEPTH = 32
_OVERRIDE_MODES = {"subject": PLAIN_MODE, "html": RenderMode(HTML_ESCAPING, "html"), "text": PLAIN_MODE}


def validate_template(template: Template, layouts: LayoutSet) -> FieldErrors:
    errors: FieldErrors = {}
    for locale, channel, content in _iter_channel_contents(template):
        fields = CompileOnlyFields(template, channel, locale, layouts, {})
        path, _ = fields.layers[0]
        with _collect_error(errors):
            with prefix_error_field(path):
                _validate_json_size(content.model_dump())
            RENDERERS[channel].render_template(fields)
    return errors


def validate_layout(layout: Layout, layouts: LayoutSet) -> FieldErrors:
    """Validate `layout`, which `layouts` must already include."""
    errors: FieldErrors = {}
    for markup in get_args(Markup):
        if source := getattr(layout, markup):
            with _collect_error(errors), prefix_error_field(markup):
                load_layout = partial(layouts.get_source, markup)
                validate_source(source, load_layout)
                merge_layouts(source, load_layout)
                if markup == "html" or (markup == "mjml" and "<mjml" in source):
                    compile_template(source, RenderMode(HTML_ESCAPING, markup), False, layouts)
    return errors


def validate_branding(branding: Branding, layouts: LayoutSet) -> FieldErrors:
    errors: FieldErrors = {}
    for path, mode, source in _iter_overrides(branding):
        with _collect_error(errors), prefix_error_field(path):
            compile_template(source, mode, False, layouts)
    return errors


def iter_sources(kind: str, body: str) -> Iterator[tuple[Markup, str]]:
    """Yield the markup language and text of each Jinja source in `body`, a stored definition of `kind`."""
    if kind == "template":
        template = Template.from_stored_json(body)
        for locale, channel, _ in _iter_channel_contents(template):
            fields = SourceCollectingFields(template, channel, locale)
            RENDERERS[channel].render_template(fields)
            yield from fields.sources
    elif kind == "layout":
        layout = Layout.from_stored_json(body)
        yield from ((markup, getattr(layout, markup) or "") for markup in get_args(Markup))
    else:
        overrides = _iter_overrides(Branding.from_stored_json(body))
        yield from ((mode.markup, source) for _, mode, source in overrides)


@contextmanager
def _collect_error(errors: FieldErrors) -> Iterator[None]:
    try:
        yield
    except RenderError as error:
        errors[error.field] = [error.reason]


def _iter_channel_contents(template: Template) -> Iterator[tuple[str | None, Channel, Model]]:
    """Yield (locale, channel, content) for all content in `template`. Default content has locale None."""
    for locale, contents in [(None, template.channels), *template.locales.items()]:
        for channel in CHANNELS:
            if content := getattr(contents, channel):
                yield locale, channel, content


def _iter_overrides(branding: Branding) -> Iterator[tuple[str, RenderMode, str]]:
    for key, override in branding.templates.items():
        for name, mode in _OVERRIDE_MODES.items():
            if source := getattr(override, name):
                yield f"templates.{key}.{name}", mode, source


def _validate_json_size(content: Any) -> None:
    level, value_count = [content], 0
    for _ in range(MAX_JSON_DEPTH):
        level = [
            child
            for node in level
            if isinstance(node, dict | list)
            for child in (node.values() if isinstance(node, dict) else node)
        ]
        value_count += len(level)
    if level or value_count > MAX_JSON_VALUES:
        raise RenderError(
            f"a channel's JSON is limited to {MAX_JSON_VALUES} values and a depth of {MAX_JSON_DEPTH}"
        )
