"""The events with which a preview asks policy which `cc` and `bcc` addresses a real send would omit.

Both are idempotent: policy only reads, and the renderer stores only the first result.
"""

from tocsin_events.base import TenantEvent
from tocsin_events.envelope import Envelope


def format_omitted_copies_warning(copy_count: int) -> str:
    return f"omitted {copy_count} of the cc and bcc addresses: suppressed or not allowlisted"


class CopyLookup(TenantEvent):
    """Requests the mailboxes in `copies` that are suppressed or not allowlisted for a previewed email."""

    event_type = "copy-lookups"

    id: str
    envelope: Envelope
    copies: list[str]

    def get_source_id(self) -> str:
        return self.id


class CopyLookupResult(TenantEvent):
    """Identifies the omitted mailboxes by their index in `CopyLookup.copies`, so it contains no address."""

    event_type = "copy-lookup-results"

    id: str
    omitted_indexes: list[int]

    def get_source_id(self) -> str:
        return self.id
