"""Resume offsets, and detection of the records that were deleted before a consumer read them."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, Protocol

PUBLISH_TIMEOUT_SECONDS = 30

type PartitionKey = tuple[str, int]


class PartitionState(NamedTuple):
    """The current state of a partition on the broker."""

    topic: str
    partition: int
    topic_id: str | None
    partition_count: int
    start_offset: int
    end_offset: int
    first_record: RecordPosition | None

    @property
    def key(self) -> PartitionKey:
        return self.topic, self.partition


class RecordPosition(NamedTuple):
    offset: int
    timestamp_ms: int


class Checkpoint(NamedTuple):
    """A position in a partition. Every record before `next_offset` has been handled or reported as lost."""

    topic_id: str | None
    next_offset: int
    timestamp_ms: int | None
    """Records from `next_offset` on were written at or after this time. None if unknown."""


class LostRange(NamedTuple):
    first_offset: int
    last_offset: int | None
    """None if the topic was recreated."""
    earliest_time: datetime | None
    latest_time: datetime


class PositionStore(Protocol):
    """Stores a subscription's checkpoints in the database, where they outlive the topic and the group."""

    save_interval_seconds: float
    verifies_each_batch: bool
    """Whether a batch is withheld until the broker confirms that its topic has not been recreated."""

    async def record_baseline(self) -> None:
        """Store the initial checkpoints, if there are none. Earlier records are never reported as lost."""

    async def load_positions(
        self, states: Sequence[PartitionState], group_offsets: Mapping[PartitionKey, int]
    ) -> dict[PartitionKey, int]:
        """Report lost records durably, then return the offset at which to resume each partition."""

    async def save_checkpoints(self, checkpoints: Mapping[PartitionKey, Checkpoint]) -> None: ...


def is_recreated(stored_topic_id: str | None, topic_id: str | None) -> bool:
    return bool(stored_topic_id and topic_id and stored_topic_id != topic_id)


def choose_resume_offset(offset: int, state: PartitionState) -> int:
    """Return `offset` if it is within the partition's range, and otherwise the partition's start offset.

    An `offset` beyond the end means that the log was truncated at an unknown offset.
    """
    return offset if state.start_offset <= offset <= state.end_offset else state.start_offset


def find_lost_ranges(
    checkpoint: Checkpoint, state: PartitionState, now: datetime, *, was_recreated: bool
) -> list[LostRange]:
    """Return the offset ranges from `checkpoint` on that Kafka deleted before they were read.

    Compaction leaves `state.start_offset` unchanged, so the records that it removes are never reported.
    """
    now_ms = int(now.timestamp() * 1000)
    earliest_time, latest_time = None, now
    if checkpoint.timestamp_ms is not None and 0 < checkpoint.timestamp_ms <= now_ms:
        earliest_time = datetime.fromtimestamp(checkpoint.timestamp_ms / 1000, UTC)
    if state.first_record and (checkpoint.timestamp_ms or 0) <= state.first_record.timestamp_ms <= now_ms:
        # A record is appended up to the publish timeout after its producer sets its timestamp.
        created_at = datetime.fromtimestamp(state.first_record.timestamp_ms / 1000, UTC)
        latest_time = min(now, created_at + timedelta(seconds=PUBLISH_TIMEOUT_SECONDS))

    ranges = [LostRange(checkpoint.next_offset, None, earliest_time, latest_time)] if was_recreated else []
    first_offset = 0 if was_recreated else checkpoint.next_offset
    if first_offset < state.start_offset:
        ranges.append(LostRange(first_offset, state.start_offset - 1, earliest_time, latest_time))
    return ranges
