"""A compiled template, and the minijinja environment that runs it."""

import html
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import lru_cache
from typing import Any, NoReturn

from minijinja import Environment, TemplateError

from tocsin.models.base import Json
from tocsin.utils.jinja_tokenizer import Segment, select_tags
from tocsin_renderer.engine.errors import RenderError
from tocsin_renderer.engine.escaping import EscapingProfile
from tocsin_renderer.engine.filters import ASCII_SPACE_FILTERS, FILTERS, LOCALE_VARIABLE, TIME_ZONE_VARIABLE
from tocsin_renderer.engine.html.to_text import convert_html_to_text
from tocsin_renderer.engine.read_only import SafeString, create_view, serialize_json
from tocsin_renderer.engine.sandbox import (
    SandboxRequiredError,
    is_in_sandbox,
    is_safe_in_process,
    require_sandbox,
)
from tocsin_renderer.engine.syntax import collect_accessed_keys
from tocsin_renderer.engine.undefined_checks import find_original_code, generate_checked_source
from tocsin_runtime.jinja.conversions import is_decimal_string
from tocsin_runtime.jinja.ordering import ORDERING_FILTERS, ORDERING_TESTS, OrderingError

MAX_OUTPUT_SIZE = 512 * 1024
OUTPUT_TOO_LARGE = "the rendered output exceeds the limit of 512 KiB"

_FUEL = 200_000
_IN_PROCESS_FUEL = _FUEL // 10
"""A render that needs more fuel is repeated in a worker, so that it does not block the event loop."""
_TEMPLATE_NAME = "template"


class CompiledTemplate:
    def __init__(
        self,
        segments: Sequence[Segment],
        profile: EscapingProfile,
        keep_missing: bool,
        apply_css: Callable[[str], str] | None = None,
    ) -> None:
        tags = select_tags(segments)
        self.source = generate_checked_source(segments, keep_missing)
        self.profile = profile
        self.apply_css = apply_css
        """Converts the output of every render, if the CSS could not be applied at compile time."""
        identifiers = {token for tag in tags for token in tag.tokens if token.isidentifier()}
        self.variable_names = [name for name in identifiers if not name.startswith("__")]
        if identifiers & FILTERS.keys():
            self.variable_names += [LOCALE_VARIABLE, TIME_ZONE_VARIABLE]
        self.accessed_keys = collect_accessed_keys(tags)
        with nullcontext() if is_safe_in_process(tags) else require_sandbox(self.source):
            self.environment = _load_template(self.source, profile)

    def render(self, context: Json) -> str:
        keys = self.accessed_keys
        variables = {
            name: value if type(value := context[name]) is str else create_view(value, keys.get(name))
            for name in self.variable_names
            if name in context
        }
        if is_in_sandbox():
            with require_sandbox(self.source):
                text = _render_template(self.environment, self.profile, self.source, variables)
        else:
            text = _render_template(self.environment, self.profile, self.source, variables)
        return _check_output_size(self.apply_css(text)) if self.apply_css else text


def create_environment(profile: EscapingProfile) -> Environment:
    filters = {**(ASCII_SPACE_FILTERS if profile.uses_ascii_spaces else FILTERS), **profile.filters}
    if escape := profile.escape:
        # minijinja's built-in `escape` filter supports only HTML.
        filters["e"] = filters["escape"] = lambda value: (
            value if hasattr(value, "__html__") else SafeString(escape("" if value is None else str(value)))
        )
    environment = Environment(
        filters=filters | ORDERING_FILTERS | {"__factor": _reject_decimal_string},
        tests=ORDERING_TESTS,
        globals={"__missing": _raise_missing_variable},
        debug=False,
        fuel=_FUEL if is_in_sandbox() else _IN_PROCESS_FUEL,
        undefined_behavior="chainable",
        # Auto-escaping marks macro and block output as safe, and escapes values that the finalizer keeps.
        auto_escape_callback=lambda _: bool(escape),
        finalizer=serialize_json if profile.outputs_json else _create_finalizer(profile),
        keep_trailing_newline=True,
    )
    environment.remove_global("debug")
    return environment


def _create_finalizer(profile: EscapingProfile) -> Callable[[Any], Any]:
    escape, converts_html = profile.escape, profile.html_to_text != "never"
    escapes_html = escape is html.escape

    def finalize_value(value: Any) -> Any:
        """Return the output for `value`. NotImplemented keeps `value`, and saves converting it again."""
        if type(value) is str:
            # Auto-escaping gives the same result as `html.escape`, except that it also escapes slashes.
            if not escape or ("/" not in value if escapes_html else value.isalnum()):
                return NotImplemented
            return SafeString(escape(value))
        if value is None:
            return ""
        if isinstance(value, str):
            return _convert_safe_value_to_text(value) if converts_html else NotImplemented
        if isinstance(value, int | float):
            return NotImplemented
        return SafeString(escape(serialize_json(value))) if escape else serialize_json(value)

    return finalize_value


_convert_html_cached = lru_cache(maxsize=256)(convert_html_to_text)


def _convert_safe_value_to_text(markup: str) -> str:
    # Cache short values, such as a footer, which are usually identical across messages.
    return _convert_html_cached(str(markup)) if len(markup) <= 2000 else convert_html_to_text(markup)


def _raise_missing_variable(name: str) -> NoReturn:
    raise RenderError(f"`{name}` is missing; add it to the data, or handle it with `default` or `if`")


def _reject_decimal_string(factor: str) -> str:
    if is_decimal_string(factor):
        raise RenderError("* would repeat a string of digits; convert it with `|float`")
    return factor


def _load_template(source: str, profile: EscapingProfile) -> Environment:
    environment = create_environment(profile)
    try:
        environment.add_template(_TEMPLATE_NAME, source)
    except TemplateError as error:
        raise RenderError(f"the Jinja tags and the HTML elements overlap: {error.detail}") from None
    return environment


def _render_template(environment: Environment, profile: EscapingProfile, source: str, variables: Json) -> str:
    try:
        text = environment.render_template(_TEMPLATE_NAME, **variables)
    except RenderError, KeyboardInterrupt, SystemExit:
        raise
    except TemplateError as error:
        if error.kind == "OutOfFuel" and not is_in_sandbox():
            raise SandboxRequiredError from None
        raise RenderError(_format_template_error(error, source)) from None
    except OrderingError as error:
        raise RenderError(str(error)) from None
    except AttributeError as error:
        raise RenderError(f"data has no method `{error.name or error}`, and is read-only") from None
    except BaseException as error:  # A Rust panic does not derive from Exception.
        raise RenderError(f"a filter or method received invalid arguments ({type(error).__name__})") from None
    text = _check_output_size(text).replace("\0", "")
    return profile.postprocess(text) if profile.postprocess else text


def _format_template_error(error: TemplateError, source: str) -> str:
    if error.kind == "OutOfFuel":
        return "the template does too much work; shorten its loops or its output"
    # Remove message data from the detail. minijinja puts values in quotes or parentheses, or after a colon.
    detail = error.detail or error.message
    for delimiter in "\"'`(:":
        detail = detail.partition(delimiter)[0].strip()
    code = find_original_code(source, error.range[0]) if error.range else None
    return f"{detail}, in `{code}`" if code else detail


def _check_output_size(text: str) -> str:
    if len(text) > MAX_OUTPUT_SIZE:
        raise RenderError(OUTPUT_TOO_LARGE)
    return text
