"""A tenant's settings."""

import re
from datetime import timedelta
from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field

from tocsin.models.base import (
    CHANNELS,
    ORIGIN_PATTERN,
    Channel,
    Delay,
    Duration,
    Model,
    Rate,
    TimeOfDay,
    TimeZone,
    Weekday,
    parse_duration,
)
from tocsin.models.channels import CHANNEL_SPECS, AddressFormat
from tocsin.models.page_texts import PageTextOverrides
from tocsin.utils.urls import is_http_url

Origin = Annotated[str, Field(pattern=ORIGIN_PATTERN, max_length=255)]

MIN_RETENTION = timedelta(hours=1)


def _check_retention(retention: timedelta) -> timedelta:
    if retention < MIN_RETENTION:
        raise ValueError(
            "the minimum is 1h. The unit `m` means minutes, so write 180d for six months; "
            "0 does not mean unlimited"
        )
    return retention


RetentionPeriod = Annotated[Duration, AfterValidator(_check_retention)]


_PATTERN_SYNTAX: dict[AddressFormat, tuple[str, str]] = {
    "url": (
        r"https?://[^\s*@/\\?#]+(?:[/?][^\s*]*|(?:/[^\s*?#]*)?/\*)?",
        "write a URL, or a prefix that ends in /*, such as https://hooks.acme.example/*",
    ),
    "email": (
        r"(?:\*|[^\s*@%!<>,;:\"()\[\]\\]+)@[\w-]+(?:\.[\w-]+)*",
        "write one email address, or an entire domain as *@acme.example",
    ),
    "phone": (
        r"\+[0-9]{1,15}\*?",
        "write a phone number without spaces, such as +15550100, or a prefix such as +1555*",
    ),
    "id": (r"[^\s*]+", "an id or a push token must be written in full, without spaces or *"),
}
"""The regular expression and the error message for each format of allowlist pattern."""


def get_pattern_format(pattern: str) -> AddressFormat:
    if "://" in pattern:
        return "url"
    if "@" in pattern[1:]:  # A Slack or Telegram name starts with @.
        return "email"
    return "phone" if pattern.startswith("+") else "id"


def _validate_allowlist_pattern(pattern: str) -> str:
    pattern_format = get_pattern_format(pattern)
    syntax, error = _PATTERN_SYNTAX[pattern_format]
    if not re.fullmatch(syntax, pattern) or (pattern_format == "url" and not is_http_url(pattern)):
        raise ValueError(error)
    return pattern


AllowlistPattern = Annotated[str, Field(max_length=4096), AfterValidator(_validate_allowlist_pattern)]


def drop_short_retention(stored: Any) -> Any:
    """Return the definition `stored`, without its `retention` field if that is below MIN_RETENTION.

    Tocsin 0.1.0 accepted and stored such values.
    """
    retention = stored.get("retention") if isinstance(stored, dict) else None
    if retention is None or parse_duration(retention) >= MIN_RETENTION:
        return stored
    return {name: value for name, value in stored.items() if name != "retention"}


class ModelWithRetention(Model):
    @classmethod
    def from_stored(cls, value: object) -> Self:
        return super().from_stored(drop_short_retention(value))


class TenantSettings(ModelWithRetention):
    time_zone: TimeZone = Field(
        default="UTC", description="Used if neither the recipient nor their workspace has a time zone."
    )
    phone_region: str | None = Field(
        default=None,
        pattern="^[A-Z]{2}$",
        description="The country code for parsing phone numbers in national format.",
    )
    digest_time: TimeOfDay = "09:00"
    digest_day: Weekday = "mon"
    switchable_channels: list[Channel] = Field(
        default=list(CHANNELS),
        fail_fast=True,
        description="The channels that preferences can enable or disable.",
    )
    interrupting_channels: list[Channel] = Field(
        default=[channel for channel in CHANNELS if CHANNEL_SPECS[channel].interrupts],
        fail_fast=True,
        description="The channels to which quiet hours and send windows apply.",
    )
    retention: RetentionPeriod = Field(
        default=timedelta(days=30), description="How long history and inbox items are kept; at least 1h."
    )
    unknown_recipient_timeout: Delay = Field(
        default=timedelta(hours=1),
        description="How long a message is held for its recipient to be created; 0s skips it immediately.",
    )
    delivery_allowlist: list[AllowlistPattern] | None = Field(
        default=None,
        max_length=500,
        examples=[["*@acme.example", "+15550100", "https://hooks.acme.example/*"]],
        description="If set, a message to any other external address is skipped as `not_allowlisted`.",
    )
    page_texts: PageTextOverrides = Field(
        default={}, description="Replaces texts of recipients' pages, by locale and key."
    )
    origins: list[Origin] = Field(
        default=[], max_length=50, description="Browser origins that may call the API."
    )
    rate_limit: Rate | None = Field(
        default=None,
        description="Limits triggers, sends and events over HTTP. Excess requests get status 429.",
    )
    publish_statuses: bool = Field(
        default=False, description="Publish every message status change to the topic `tocsin.statuses`."
    )
