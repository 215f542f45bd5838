"""The data that `tocsin simulate` reads from the server."""

from typing import Annotated, Literal

from pydantic import Field

from tocsin.models.base import Channel, Json, Model, Timestamp
from tocsin.models.policy import SuppressionReason
from tocsin.models.sources import EventMapping, RecipientRule

MAX_POLICY_DATA_KEYS = 500


class ChannelAddress(Model):
    channel: Channel
    address: str = Field(max_length=4096)


_LookupId = Annotated[str, Field(min_length=1, max_length=300)]


class PolicyDataQuery(Model):
    recipients: list[_LookupId] = Field(default=[], max_length=MAX_POLICY_DATA_KEYS)
    workspaces: list[_LookupId] = Field(default=[], max_length=MAX_POLICY_DATA_KEYS)
    addresses: list[ChannelAddress] = Field(
        default=[],
        max_length=MAX_POLICY_DATA_KEYS,
        description="Normalized addresses to find suppressions for.",
    )


class DeviceAddress(ChannelAddress):
    provider: str | None = None


class MutedSubject(Model):
    subject: str
    workspace: str | None = None


class CappedMessage(Model):
    """A message that counts towards its category's frequency cap."""

    id: str
    category: str
    channel: Channel
    approved_at: Timestamp


class RecipientPolicyData(Model):
    id: str
    profile: Json | None = Field(default=None, description="Null if the recipient does not exist.")
    preferences: dict[str, Json] = Field(
        default={}, description="Preference documents by workspace id. The general one has an empty key."
    )
    devices: list[DeviceAddress] = Field(default=[])
    mutes: list[MutedSubject] = Field(default=[])
    capped_messages: list[CappedMessage] = Field(default=[])


class WorkspacePolicyData(Model):
    id: str
    definition: Json = Field(description="Empty if the workspace is not saved.")
    preferences: Json | None = None


class MatchingSuppression(ChannelAddress):
    reason: SuppressionReason
    sender: str | None = None
    workspace: str | None = None
    expires_at: Timestamp | None = None


class PolicyData(Model):
    now: Timestamp
    is_development: bool
    preferences: Json | None = Field(description="The tenant's default preferences.")
    has_suppressions: bool
    recipients: list[RecipientPolicyData]
    workspaces: list[WorkspacePolicyData]
    suppressions: list[MatchingSuppression]


class RecordFormat(Model):
    """The fields of a source that convert a record to an event."""

    envelope: Literal["debezium", "debezium_outbox"] | None = None
    event: EventMapping | None = None


class SourcePreviewQuery(Model):
    since: Timestamp
    after: str | None = Field(default=None, max_length=200_000, description="The previous page's `next`.")
    format: RecordFormat | None = Field(default=None, description="Default: the saved source's format.")


class PreviewedRecord(Model):
    partition: int
    offset: int
    timestamp: Timestamp
    event: Json | None = Field(default=None, description="A CloudEvent. Null for a tombstone or an error.")
    error: str | None = Field(default=None, description="Why the source would dead-letter the record.")


class SourcePreview(Model):
    key: str
    format: RecordFormat = Field(description="The saved source's format.")
    recipients: list[RecipientRule] = Field(description="The saved source's recipient rules.")
    items: list[PreviewedRecord]
    next: str | None
    remaining: int = Field(description="The number of offsets that later pages cover.")
