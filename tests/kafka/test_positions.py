"""Resume offsets and loss detection, tested without a broker."""

from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tocsin_runtime.bus.kafka.aiokafka_patches import check_version
from tocsin_runtime.bus.positions import (
    Checkpoint,
    PartitionState,
    RecordPosition,
    choose_resume_offset,
    find_lost_ranges,
)
from tocsin_runtime.messaging.checkpoints import merge_group_offset
from tocsin_runtime.settings import ConfigurationError

NOW = datetime(2027, 1, 1, tzinfo=UTC)
OFFSETS = st.integers(0, 30)
TIMESTAMPS_MS = st.integers(-1, 2**63 - 1) | st.integers(0, int(NOW.timestamp() * 1000))


def build_state(start_offset, first_record=None):
    return PartitionState("orders", 0, "id", 1, start_offset, 30, first_record)


@given(OFFSETS, OFFSETS)
def test_each_unread_offset_is_either_reported_or_read(next_offset, start_offset):
    state = build_state(start_offset)
    ranges = find_lost_ranges(Checkpoint("id", next_offset, None), state, NOW, was_recreated=False)
    reported = [offset for lost in ranges for offset in range(lost.first_offset, lost.last_offset + 1)]
    assert [*reported, *range(choose_resume_offset(next_offset, state), 30)] == [*range(next_offset, 30)]


@given(st.none() | TIMESTAMPS_MS, TIMESTAMPS_MS)
def test_time_bounds_are_ordered_for_any_record_timestamps(last_read_ms, first_remaining_ms):
    state = build_state(5, RecordPosition(5, first_remaining_ms))
    [lost] = find_lost_ranges(Checkpoint("id", 0, last_read_ms), state, NOW, was_recreated=False)
    assert (lost.earliest_time or lost.latest_time) <= lost.latest_time <= NOW


def test_recreated_topic_also_reports_its_deleted_records():
    ranges = find_lost_ranges(Checkpoint("old", 20, None), build_state(5), NOW, was_recreated=True)
    assert [(lost.first_offset, lost.last_offset) for lost in ranges] == [(20, None), (0, 4)]


@pytest.mark.parametrize(
    ("group_offset", "is_baseline", "expected"),
    [(None, False, (10, 99)), (12, False, (12, 99)), (4, False, (10, 99)), (4, True, (4, None))],
)
def test_lower_group_offset_overrides_only_a_baseline(group_offset, is_baseline, expected):
    assert merge_group_offset(Checkpoint("id", 10, 99), group_offset, is_baseline=is_baseline)[1:] == expected


def test_unsupported_aiokafka_version_is_rejected():
    with pytest.raises(ConfigurationError, match=r"aiokafka 0\.16\.0 is installed"):
        check_version("0.16.0")
