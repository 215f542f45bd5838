"""Control events, which affect messages in flight. Each has a separate topic outside the lanes."""

from datetime import datetime
from typing import Literal

from msgspec import field

from tocsin.models.base import Channel, Json
from tocsin_events import ids
from tocsin_events.base import TenantEvent

StopReason = Literal["cancelled", "replaced", "read", "batch_read"]
"""`batch_read` means that the recipient read a message of a merged batch.

The messages that it stops report the reason `read`.
"""


class DefinitionChanged(TenantEvent):
    """A new version of a definition that other services replicate."""

    event_type = "definitions"
    is_compacted = True

    kind: Literal[
        "workflow",
        "workspace",
        "settings",
        "revoked_key",
        "status_webhook",
        "segment",
        "category",
        "campaign",
    ]
    name: str
    version: int
    body: Json | None = None
    """None if the definition was deleted."""

    def get_partition_key(self) -> str:
        # A run uses the workflow version that it started with, so compaction must retain every version.
        return f"{self.tenant}/{self.kind}/{self.name}/{self.version if self.kind == 'workflow' else ''}"


class StopRequest(TenantEvent):
    """Requests that policy cancel the unsent messages of a trigger, for one recipient or for all."""

    event_type = "stops"

    trigger_id: str
    recipient: str | None = None
    reason: StopReason
    at: datetime

    def get_source_id(self) -> str:
        return self.trigger_id


class PolicyChanged(TenantEvent):
    """From policy: a rule changed, so services that hold matching messages must request a recheck."""

    event_type = "reconsiderations"

    id: str
    revision: int
    """The tenant's policy revision, which increases with each change."""
    recipient: str | None = None
    trigger_id: str | None = None
    workspaces: list[str] | None = None
    workflow: str | None = None
    channel: Channel | None = None
    campaign: str | None = None
    only_paused: bool = False
    rate: float | None = None
    """The release rate, in messages per second."""
    stop: StopReason | None = None
    """The stop reason, if the change stops the trigger `trigger_id`."""

    def get_deduplication_key(self) -> str:
        return self.id

    def get_source_id(self) -> str:
        return self.id


class PauseChange(TenantEvent):
    """Notifies policy that a campaign was paused, resumed or discarded."""

    event_type = "pauses"

    campaign: str
    state: Literal["paused", "resumed", "discarded"]
    rate: float | None = None
    version: int
    """A timestamp in microseconds. Policy keeps the state of the campaign's change with the highest one."""


class CreditReturned(TenantEvent):
    """Notifies the service that issued `credit` that the credit's run has left the queues."""

    event_type = "credits"

    credit: str


class ProfileChange(TenantEvent):
    """Requests that policy update a recipient, with data from a domain event or a scheduled trigger."""

    event_type = "profiles"

    id: str
    recipient: str
    action: Literal["upsert", "create", "erase"]
    fields: Json = field(default_factory=dict)
    changed_at: int
    """The time of the change at its source, in microseconds.

    A change never overwrites a field that a newer change has set.
    """

    def get_deduplication_key(self) -> str:
        return ids.build_run_id(self.id, self.recipient)

    def get_source_id(self) -> str:
        return self.id


class AddressReport(TenantEvent):
    """Forwards a provider's report about an address, such as a bounce, to policy."""

    event_type = "addresses"

    id: str
    channel: Channel
    address: str
    recipient: str | None = None
    report_type: Literal["bounce", "complaint", "opt_out", "opt_in", "dead_device"] = field(name="news")
    sender: str | None = None
    """For a STOP or START keyword: the phone number to which the recipient sent the keyword."""
    provider: str | None = None
    """The key of the provider that sent this report."""
    at: int | None = None
    """The time of the reported event, in microseconds."""
    workspace: str | None = None
    """The provider's workspace, if it has one. The report then applies only to that workspace's messages."""

    def get_deduplication_key(self) -> str:
        return self.id


class Erasure(TenantEvent):
    """Delete a recipient's data, and drop their events that were accepted before `erased_at`."""

    event_type = "erasures"

    recipient: str | None = None
    """None erases the entire tenant."""
    erased_at: int
    address_hashes: list[bytes] = field(default_factory=list)
    """Policy's keyed hashes of the recipient's addresses, by which the ledger finds their masked forms."""

    def get_deduplication_key(self) -> str:
        return f"{self.tenant}/{ids.build_run_id(ids.build_min_id(self.erased_at), self.recipient or '')}"


class RecordDeadLettered(TenantEvent):
    """Notifies the ledger of a dead-lettered record that does not correspond to a single message."""

    event_type = "parked"

    id: str
    service: str
    recipient: str | None = None
    topic: str
    partition: int | None = None
    offset: int | None = None
    error: str
    at: datetime
    erased: bool | None = None
    """True if the record was deleted because it named an erased recipient."""

    def get_deduplication_key(self) -> str:
        """Include `at`, because a record whose retry fails is dead-lettered again with the same id."""
        return f"{self.id}/{self.at.timestamp()}/{bool(self.erased)}"


class FailureActionRequest(TenantEvent):
    """Requests that the service which owns a failed message or record retry or discard it."""

    event_type = "resolutions"

    id: str
    """The id of the message or of the dead-lettered record."""
    service: str
    action: Literal["retry", "discard"]
    request_id: str

    def get_deduplication_key(self) -> str:
        return f"{self.request_id}/{self.id}"
