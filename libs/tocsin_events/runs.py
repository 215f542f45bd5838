"""Workflow runs, and the events that carry them between services."""

from datetime import datetime
from typing import Any, ClassVar, Literal

from msgspec import field

from tocsin.models.base import Channel, Json
from tocsin.models.content import Content
from tocsin.models.statuses import RunStatus, Status
from tocsin_events.base import Event, Lane, TenantEvent
from tocsin_events.envelope import Envelope
from tocsin_events.structs import EventStruct

MAX_ITEMS = 100
MAX_ITEM_BYTES = 512 * 1024


class RawContent(EventStruct):
    """The built-in workflow of `POST /v1/send`, whose content is not rendered from a template."""

    channels: list[Channel]
    category: str
    content: Content


class Resend(EventStruct):
    """A new message with the rendered content of an earlier one. It is the only message of its run."""

    envelope: Envelope
    content: Content
    address_digest: int | None = None
    """The digest of the earlier message's address, if its run supplied that address."""


class SharedData(TenantEvent):
    """The data of a large trigger with many recipients. Its runs and messages have a reference instead."""

    event_type = "shared-data"

    id: str
    """The trigger id."""
    data: Json
    actor: Json | None = None

    def get_source_id(self) -> str:
        return self.id


class SharedDataInUse(TenantEvent):
    """Reports that a service stores references to the shared data of the triggers `ids`."""

    event_type = "shared-data-uses"

    ids: list[str]


class DataReference(EventStruct):
    """Refers to a SharedData event, which supplies the `actor` and `data` of the struct with this reference.

    That struct's own `data` has only the fields that fetch steps added, which take precedence.
    """

    id: str
    """The trigger id. It must stay the first field, because the sweep searches for it in stored JSON."""
    size: int
    """The size of the data and the actor, in bytes."""


class BatchItem(EventStruct):
    """One run in a batch."""

    trigger_id: str
    created_at: datetime
    data: Json
    actor: Json | None = None
    shared_data: DataReference | None = None

    def to_variables(self) -> Json:
        """Return the item as expressions and fetch requests expose it."""
        return self.to_dict("trigger_id", "created_at", "data", "actor")


class RunOrigin(EventStruct):
    """The domain event that triggered a run. Set only if the workflow has a wait_for step."""

    event_id: str
    published_at: datetime | None = None
    """The timestamp of the source's record."""


class WorkflowRun(EventStruct):
    id: str
    tenant: str
    recipient: str
    workflow: str
    version: int
    lane: Lane
    accepted_at: datetime
    data: Json
    inline: Json | None = None
    """Profile fields given in the trigger. They override the stored fields for this run only."""
    fetched: Json | None = None
    """Profile fields from a fetch step. They override `inline` and are never stored in the profile."""
    actor: Json | None = None
    shared_data: DataReference | None = None
    workspace: str | None = None
    send_at: datetime | None = None
    local_time: str | None = None
    """A campaign's time of day, in the recipient's time zone."""
    expires_at: datetime | None = None
    marketing: bool | None = None
    campaign: str | None = None
    raw_content: RawContent | None = field(default=None, name="finished")
    resend: Resend | None = None
    items: list[BatchItem] | None = None
    count: int | None = None
    unlisted_triggers: list[str] | None = None
    """The trigger ids of items included in `count` but not in `items`, so that they can be stopped."""
    subjects: list[str] | None = None
    """The subjects, such as `task:42`, that a recipient can mute. After a batch step: those of every item."""
    item_subjects: dict[str, list[str]] | None = None
    """After a batch step: each item's other subjects, by trigger id."""
    origin: RunOrigin | None = None
    idempotency_key: str | None = None
    traceparent: str | None = None

    def get_batch_trigger_ids(self) -> list[str] | None:
        """Return the trigger ids of the run's batch items, or None if the run has no items.

        The list ends with an empty string if `count` includes items whose trigger ids are unknown.
        """
        if not self.items:
            return None
        trigger_ids = [item.trigger_id for item in self.items] + (self.unlisted_triggers or [])
        return trigger_ids + [""] * (self.count != len(trigger_ids))


class RunEvent(Event):
    has_lane_topics: ClassVar[bool] = True
    carries_credit: ClassVar[bool] = True

    run: WorkflowRun
    sequence: int = field(default=0, name="pass_no")
    credit: str | None = None

    def get_topic_and_lane(self) -> tuple[str, str]:
        return self.build_topic_name("", self.run.lane), self.run.lane

    def get_subject(self) -> tuple[str, str]:
        return self.run.tenant, self.run.recipient

    def get_deduplication_key(self) -> str | None:
        return f"{self.run.id}/{self.sequence}"

    def get_source_id(self) -> str:
        """A resend has the content of its original, so an erasure of the original applies to it."""
        run = self.run
        return (run.resend and run.resend.envelope.resend_of) or run.id

    def get_traceparent(self) -> str | None:
        return self.run.traceparent


class ScheduleRunRequest(RunEvent):
    """Requests that the scheduler advance a run that has a `send_at` time or a step that waits or fetches."""

    event_type = "schedules"


class StepResult(EventStruct):
    """The result of an earlier step, as exposed to conditions."""

    status: Status | Literal["received", "timed_out"] | None = None
    reason: str | None = None
    read: bool = False
    data: Any = None
    """For a wait_for step: the data of the event."""


class PolicyRequest(RunEvent):
    """Requests that policy evaluate the channel steps `steps` of a run."""

    event_type = "decisions"

    steps: list[int] | None = None
    """Step indexes in the workflow. None means all steps."""
    results: dict[str, StepResult] | None = None
    """The results of earlier steps by ref. Set if the scheduler advances this run."""
    due_since: int | None = None
    """The time in microseconds when the scheduler reached these steps."""
    recipient_deadline: datetime | None = field(default=None, name="awaited_until")
    """If the recipient does not exist: the time until which policy waits for its creation."""
    has_status: bool = False
    """For a `to: workspace` step: whether the run has a `held` or `failed` message to be finalized."""

    def get_deduplication_key(self) -> str:
        return f"{self.run.id}/{self.steps[0] if self.steps else ''}/{self.sequence}"


class RunReport(Event):
    """Reports the status of a run to the ledger. Only runs that the scheduler advances have reports."""

    event_type = "runs"
    has_lane_topics = True

    id: str
    tenant: str
    recipient: str
    workspace: str | None = None
    workflow: str
    version: int
    lane: Lane
    accepted_at: datetime
    idempotency_key: str | None = None
    sequence: int = field(name="pass_no")
    """The report with the highest sequence is the latest."""
    at: datetime
    status: RunStatus
    step: str | None = None
    reason: str | None = None
    detail: str | None = None
    """The event type of a wait_for step, or the condition of the branch that the run took."""
    release_at: datetime | None = None
    merged_into: str | None = None
    """For `batched`: the id of the run that this run was merged into."""

    def get_topic_and_lane(self) -> tuple[str, str]:
        return self.build_topic_name("", self.lane), self.lane

    def get_subject(self) -> tuple[str, str]:
        return self.tenant, self.recipient

    def get_source_id(self) -> str:
        return self.id
