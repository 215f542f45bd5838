"""The deployment under test: a cluster with two replicas of each service, or `tocsin up`."""

import asyncio
import os
import subprocess
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import asyncpg

from chaos.infrastructure.fault_proxy import FaultProxy
from chaos.infrastructure.process_controller import ProcessController, run_process_controller
from tocsin_cli.routes import ROUTES
from tocsin_cli.up.executable import TOCSIN_COMMAND
from tocsin_local.data_directory import DataDirectory
from tocsin_local.kafka import generate_cluster_id, start_broker
from tocsin_local.ports import HOST, is_http_ok
from tocsin_local.postgres import start_postgres
from tocsin_local.supervisor import Program

SERVICES = tuple(ROUTES)
REPLICAS = ("a", "b")
"""Replica `a` uses static group membership. `b` does not, and connects through the fault proxies."""
ReplicaLayout = Mapping[str, str]
"""The replica letters to run, by service name. A service that is not listed runs both replicas."""


@dataclass
class Deployment:
    controller: ProcessController
    ports: dict[str, dict[str, int]]
    """HTTP ports by service, then by process name."""
    admin_key: str
    database_url: str
    brokers: dict[str, str] = field(default_factory=dict)
    """Broker addresses by process name."""
    proxies: dict[str, list[FaultProxy]] = field(default_factory=dict)
    """The fault proxies in front of "postgres" and "kafka"."""

    @property
    def bootstrap_servers(self) -> str:
        return ",".join(self.brokers.values())

    def list_replicas(self, *services: str) -> list[str]:
        return [name for service in services for name in self.ports[service]]

    @asynccontextmanager
    async def connect_database(self) -> AsyncIterator[asyncpg.Connection[asyncpg.Record]]:
        connection = await asyncpg.connect(self.database_url)
        try:
            yield connection
        finally:
            await connection.close()


def _build_environment(**settings: str) -> dict[str, str]:
    """Build an environment without inherited TOCSIN_* variables, which could point to a real database."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("TOCSIN_")}
    return inherited | {f"TOCSIN_{name.upper()}": value for name, value in settings.items()}


def _start_postgres(controller: ProcessController) -> str:
    # Commit timestamps show when the policy service recorded each cancellation.
    return start_postgres(controller, {"track_commit_timestamp": "on"})


def _start_brokers(controller: ProcessController, count: int) -> tuple[dict[str, str], list[FaultProxy]]:
    allocate_port = controller.data_directory.allocate_port
    cluster_id, node_ids = generate_cluster_id(), range(1, count + 1)
    voters = {node_id: allocate_port(f"controller-{node_id}") for node_id in node_ids}
    brokers, proxies = {}, []
    for node_id in node_ids:
        name = f"kafka-{node_id}"
        direct = allocate_port(name)
        proxy = FaultProxy(allocate_port(f"{name}-proxy"), allocate_port(f"{name}-proxied"))
        common_listeners = f"PLAINTEXT://{HOST}:{direct},CONTROLLER://{HOST}:{voters[node_id]}"
        broker_config = {
            "node.id": node_id,
            "controller.quorum.voters": ",".join(f"{id}@{HOST}:{voters[id]}" for id in node_ids),
            "listeners": f"{common_listeners},PROXIED://{HOST}:{proxy.target}",
            "advertised.listeners": f"{common_listeners},PROXIED://{HOST}:{proxy.port}",
            "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,PROXIED:PLAINTEXT",
            "offsets.topic.replication.factor": count,
            # Kafka's defaults. With the local broker's shorter timeout, busy brokers would fence each other.
            "broker.session.timeout.ms": 9000,
            "broker.heartbeat.interval.ms": 2000,
            # Every write makes the leader read all partitions of the followers' fetchers, even the idle ones.
            "num.replica.fetchers": 8,
            "replica.fetch.wait.max.ms": 3000,
        }
        start_broker(controller, name, direct, cluster_id, broker_config)
        brokers[name] = f"{HOST}:{direct}"
        proxies.append(proxy)
    return brokers, proxies


def _start_storage(controller: ProcessController, broker_count: int, layout: ReplicaLayout) -> Deployment:
    brokers, kafka_proxies = _start_brokers(controller, broker_count)
    url, data_directory = _start_postgres(controller), controller.data_directory
    postgres_proxy = FaultProxy(
        data_directory.allocate_port("postgres-proxy"), data_directory.read_json("ports.json")["postgres"]
    )
    names = {
        service: [f"{service}-{replica}" for replica in layout.get(service, REPLICAS)] for service in SERVICES
    }
    ports = {
        service: {name: data_directory.allocate_port(name) for name in names[service]} for service in SERVICES
    }
    admin_key = subprocess.check_output(
        [*TOCSIN_COMMAND, "admin-key"], env=_build_common_environment(data_directory), text=True
    ).strip()
    controller.wait_until_ready()
    return Deployment(
        controller, ports, admin_key, url, brokers, {"postgres": [postgres_proxy], "kafka": kafka_proxies}
    )


def _build_common_environment(data_directory: DataDirectory) -> dict[str, str]:
    return _build_environment(
        env="development",
        secret_key=data_directory.get_secret("secret_key"),
        public_url="http://tocsin.test",
        kafka__partitions="2",
    )


def _start_services(deployment: Deployment) -> None:
    [proxy] = deployment.proxies["postgres"]
    common = _build_common_environment(deployment.controller.data_directory)
    direct = common | {
        "TOCSIN_DATABASE_URL": deployment.database_url,
        "TOCSIN_KAFKA__BOOTSTRAP_SERVERS": deployment.bootstrap_servers,
        "TOCSIN_KAFKA__REPLICATION_FACTOR": str(len(deployment.brokers)),
    }
    proxied = common | {
        "TOCSIN_DATABASE_URL": deployment.database_url.replace(f":{proxy.target}/", f":{proxy.port}/"),
        "TOCSIN_KAFKA__BOOTSTRAP_SERVERS": ",".join(
            f"{HOST}:{kafka_proxy.port}" for kafka_proxy in deployment.proxies["kafka"]
        ),
    }
    subprocess.run([*TOCSIN_COMMAND, "migrate"], env=direct, stdout=subprocess.DEVNULL, check=True)
    for service, ports in deployment.ports.items():
        for name, port in ports.items():
            environment = proxied if name.endswith("-b") else direct | {"TOCSIN_KAFKA__INSTANCE_ID": name}
            command = [*TOCSIN_COMMAND, "serve", service, f"--port={port}"]
            is_ready = partial(is_http_ok, port, "/readyz")
            deployment.controller.start(Program(name, command, is_ready, options={"env": environment}))
    deployment.controller.wait_until_ready()


@asynccontextmanager
async def run_cluster(
    path: Path, brokers: int, layout: ReplicaLayout | None = None
) -> AsyncIterator[Deployment]:
    async with AsyncExitStack() as proxies, run_process_controller(path) as controller:
        deployment = await asyncio.to_thread(_start_storage, controller, brokers, layout or {})
        for proxy in (*deployment.proxies["postgres"], *deployment.proxies["kafka"]):
            proxies.callback((await proxy.open()).close)
        await asyncio.to_thread(_start_services, deployment)
        yield deployment


@asynccontextmanager
async def run_tocsin_up(path: Path) -> AsyncIterator[Deployment]:
    """Run `tocsin up`, with its embedded PostgreSQL, as the program `up`."""
    async with run_process_controller(path) as controller:
        data_directory, port = DataDirectory(path / "up"), controller.data_directory.allocate_port("up")
        command = [*TOCSIN_COMMAND, "up", f"--port={port}", f"--data-dir={data_directory.path}"]
        environment = _build_environment(cache_dir=os.environ.get("TOCSIN_CACHE_DIR", ""))
        controller.start(
            Program("up", command, partial(is_http_ok, port, "/readyz"), options={"env": environment})
        )
        await asyncio.to_thread(controller.wait_until_ready)
        password = data_directory.get_secret("postgres")
        database_port = data_directory.read_json("ports.json")["postgres"]
        url = f"postgresql://postgres:{password}@{HOST}:{database_port}/postgres"
        yield Deployment(
            controller, {service: {"up": port} for service in SERVICES}, _read_admin_key(data_directory), url
        )


def _read_admin_key(data_directory: DataDirectory) -> str:
    return str(data_directory.read_json("credentials.json")["admin_key"])
