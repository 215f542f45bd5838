"""Unit tests of backoff policies, rate limits and the circuit breaker."""

from datetime import UTC, datetime, timedelta
from itertools import accumulate
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from tocsin.models.providers import RetryPolicy
from tocsin_runtime.token_bucket import TokenBucket
from tocsin_sender.accounts.circuit_breaker import FAILURE_THRESHOLD, CircuitBreaker
from tocsin_sender.deliveries.backoff import build_backoff_policy
from tocsin_sender.dispatch.rate_limits import BURST_SECONDS, compute_call_interval

NOON = datetime(2026, 10, 28, 12, tzinfo=UTC)


def list_delays(channel, lane="normal", policy=None, jitter=0):
    backoff = build_backoff_policy(SimpleNamespace(channel=channel, lane=lane, urgent=None), policy)
    return [backoff.get_delay(attempt_count, jitter) for attempt_count in range(1, backoff.attempts)]


def test_default_backoff_schedules():
    assert list_delays("email") == [60, 120, 240, 480]
    assert list_delays("sms", "urgent") == [1, 3, 9, 27]
    assert len(list_delays("webhook")) == 7 and 24 <= sum(list_delays("webhook")) / 3600 <= 27
    assert list_delays("webhook", "urgent")[0] == 1


@given(st.integers(1, 10**6), st.integers(0, 10**6), st.floats(0, 1))
def test_backoff_delay_increases_within_bounds(first, delay_range, jitter):
    policy = RetryPolicy(attempts=100, first_delay=f"{first}s", max_delay=f"{first + delay_range}s")
    delays = list_delays("email", policy=policy, jitter=jitter)
    assert delays == sorted(delays) and first <= delays[0] and delays[-1] <= first + delay_range


@given(st.integers(1, 200), st.lists(st.floats(0, 0.3), max_size=100))
def test_rate_limit_is_never_exceeded_in_any_second(limit, gaps):
    next_call_at, calls = 0.0, []
    for now in accumulate(gaps, initial=1000.0):
        rate_limit = TokenBucket(compute_call_interval(f"{limit}/s"), BURST_SECONDS, next_call_at, now)
        count = rate_limit.count_tokens()
        rate_limit.consume_tokens(count)
        next_call_at, calls = rate_limit.next_token_at, calls + [now] * count
    assert calls and all(late - early > 0.999 for early, late in zip(calls, calls[limit:], strict=False))


def test_circuit_breaker_admits_one_probe_per_increasing_cooldown():
    breaker = CircuitBreaker()
    for number in range(FAILURE_THRESHOLD):
        breaker.record_failure(str(number), NOON)
    now = NOON
    for pause in (2, 4, 8, 16, 30, 30):
        assert breaker.open_until - now == timedelta(seconds=pause)
        now = breaker.open_until
        assert [breaker.admit_call(message_id, now, 15) for message_id in ("probe", "other")] == [True, False]
        breaker.record_failure("probe", now)
    breaker.record_success()
    assert breaker.admit_call("a", now, 15) and breaker.admit_call("b", now, 15)


def test_repeated_failure_of_one_message_does_not_open_circuit_breaker():
    breaker = CircuitBreaker()
    for _ in range(2 * FAILURE_THRESHOLD):
        breaker.record_failure("same", NOON)
    assert not breaker.is_open(NOON)
