"""The base model and shared field types: identifiers, channels, timestamps and durations."""

import re
import zoneinfo
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from difflib import get_close_matches
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    PlainSerializer,
    PlainValidator,
    WithJsonSchema,
    model_validator,
)
from pydantic_core.core_schema import CoreSchema, no_info_before_validator_function

from tocsin.models.channels import CHANNEL_SPECS

if TYPE_CHECKING:
    from tocsin.models.channel_types import Channel as Channel
else:
    Channel = Literal[tuple(CHANNEL_SPECS)]

CHANNELS: tuple[Channel, ...] = get_args(Channel)

Json = dict[str, Any]
FieldErrors = dict[str, list[str]]
"""Validation error messages by field path."""

KEEP = "${KEEP}"
"""As the value of a secret field, this keeps the stored secret."""

MAX_DELAY = timedelta(days=366)
_MAX_UNKNOWN_FIELDS = 50


class Model(BaseModel):
    """The base model. It rejects unknown fields, so that a misspelled field is not silently ignored."""

    model_config = ConfigDict(
        extra="forbid", validate_by_name=True, serialize_by_alias=True, defer_build=True
    )

    @classmethod
    def from_stored(cls, value: object) -> Self:
        """Parse a stored value, ignoring unknown fields, since a newer version may have written it."""
        return cls.model_validate(value, extra="ignore")

    @classmethod
    def from_stored_json(cls, value: str | bytes) -> Self:
        """Like `from_stored`, for a JSON document."""
        return cls.model_validate_json(value, extra="ignore")

    @classmethod
    def __get_pydantic_json_schema__(cls, core_schema: CoreSchema, handler: GetJsonSchemaHandler) -> Json:
        schema = handler(core_schema)
        properties = handler.resolve_ref_schema(schema).get("properties", {})
        for name, field in cls.model_fields.items():
            # Pydantic writes a default duration in ISO 8601, which the API does not accept.
            if isinstance(field.default, timedelta) and "default" in properties.get(name, ()):
                properties[name]["default"] = format_duration(field.default)
        return schema

    @model_validator(mode="before")
    @classmethod
    def _limit_unknown_fields(cls, value: Any) -> Any:
        """Keep at most _MAX_UNKNOWN_FIELDS unknown fields of `value`.

        Each unknown field causes a validation error, which uses about 1 KB of memory.
        """
        if (
            type(value) is not dict
            or len(value) <= _MAX_UNKNOWN_FIELDS
            or cls.model_config["extra"] == "allow"
        ):
            return value
        known = {*cls.model_fields, *(field.alias for field in cls.model_fields.values())}
        unknown = islice((name for name in value if name not in known), _MAX_UNKNOWN_FIELDS)
        return {name: value[name] for name in [*filter(value.__contains__, known), *unknown]}


@dataclass(frozen=True)
class MaxEntries:
    """An annotation that limits a dict to `limit` entries, checked before the entries are validated.

    Pydantic's own `max_length` is checked only after every entry has been validated.
    """

    limit: int

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return no_info_before_validator_function(
            self._validate_size, {**handler(source), "max_length": self.limit}
        )

    def _validate_size(self, value: Any) -> Any:
        if isinstance(value, dict) and len(value) > self.limit:
            raise ValueError(f"the limit is {self.limit:,} entries")
        return value


class Page[T](Model):
    items: list[T]
    next: str | None = None


class Problem(Model):
    """An RFC 9457 problem."""

    type: str = "about:blank"
    title: str
    status: int
    detail: str
    errors: FieldErrors = {}


def format_suggestion(word: str, candidates: Iterable[str]) -> str:
    """Return a "did you mean" suffix with the entry of `candidates` closest to `word`, or "" if none."""
    matches = get_close_matches(word, list(candidates), n=1)
    return f"; did you mean {matches[0]!r}?" if matches else ""


KEY_PATTERN = r"^[A-Za-z0-9_][A-Za-z0-9_.:-]*$"
ID_PATTERN = r"^[^\x00-\x1f\x7f/]+$"
LINE_PATTERN = r"^[^\x00-\x1f\x7f]+$"
RATE_PATTERN = r"^[1-9][0-9]{0,8}/[smh]$"
ORIGIN_PATTERN = r"^https?://[A-Za-z0-9.:\[\]-]+$"
PATTERN_HINTS = {
    ORIGIN_PATTERN: "write an origin such as https://app.example.com, without a path or a wildcard",
    RATE_PATTERN: "write a rate such as 50/s, 600/m or 1000/h",
    KEY_PATTERN: "use letters, digits and _ - . : (starting with a letter, a digit or _)",
    ID_PATTERN: "use no slash and no control character",
    LINE_PATTERN: "use no line break or other control character",
}


def _coerce_int_to_str(value: Any) -> Any:
    return str(value) if type(value) is int else value


Key = Annotated[str, Field(min_length=1, max_length=100, pattern=KEY_PATTERN)]
"""The key of a definition, such as a workflow or a template."""

Id = Annotated[
    str, Field(min_length=1, max_length=255, pattern=ID_PATTERN), BeforeValidator(_coerce_int_to_str)
]
"""A tenant-assigned id of a recipient or workspace. It is used in URL paths, so it cannot contain a slash."""

WORKSPACE_RECIPIENT_PREFIX = "tocsin.workspace:"
"""Followed by a workspace's id, this is the recipient of a step that has `to: workspace`."""


def _parse_recipient_id(value: Any) -> Any:
    if isinstance(value, str) and value.startswith(WORKSPACE_RECIPIENT_PREFIX):
        raise ValueError(
            f"ids that start with `{WORKSPACE_RECIPIENT_PREFIX}` are reserved; "
            "to notify a workspace, use a step with `to: workspace`"
        )
    return str(value) if type(value) is int else value


RecipientId = Annotated[
    str, Field(min_length=1, max_length=255, pattern=ID_PATTERN), BeforeValidator(_parse_recipient_id)
]
"""The id of a recipient that a tenant can create, notify or erase."""

SingleLineText = Annotated[
    str, Field(min_length=1, max_length=255, pattern=LINE_PATTERN), BeforeValidator(_coerce_int_to_str)
]
"""A short string without line breaks, such as an idempotency key or a title."""

Expression = Annotated[str, Field(min_length=1, max_length=2000)]
"""A Jinja expression, without braces."""

_MILLISECONDS_PER_UNIT = {"d": 86_400_000, "h": 3_600_000, "m": 60_000, "s": 1000, "ms": 1}
_DURATION = re.compile(r"-?(?:[0-9]{1,9}(?:ms|[smhd])){1,5}")
_DURATION_PART = re.compile(r"([0-9]+)(ms|[smhd])")


def parse_duration(value: Any) -> timedelta:
    if isinstance(value, timedelta):
        return value
    if not isinstance(value, str) or not _DURATION.fullmatch(value):
        raise ValueError("write a duration as an integer and a unit, such as 30s, 10m, 2h or 7d")
    total = sum(int(count) * _MILLISECONDS_PER_UNIT[unit] for count, unit in _DURATION_PART.findall(value))
    if total > 36_500 * _MILLISECONDS_PER_UNIT["d"]:
        raise ValueError("a duration is at most 100 years")
    return timedelta(milliseconds=-total if value.startswith("-") else total)


def format_duration(value: timedelta) -> str:
    total = value // timedelta(milliseconds=1)
    unit = next(unit for unit, size in _MILLISECONDS_PER_UNIT.items() if total % size == 0) if total else "s"
    return f"{total // _MILLISECONDS_PER_UNIT[unit]}{unit}"


def _validate_not_negative(value: timedelta) -> timedelta:
    if value < timedelta(0):
        raise ValueError("the duration cannot be negative")
    return value


def _validate_max_delay(value: timedelta) -> timedelta:
    if abs(value) > MAX_DELAY:
        raise ValueError("the limit is 366 days")
    return value


_SignedDuration = Annotated[
    timedelta,
    PlainValidator(parse_duration),
    PlainSerializer(format_duration, when_used="json"),
    WithJsonSchema({"type": "string", "pattern": f"^{_DURATION.pattern}$", "examples": ["10m"]}),
]
Duration = Annotated[_SignedDuration, AfterValidator(_validate_not_negative)]
Offset = Annotated[_SignedDuration, AfterValidator(_validate_max_delay)]
Delay = Annotated[Offset, AfterValidator(_validate_not_negative)]


_SECONDS_PER_PERIOD = {"s": 1, "m": 60, "h": 3600}

Rate = Annotated[str, Field(pattern=RATE_PATTERN, examples=["50/s"])]


def parse_rate_per_second(rate: str) -> float:
    count, period = rate.split("/")
    return int(count) / _SECONDS_PER_PERIOD[period]


def parse_timestamp(value: Any) -> datetime:
    """Parse an RFC 3339 timestamp into UTC. Reject numbers and times without an offset as ambiguous."""
    try:
        timestamp = value if isinstance(value, datetime) else datetime.fromisoformat(value.upper())
    except AttributeError, ValueError:
        raise ValueError("write a timestamp in RFC 3339, such as 2026-10-28T20:00:00Z") from None
    if timestamp.tzinfo is None:
        raise ValueError("add the offset from UTC, such as Z or +02:00")
    if not 1970 <= timestamp.year <= 2999:
        raise ValueError("the year must be from 1970 to 2999")
    return timestamp.astimezone(UTC)


Timestamp = Annotated[datetime, BeforeValidator(parse_timestamp)]


@cache
def _load_time_zones() -> dict[str, str]:
    return {name.lower(): name for name in zoneinfo.available_timezones() - {"localtime", "Factory"}}


def _normalize_time_zone(name: str) -> str:
    if zone := _load_time_zones().get(name.strip().lower()):
        return zone
    raise ValueError(
        f"not an IANA time zone such as Europe/Berlin{format_suggestion(name, _load_time_zones().values())}"
    )


TimeZone = Annotated[str, Field(max_length=64), AfterValidator(_normalize_time_zone)]


def normalize_time_of_day(value: str) -> str:
    if match := re.fullmatch(r"([01]?[0-9]|2[0-3]):([0-5][0-9])(?::00)?", value):
        return f"{int(match[1]):02}:{match[2]}"
    raise ValueError("write a time of day from 00:00 to 23:59, such as 09:00")


TimeOfDay = Annotated[str, AfterValidator(normalize_time_of_day)]

Weekday = Literal["mon", "tue", "wed", "thu", "fri", "sat", "sun"]
WEEKDAYS: tuple[Weekday, ...] = get_args(Weekday)


def _normalize_language_tag(value: str) -> str:
    if not re.fullmatch(r"[A-Za-z]{2,3}(?:[-_][A-Za-z0-9]{2,8}){0,3}", value):
        raise ValueError("write a locale as a language tag, such as de or pt-BR")
    language, *subtags = value.replace("_", "-").split("-")
    normalized = [tag.upper() if len(tag) == 2 else tag.title() if len(tag) == 4 else tag for tag in subtags]
    return "-".join([language.lower(), *normalized])


Locale = Annotated[str, AfterValidator(_normalize_language_tag)]
