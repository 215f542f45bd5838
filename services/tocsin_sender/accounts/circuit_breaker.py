"""The circuit breaker that stops calls to a failing provider and detects its recovery."""

from datetime import UTC, datetime, timedelta

FAILURE_THRESHOLD = 5
_INITIAL_COOLDOWN = timedelta(seconds=2)
_MAX_COOLDOWN = timedelta(seconds=30)


class CircuitBreaker:
    """Trips after FAILURE_THRESHOLD different messages fail in a row, then admits one probe per cooldown."""

    def __init__(self) -> None:
        self.is_tripped = False
        self.opened_at = self.open_until = datetime.min.replace(tzinfo=UTC)
        self.accepted_at = self.opened_at
        """The start time of the latest call that the provider accepted."""
        self.is_in_outage = False
        """Whether the latest call failed with a transient, provider-wide error."""
        self._failed_message_ids: set[str] = set()
        self._cooldown = _INITIAL_COOLDOWN
        self._probe_message_id: str | None = None

    def is_open(self, now: datetime) -> bool:
        return self.is_tripped and self.opened_at <= now < self.open_until

    def admit_call(self, message_id: str, now: datetime, timeout: float) -> bool:
        """Return whether a call may start.

        If the breaker has tripped and its cooldown has ended, the call is admitted as a probe. The breaker
        then rejects other calls until the probe finishes or `timeout` seconds have passed.
        """
        if self.is_open(now):
            return False
        if self.is_tripped:
            self._probe_message_id, self.opened_at, self.open_until = (
                message_id,
                now,
                now + timedelta(seconds=timeout),
            )
        return True

    def record_success(self) -> None:
        self.is_tripped, self._cooldown, self._probe_message_id = False, _INITIAL_COOLDOWN, None
        self.is_in_outage = False
        self._failed_message_ids.clear()

    def cancel_probe(self, message_id: str) -> None:
        """Allow another probe immediately, because the call for `message_id` sent nothing."""
        if message_id == self._probe_message_id:
            self._probe_message_id, self.open_until = None, self.opened_at

    def record_failure(self, message_id: str, now: datetime) -> None:
        if not self.is_tripped:
            self._failed_message_ids.add(message_id)
            if len(self._failed_message_ids) < FAILURE_THRESHOLD:
                return
        elif message_id == self._probe_message_id:
            self._cooldown, self._probe_message_id = min(2 * self._cooldown, _MAX_COOLDOWN), None
        else:  # The call started before the breaker tripped.
            return
        self.is_tripped, self.opened_at, self.open_until = True, now, now + self._cooldown
