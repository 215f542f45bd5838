"""Detects calls that failed in a provider-wide outage. Those calls do not count as attempts."""

from datetime import datetime, timedelta

from tocsin_sender.accounts.routing import ProviderAccount, get_host_hash
from tocsin_sender.deliveries.models import ClaimedAttempt, RetryState
from tocsin_sender.providers import Result, Retry

OUTAGE_GRACE_PERIOD = timedelta(hours=24)
MAX_REPORTED_OUTAGE_CALLS = 10
"""The number of a delivery's outage calls that its history records. The limit bounds the history's size."""


def is_provider_unavailable(destination: str, results: list[Result]) -> bool:
    """Return whether every result is a transient error of the provider, not of an endpoint or address."""
    return not get_host_hash(destination) and all(
        isinstance(result, Retry) and not result.address_only for result in results
    )


def is_within_grace_period(retry_state: RetryState, now: datetime) -> bool:
    return now - (retry_state.outage_started_at or now) < OUTAGE_GRACE_PERIOD


def is_outage_call(attempt: ClaimedAttempt, now: datetime) -> bool:
    """Return whether `attempt` failed in an outage that began less than OUTAGE_GRACE_PERIOD ago.

    A provider is not in an outage if it has accepted another message since this delivery's last failed call
    to it. Throttling is the exception, because a throttled provider still accepts some messages.
    """
    retry_state, breaker = attempt.job.retry_state, attempt.account.breaker
    if not is_provider_unavailable(attempt.job.destination, attempt.results) or not is_within_grace_period(
        retry_state, now
    ):
        return False
    # The message was already accepted for another of the recipient's devices, so the `sent` status must not
    # wait for the outage to end.
    if retry_state.accepted_by:
        return False
    last_failed_at = (retry_state.unavailable_at or {}).get(attempt.account.key)
    if last_failed_at is None or breaker.is_tripped or breaker.accepted_at <= last_failed_at:
        return True
    return all(isinstance(result, Retry) and result.throttled for result in attempt.results)


def can_failover_recover(attempt: ClaimedAttempt, chain: list[ProviderAccount], now: datetime) -> bool:
    """Return whether another provider in `chain` is in an outage, and so may accept the message later."""
    retry_state = attempt.job.retry_state
    return is_within_grace_period(retry_state, now) and any(
        account.key in (retry_state.unavailable_at or {}) or account.breaker.is_in_outage
        for account in chain
        if account.key != attempt.account.key
    )


def count_failed_call(attempt: ClaimedAttempt, is_outage: bool, now: datetime) -> RetryState:
    """Return the retry state with the call counted as an attempt or, if `is_outage`, as an outage call."""
    retry_state, key = attempt.job.retry_state, attempt.account.key
    unavailable_at = {
        other_key: failed_at
        for other_key, failed_at in (retry_state.unavailable_at or {}).items()
        if other_key != key
    }
    if is_provider_unavailable(attempt.job.destination, attempt.results):
        unavailable_at[key] = now
    retry_state = retry_state.replace(unavailable_at=unavailable_at or None)
    if not is_outage:
        return retry_state.replace(attempts=retry_state.attempts + 1)
    return retry_state.replace(
        outage_calls=retry_state.outage_calls + 1, outage_started_at=retry_state.outage_started_at or now
    )
