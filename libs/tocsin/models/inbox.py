"""A recipient's in-app inbox, and the settings for publishing its changes to Centrifugo."""

from typing import Annotated

from pydantic import AfterValidator, Field

from tocsin.models.base import Json, Model, Timestamp


class InboxItem(Model):
    id: str = Field(description="The message id. For a grouped item, that of its newest message.")
    title: str | None = None
    text: str | None = Field(default=None, description="Plain text, never markup.")
    url: str | None = None
    data: Json | None = None
    workspace: str | None = None
    workflow: str
    category: str
    group_key: str | None = None
    group_id: str | None = Field(
        default=None, description="Set with `group_key`. It stays the same when a message replaces the item."
    )
    count: int = Field(default=1, description="The number of messages that were merged into the item.")
    created_at: Timestamp
    seen_at: Timestamp | None = None
    read_at: Timestamp | None = None


class InboxCounts(Model):
    unread: int
    unseen: int = Field(description="The number of items that are neither seen nor read.")


class InboxPage(InboxCounts):
    """A page of inbox items. The counts cover the entire inbox, not only this page."""

    items: list[InboxItem]
    next: str | None = None
    last_event_id: str = Field(description="Send it as `Last-Event-ID` to stream the items after this read.")
    stream_key: str = Field(
        description="Equal for callers that get the same events, so that browser tabs can share one stream."
    )


def _validate_channel_pattern(channel: str) -> str:
    literal = channel.replace("{recipient}", "").replace("{workspace}", "")
    if "{recipient}" not in channel:
        raise ValueError("include {recipient}, or all recipients would share one channel")
    if not (literal.isascii() and literal.isprintable()) or {"{", "}", " "} & set(literal):
        raise ValueError("use ASCII without spaces; the placeholders are {recipient} and {workspace}")
    return channel


class _CentrifugoFields(Model):
    url: str = Field(max_length=2000, description="The base URL of Centrifugo, without /api.")
    channel: Annotated[str, Field(max_length=100), AfterValidator(_validate_channel_pattern)] = (
        "inbox#{recipient}"
    )


class Centrifugo(_CentrifugoFields):
    api_key: str = Field(pattern="^[!-~]+$", max_length=1000, repr=False)


class SavedCentrifugo(_CentrifugoFields):
    error: str | None = Field(default=None, description="The error of the latest publication, if it failed.")
