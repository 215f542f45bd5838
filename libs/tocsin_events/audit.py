"""The events from which the ledger builds the audit log."""

from typing import Any

from msgspec import field

from tocsin_events.base import CONTROL_LANE, TenantEvent
from tocsin_events.structs import EventStruct

RECIPIENT_COLLECTIONS = ("recipients", "endpoints")
"""The first segments of the resources whose second segment is a recipient id."""


class FieldChange(EventStruct):
    path: str
    before: Any = None
    after: Any = None


class ChangeRecorded(TenantEvent):
    """An entry of the audit log. It contains no secret and no recipient's full address."""

    event_type = "audit"

    id: str
    """Contains the real time of the change."""
    actor: str
    action: str
    resource: str
    changes: list[FieldChange] = field(default_factory=list)
    omitted_count: int = 0
    address_hash: bytes | None = None
    """Policy's keyed hash of the masked address in `changes`, by which an erasure finds the entry."""
    recipients: list[str] = field(default_factory=list)
    """If set, the event is one entry for each recipient of an import, and `resource` is relative to them."""

    def get_topic_and_lane(self) -> tuple[str, str]:
        """An import's entries must not delay the control events in the outbox."""
        return self.build_topic_name("", CONTROL_LANE), "bulk" if self.recipients else CONTROL_LANE

    def get_subject(self) -> tuple[str, str | None]:
        collection, _, remainder = self.resource.partition("/")
        has_recipient = collection in RECIPIENT_COLLECTIONS
        return self.tenant, (remainder.partition("/")[0] or None) if has_recipient else None

    def get_source_id(self) -> str:
        """An erasure of a message also applies to a later resend of it."""
        return self.resource.rpartition("/")[2] if self.action == "resend" else self.id
