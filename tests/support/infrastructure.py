"""Real PostgreSQL and Kafka: in containers if Docker is available, otherwise as `tocsin up` starts them."""

import asyncio
import functools
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import docker
import pytest
from aiokafka.admin import AIOKafkaAdminClient

from tocsin_local.errors import ProgramUnavailableError
from tocsin_local.kafka import start_kafka
from tocsin_local.postgres import start_postgres
from tocsin_local.supervisor import run_supervisor

# Tests that crash PostgreSQL start their own server, with the durable defaults.
_NO_FSYNC = {"fsync": "off", "synchronous_commit": "off", "full_page_writes": "off"}


@contextmanager
def run_postgres():
    """Start PostgreSQL, and yield the superuser's URL."""
    if _is_docker_available():
        from testcontainers.community.postgres import PostgresContainer

        container = PostgresContainer("postgres:18", driver=None)
        options = " ".join(f"-c {name}={value}" for name, value in _NO_FSYNC.items())
        with container.with_command(f"postgres -c max_connections=300 {options}"):
            yield container.get_connection_url()
    else:
        with _run_temporary_supervisor() as supervisor:
            url = start_postgres(supervisor, _NO_FSYNC)
            supervisor.wait_until_ready()
            yield url


@contextmanager
def run_kafka():
    """Start a broker without automatic topic creation, and yield its bootstrap servers."""
    if _is_docker_available():
        from testcontainers.community.kafka import KafkaContainer

        container = KafkaContainer().with_kraft()
        with container.with_env("KAFKA_AUTO_CREATE_TOPICS_ENABLE", "false"):
            yield container.get_bootstrap_server()
    else:
        with _run_temporary_supervisor() as supervisor:
            with skip_without_kafka():
                servers = start_kafka(supervisor)
            supervisor.wait_until_ready()
            yield servers


def delete_all_topics(bootstrap_servers):
    async def delete_topics():
        admin = AIOKafkaAdminClient(bootstrap_servers=bootstrap_servers)
        await admin.start()
        try:
            if topics := [topic for topic in await admin.list_topics() if not topic.startswith("__")]:
                await admin.delete_topics(topics)
            while set(topics) & set(await admin.list_topics()):
                await asyncio.sleep(0.05)
        finally:
            await admin.close()

    # asyncio.run would replace the event loop that this thread's tests share.
    with ThreadPoolExecutor(1) as executor:
        executor.submit(asyncio.run, delete_topics()).result()


@contextmanager
def skip_without_kafka():
    """Skip the test if Kafka or a related program cannot be installed. In CI, fail it."""
    try:
        yield
    except ProgramUnavailableError as error:
        end_test = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        end_test(f"Kafka is not available on this machine. {error}")


@contextmanager
def _run_temporary_supervisor():
    with (
        tempfile.TemporaryDirectory(prefix="tocsin-test-") as directory,
        run_supervisor(Path(directory)) as supervisor,
    ):
        yield supervisor


@functools.cache
def _is_docker_available():
    try:
        with closing(docker.from_env(timeout=5)) as client:
            return client.ping()
    except docker.errors.DockerException, OSError:
        return False
