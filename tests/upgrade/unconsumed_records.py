"""Stops a cluster's services in reverse pipeline order, so that their input topics keep records."""

import json
import os
import signal
from contextlib import asynccontextmanager

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from tests.support.processes import is_running
from tests.support.stack import wait_until
from tests.upgrade.mock_providers import format_reference
from tests.upgrade.scenario import CHANNELS

_SOURCE_TOPIC = "shop.events"
# For each stage: the services to stop, and the topics to which the next triggers then add records.
_STAGES = (
    (["ledger"], ["outcomes.normal", "runs.normal"]),
    (["sender", "inbox"], [f"deliveries.{channel}.normal" for channel in ("email", "webhook", "in_app")]),
    (["renderer", "scheduler"], ["cleared.normal", "schedules.normal"]),
    (["policy"], ["decisions.normal"]),
)
UNCONSUMED_REFERENCES = ("immediate-sender", "immediate-renderer", "immediate-policy", "source-unconsumed")
"""The references whose messages are still in a topic after the shutdown."""


class ClusterShutdown:
    def __init__(self, up, scenario, producer, consumer):
        self._up, self._scenario, self._producer, self._consumer = up, scenario, producer, consumer

    async def _publish_event(self, name):
        self._scenario.expect_messages(name, *CHANNELS)
        event = {"specversion": "1.0", "source": "shop", "id": name, "type": "note"}
        value = json.dumps(event | {"data": {"text": format_reference(name)}}).encode()
        await self._producer.send_and_wait(_SOURCE_TOPIC, value)

    async def add_source(self):
        source = {"tenant": "acme", "start": "earliest"}
        await self._scenario.admin.put(f"/v1/sources/{_SOURCE_TOPIC}", source)
        await self._publish_event("source-consumed")
        await self._scenario.api.wait_for_messages(len(CHANNELS), "sent", workflow="immediate")

    async def _count_records(self, topic):
        topic = f"tocsin.{topic}"
        partitions = [TopicPartition(topic, index) for index in await self._producer.partitions_for(topic)]
        return sum((await self._consumer.end_offsets(partitions)).values())

    async def _stop_services(self, *names):
        pids = [self._up.pids[name] for name in names]
        for pid in pids:
            os.kill(pid, signal.SIGTERM)
        await wait_until(lambda: not any(map(is_running, pids)), 60)

    async def _run_stage(self, services, topics):
        await self._stop_services(*services)
        record_counts = {topic: await self._count_records(topic) for topic in topics}
        await self._scenario.trigger("immediate", f"immediate-{services[0]}", CHANNELS)
        await self._scenario.trigger("ladder", f"ladder-{services[0]}", ["webhook", "email"])

        async def have_topics_grown():
            return all([await self._count_records(topic) > count for topic, count in record_counts.items()])

        await wait_until(have_topics_grown)

    async def stop_services(self):
        # While `up` is suspended, it cannot restart the services.
        self._up.process.send_signal(signal.SIGSTOP)
        try:
            for services, topics in _STAGES:
                await self._run_stage(services, topics)
            assert (await self._scenario.api.get("/v1/campaigns/sale"))["status"] == "running"
            await self._stop_services("ingestion")
            await self._publish_event("source-unconsumed")
        finally:
            self._up.process.send_signal(signal.SIGCONT)


@asynccontextmanager
async def prepare_cluster_shutdown(up, scenario):
    options = {"bootstrap_servers": up.credentials["kafka"]}
    admin = AIOKafkaAdminClient(**options)
    await admin.start()
    await admin.create_topics([NewTopic(_SOURCE_TOPIC, num_partitions=2, replication_factor=1)])
    await admin.close()
    async with AIOKafkaProducer(**options) as producer, AIOKafkaConsumer(**options) as consumer:
        shutdown = ClusterShutdown(up, scenario, producer, consumer)
        await shutdown.add_source()
        yield shutdown
