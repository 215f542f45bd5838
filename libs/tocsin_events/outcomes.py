"""Events that report the status of a message."""

from datetime import datetime

from msgspec import field

from tocsin.models.content import Content
from tocsin.models.statuses import AttemptOutcome, Status
from tocsin_events.base import TenantEvent
from tocsin_events.envelope import MessageEvent
from tocsin_events.structs import EventStruct

# A provider's receipt does not come from the service that owns the message, so its outcome has a fixed
# sequence that is higher than any owner's. A bounce overrides a delivery receipt.
DELIVERED_SEQUENCE = 1_000_000_000
BOUNCED_SEQUENCE = DELIVERED_SEQUENCE + 1

RECORDS_LOST = "records_lost"
"""The reason of a message whose record was probably deleted from Kafka unread."""
STATUS_LOST = "status_lost"
"""The reason of a message or run whose later reports were probably deleted from Kafka unread."""


def is_presumed_failure(status: str, reason: str | None) -> bool:
    """Return whether the failure was inferred from lost Kafka records.

    Such a failure reuses the last known `sequence`, so any later outcome overrides it.
    """
    return status == "failed" and reason in (RECORDS_LOST, STATUS_LOST)


class ProviderAttempt(EventStruct):
    """One call to a provider."""

    at: datetime
    outcome: AttemptOutcome
    error: str | None = None
    provider: str | None = None
    device: str | None = None


class Outcome(MessageEvent):
    """One entry of a message's history, for the ledger. Emit it with `Transaction.report_outcome`."""

    event_type = "outcomes"

    at: datetime
    status: Status
    reason: str | None = None
    """A reason code for statistics, such as `quiet_hours`. For a failure, the error message."""
    rule: str | None = None
    """The rule that determined the status, such as `recipient: channels.sms`."""
    release_at: datetime | None = None
    attempts: list[ProviderAttempt] | None = None
    """The attempts made since the previous outcome."""
    provider: str | None = None
    provider_message_id: str | None = None
    warnings: list[str] | None = None
    digest_id: str | None = None
    """For `digested`: the id of the digest message that included this message."""
    address: str | None = field(default=None, name="to")
    """The masked address. Policy reports it, and a sender only if a recheck may have changed it."""
    address_digest: int | None = field(default=None, name="to_digest")
    content: Content | None = None
    """Set only if the workflow has `keep_content`."""
    owner_service: str | None = field(default=None, name="kept_by")
    """For `failed`: the service that stores the payload for a retry, keyed by the message id."""

    def get_deduplication_key(self) -> None:
        return None


class StepProgress(MessageEvent):
    """Notifies the scheduler of the outcome of a message in a run that it advances."""

    event_type = "progress"

    at: datetime
    status: Status
    reason: str | None = None

    def get_deduplication_key(self) -> None:
        return None


class UnreportedSteps(TenantEvent):
    """Requests that the scheduler fail a run's started steps that have no outcome, after a record loss."""

    event_type = "unreported-steps"

    recipient: str
    run_id: str
    reported_steps: list[int]
    """The indexes of the steps that have a message in the ledger."""

    def get_source_id(self) -> str:
        return self.run_id


class MessageRead(TenantEvent):
    """Notifies the ledger, the scheduler and policy (for `stop_on_read`) that a message was read."""

    event_type = "reads"

    recipient: str
    message_id: str
    workflow: str
    version: int
    at: datetime

    def get_source_id(self) -> str:
        return self.message_id
