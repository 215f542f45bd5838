"""The deadline of a policy approval."""

import time
from datetime import UTC, datetime

import pytest

from tocsin_runtime.approval import (
    get_max_approval_age,
    get_remaining_seconds,
    get_stored_valid_until,
    get_valid_until,
    is_approval_valid,
)
from tocsin_runtime.clock import AdjustableClock


@pytest.fixture(autouse=True)
def frozen_time(monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1000.0)
    monkeypatch.setattr(time, "monotonic", lambda: 50.0)


@pytest.mark.parametrize(("age", "expected"), [(0, 9), (4, 5), (9, 0), (1000, 0), (-1, 9), (-1.5, 0)])
def test_remaining_time_allows_for_clock_skew(age, expected):
    clock, approved_at = AdjustableClock(), time.time() - age
    assert get_remaining_seconds(get_valid_until(clock, approved_at)) == expected
    assert is_approval_valid(clock, approved_at) == (expected > 0)


def test_setting_the_clock_invalidates_earlier_approvals():
    clock = AdjustableClock()
    assert get_max_approval_age(clock, min_remaining_seconds=3) == 7
    clock.set(datetime(2030, 1, 1, tzinfo=UTC))
    assert not is_approval_valid(clock, time.time() - 1)
    assert get_max_approval_age(clock, min_remaining_seconds=3) == 0


def test_stored_deadline_depends_only_on_the_database_clock():
    assert get_stored_valid_until(approved_at=7000, database_time=7004, queried_at=50) == 56
