"""The metadata that identifies a message in every event."""

from datetime import UTC, datetime
from typing import ClassVar, Literal

from msgspec import field

from tocsin.models.base import Channel
from tocsin_events import ids
from tocsin_events.base import Event, Lane
from tocsin_events.structs import EventStruct

BUILT_IN_VERSION = 0
"""The version of a built-in workflow: raw content, a digest or a status webhook."""

AddressSource = Literal["profile", "run"]


class Envelope(EventStruct):
    """The immutable metadata of a message. It excludes the data, the address and the content."""

    id: str
    tenant: str
    recipient: str
    workspace: str | None = None
    workflow: str
    version: int
    category: str
    step: str
    channel: Channel
    lane: Lane
    accepted_at: datetime
    expires_at: datetime | None = None
    urgent: bool | None = None
    marketing: bool | None = None
    keep_content: bool | None = None
    track_links: bool | None = None
    needs_scheduler: bool | None = field(default=None, name="staged")
    """True if the scheduler advances the run, and therefore needs the message's outcomes."""
    triggers: list[str] | None = None
    """After a batch step: the items' trigger ids. The message is stopped only if every trigger is stopped."""
    source_envelopes: list[Envelope] | None = field(default=None, name="covers")
    """For a digest: one envelope per workflow. Policy allows the digest while it allows any envelope."""
    due_since: int | None = None
    """The time in microseconds when the step became due, if that was after the trigger."""
    time_zone: str | None = None
    """The time zone given in the run, which overrides the time zone in the recipient's profile."""
    address_source: AddressSource | None = None
    """`profile`: the address tracks the stored profile. `run`: the address was inline or fetched.

    None for channels without a profile field, for system messages, and for messages from version 0.1.0.
    """
    campaign: str | None = None
    subjects: list[str] | None = None
    """The subjects, such as `task:42`, that a recipient can mute. After a batch step: those of every item."""
    item_subjects: dict[str, list[str]] | None = None
    """After a batch step: each item's other subjects, by trigger id."""
    resend_of: str | None = None
    """The id of the message whose rendered content this message sends again."""
    idempotency_key: str | None = None
    traceparent: str | None = None


def build_minimal_envelope(id: str, tenant: str, recipient: str, channel: Channel, lane: Lane) -> Envelope:
    """Return an envelope for a row whose payload is undecodable. The ledger has the other fields."""
    return Envelope(
        id=id,
        tenant=tenant,
        recipient=recipient,
        workflow="",
        version=BUILT_IN_VERSION,
        category="",
        step="",
        channel=channel,
        lane=lane,
        accepted_at=datetime.fromtimestamp(ids.get_id_timestamp(id) / 1e6, UTC),
        needs_scheduler=True,  # The message's run may be waiting for the outcome.
    )


class MessageEvent(Event):
    """An event about one message.

    One service at a time owns a message. The owner increments `sequence` whenever it reports an outcome or
    passes the message to another service. The highest sequence is therefore the latest state, regardless of
    arrival order, and the message id and the sequence together identify a redelivery.
    """

    has_lane_topics: ClassVar[bool] = True

    envelope: Envelope
    sequence: int = field(name="pass_no")

    def get_topic_and_lane(self) -> tuple[str, str]:
        envelope = self.envelope
        return self.build_topic_name(
            envelope.channel, envelope.lane
        ), envelope.lane if self.has_lane_topics else "control"

    def get_subject(self) -> tuple[str, str]:
        return self.envelope.tenant, self.envelope.recipient

    def get_deduplication_key(self) -> str | None:
        return f"{self.envelope.id}/{self.sequence}"

    def get_source_id(self) -> str:
        return self.envelope.id

    def get_traceparent(self) -> str | None:
        return self.envelope.traceparent
