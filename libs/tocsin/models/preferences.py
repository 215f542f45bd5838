"""Notification preferences of recipients, workspaces and tenants."""

from typing import Annotated, Literal

from pydantic import FailFast, Field

from tocsin.models.base import Channel, Key, MaxEntries, Model, TimeOfDay, Timestamp, TimeZone
from tocsin.models.workflows import Frequency

DigestChoice = Literal["off", Frequency]


class Choice(Model):
    channels: dict[Channel, bool] | None = Field(default=None, fail_fast=True)
    digest: DigestChoice | None = None


# The policy service limits `categories` and `workflows` to 200 entries each, and only entries added by
# unsubscribe links can exceed that. The limit of 10,000 bounds the validation work before that check.
MAX_CHOICES = 10_000
Choices = Annotated[dict[Key, Choice], FailFast(), MaxEntries(MAX_CHOICES)]


class QuietHours(Model):
    """A daily time range, which may span midnight. If `start` equals `end`, there are no quiet hours."""

    start: TimeOfDay
    end: TimeOfDay


class Preferences(Choice):
    """The preferences of one recipient, workspace or tenant. Omitted fields are inherited."""

    categories: Choices | None = Field(default=None, description="At most 200 entries.")
    workflows: Choices | None = Field(default=None, description="At most 200 entries.")
    marketing: dict[Channel, bool] | None = Field(default=None, fail_fast=True)
    quiet_hours: QuietHours | None = None
    time_zone: TimeZone | None = Field(
        default=None, description="A recipient's own choice, which overrides their profile."
    )


class CategoryView(Model):
    """One category on a preference page, with its effective preferences."""

    category: str
    title: str | None = Field(default=None, description="In the recipient's locale.")
    description: str | None = Field(default=None, description="Plain text, in the recipient's locale.")
    hidden: bool = Field(default=False, description="If true, recipient tokens do not get this entry.")
    workflows: list[str]
    required: bool
    marketing: bool = Field(description="Whether any workflow in the category requires marketing consent.")
    digest: DigestChoice
    digestible: bool = Field(
        description="Whether the digest preference affects any workflow in the category."
    )
    channels: dict[Channel, bool]
    used_channels: list[Channel] = Field(description="The channels that the category's workflows use.")


class PreferencesView(Model):
    data: dict[str, object] = Field(description="The Preferences document saved at this level.")
    workspace: str | None
    categories: list[CategoryView]
    channels: list[Channel] = Field(description="The channels that preferences can enable or disable.")
    time_zone: str
    quiet_hours: QuietHours | None = Field(
        description="The effective quiet hours, whether set at this level or inherited."
    )


class Chosen(Model):
    workspace: str | None
    data: dict[str, object] = Field(description="A Preferences document.")


class Mute(Model):
    """A subject, such as `task:42`, whose messages the recipient does not get."""

    subject: str
    workspace: str | None = Field(
        default=None,
        description="Set if a token for a workspace created the mute. It does not apply in other workspaces.",
    )
    created_at: Timestamp


class Consent(Model):
    """One change of marketing consent."""

    channel: Channel
    granted: bool
    workspace: str | None = None
    source: str
    at: Timestamp
