"""A recipient's preference page: what to display, and the changes that it accepts."""

from typing import Literal

from pydantic import Field

from tocsin.models.base import Channel, Model, TimeZone
from tocsin.models.preferences import Choices, DigestChoice, QuietHours


class ChannelSwitch(Model):
    """The control for one category on one channel."""

    channel: Channel
    label: str = Field(description="The accessible name, such as `Orders by SMS`.")
    state: Literal["on", "off", "mixed"] = Field(description="Whether all, no or some messages are sent.")
    editable: bool
    needs_consent: bool = Field(
        description="Whether some messages are skipped for lack of marketing consent, so `on` is unreachable."
    )


class DigestSelect(Model):
    """The control for how often one category's email is sent."""

    label: str = Field(description="The accessible name.")
    value: Literal[DigestChoice, "mixed"]


class PageCategory(Model):
    category: str
    title: str
    description: str | None
    hidden: bool = Field(description="If true, recipient tokens do not get this entry.")
    required: bool
    notes: list[str] = Field(description="Sentences that explain the controls, such as why one is locked.")
    channels: list[ChannelSwitch]
    digest: DigestSelect | None


class PageChannel(Model):
    channel: Channel
    label: str


class ConsentSwitch(Model):
    """The control for marketing consent on one channel."""

    channel: Channel
    label: str
    granted: bool
    editable: bool


class PreferencePage(Model):
    """The effective preferences of a recipient. Every text is plain text in `locale`."""

    locale: str
    direction: Literal["ltr", "rtl"]
    texts: dict[str, str] = Field(description="Headings, options and messages, by key.")
    workspace: str | None = Field(description="The workspace that the page shows and changes.")
    notes: list[str] = Field(description="Sentences that say whose preferences these are, and where.")
    warnings: list[str] = Field(description="A sentence for each channel whose address is suppressed.")
    channels: list[PageChannel] = Field(description="The channels that occur in `categories`.")
    other_channels: list[Channel] = Field(
        description="The channels that can reach the recipient only at an address that a trigger supplies. "
        "Pass them as `include_channel` to get their controls."
    )
    categories: list[PageCategory]
    marketing: list[ConsentSwitch]
    quiet_hours: QuietHours | None
    quiet_hours_note: str | None = Field(description="Null if quiet hours affect none of the channels.")
    time_zone: str


class PreferencePageChange(Model):
    """The controls that the recipient changed. Omitted fields are not modified."""

    categories: Choices = Field(default={})
    marketing: dict[Channel, bool] = Field(default={}, fail_fast=True)
    quiet_hours: QuietHours | None = Field(default=None, description="Null turns quiet hours off.")
    time_zone: TimeZone | None = Field(default=None, description="Null restores the profile's time zone.")
