"""A Kafka client that publishes source events and poison records, and resets consumer group offsets."""

import asyncio
import random
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic, RecordsToDelete
from aiokafka.errors import KafkaError

from chaos.infrastructure.deployment import Deployment
from chaos.tenants import ChaosTenant

Offsets = dict[str, dict[TopicPartition, int]]
"""Committed offsets by consumer group, then by partition."""

DECISIONS_TOPIC = "tocsin.decisions.normal"
DELIVERIES_TOPIC = "tocsin.deliveries.webhook.normal"

_POISON_TEMPLATES = (
    b"\xff\xfe\x00 %d",
    b'{"v": 1, "envelope": %d',
    b'{"v": 1, "tenant": "\\u0000", "run": {"id": %d}}',
    b'{"v": 99, "from_the_future": %d}',
    b'["\\ud800",\n%d]',
    b"[" * 100_000 + b"%d",
)


async def _retry_kafka_errors[T](operation: Callable[[], Awaitable[T]]) -> T:
    """Retry `operation` for up to 300 seconds, because a concurrent fault may have stopped the brokers."""
    async with asyncio.timeout(300):
        while True:
            try:
                return await asyncio.wait_for(operation(), 20)
            except KafkaError, OSError:
                await asyncio.sleep(0.5)


class ChaosKafkaClient:
    def __init__(self, deployment: Deployment, producer: AIOKafkaProducer) -> None:
        self.poison_counts: Counter[str] = Counter()
        self._deployment = deployment
        self._producer = producer

    async def _run_with_admin_client[T](self, operation: Callable[[AIOKafkaAdminClient], Awaitable[T]]) -> T:
        async def run_attempt() -> T:
            admin = AIOKafkaAdminClient(
                bootstrap_servers=self._deployment.bootstrap_servers, request_timeout_ms=5000
            )
            try:
                await admin.start()
                return await operation(admin)
            finally:
                await admin.close()

        return await _retry_kafka_errors(run_attempt)

    async def add_source(self, tenant: ChaosTenant) -> None:
        topic = NewTopic(f"{tenant.name}.events", 2, len(self._deployment.brokers))
        await self._run_with_admin_client(lambda admin: admin.create_topics([topic]))
        source = {"tenant": tenant.name, "start": "earliest"}
        await tenant.api.call(self._deployment.admin_key, "PUT", f"/v1/sources/{topic.name}", source)

    async def publish(self, tenant: ChaosTenant, event: bytes) -> None:
        headers = [("content-type", b"application/cloudevents+json")]
        await _retry_kafka_errors(
            lambda: self._producer.send_and_wait(f"{tenant.name}.events", event, headers=headers)
        )

    async def get_committed_offsets(self, service: str) -> Offsets:
        async def read_offsets(admin: AIOKafkaAdminClient) -> Offsets:
            offsets = {}
            for group, *_ in await admin.list_consumer_groups():
                if group.startswith(f"tocsin.{service}."):
                    committed = await admin.list_consumer_group_offsets(group)
                    offsets[group] = {
                        key: commit.offset for key, commit in committed.items() if commit.offset > 0
                    }
            return {group: positions for group, positions in offsets.items() if positions}

        return await self._run_with_admin_client(read_offsets)

    async def reset_offsets(self, offsets: Offsets) -> None:
        """Reset every group in `offsets` to offset 0. Kafka allows this only if the group has no members."""

        async def reset_group(group: str) -> None:
            options = {
                "bootstrap_servers": self._deployment.bootstrap_servers,
                "group_id": group,
                "enable_auto_commit": False,
            }
            async with AIOKafkaConsumer(**options) as consumer:
                consumer.assign(list(offsets[group]))
                await consumer.commit(dict.fromkeys(offsets[group], 0))

        await asyncio.gather(*(_retry_kafka_errors(partial(reset_group, group)) for group in offsets))

    async def publish_poison_records(self, service: str, rng: random.Random) -> bool:
        """Publish one undecodable record to each topic that `service` has consumed."""
        topics = {
            key.topic
            for positions in (await self.get_committed_offsets(service)).values()
            for key in positions
        }
        # Skip the dead-letter topic: the ledger cannot list a record of that topic that it fails to decode.
        for topic in sorted(topics - {"tocsin.parked"}):
            self.poison_counts[topic] += 1
            value = rng.choice(_POISON_TEMPLATES) % rng.getrandbits(60)
            await _retry_kafka_errors(partial(self._producer.send_and_wait, topic, value, b"\xffpoison"))
        return bool(topics)

    async def republish_records(self, topic: str, count: int) -> bool:
        """Publish the last `count` records of each partition again, as a producer retry would."""

        async def run_attempt() -> bool:
            keys = [
                TopicPartition(topic, partition) for partition in await self._producer.partitions_for(topic)
            ]
            async with AIOKafkaConsumer(bootstrap_servers=self._deployment.bootstrap_servers) as consumer:
                consumer.assign(keys)
                for key, end in (await consumer.end_offsets(keys)).items():
                    consumer.seek(key, max(0, end - count))
                records = [
                    record for batch in (await consumer.getmany(timeout_ms=3000)).values() for record in batch
                ]
            await asyncio.gather(*[await self._producer.send(topic, r.value, r.key) for r in records])
            return bool(records)

        return await _retry_kafka_errors(run_attempt)

    async def get_end_offsets(self, topic: str) -> dict[int, int]:
        async def read_offsets() -> dict[int, int]:
            keys = [
                TopicPartition(topic, partition) for partition in await self._producer.partitions_for(topic)
            ]
            async with AIOKafkaConsumer(bootstrap_servers=self._deployment.bootstrap_servers) as consumer:
                return {key.partition: offset for key, offset in (await consumer.end_offsets(keys)).items()}

        return await _retry_kafka_errors(read_offsets)

    async def delete_records(self, topic: str, before_offsets: dict[int, int]) -> None:
        request = {TopicPartition(topic, n): RecordsToDelete(offset) for n, offset in before_offsets.items()}
        await self._run_with_admin_client(lambda admin: admin.delete_records(request))

    async def is_writable(self) -> bool:
        """Return whether every partition has a leader, and enough in-sync replicas to accept a write.

        A restarted broker accepts requests before it leads any partition.
        """
        topics = await self._run_with_admin_client(lambda admin: admin.describe_topics())
        partitions = [partition for topic in topics for partition in topic["partitions"]]
        return bool(partitions) and all(
            partition["leader"] > 0 and len(partition["isr"]) >= min(2, len(partition["replicas"]))
            for partition in partitions
        )

    async def get_leader(self, topic: str) -> str:
        """Return the name of the broker process that leads the first partition of `topic`."""
        [description] = await self._run_with_admin_client(lambda admin: admin.describe_topics([topic]))
        return f"kafka-{description['partitions'][0]['leader']}"


@asynccontextmanager
async def connect_kafka(deployment: Deployment) -> AsyncIterator[ChaosKafkaClient | None]:
    if not deployment.brokers:
        yield None
        return
    async with AIOKafkaProducer(
        bootstrap_servers=deployment.bootstrap_servers, acks="all", request_timeout_ms=5000
    ) as producer:
        yield ChaosKafkaClient(deployment, producer)
