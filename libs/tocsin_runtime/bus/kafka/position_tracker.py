"""Sets, verifies and saves the positions of one aiokafka consumer."""

import asyncio
import time
from collections.abc import Collection, Mapping, Sequence

from aiokafka import AIOKafkaConsumer, TopicPartition

from tocsin_runtime.bus.kafka.aiokafka_patches import fetch_committed_offsets, get_network_client
from tocsin_runtime.bus.kafka.inspection import TopicInspector
from tocsin_runtime.bus.positions import (
    Checkpoint,
    PartitionKey,
    PositionStore,
    choose_resume_offset,
    is_recreated,
)
from tocsin_runtime.errors import TransientError

_VERIFY_INTERVAL_SECONDS = 5.0
_VERIFY_TIMEOUT_SECONDS = 1.0
UNREACHABLE_SECONDS = 10.0


class TopicRecreatedError(Exception):
    """The consumer's positions and fetched records may belong to the deleted topic."""


class PositionTracker:
    """Replaces aiokafka's automatic offset reset, which skips deleted records silently."""

    def __init__(self, inspector: TopicInspector, topics: Sequence[str], store: PositionStore | None) -> None:
        self.missing_topics: list[str] = []
        self.is_unreachable = False
        """True if the broker has not responded for UNREACHABLE_SECONDS.

        The tracker detects this because aiokafka's poll raises no error during an outage.
        """
        self.topic_ids: dict[TopicPartition, str | None] = {}
        """The topic id of each partition that has a position."""
        self.timestamps_ms: dict[TopicPartition, int] = {}
        """The timestamp of the last handled record in each partition."""
        self._inspector, self._topics, self._store = inspector, topics, store
        self._pending: set[TopicPartition] = set()
        self._saved_offsets: dict[PartitionKey, int] = {}
        self._lock = asyncio.Lock()
        self._verified_at = self._responded_at = time.monotonic()

    def reset_assignment(self, consumer: AIOKafkaConsumer, partitions: Collection[TopicPartition]) -> None:
        """Pause `partitions` until `seek_pending_partitions` has run."""
        self.topic_ids, self._pending = {}, set(partitions)
        consumer.pause(*partitions)
        for partition in partitions:
            consumer.seek(partition, 0)  # Without any position, aiokafka raises NoOffsetForPartitionError.

    async def seek_pending_partitions(self, consumer: AIOKafkaConsumer) -> None:
        async with self._lock:
            if partitions := set(self._pending):
                await self._seek(consumer, partitions, None)

    async def reset_positions(
        self, consumer: AIOKafkaConsumer, offsets: Mapping[TopicPartition, int]
    ) -> None:
        """Seek the partitions whose fetch `offsets` the broker rejected as out of range."""
        async with self._lock:
            if partitions := offsets.keys() & self.topic_ids.keys():
                await self._seek(consumer, partitions, offsets)

    async def _seek(
        self,
        consumer: AIOKafkaConsumer,
        partitions: set[TopicPartition],
        fetch_offsets: Mapping[TopicPartition, int] | None,
    ) -> None:
        topic_ids = self.topic_ids
        states = await self._inspector.inspect_partitions({key.topic for key in partitions}, partitions)
        if not states:
            return
        current_ids = {TopicPartition(*state.key): state.topic_id for state in states}
        if any(is_recreated(topic_ids.get(key), topic_id) for key, topic_id in current_ids.items()):
            raise TopicRecreatedError
        offsets = fetch_offsets or {
            key: commit.offset
            for key, commit in (await fetch_committed_offsets(consumer, [*current_ids])).items()
            if not is_recreated(commit.metadata, current_ids[key])
        }
        if self._store:
            positions = await self._store.load_positions(states, offsets)
        else:
            positions = {
                state.key: choose_resume_offset(offsets.get(state.key, 0), state) for state in states
            }
        if topic_ids is not self.topic_ids:  # A rebalance began while the positions were loading.
            return
        for key in current_ids:
            consumer.seek(key, positions[key])
            self._saved_offsets[key] = positions[key]
        consumer.resume(*current_ids)
        self.topic_ids.update(current_ids)
        self._pending -= current_ids.keys()

    async def get_offsets(
        self, consumer: AIOKafkaConsumer, unhandled_offsets: Mapping[TopicPartition, int]
    ) -> dict[TopicPartition, int]:
        """Return the first unhandled offset of each partition, after any transaction markers."""
        return {
            key: unhandled_offsets.get(key, await consumer.position(key))
            for key in consumer.assignment() & self.topic_ids.keys()
        }

    async def verify_and_save(
        self,
        consumer: AIOKafkaConsumer,
        unhandled_offsets: Mapping[TopicPartition, int],
        *,
        force: bool = False,
    ) -> None:
        """Check that no topic was recreated, and save the checkpoints that have advanced.

        This happens once per `save_interval_seconds` of the store, or immediately with `force`. If the store
        has `verifies_each_batch`, the topics are also checked whenever `unhandled_offsets` is not empty.
        """
        store = self._store
        interval = store.save_interval_seconds if store else _VERIFY_INTERVAL_SECONDS
        is_due = force or time.monotonic() - self._verified_at >= interval
        is_required = bool(store and store.verifies_each_batch and unhandled_offsets and not force)
        if not (is_due or is_required):
            return
        if is_due:
            self._verified_at = time.monotonic()
        checkpoints: dict[PartitionKey, Checkpoint] = {
            key: Checkpoint(self.topic_ids[key], offset, self.timestamps_ms.get(key))
            for key, offset in (await self.get_offsets(consumer, unhandled_offsets)).items()
            if offset != self._saved_offsets[key]
        }
        if force and not checkpoints:
            return
        try:
            async with asyncio.timeout(None if is_required else _VERIFY_TIMEOUT_SECONDS):
                await self._verify_topics(consumer)
        except TransientError, TimeoutError:
            if is_required:
                raise
            is_overdue = time.monotonic() - self._responded_at >= UNREACHABLE_SECONDS
            self.is_unreachable = is_overdue and not unhandled_offsets
            return
        self.is_unreachable, self._responded_at = False, time.monotonic()
        if store and is_due and checkpoints:
            await store.save_checkpoints(checkpoints)
            self._saved_offsets |= {key: checkpoint.next_offset for key, checkpoint in checkpoints.items()}

    async def _verify_topics(self, consumer: AIOKafkaConsumer) -> None:
        topic_ids = dict(self.topic_ids)
        metadata = await self._inspector.describe_topics(self._topics)
        self.missing_topics = [topic for topic in self._topics if topic not in metadata]
        for topic, (topic_id, partition_count, _) in metadata.items():
            if any(
                is_recreated(known_id, topic_id) for key, known_id in topic_ids.items() if key.topic == topic
            ):
                raise TopicRecreatedError
            if partition_count != len(consumer.partitions_for_topic(topic) or ()):
                get_network_client(consumer).force_metadata_update()
