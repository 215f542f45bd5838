"""`tocsin up --cluster`: supervises one process per service, Kafka and a reverse proxy."""

import os
import subprocess
import time
from collections.abc import Callable

from tocsin_cli.routes import ROUTES
from tocsin_cli.up.credentials import write_credentials
from tocsin_cli.up.executable import TOCSIN_COMMAND
from tocsin_cli.up.output import print_progress
from tocsin_cli.up.readiness import ReadinessServer
from tocsin_local.errors import LocalError
from tocsin_local.kafka import build_login_properties, start_kafka
from tocsin_local.ports import is_http_ok
from tocsin_local.proxy import Upstream, start_proxy
from tocsin_local.supervisor import Program, Supervisor
from tocsin_runtime.settings import Settings


def run_cluster(supervisor: Supervisor, settings: Settings, print_banner: Callable[[], None]) -> None:
    servers = ",".join(settings.kafka.bootstrap_servers)
    kafka = {"kafka": servers} if servers else _start_local_kafka(supervisor, settings)
    ports = {name: supervisor.data_directory.allocate_port(name) for name in ROUTES}
    readiness = ReadinessServer(supervisor.data_directory.allocate_port("readiness"), ports)

    upstreams = {name: Upstream(port, ROUTES[name]) for name, port in ports.items()}
    upstreams["rest"] = Upstream(ports["admin"], ["/"])
    upstreams["readiness"] = Upstream(readiness.port, ["= /readyz"])
    start_proxy(supervisor, settings.port, upstreams)
    supervisor.wait_until_ready()

    _run_migrations()
    print_progress(f"Starting {', '.join(ports)}")
    for index, (name, port) in enumerate(ports.items()):
        supervisor.start(
            _build_service_program(name, port, settings.metrics_port and settings.metrics_port + index)
        )
    supervisor.wait_until_ready()

    write_credentials(supervisor.data_directory, settings, kafka)
    readiness.start()
    print_banner()
    # Not signal.pause(): another thread can receive a signal, and its handler runs only when this one wakes.
    while True:
        time.sleep(0.5)


def _start_local_kafka(supervisor: Supervisor, settings: Settings) -> dict[str, str]:
    """Start a broker, set the TOCSIN_KAFKA__* variables, and return its entries for credentials.json."""
    print_progress("Starting Kafka")
    username, password = "tocsin", supervisor.data_directory.get_secret("kafka_password")
    # The broker has no replica, so a record survives a power failure only if it is fsynced before the
    # acknowledgement.
    properties = build_login_properties(username, password) | {"log.flush.interval.messages": 1}
    servers = start_kafka(supervisor, properties)
    os.environ.update(
        TOCSIN_KAFKA__BOOTSTRAP_SERVERS=servers,
        TOCSIN_KAFKA__SASL_MECHANISM="PLAIN",
        TOCSIN_KAFKA__SASL_USERNAME=username,
        TOCSIN_KAFKA__SASL_PASSWORD=password,
    )
    if "partitions" not in settings.kafka.model_fields_set:
        os.environ["TOCSIN_KAFKA__PARTITIONS"] = "2"
    return {"kafka": servers, "kafka_username": username, "kafka_password": password}


def _run_migrations() -> None:
    result = subprocess.run(
        [*TOCSIN_COMMAND, "migrate"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if result.returncode:
        raise LocalError(f"Could not prepare the database and topics:\n{result.stdout}")


def _build_service_program(name: str, port: int, metrics_port: int | None) -> Program:
    # With a static member id, a restarted consumer regains its partitions without waiting for the session
    # timeout.
    environment = os.environ | {"TOCSIN_KAFKA__INSTANCE_ID": f"up-{name}"}
    if metrics_port:
        environment["TOCSIN_METRICS_PORT"] = str(metrics_port)
    return Program(
        name,
        [*TOCSIN_COMMAND, "serve", name, "--port", str(port)],
        is_ready=lambda: is_http_ok(port, "/readyz"),
        options={"env": environment},
    )
