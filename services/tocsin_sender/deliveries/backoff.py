"""Attempt limits and exponential backoff for retries."""

from dataclasses import dataclass, replace

from tocsin.models.providers import RetryPolicy
from tocsin_events.envelope import Envelope

JITTER = 0.2
_MIN_OUTAGE_CAP_SECONDS = 30.0
_MAX_OUTAGE_CAP_SECONDS = 300.0


@dataclass(frozen=True, slots=True)
class BackoffPolicy:
    attempts: int = 5
    initial_delay: float = 60
    max_delay: float = 3600
    multiplier: float = 2

    def get_delay(self, attempt_count: int, jitter: float) -> float:
        """Return the seconds to wait after `attempt_count` attempts, from `initial_delay` to `max_delay`.

        `jitter` is a random number from 0 to 1 that spreads out deliveries that failed together.
        """
        exponential_delay = min(
            self.initial_delay * self.multiplier ** min(attempt_count - 1, 50), self.max_delay / (1 + JITTER)
        )
        return min(self.max_delay, max(self.initial_delay, exponential_delay) * (1 + JITTER * jitter))

    def get_outage_delay(self, call_count: int, jitter: float) -> float:
        """Return a delay like `get_delay`, capped so that recovery from an outage is detected quickly."""
        initial_delay = min(self.initial_delay, self.max_delay)
        cap = max(
            initial_delay,
            _MIN_OUTAGE_CAP_SECONDS,
            min(5 * initial_delay, self.max_delay, _MAX_OUTAGE_CAP_SECONDS),
        )
        return replace(self, initial_delay=initial_delay, max_delay=cap).get_delay(call_count, jitter)


_DEFAULT_POLICY = BackoffPolicy()
_WEBHOOK_POLICY = BackoffPolicy(attempts=8, max_delay=12 * 3600, multiplier=4)


def build_backoff_policy(envelope: Envelope, policy: RetryPolicy | None) -> BackoffPolicy:
    backoff = _WEBHOOK_POLICY if envelope.channel == "webhook" else _DEFAULT_POLICY
    if envelope.urgent or envelope.lane == "urgent":
        backoff = replace(backoff, initial_delay=1, multiplier=3)
    if policy and policy.attempts:
        backoff = replace(backoff, attempts=policy.attempts)
    if policy and policy.first_delay:
        initial_delay = policy.first_delay.total_seconds()
        backoff = replace(
            backoff,
            initial_delay=initial_delay,
            max_delay=max(initial_delay, backoff.max_delay),
            multiplier=2,
        )
    if policy and policy.max_delay:
        backoff = replace(backoff, max_delay=policy.max_delay.total_seconds())
    return backoff
