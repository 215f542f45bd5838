"""The statuses of messages and runs, and the outcomes of delivery attempts."""

from typing import Literal

from tocsin.models.base import Model, Timestamp

Status = Literal[
    "held",
    "queued",
    "retrying",
    "sent",
    "delivered",
    "bounced",
    "failed",
    "skipped",
    "suppressed",
    "cancelled",
    "expired",
    "digested",
]
PENDING_STATUSES: frozenset[Status] = frozenset({"held", "queued", "retrying"})

RunStatus = Literal["running", "completed", "cancelled", "expired", "throttled", "batched", "failed"]
AttemptOutcome = Literal["accepted", "retry", "rejected", "unknown"]


class Attempt(Model):
    """One call to a provider."""

    at: Timestamp
    outcome: AttemptOutcome
    error: str | None = None
    provider: str | None = None
    device: str | None = None
