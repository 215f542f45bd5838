"""Template filters, including dates, numbers and plurals in the recipient's locale and time zone."""

import html
import re
import time
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import ROUND_HALF_UP, localcontext
from functools import lru_cache
from typing import Any, cast
from zoneinfo import ZoneInfo

from babel import Locale, UnknownLocaleError, dates, numbers
from minijinja import pass_state

from tocsin.utils.colors import compute_relative_luminance
from tocsin_renderer.engine.errors import RenderError
from tocsin_renderer.engine.read_only import SafeString, make_read_only
from tocsin_runtime.definitions.locale_matching import get_locale_fallbacks
from tocsin_runtime.jinja.conversions import SHARED_FILTERS, ConversionError, parse_decimal, parse_iso_date
lazy from tocsin_runtime.translations import select_translation

LOCALE_VARIABLE, TIME_ZONE_VARIABLE = "__locale", "__zone"
"""The names of the context variables that hold the recipient's language tag and time zone."""

_MAX_CPU_SECONDS = 0.25
_UNTIMED_CALL_COUNT = 16
_DARK_TEXT_COLOR = "#111827"
_NAMED_FORMATS = ("short", "medium", "long", "full")
_TEXT_FILTERS = ("nl2br", "plural")
_RIGHT_TO_LEFT_CHARACTER = re.compile("[\u0590-\u08ff\u200f\ufb1d-\ufdcf\ufdf0-\ufefc\U0001e900-\U0001e95f]")
# A smaller number is more likely a count of days or a date such as 20261028, and a larger one milliseconds.
_MIN_TIMESTAMP, _MAX_TIMESTAMP = 10**8, 10**10
_TO_ASCII_SPACES = str.maketrans("\u00a0\u202f", "  ")


@lru_cache(maxsize=256)
def _resolve_locale(tag: str | None) -> Locale:
    for candidate in get_locale_fallbacks(tag):
        with suppress(UnknownLocaleError, ValueError):
            return Locale.parse(candidate, sep="-")
    return Locale("en")


@lru_cache(maxsize=256)
def _build_currency_pattern(locale: Locale, code: str) -> numbers.NumberPattern:
    """Return the pattern with its symbol filled in. Babel otherwise looks up the plural name on each call."""
    pattern: numbers.NumberPattern = copy(locale.currency_formats["standard"])
    symbol = numbers.get_currency_symbol(code, locale)
    pattern.prefix = pattern.prefix[0].replace("¤", symbol), pattern.prefix[1].replace("¤", symbol)
    pattern.suffix = pattern.suffix[0].replace("¤", symbol), pattern.suffix[1].replace("¤", symbol)
    return pattern


class LocaleFormatter:
    """Formats values for one locale and time zone.

    Each method `format_NAME` is the template filter `NAME`. Templates may pass a filter's arguments by
    keyword, so the parameter names of these methods are part of the public API.
    """

    def __init__(self, locale: str | None, time_zone: str | None) -> None:
        self._locale = _resolve_locale(locale)
        self._time_zone = time_zone or "UTC"

    def format_date(self, value: Any, format: str = "medium", zone: str | None = None) -> str:
        return dates.format_date(self._to_local(value, zone), _validate_format(format), self._locale)

    def format_time(self, value: Any, format: str = "short", zone: str | None = None) -> str:
        local = self._to_local(value, zone)
        if not isinstance(local, datetime):
            raise RenderError("needs a time of day, but the value is only a date")
        text = dates.format_time(local, _validate_format(format), local.tzinfo, self._locale)
        # CLDR puts U+202F before AM and PM, which would often be the only non-ASCII character in a message.
        return text.replace("\u202f", " ")

    def format_datetime(self, value: Any, format: str = "medium", zone: str | None = None) -> str:
        local = self._to_local(value, zone)
        if not isinstance(local, datetime):
            return self.format_date(value, format)
        if format not in _NAMED_FORMATS:
            return dates.format_datetime(local, _validate_format(format), local.tzinfo, self._locale)
        # Always use the short time format, because CLDR's longer formats include seconds.
        pattern = str(dates.get_datetime_format(cast(Any, format), self._locale)).replace("'", "")
        return pattern.format(self.format_time(value, "short", zone), self.format_date(value, format, zone))

    def format_zone(self, value: Any, zone: str | None = None) -> str:
        local = self._to_local(value, zone)
        name = (local.tzname() if isinstance(local, datetime) else None) or ""
        return f"UTC{name}" if name.startswith(("+", "-")) else name

    def format_ics_time(self, value: Any) -> str:
        local = self._to_local(value, None)
        if not isinstance(local, datetime):
            return f"{local:%Y%m%d}"
        return f"{local.astimezone(UTC):%Y%m%dT%H%M%SZ}"

    def format_number(self, value: Any, decimals: int | None = None) -> str:
        if decimals is None:
            return numbers.format_decimal(
                parse_decimal(value), locale=self._locale, decimal_quantization=False
            )
        if type(decimals) is not int or not 0 <= decimals <= 20:
            raise RenderError("needs `decimals` to be an integer from 0 to 20")
        integer_pattern = str(self._locale.decimal_formats[None].pattern).partition(".")[0]
        pattern = f"{integer_pattern}.{'0' * decimals}" if decimals else integer_pattern
        return numbers.format_decimal(parse_decimal(value), pattern, self._locale)

    def format_currency(self, value: Any, code: str | None = None) -> str:
        if not (isinstance(code, str) and len(code) == 3 and code.isalpha()):
            raise RenderError('needs a currency code, as in currency("EUR")')
        pattern = _build_currency_pattern(self._locale, code.upper())
        return str(pattern.apply(parse_decimal(value), self._locale, code.upper()))

    def format_percent(self, value: Any) -> str:
        return numbers.format_percent(parse_decimal(value), locale=self._locale, decimal_quantization=False)

    def format_plural(self, value: Any, *singular_and_plural: str, **forms: str) -> str:
        count = parse_decimal(value)
        if len(singular_and_plural) == 2:
            # Two positional forms are treated as untranslated text, so ignore the locale's plural rule. The
            # Russian rule, for example, would select the singular for 21.
            form = singular_and_plural[count != 1]
        elif "other" in forms:
            category = "zero" if count == 0 and "zero" in forms else self._locale.plural_form(count)
            form = forms.get(category, forms["other"])
        else:
            raise RenderError('needs two forms, as in plural("# day", "# days"), or named forms with `other`')
        return form.replace("#", self.format_number(value))

    def format_nl2br(self, value: Any) -> str:
        escaped = value if hasattr(value, "__html__") else html.escape(str(value))
        return SafeString("<br>".join(escaped.splitlines()))

    def _to_local(self, value: Any, zone: str | None) -> date | datetime:
        convert = _convert_to_local_cached if _is_cacheable(value) else _convert_to_local
        return convert(value, zone or self._time_zone)


def _convert_to_local(value: Any, zone: str) -> date | datetime:
    try:
        time_zone = ZoneInfo(zone)
    except KeyError, ValueError, OSError:
        raise RenderError("needs an IANA time zone, such as Europe/Berlin") from None
    try:
        if parsed := parse_iso_date(value):
            if not isinstance(parsed, datetime):
                return parsed
            return parsed.astimezone(time_zone) if parsed.tzinfo else parsed.replace(tzinfo=time_zone)
        seconds = float(parse_decimal(value))
    except ValueError, OverflowError:
        if not str(value).isdecimal():
            raise RenderError("needs a date such as 2026-10-28T20:00:00Z, or a Unix timestamp") from None
        seconds = 0
    if not _MIN_TIMESTAMP <= seconds < _MAX_TIMESTAMP:
        raise RenderError(
            "reads a number as Unix seconds only from 1973 to 2286; "
            'name its unit with from_epoch("days"), "s", "ms" or "us"'
        )
    return datetime.fromtimestamp(seconds, time_zone)


# A message usually formats one timestamp with several filters.
_convert_to_local_cached = lru_cache(maxsize=64, typed=True)(_convert_to_local)

_FORMATTER_METHODS: dict[str, Callable[..., str]] = {
    name.removeprefix("format_"): method
    for name, method in vars(LocaleFormatter).items()
    if name.startswith("format_")
}


@lru_cache(maxsize=256)
def _validate_format(format: str) -> str:
    """Return `format`, corrected or rejected if it has the syntax of another library's date patterns."""
    if format in _NAMED_FORMATS:
        return format
    parts = format.split("'")  # The parts with an odd index are literal text.
    letters = "".join(parts[::2])
    if "%" in format or len(format) > 100:
        raise RenderError('needs short, medium, long, full or a CLDR pattern such as "d MMM y, HH:mm"')
    if "D" in letters and "M" in letters:
        raise RenderError("needs `d` for the day of the month; in a CLDR pattern, `D` is the day of the year")
    if "m" in letters and not re.search("[hHkKs]", letters) and re.search("[dyY]", letters):
        raise RenderError("needs `M` for the month; in a CLDR pattern, `m` is the minute")
    if "w" not in letters:  # `Y` is the year of the week number, which differs around 1 January.
        parts[::2] = [part.replace("Y", "y") for part in parts[::2]]
    return "'".join(parts)


def _format_value(
    filter_name: str, locale: str | None, time_zone: str | None, /, *arguments: Any, **options: Any
) -> str:
    try:
        with localcontext(prec=100, rounding=ROUND_HALF_UP):
            text = _FORMATTER_METHODS[filter_name](LocaleFormatter(locale, time_zone), *arguments, **options)
    except (RenderError, ConversionError) as error:
        raise RenderError(f"the filter `{filter_name}` {error}") from None
    except TypeError, ValueError, LookupError, AttributeError, ArithmeticError, NotImplementedError:
        raise RenderError(f"the filter `{filter_name}` received invalid arguments") from None
    # Isolate right-to-left output, or the surrounding text would reorder its parts. Output with only digits
    # and Latin letters is left as it is, because it may be part of a URL or a file.
    if filter_name not in _TEXT_FILTERS and _RIGHT_TO_LEFT_CHARACTER.search(text):
        return f"\N{FIRST STRONG ISOLATE}{text}\N{POP DIRECTIONAL ISOLATE}"
    return text


# Babel is slow, and the subject, HTML and text of an email usually format the same values.
_format_value_cached = lru_cache(maxsize=1024, typed=True)(_format_value)


def _create_locale_filter(name: str, uses_ascii_spaces: bool) -> Callable[..., str]:
    def apply_filter(state: Any, value: Any, /, *arguments: Any, **options: Any) -> str:
        if value is None or value == "":
            return ""
        context = _count_filter_call(state)
        is_cacheable = not options and _is_cacheable(value)
        for argument in arguments:  # A loop is faster than `all`, and most calls have at most one argument.
            is_cacheable = is_cacheable and _is_cacheable(argument)
        format_value = _format_value_cached if is_cacheable else _format_value
        text = format_value(name, context.locale, context.time_zone, value, *arguments, **options)
        return text.translate(_TO_ASCII_SPACES) if uses_ascii_spaces else text

    return pass_state(apply_filter)


def _create_conversion_filter(name: str, convert: Callable[..., Any]) -> Callable[..., Any]:
    def apply_filter(state: Any, /, *arguments: Any, **options: Any) -> Any:
        _count_filter_call(state)
        try:
            return make_read_only(convert(*arguments, **options))
        except ConversionError as error:
            raise RenderError(f"the filter `{name}` {error}") from None

    return pass_state(apply_filter)


def _count_filter_call(state: Any) -> _FilterContext:
    context: _FilterContext | None = state.get_temp("filter_context")
    if context is None:
        context = _FilterContext(state.lookup(LOCALE_VARIABLE), state.lookup(TIME_ZONE_VARIABLE))
        state.set_temp("filter_context", context)
    context.check_cpu_limit()
    return context


@dataclass(slots=True)
class _FilterContext:
    """The state that the locale filters share during one render."""

    locale: str | None
    time_zone: str | None
    call_count: int = 0
    deadline: float = 0.0

    def check_cpu_limit(self) -> None:
        """Count a filter call, and raise RenderError once the render exceeds _MAX_CPU_SECONDS.

        minijinja's fuel does not cover time spent in Python. Reading the CPU clock is slow, so timing
        starts after _UNTIMED_CALL_COUNT calls.
        """
        self.call_count += 1
        if self.call_count == _UNTIMED_CALL_COUNT:
            self.deadline = time.thread_time() + _MAX_CPU_SECONDS
        elif self.call_count > _UNTIMED_CALL_COUNT and time.thread_time() > self.deadline:
            raise RenderError("the template exceeded its CPU time limit; shorten its loops")


def _is_cacheable(value: Any) -> bool:
    return len(value) <= 100 if type(value) is str else type(value) in (int, float)


def _apply_default(value: Any, fallback: Any = "", boolean: bool = False) -> Any:
    """Implement Jinja's `default` filter, but also treat null as missing."""
    return fallback if value is None or (boolean and not value) else value


def _truncate_value(
    value: Any, length: int = 255, killwords: bool = False, end: str = "...", leeway: int = 0
) -> str:
    """Implement Jinja's `truncate` filter. minijinja's version rejects the common form `truncate(80)`."""
    text = "" if value is None else str(value)
    if len(text) <= length + leeway:
        return text
    prefix = text[: max(0, length - len(end))]
    return (prefix if killwords else prefix.rsplit(" ", 1)[0]) + end


@lru_cache(maxsize=256)
def _is_light(color: str) -> bool:
    """Return whether the WCAG contrast ratio between `color` and white is below 3:1."""
    if not re.fullmatch("#[0-9A-Fa-f]{6}", color):
        raise RenderError("the filters `contrast` and `readable` need a color in the format #RRGGBB")
    return compute_relative_luminance(color) > 0.3


@lru_cache(maxsize=256)
def _get_text_direction(tag: str | None) -> str:
    return _resolve_locale(tag).text_direction if tag else "auto"


@lru_cache(maxsize=256)
def _get_page_text(key: str, tag: str | None = None) -> str:
    """Return the built-in text `key` of recipients' pages, in the language that is closest to `tag`."""
    return select_translation([tag or "en"]).texts[key]


def _create_filters(uses_ascii_spaces: bool) -> dict[str, Callable[..., Any]]:
    return {
        **{name: _create_locale_filter(name, uses_ascii_spaces) for name in _FORMATTER_METHODS},
        **{name: _create_conversion_filter(name, convert) for name, convert in SHARED_FILTERS.items()},
        "direction": _get_text_direction,
        "page_text": _get_page_text,
        "default": _apply_default,
        "d": _apply_default,
        "truncate": _truncate_value,
        "contrast": lambda color: _DARK_TEXT_COLOR if _is_light(str(color)) else "#FFFFFF",
        "readable": lambda color: _DARK_TEXT_COLOR if _is_light(str(color)) else color,
    }


FILTERS = _create_filters(uses_ascii_spaces=False)
ASCII_SPACE_FILTERS = _create_filters(uses_ascii_spaces=True)
