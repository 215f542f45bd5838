"""The ledger's models: messages, runs, statistics, the failure queue and status webhooks."""

from typing import Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from tocsin.models.base import LINE_PATTERN, Channel, Id, Key, Model, SingleLineText, Timestamp
from tocsin.models.content import Content
from tocsin.models.statuses import PENDING_STATUSES, Attempt, RunStatus, Status

Counts = dict[Status, int]
Bucket = Literal["minute", "hour", "day"]
Action = Literal["retry", "discard"]
FailureKind = Literal["message", "record", "loss"]
StatusEventType = Literal[Status, "read", "opened", "clicked"]
StatsDimension = Literal["workflow", "step", "category", "channel", "provider"]
NoContentReason = Literal["not_kept", "pending", "not_sent", "not_recorded"]
StatusGroup = Literal["succeeded", "pending", "failed"]

STATUS_GROUPS: dict[StatusGroup, frozenset[Status]] = {
    "succeeded": frozenset({"sent", "delivered"}),
    "pending": PENDING_STATUSES,
    "failed": frozenset({"failed", "bounced"}),
}
NO_REASON = "none"
"""The value of the filter `reason` that matches the messages without a reason."""


class HistoryFilter(Model):
    """The filter fields that messages, runs and failures have in common."""

    trigger_id: SingleLineText | None = None
    recipient: Id | None = None
    workflow: SingleLineText | None = None
    workspace: Id | None = None
    since: Timestamp | None = Field(default=None, description="The start of the time range, inclusive.")
    until: Timestamp | None = Field(default=None, description="The end of the time range, exclusive.")

    @model_validator(mode="after")
    def _validate_time_range(self) -> Self:
        if self.since and self.until and self.until < self.since:
            raise ValueError("`until` is earlier than `since`; swap them")
        return self


class MessageFilter(HistoryFilter):
    run_id: SingleLineText | None = None
    idempotency_key: str | None = Field(default=None, min_length=1, max_length=2000)
    category: SingleLineText | None = None
    channel: Channel | None = None
    provider: SingleLineText | None = None
    address: str | None = Field(
        default=None,
        min_length=1,
        max_length=2000,
        pattern=LINE_PATTERN,
        description="A complete email address, phone number, chat id or URL. Letter case is ignored.",
    )
    status: Status | None = None
    status_group: StatusGroup | None = Field(
        default=None,
        description="`succeeded`: sent or delivered. `pending`: held, queued or retrying. "
        "`failed`: failed or bounced.",
    )
    reason: SingleLineText | None = Field(
        default=None, description="A reason code, as listed under `reasons` by `/v1/stats`, or `none`."
    )


class StatsFilter(MessageFilter):
    bucket: Bucket | None = Field(default=None, description="Also count by the minute, hour or day, in UTC.")
    group_by: SingleLineText | None = Field(
        default=None,
        description="Also count by these comma-separated dimensions: "
        "`workflow`, `step`, `category`, `channel`, `provider`.",
    )

    @field_validator("group_by")
    @classmethod
    def _validate_group_by(cls, value: str | None) -> str | None:
        dimensions = get_args(StatsDimension)
        for name in value.split(",") if value else ():
            if name.strip() not in dimensions:
                raise ValueError(f"cannot group by {name!r}; the dimensions are {', '.join(dimensions)}")
        return value

    def list_group_dimensions(self) -> list[str]:
        return [*dict.fromkeys(map(str.strip, self.group_by.split(",")))] if self.group_by else []


class RunFilter(HistoryFilter):
    idempotency_key: str | None = Field(default=None, min_length=1, max_length=2000)
    status: RunStatus | None = None


class Message(Model):
    """One channel step of one run."""

    id: str
    trigger_id: str
    run_id: str
    workflow: str
    version: int
    category: str
    step: str
    recipient: str
    workspace: str | None
    channel: Channel
    address: str | None = Field(
        default=None,
        description="The latest address, masked, such as `a***@example.com`. "
        "Null for devices and the inbox, and until policy has found an address.",
    )
    resend_of: str | None = Field(default=None, description="The id of the message that this one resends.")
    idempotency_key: str | None
    status: Status
    reason: str | None
    rule: str | None = Field(
        description="The rule that determined the status, such as `recipient: channels.sms`."
    )
    accepted_at: Timestamp
    updated_at: Timestamp
    release_at: Timestamp | None
    read_at: Timestamp | None
    opened_at: Timestamp | None = Field(
        default=None, description="The first open that the provider reported."
    )
    clicked_at: Timestamp | None = Field(
        default=None, description="The first click on a tracked link, or that the provider reported."
    )
    provider: str | None
    provider_message_id: str | None
    digest_id: str | None = Field(
        description="For a `digested` message, the id of the digest that included it."
    )
    attempts: list[Attempt]
    warnings: list[str]


class Moment(Model):
    """One entry of a message's timeline."""

    at: Timestamp
    event: Literal["accepted", "attempt", "status", "opened", "clicked", "read", "resend", Action]
    status: Status | None = None
    address: str | None = Field(default=None, description="The masked address, if it is new.")
    reason: str | None = None
    rule: str | None = None
    release_at: Timestamp | None = None
    provider: str | None = None
    provider_message_id: str | None = None
    attempt: Attempt | None = None
    key_id: str | None = Field(default=None, description="The API key that requested a retry or a discard.")
    actor: str | None = Field(default=None, description="Who requested a retry, a discard or a resend.")
    message_id: str | None = Field(default=None, description="The message that a resend created.")


class MessageDetail(Message):
    timeline: list[Moment]
    content: Content | None = Field(description="Set only if the workflow has `keep_content`.")
    no_content_reason: NoContentReason | None = Field(
        default=None,
        description="Why `content` is null. `not_kept`: the workflow lacked `keep_content`. "
        "`pending`: the message has not ended. `not_sent`: it ended before any attempt. "
        "`not_recorded`: the content was too large, or its report was lost.",
    )
    retryable: bool = Field(
        description="Whether the message is in the failure queue with its payload stored."
    )


class ResendOptions(Model):
    idempotency_key: SingleLineText | None = Field(
        default=None,
        description="A request with the key of an earlier resend of this message returns that resend. "
        "Without a key, so does a request within a minute of any resend.",
    )


class RunTimelineEntry(Model):
    """One entry of a run's timeline."""

    at: Timestamp
    status: RunStatus
    step: str | None = None
    reason: str | None = Field(
        default=None, description="What the run waits for, or a result: `received`, `timed_out` or `branch`."
    )
    detail: str | None = Field(
        default=None, description="The event type, or the condition of the branch case that the run took."
    )
    release_at: Timestamp | None = None


class Run(Model):
    """The execution of one trigger for one recipient."""

    id: str
    trigger_id: str
    workflow: str
    version: int
    recipient: str
    workspace: str | None
    status: RunStatus
    step: str | None = Field(description="The step at which the run is waiting or was stopped.")
    reason: str | None
    detail: str | None = Field(default=None, description="The type of the event that the run waits for.")
    release_at: Timestamp | None
    merged_into: str | None = Field(
        description="For a `batched` run, the id of the run that continues with the batch."
    )
    accepted_at: Timestamp
    updated_at: Timestamp
    messages: list[Message]
    timeline: list[RunTimelineEntry] = Field(
        default=[], description="Empty if the run has no step that waits."
    )


class Period(Model):
    start: Timestamp
    counts: Counts


class StatsGroup(Model):
    """The messages that have the same values of the `group_by` dimensions. Other dimensions are omitted."""

    workflow: str | None = None
    step: str | None = None
    category: str | None = None
    channel: Channel | None = None
    provider: str | None = Field(default=None, description="Null for messages that no provider handled.")
    counts: Counts
    opened: int = Field(description="The number of messages that were opened at least once.")
    clicked: int = Field(description="The number of messages with at least one click.")
    read: int = Field(description="The number of messages that were marked as read.")


class Stats(Model):
    """Message counts by current status. Statuses with a count of zero are omitted."""

    counts: Counts
    reasons: dict[Status, dict[str, int]]
    channels: dict[Channel, Counts]
    workflows: dict[str, Counts]
    providers: dict[str, Counts]
    buckets: list[Period] | None = Field(
        default=None, description="With `bucket`: counts by acceptance time. Empty buckets are omitted."
    )
    people: Counts | None = Field(
        default=None,
        description="With `trigger_id`: recipient counts, by each recipient's most successful status.",
    )
    groups: list[StatsGroup] | None = Field(
        default=None, description="With `group_by`: counts and engagement, ordered by the dimensions."
    )


class FailureFilter(HistoryFilter):
    kind: FailureKind | None = None
    internal: bool | None = Field(
        default=None, description="Whether the failure has no tenant. Only the admin key can list these."
    )
    retryable: bool | None = Field(default=None, description="Whether a service has stored the payload.")
    service: Key | None = None
    channel: Channel | None = None
    error: SingleLineText | None = Field(
        default=None, description="A case-insensitive substring of the error message."
    )


class Failure(Model):
    """A failed message, a record that a service could not handle, or records that were deleted unread."""

    id: str = Field(description="For a failed message, the message id.")
    kind: FailureKind
    tenant: str
    service: str | None = Field(
        description="The service that stores the payload. If null, a retry is not possible."
    )
    error: str
    at: Timestamp
    recipient: str | None
    workspace: str | None
    workflow: str | None
    channel: Channel | None
    topic: str | None
    table: str | None = Field(
        default=None, description="Set instead of `topic` if the failure is a database row."
    )
    partition: int | None
    offset: int | None = Field(description="For a loss, the first lost offset.")
    last_offset: int | None = Field(
        default=None, description="For a loss, the last lost offset, unless the topic was recreated."
    )
    earliest_time: Timestamp | None = Field(default=None, description="No lost record was written earlier.")
    latest_time: Timestamp | None = Field(default=None, description="No lost record was written later.")


class FailureCount(Model):
    count: int


class Resolved(Model):
    count: int
    more: bool = Field(
        default=False,
        description="Whether matches remain because the time limit was reached. If so, call again.",
    )


class FailedMessages(Resolved):
    """The result of failing the messages that a loss affects."""

    deferred_count: int = Field(
        description="The number of held messages that will fail only if they are not released on time."
    )


class AuditEntry(Model):
    """One action on a failure."""

    id: str
    failure_id: str
    action: Literal[Action, "fail_messages"]
    key_id: str
    actor: str | None = Field(default=None, description="Who requested the action, as in the audit log.")
    at: Timestamp


class StatusWebhook(Model):
    """A tenant's endpoint that receives message status changes."""

    url: str = Field(max_length=2000)
    events: list[StatusEventType] | None = Field(
        default=None,
        min_length=1,
        max_length=20,
        description="The statuses to report, and `read`, `opened` and `clicked`. "
        "Default: all except `queued`, `opened` and `clicked`.",
    )
    workflows: list[Key] | None = Field(
        default=None, min_length=1, max_length=100, description="The workflows to report on. Default: all."
    )


class SavedStatusWebhook(StatusWebhook):
    key: str
    endpoint: str = Field(description="`GET /v1/endpoints/{endpoint}` returns the signing secret.")


class StatusChange(Model):
    """The `data` of a status webhook, and of a CloudEvent on the topic `tocsin.statuses`."""

    event: StatusEventType
    message_id: str
    trigger_id: str
    run_id: str
    workflow: str
    recipient: str
    at: Timestamp
    sequence: int | None = Field(
        default=None, description="Orders the statuses of one message. The highest value is the latest."
    )
    step: str | None = None
    channel: Channel | None = None
    workspace: str | None = None
    idempotency_key: str | None = None
    reason: str | None = None
    rule: str | None = None
    release_at: Timestamp | None = None
    provider: str | None = None
    provider_message_id: str | None = None
