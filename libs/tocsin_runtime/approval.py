"""The deadline of a policy approval, shared by the sender and the inbox.

Policy approves a message at `approved_at`, in real time. The message may be sent until the approval's
deadline, `valid_until`, which is a `time.monotonic()` value. After that, policy must recheck the message.
Setting the test clock invalidates every earlier approval.
"""

import time

from tocsin_runtime.clock import AdjustableClock

APPROVAL_TTL_SECONDS = 10.0
MAX_CLOCK_SKEW_SECONDS = 1.0
"""The supported clock difference between hosts. An approval from another host expires this much earlier."""


def get_valid_until(clock: AdjustableClock, approved_at: float) -> float:
    """Return the deadline of an approval that an event carries, or 0 if the approval is invalid.

    It is invalid if `approved_at` is in the future, or before the last change of the test clock.
    """
    now, age = time.monotonic(), time.time() - approved_at
    if approved_at < clock.set_at or age < -MAX_CLOCK_SKEW_SECONDS:
        return 0.0
    return now + APPROVAL_TTL_SECONDS - MAX_CLOCK_SKEW_SECONDS - max(age, 0.0)


def get_remaining_seconds(valid_until: float) -> float:
    """Return the seconds until `valid_until`, or 0 if it has passed."""
    return max(0.0, valid_until - time.monotonic())


def is_approval_valid(clock: AdjustableClock, approved_at: float) -> bool:
    return get_valid_until(clock, approved_at) > time.monotonic()


def build_stored_approval_sql(remaining_seconds: str) -> str:
    """Return an SQL expression for the `approved_at` value to store.

    `remaining_seconds` is an SQL expression for the result of `get_remaining_seconds`. The stored value uses
    the database's clock, so that all replicas agree on it. 0 means no approval.
    """
    return f"""CASE WHEN {remaining_seconds} = 0 THEN 0
        ELSE (SELECT extract(epoch FROM now())::float8) + {remaining_seconds} - {APPROVAL_TTL_SECONDS} END"""


def get_stored_valid_until(approved_at: float, database_time: float, queried_at: float) -> float:
    """Return the deadline of a stored approval.

    `database_time` is the database's clock during the query. `queried_at` is the monotonic time before the
    query, so the query's latency can only make the deadline earlier.
    """
    return queried_at + approved_at + APPROVAL_TTL_SECONDS - database_time


def get_max_approval_age(clock: AdjustableClock, min_remaining_seconds: float) -> float:
    """Return the maximum age of a stored approval that is valid for another `min_remaining_seconds`."""
    return clamp_age(clock, APPROVAL_TTL_SECONDS - min_remaining_seconds)


def clamp_age(clock: AdjustableClock, seconds: float) -> float:
    """Limit the age `seconds` to the time since the test clock was last set."""
    return min(seconds, time.time() - clock.set_at)
