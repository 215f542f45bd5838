"""The filters that templates and expressions share. Their errors never quote a value."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal, InvalidOperation, localcontext
from functools import partial
from typing import Any

from minijinja import Environment, TemplateError
from pydantic_core import from_json

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECONDS_PER_UNIT = {"days": 86_400_000_000, "s": 1_000_000, "ms": 1000, "us": 1}
# `fromisoformat` alone accepts any separator, and so reads the date 2026-10-28+02:00 as 2 o'clock.
_ISO_DATE = re.compile(r"(?:\d{4}-(?:\d\d-\d\d|W\d\d(?:-\d)?)|(?:19|20)\d{6})([T ].+)?")
_DECIMAL = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")
_BUILT_INS = Environment(debug=False, undefined_behavior="chainable")


class ConversionError(ValueError):
    """The message continues the phrase "the filter NAME"."""


def parse_decimal(value: Any) -> Decimal:
    """Return a number, or a string such as "1234.50", with all its digits."""
    with suppress(InvalidOperation):
        number = Decimal(str(value))
        if number.is_finite() and abs(number.adjusted()) < 60:
            return number
    raise ConversionError("needs a number")


def is_decimal_string(value: Any) -> bool:
    return isinstance(value, str) and _DECIMAL.fullmatch(value) is not None


def parse_iso_date(value: Any) -> date | datetime | None:
    """Return None unless `value` has the form of an ISO 8601 date. Raise ValueError for an invalid part."""
    if isinstance(value, str) and (match := _ISO_DATE.fullmatch(value.strip().upper())):
        return (datetime if match[1] else date).fromisoformat(match[0])
    return None


def convert_from_epoch(value: Any, unit: str | None = None) -> str | None:
    """Return the time `value` `unit`s after 1970-01-01 in RFC 3339. For "days", return only the date."""
    if not isinstance(unit, str) or unit not in _MICROSECONDS_PER_UNIT:
        raise ConversionError('needs the unit "days", "s", "ms" or "us", as in from_epoch("ms")')
    if value is None or value == "":
        return None
    try:
        time = _EPOCH + timedelta(microseconds=int(parse_decimal(value) * _MICROSECONDS_PER_UNIT[unit]))
    except OverflowError:
        raise ConversionError(f'gave a year outside 1 to 9999; check the unit "{unit}"') from None
    return time.date().isoformat() if unit == "days" else time.isoformat().replace("+00:00", "Z")


def convert_to_epoch(value: Any, unit: str | None = None) -> int | float | None:
    """Return the number of `unit`s from 1970-01-01 to the date or time `value`, which is UTC by default."""
    if not isinstance(unit, str) or unit not in _MICROSECONDS_PER_UNIT:
        raise ConversionError('needs the unit "days", "s", "ms" or "us", as in to_epoch("days")')
    if value is None or value == "":
        return None
    parsed = None
    with suppress(ValueError):
        parsed = parse_iso_date(value)
    if parsed is None:
        raise ConversionError("needs a date or time in RFC 3339, such as 2026-10-28T20:00:00Z")
    time = parsed if isinstance(parsed, datetime) else datetime.combine(parsed, datetime.min.time())
    microseconds = ((time if time.tzinfo else time.replace(tzinfo=UTC)) - _EPOCH) // timedelta.resolution
    count, remainder = divmod(microseconds, _MICROSECONDS_PER_UNIT[unit])
    return microseconds / _MICROSECONDS_PER_UNIT[unit] if remainder else count


def convert_from_json(value: Any) -> Any:
    """Parse `value` if it is a string. Return any other value unchanged, because it is already parsed."""
    if not isinstance(value, str):
        return value
    try:
        return from_json(value, allow_inf_nan=False)
    except ValueError:
        raise ConversionError("needs a string that contains JSON") from None


def _evaluate_built_in(expression: str, **variables: Any) -> Any:
    try:
        return _BUILT_INS.eval_expr(expression, **variables)
    except TemplateError:
        raise ConversionError("received invalid arguments") from None


def _convert_to_number(value: Any) -> int | float:
    if isinstance(value, int | float):
        return value
    number = parse_decimal(value)
    return int(number) if number.as_tuple().exponent == 0 else float(number)


def _round_number(value: Any, precision: int = 0, method: str = "common") -> int | float:
    number = _convert_to_number(value)
    result = _evaluate_built_in(
        "number|round(precision, method)", number=number, precision=precision, method=method
    )
    return float(result) if isinstance(number, float) else int(result)


def _list_values(items: Any, attribute: Any) -> list[Any]:
    expression = "items|list" if attribute is None else "items|map(attribute=attribute)|list"
    return list(_evaluate_built_in(expression, items=items or [], attribute=attribute))


def _sum_numbers(items: Any, attribute: Any = None, start: Any = 0) -> int | float | str:
    """Add without binary rounding errors. Return a string if a float cannot hold the strings' total."""
    # A missing value, which the built-in filter skips, reaches Python as None.
    values = [start, *(value for value in _list_values(items, attribute) if value is not None)]
    with localcontext(prec=200):
        total = sum(map(parse_decimal, values), Decimal())
    number = _convert_to_number(total)
    loses_digits = any(isinstance(value, str) for value in values) and Decimal(repr(number)) != total
    return f"{total:f}" if loses_digits else number


def _select_extreme(
    select: Callable[..., int], items: Any, case_sensitive: bool = False, attribute: Any = None
) -> Any:
    """Apply `select`, which is `min` or `max`. The built-in filters would order "10.00" before "9.50"."""
    values = _list_values(items, attribute)
    indexes = [index for index, value in enumerate(values) if value is not None]
    if indexes and all(is_decimal_string(values[i]) or type(values[i]) in (int, float) for i in indexes):
        return [*items][select(indexes, key=lambda index: parse_decimal(values[index]))]
    options = {"case_sensitive": case_sensitive} | ({} if attribute is None else {"attribute": attribute})
    return _evaluate_built_in(f"items|{select.__name__}(**options)", items=items or [], options=options)


SHARED_FILTERS: dict[str, Callable[..., Any]] = {
    "abs": lambda value: abs(_convert_to_number(value)),
    "max": partial(_select_extreme, max),
    "min": partial(_select_extreme, min),
    "round": _round_number,
    "sum": _sum_numbers,
    "from_epoch": convert_from_epoch,
    "from_json": convert_from_json,
    "to_epoch": convert_to_epoch,
}
