"""Runs the commands and environments rendered by Compose and the chart as local processes."""

import asyncio
import re
import subprocess
from collections import Counter
from contextlib import asynccontextmanager
from types import SimpleNamespace

import asyncpg
import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.tools import ROOT, get_pod_spec, render_chart, render_compose_services
from tests.support.sinks import SmtpServer
from tests.support.stack import TenantApi
from tocsin.models.base import CHANNELS
from tocsin_cli.routes import ROUTES
from tocsin_local.ports import HOST

pytestmark = pytest.mark.timeout(400)


@asynccontextmanager
async def create_tenant(simulator, admin_key, smtp_server, **settings):
    """Create a tenant, an API key, an SMTP provider and a recipient through the proxy, as documented."""
    await asyncio.to_thread(simulator.supervisor.wait_until_ready)
    async with httpx.AsyncClient(
        base_url=f"http://{HOST}:{simulator.ports['proxy']}", trust_env=False, timeout=30
    ) as http:
        admin = TenantApi(SimpleNamespace(http=http), "acme", admin_key)
        await admin.put("/v1/tenants/acme", {"name": "Acme"})
        key = await admin.post("/v1/keys", {"tenant": "acme", "scopes": ["trigger", "read", "manage"]})
        api = admin.with_key(key["key"])
        settings = smtp_server.get_settings() | {"from": "hi@example.com"} | settings
        await api.put("/v1/providers/mail", {"channel": "email", "type": "smtp", "settings": settings})
        await api.create_recipient("ana", email="ana@example.com")
        yield api


async def assert_delivery(api, smtp_server):
    """Assert that a workflow that involves all eight services is delivered.

    The request to /v1/exports verifies the internal URL at which the admin service calls the other services.
    """
    await api.create_workflow("hello", "in_app", {"delay": "1ms"}, "email")
    trigger = await api.trigger("hello", data={"text": "It works"})
    await api.wait_for_messages(2, "sent", trigger_id=trigger)
    assert [item.message["Subject"] for item in smtp_server.received] == ["It works"]
    assert "It works" in (await api.request("GET", "/v1/exports/ana")).text
    assert "/v1/trigger" in (await api.get("/openapi.json"))["paths"]
    assert (await api.request("GET", "/metrics")).status_code == 404


async def list_database_logins(infrastructure, database):
    sql = "SELECT application_name, usename FROM pg_stat_activity WHERE datname = $1 AND usename IS NOT NULL"
    return set(map(tuple, await infrastructure.superuser.fetch(sql, database)))


async def test_compose_delivers_a_message(simulator, infrastructure):
    services = render_compose_services()
    simulator.resolve_path("/secrets").mkdir()
    simulator.resolve_path("/etc/tocsin/secrets.sh").symlink_to(ROOT / "deploy/compose/secrets.sh")
    secrets_command = [simulator.rewrite_locations(word) for word in services["secrets"]["entrypoint"]]
    subprocess.run(secrets_command, check=True)
    postgres_env = services["postgres"]["environment"]
    password = simulator.resolve_path(postgres_env["POSTGRES_PASSWORD_FILE"]).read_text()
    user, database = postgres_env["POSTGRES_USER"], postgres_env["POSTGRES_DB"]
    await infrastructure.superuser.execute(f"CREATE USER {user} SUPERUSER PASSWORD '{password}'")
    await infrastructure.superuser.execute(f"CREATE DATABASE {database} OWNER {user}")
    subprocess.run(secrets_command, check=True)  # A second run, as on restart, must preserve the secrets.

    served = {name: item for name, item in services.items() if (item["command"] or [""])[0] == "serve"}
    for name, item in served.items():
        simulator.allocate_port(name, name, *(item["networks"]["default"] or {}).get("aliases", []))
    simulator.allocate_port("proxy", "proxy", "localhost")
    simulator.addresses[services["mailpit"]["networks"]["mail"]["ipv4_address"]] = HOST

    simulator.run_command(services["migrate"]["command"], services["migrate"]["environment"])
    for name, item in served.items():
        simulator.start_service(name, item["command"], item["environment"])
    [configuration] = services["proxy"]["volumes"]
    simulator.start_proxy(services["proxy"]["entrypoint"], (ROOT / configuration["source"]).read_text())

    admin_key = simulator.run_command(["admin-key"], services["admin"]["environment"])
    async with SmtpServer() as smtp_server, create_tenant(simulator, admin_key, smtp_server) as api:
        await assert_delivery(api, smtp_server)
    assert await list_database_logins(infrastructure, database) == {
        (f"tocsin_{name}", f"{database}_{name}") for name in ROUTES
    }


def assert_keda_queries_match(metrics, values):
    """Assert that each KEDA query of the email sender matches a series in `metrics`.

    Prometheus adds the namespace and job labels.
    """
    samples = [sample for family in text_string_to_metric_families(metrics) for sample in family.samples]
    scaled = render_chart(values | {"keda": {"enabled": True, "prometheusAddress": "http://prometheus"}})
    for trigger in scaled["ScaledObject"]["tocsin-sender-email"]["spec"]["triggers"]:
        selector = r'(\w+){namespace="default",job="tocsin-sender",(\w+)=~?"(.*)"}'
        name, label, pattern = re.search(selector, trigger["metadata"]["query"]).groups()
        assert any(item.name == name and re.fullmatch(pattern, item.labels[label]) for item in samples), name


class PortRecordingSmtpServer(SmtpServer):
    def __init__(self):
        super().__init__()
        self.ports = []

    async def handle_DATA(self, server, session, envelope):
        self.ports.append(session.peer[1])
        await asyncio.sleep(0.1)
        return await super().handle_DATA(server, session, envelope)


async def test_chart_delivers_with_two_senders_tls_and_per_service_roles(simulator, infrastructure):
    values = {
        "publicUrl": "https://notify.example.com",
        "database": {"host": HOST, "port": infrastructure.port, "name": "notify", "user": "owner"}
        | {"sslMode": "verify-full", "caSecret": "authority"},
        "kafka": {
            "bootstrapServers": [infrastructure.secure_kafka],
            "tls": {"enabled": True, "caSecret": "authority", "clientSecret": "client"},
            "sasl": {"mechanism": "SCRAM-SHA-512", "username": "tocsin"},
        },
        "outboundAllow": [f"{HOST}/32"],
        "services": {"ingestion": {"replicas": 1}, "ledger": {"database": {"name": "history"}}},
        "senders": {name: {"enabled": False} for name in CHANNELS if name != "in_app"}
        | {"email": {"replicas": 2}},
    }
    client = infrastructure.authority.issue_cert("tocsin.example.com")
    secrets = {
        "tocsin": {f"{name}-password": f"{name}'s p@ss/w%rd" for name in [*ROUTES, "database"]}
        | {"secret-key": "0123456789abcdef" * 2, "kafka-password": infrastructure.kafka_password},
        "authority": {"ca.crt": infrastructure.authority.cert_pem.bytes()},
        "client": {"tls.crt": client.cert_chain_pems[0].bytes(), "tls.key": client.private_key_pem.bytes()},
    }
    await infrastructure.superuser.execute(
        f"CREATE USER owner CREATEROLE PASSWORD $${secrets['tocsin']['database-password']}$$"
    )
    for database in ("notify", "history"):
        await infrastructure.superuser.execute(f"CREATE DATABASE {database} OWNER owner")

    def prepare_container(pod, container):
        """Write the container's mounted secrets, and return its arguments and environment."""
        volumes = {volume["name"]: volume.get("secret") for volume in pod["volumes"]}
        for mount in container["volumeMounts"]:
            for name, content in (
                secrets[secret["secretName"]].items() if (secret := volumes[mount["name"]]) else ()
            ):
                simulator.resolve_path(f"{mount['mountPath']}/{name}").write_bytes(content)
        env = {}
        for variable in container["env"]:
            if "value" in variable:
                env[variable["name"]] = variable["value"]
            elif not (source := variable["valueFrom"]["secretKeyRef"])["optional"]:
                env[variable["name"]] = secrets[source["name"]][source["key"]]
        return container["args"], env

    def run_job(name):
        pod = get_pod_spec(objects["Job"][name])
        for container in [*pod["initContainers"], *pod["containers"]]:
            simulator.run_command(*prepare_container(pod, container))

    objects = render_chart(values)
    proxy, pods = get_pod_spec(objects["Deployment"].pop("tocsin-proxy")), {}
    for name, deployment in objects["Deployment"].items():
        labels = deployment["spec"]["template"]["metadata"]["labels"].items()
        hosts = [
            host for host, item in objects["Service"].items() if item["spec"]["selector"].items() <= labels
        ]
        for replica in range(deployment["spec"]["replicas"]):
            simulator.allocate_port(f"{name}-{replica}", *hosts)
            pods[f"{name}-{replica}"] = prepare_container(
                get_pod_spec(deployment), *get_pod_spec(deployment)["containers"]
            )
    simulator.allocate_port("proxy", "tocsin-proxy")

    run_job("tocsin-migrate")
    for name, (arguments, env) in pods.items():
        simulator.start_service(name, arguments, env)
    simulator.start_proxy(
        proxy["containers"][0]["command"], objects["ConfigMap"]["tocsin-proxy"]["data"]["nginx.conf"]
    )

    admin_key = simulator.run_command(["admin-key"], pods["tocsin-admin-0"][1])
    async with (
        PortRecordingSmtpServer() as smtp_server,
        create_tenant(simulator, admin_key, smtp_server, connections=4) as api,
    ):
        await assert_delivery(api, smtp_server)

        recipients = [{"id": f"p{number}", "email": f"p{number}@example.com"} for number in range(100)]
        await api.create_workflow("news", "email")
        await api.wait_for_messages(100, "sent", trigger_id=await api.trigger("news", recipients))
        assert Counter(item.to[0] for item in smtp_server.received[1:]) == Counter(
            item["email"] for item in recipients
        )
        for replica in range(2):
            sender = psutil.Process(
                simulator.supervisor.data_directory.read_json("pids.json")[f"tocsin-sender-email-{replica}"]
            )
            sender_ports = {item.laddr.port for item in sender.net_connections()}
            assert sum(port in sender_ports for port in smtp_server.ports) >= 10
        metrics = await api.stack.http.get(
            f"http://{HOST}:{simulator.ports['tocsin-sender-email-0-metrics']}/metrics"
        )
        assert_keda_queries_match(metrics.text, values)
    run_job("tocsin-check")

    assert await list_database_logins(infrastructure, "history") == {("tocsin_ledger", "history_ledger")}
    assert await list_database_logins(infrastructure, "notify") == {
        (f"tocsin_{n}", f"notify_{n}") for n in ROUTES if n != "ledger"
    }
    login = {"user": "notify_policy", "password": secrets["tocsin"]["policy-password"]}
    policy = await asyncpg.connect(host=HOST, port=infrastructure.port, database="notify", **login)
    with pytest.raises(asyncpg.InsufficientPrivilegeError):
        await policy.execute("SELECT FROM tocsin_sender.data_key")
    await policy.close()
