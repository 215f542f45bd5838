"""The circuit breaker that distinguishes one invalid record or row from a systemic failure."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from tocsin_runtime.errors import MissingDefinitionError

WINDOW_SIZE = 20
FAILURE_THRESHOLD = 18
BLOCKING_SECONDS = 10.0
TRANSIENT_ERROR_SECONDS = 600.0
"""How long one record or row may keep raising a transient error before that counts as a failure."""
_MAX_EXEMPT_TENANTS = 3
_MAX_RETRIED_KEYS = 10_000
_TENANT_STATE_TTL_SECONDS = 60.0
_MAX_BACKOFF_SECONDS = 10.0


def get_blocking_timeout(error: Exception) -> float:
    """Return the seconds for which a transient `error` may block a batch while the database is writable."""
    return 1.0 if isinstance(error, MissingDefinitionError) else BLOCKING_SECONDS


def get_retry_delay(failing_seconds: float) -> float:
    """Return a delay equal to `failing_seconds`, within limits, which gives exponential backoff."""
    return min(_MAX_BACKOFF_SECONDS, max(0.25, failing_seconds))


@dataclass
class _FailingTenant:
    failed_at: float
    exempt_until: float = 0.0


class FailureRateBreaker:
    """Opens when FAILURE_THRESHOLD of the last WINDOW_SIZE items failed. `now` is a monotonic time.

    If a tenant keeps failing while another succeeds, the cause is that tenant's data and not the code. That
    tenant is then exempt: its failing items are dead-lettered and do not count toward the threshold.
    """

    def __init__(self) -> None:
        self._failures: deque[bool] = deque(maxlen=WINDOW_SIZE)
        self._tenants: dict[str, _FailingTenant] = {}
        self._opened_at = 0.0
        self.retried_keys: dict[str, float] = {}
        """The time of each postponed item's first failure."""
        self.blocked_since: float | None = None
        """The time at which entire pages of rows began to fail with a transient error."""
        self.retry_at = 0.0
        self.last_error = ""

    @property
    def is_open(self) -> bool:
        return self._failures.count(True) >= FAILURE_THRESHOLD

    @property
    def failing_tenants(self) -> list[str]:
        return list(self._tenants)

    def record_success(self, count: int, tenants: Iterable[str], now: float) -> None:
        """Record that `count` items, which belong to `tenants`, succeeded.

        `tenants` is iterated only if a tenant has failed recently, so a generator usually costs nothing.
        """
        if not count:
            return
        self._failures.extend([False] * min(count, WINDOW_SIZE))
        if not self._tenants:
            return
        self._expire_tenants(now)
        if 0 < len(self._tenants) <= _MAX_EXEMPT_TENANTS and not self._tenants.keys() >= set(tenants):
            self._failures.clear()
            for state in self._tenants.values():
                state.exempt_until = now + _TENANT_STATE_TTL_SECONDS
        if not self.is_open and self.blocked_since is None:
            self.retry_at = 0.0

    def record_failure(self, tenant: str, key: str, error: str, now: float) -> bool:
        """Return True if the item should be dead-lettered, and False if it should be retried later.

        A retry that fails again under the same `key` does not count a second time.
        """
        was_open = self.is_open
        self._expire_tenants(now)
        state = self._tenants.setdefault(tenant, _FailingTenant(now))
        state.failed_at = now
        if now < state.exempt_until:
            return True
        if key not in self.retried_keys:
            self._failures.append(True)
        self.last_error = error
        if not self.is_open:
            self.retried_keys.pop(key, None)
            return True
        if not was_open:
            self._opened_at = now
        self._postpone(key, self._opened_at, now)
        return False

    def record_transient_error(self, tenant: str, key: str, error: str, now: float) -> bool:
        """Return True if the item should be dead-lettered, and False if it should be retried later.

        The item is retried for TRANSIENT_ERROR_SECONDS. After that, its error goes to `record_failure`.
        """
        if now - self.retried_keys.get(key, now) >= TRANSIENT_ERROR_SECONDS:
            return self.record_failure(tenant, key, error, now)
        self._tenants.setdefault(tenant, _FailingTenant(now)).failed_at = now
        self.last_error = error
        self._postpone(key, self.blocked_since or now, now)
        return False

    def is_pausing(self, now: float) -> bool:
        """Return whether postponed items are waiting for a retry.

        Each failed retry advances `retry_at`. If `retry_at` is over _MAX_BACKOFF_SECONDS in the past, no
        postponed item remains, so the result is False.
        """
        is_failing = self.is_open or self.blocked_since is not None
        return is_failing and self.retry_at > 0 and now < self.retry_at + _MAX_BACKOFF_SECONDS

    def _postpone(self, key: str, failing_since: float, now: float) -> None:
        if len(self.retried_keys) < _MAX_RETRIED_KEYS:
            self.retried_keys.setdefault(key, now)
        self.retry_at = now + get_retry_delay(now - failing_since)

    def _expire_tenants(self, now: float) -> None:
        cutoff = now - _TENANT_STATE_TTL_SECONDS
        self._tenants = {name: state for name, state in self._tenants.items() if state.failed_at > cutoff}
        if not self._tenants:
            self.retried_keys.clear()

    def reset(self) -> None:
        """Close the breaker. Call it when no failing item remains."""
        self._failures.clear()
        self._tenants.clear()
        self.retried_keys.clear()
        self.retry_at = 0.0
