"""Administration of the test broker."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import replace

from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewPartitions, NewTopic, RecordsToDelete
from aiokafka.protocol.admin import CreateAclsRequest, DeleteGroupsRequest

from tests.support.stack import run_stack, wait_until
from tocsin_cli.server import runner
from tocsin_events.base import TenantEvent
from tocsin_events.losses import RecordsLost
from tocsin_runtime.service import EventHandler

LARGE_KEY = b"k" * 600_000
"""A record key so large that a fetch already in flight can return only one record with it."""

# The Kafka protocol's codes for the fields of an ACL.
TOPIC_RESOURCE, LITERAL_PATTERN, ALLOW = 2, 3, 3
OPERATIONS = {"all": 2, "describe": 8}


class BrokerAdmin:
    def __init__(self, servers, admin, producer):
        self.servers = servers
        self.admin = admin
        self.producer = producer
        self.settings = {"bootstrap_servers": servers, "partitions": 1}

    async def get_metadata(self, topic):
        [metadata] = await self.admin.describe_topics([topic])
        return metadata

    async def wait_for_partitions(self, topic, partition_count):
        async def has_partitions():
            return len((await self.get_metadata(topic))["partitions"]) == partition_count

        await wait_until(has_partitions)

    async def create_topic(self, topic, configs=None):
        response = await self.admin.create_topics([NewTopic(topic, 1, 1, topic_configs=configs or {})])
        assert response.topic_errors[0][1] == 0, "a metadata request must not create the topic"
        await self.wait_for_partitions(topic, 1)

    async def add_partition(self, topic):
        await self.admin.create_partitions({topic: NewPartitions(2)})
        await self.wait_for_partitions(topic, 2)
        await self.producer.client.force_metadata_update()

    async def recreate_topic(self, topic):
        await self.admin.delete_topics([topic])
        await self.wait_for_partitions(topic, 0)
        await self.create_topic(topic)

    async def write(self, topic, values, **options):
        encoded = [value if isinstance(value, bytes) else json.dumps(value).encode() for value in values]
        await asyncio.gather(*[await self.producer.send(topic, value, **options) for value in encoded])

    async def delete_records(self, topic, before_offset, partition=0):
        await self.admin.delete_records({TopicPartition(topic, partition): RecordsToDelete(before_offset)})

    async def delete_group(self, group):
        """Simulate the expiry of the group's offsets."""
        response = await self.admin._send_request(DeleteGroupsRequest([group]))
        assert response.results == [(group, 0)]

    async def allow(self, topic, user, operation="all"):
        """Add an ACL. A topic with any ACL denies all other users. Tocsin connects as ANONYMOUS."""
        acl = TOPIC_RESOURCE, topic, LITERAL_PATTERN, f"User:{user}", "*", OPERATIONS[operation], ALLOW
        await self.admin._send_request(CreateAclsRequest(*acl))

        async def is_applied():
            return ((await self.get_metadata(topic))["error_code"] == 0) == (user == "ANONYMOUS")

        await wait_until(is_applied)

    def run_while_frozen(self, action):
        """Block the event loop, and so every service, until `action(broker)` has run on another thread."""

        async def run_action():
            admin = AIOKafkaAdminClient(bootstrap_servers=self.servers)
            await admin.start()
            async with AIOKafkaProducer(bootstrap_servers=self.servers) as producer:
                await action(BrokerAdmin(self.servers, admin, producer))
            await admin.close()

        with ThreadPoolExecutor() as executor:
            executor.submit(asyncio.run, run_action()).result()


class SampleEvent(TenantEvent):
    event_type = "test-samples"

    number: int


class SampleService:
    """A service that records the `number` of each SampleEvent. Each `run` uses the same database."""

    def __init__(self, broker, database_url):
        self.settings = {"kafka": broker.settings, "database_url": database_url}
        self.numbers = []

    async def handle_samples(self, tx, samples):
        self.numbers += [sample.number for sample in samples]

    async def wait_for_number(self, number):
        await wait_until(lambda: number in self.numbers)

    @asynccontextmanager
    async def run(self):
        [admin] = runner.load_services(["admin"])
        handlers = [EventHandler(SampleEvent, self.handle_samples, consumer="samples")]
        service = replace(admin, handlers=handlers, routers=[], background_tasks=[])
        async with run_stack(None, names=["admin"], custom_services=[service], **self.settings) as stack:
            yield stack


def get_losses(stack, topic):
    records = [record for records in stack.published.values() for record in records]
    losses = [record.decode() for record in records if record.topic == RecordsLost.build_topic_name("", "")]
    return [loss for loss in losses if loss.topic == topic]


def get_lost_ranges(stack, topic):
    return [(loss.partition, loss.first_offset, loss.last_offset) for loss in get_losses(stack, topic)]
