"""Looks up and renders the fields of one channel of a template, with locale fallback per field."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tocsin.models.base import Channel, Json
from tocsin.models.templates import Override, Template
from tocsin_renderer.engine.compiled_template import MAX_OUTPUT_SIZE, OUTPUT_TOO_LARGE
from tocsin_renderer.engine.compiler import (
    JSON_MODE,
    PLAIN_MODE,
    LayoutSet,
    Markup,
    RenderMode,
    compile_template,
)
from tocsin_renderer.engine.errors import RenderError
from tocsin_renderer.formatting.truncation import count_json_bytes
from tocsin_runtime.definitions.locale_matching import rank_translations

ModeSelector = Callable[[Json, str], RenderMode]
"""Returns the mode for a string in a JSON template, given the enclosing object and the string's key."""

BrandingOverrides = Sequence[tuple[str, Override]]
"""Overrides of a template, most specific first, each with its location for error messages."""


class TemplateField(NamedTuple):
    name: str
    source: Any
    parent_path: str
    """The path of the object that contains the field, such as `locales.de.email`."""

    @property
    def path(self) -> str:
        return f"{self.parent_path}.{self.name}"


class TemplateFields:
    """The fields of `template` for one channel and locale, and the variables of one message."""

    def __init__(
        self,
        template: Template,
        channel: Channel,
        locale: str | None,
        layouts: LayoutSet,
        context: Json,
        overrides: BrandingOverrides = (),
    ) -> None:
        self.layers = [(f"channels.{channel}", getattr(template.channels, channel))]
        """The (path, content) pairs to search: translations, closest locale first, then the default."""
        if template.locales and locale:
            for tag in reversed(rank_translations(locale, tuple(template.locales), template.default_locale)):
                if translation := getattr(template.locales[tag], channel):
                    self.layers.insert(0, (f"locales.{tag}.{channel}", translation))
        self.keep_missing = template.missing == "keep"
        self.layouts = layouts
        self.context = context
        self.overrides = overrides
        self.warnings: list[str] = []
        """Problems that did not prevent rendering. They are recorded in the message's history."""
        self._remaining_output_size = 2 * MAX_OUTPUT_SIZE

    def find_field(self, *names: str) -> TemplateField | None:
        """Return the first of `names` that is set, in the most specific layer that sets any of them."""
        for path, layer in self.layers:
            for name in names:
                if (source := getattr(layer, name)) is not None:
                    return TemplateField(name, source, path)
        return None

    def has_any_field(self, names: frozenset[str]) -> bool:
        """Return False if none of `names` is set. This is much faster than `find_field` for each name."""
        return any(not names.isdisjoint(layer.model_fields_set) for _, layer in self.layers)

    def render_text(self, name: str, mode: RenderMode = PLAIN_MODE) -> str | None:
        """Render the text field `name`. Return None if the template does not set it."""
        field = self.find_field(name)
        return None if field is None else self.render_field(field, mode)

    def render_json(self, name: str, select_mode: ModeSelector | None = None) -> Any:
        """Render every string in the JSON field `name`. Return None if the template does not set it."""
        field = self.find_field(name)
        if field is None:
            return None
        try:
            return self._render_node(field.source, JSON_MODE, select_mode)
        except RenderError as error:
            alias = "json" if name == "payload" else name
            raise error.with_field_prefix(f"{field.parent_path}.{alias}") from None

    def render_field(self, field: TemplateField, mode: RenderMode) -> str:
        try:
            text: str = self._render_source(field.source, mode)
        except RenderError as error:
            raise error.with_field_prefix(field.path) from None
        return text

    def _render_source(self, source: str, mode: RenderMode) -> Any:
        if "{" not in source and mode in (PLAIN_MODE, JSON_MODE):
            return source
        value = compile_template(source, mode, self.keep_missing, self.layouts).render(self.context)
        if isinstance(value, str | dict | list):
            self._remaining_output_size -= len(value) if isinstance(value, str) else count_json_bytes(value)
            if self._remaining_output_size < 0:
                raise RenderError(OUTPUT_TOO_LARGE)
        return value

    def _render_node(self, node: Any, mode: RenderMode, select_mode: ModeSelector | None) -> Any:
        if isinstance(node, str):
            return self._render_source(node, mode)
        if not isinstance(node, dict | list):
            return node
        result = {}
        for key, value in node.items() if isinstance(node, dict) else enumerate(node):
            try:
                child_mode = select_mode(node, str(key)) if select_mode and isinstance(node, dict) else mode
                result[key] = self._render_node(value, child_mode, select_mode)
            except RenderError as error:
                raise error.with_field_prefix(str(key)) from None
        return result if isinstance(node, dict) else list(result.values())


class CompileOnlyFields(TemplateFields):
    """Compiles each requested field without rendering it, to validate a template before it is saved."""

    def _render_source(self, source: str, mode: RenderMode) -> Any:
        if "{" not in source and mode in (PLAIN_MODE, JSON_MODE):
            return source  # The caller then validates the constant, such as an address.
        compile_template(source, mode, self.keep_missing, self.layouts)
        return ""


class SourceCollectingFields(TemplateFields):
    """Records the markup and source of each requested field in `sources`, without compiling it."""

    def __init__(self, template: Template, channel: Channel, locale: str | None) -> None:
        super().__init__(template, channel, locale, LayoutSet({}), {})
        self.sources: list[tuple[Markup, str]] = []

    def _render_source(self, source: str, mode: RenderMode) -> Any:
        self.sources.append((mode.markup, source))
        return ""
