"""One broker for this package, with an authorizer, automatic topic creation and frequent log compaction."""

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient

from tests.kafka.support import BrokerAdmin
from tests.support.infrastructure import skip_without_kafka
from tocsin_local.kafka import generate_cluster_id, start_broker
from tocsin_local.supervisor import run_supervisor
from tocsin_runtime.bus.kafka.aiokafka_patches import apply_patches


@pytest.fixture(scope="package")
def bootstrap_servers(tmp_path_factory):
    with run_supervisor(tmp_path_factory.mktemp("kafka")) as supervisor:
        port, controller_port = map(supervisor.data_directory.allocate_port, ["kafka", "kafka-controller"])
        properties = {
            "node.id": 1,
            "controller.quorum.voters": f"1@127.0.0.1:{controller_port}",
            "listeners": f"PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller_port}",
            "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
            "allow.everyone.if.no.acl.found": "true",
            "auto.create.topics.enable": "true",
            "log.cleaner.backoff.ms": 100,
        }
        with skip_without_kafka():
            start_broker(supervisor, "kafka", port, generate_cluster_id(), properties)
        supervisor.wait_until_ready()
        yield f"127.0.0.1:{port}"


@pytest.fixture(scope="package")
async def broker(bootstrap_servers):
    apply_patches()
    admin = AIOKafkaAdminClient(bootstrap_servers=bootstrap_servers)
    await admin.start()
    async with AIOKafkaProducer(bootstrap_servers=bootstrap_servers) as producer:
        yield BrokerAdmin(bootstrap_servers, admin, producer)
    await admin.close()
