import json
import signal
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import psutil
import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType
from aiokafka.errors import KafkaError

from benchmarks.harness.tocsin_system import build_kafka_options
from tests.local.smoke_scenario import DEAL, assert_delivered_on_all_channels
from tests.support.processes import is_running, run_tocsin_up, wait_until_sync
from tocsin_cli.routes import ROUTES
from tocsin_local.ports import HOST

TRIGGER_COUNT = 5000
RECIPIENT_COUNT = 100
BATCH_SIZE = 50


class WebhookRecordingHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.webhook_ids[int(body["data"]["number"])].add(self.headers["webhook-id"])
        self.send_response(204)
        self.end_headers()

    def log_message(self, *args):
        pass


class WebhookRecordingServer(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self):
        super().__init__((HOST, 0), WebhookRecordingHandler)
        self.webhook_ids = defaultdict(set)

    def handle_error(self, request, address):
        """Ignore the connection resets caused by a killed sender."""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with run_tocsin_up(tmp_path_factory.mktemp("cluster"), "--cluster") as up:
        yield up
        started = up.pids
        # As `kill %1` does after Ctrl-Z. Any thread can then receive the SIGTERM.
        up.process.send_signal(signal.SIGSTOP)
        wait_until_sync(lambda: psutil.Process(up.process.pid).status() == psutil.STATUS_STOPPED)
        up.process.terminate()
        assert up.stop(signal.SIGCONT) == 0
        assert not any(map(is_running, started.values()))


@pytest.fixture
def sink():
    with WebhookRecordingServer() as sink:
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        yield sink
        sink.shutdown()


def request_with_retry(api, method, path, **arguments):
    """Send a request, retrying on connection errors and 503 until the service has restarted."""

    def try_request():
        try:
            response = api.request(method, path, **arguments)
        except httpx.TransportError:
            return None
        return response.status_code != 503 and response.raise_for_status()

    return wait_until_sync(try_request).json()


def test_each_service_runs_in_separate_process_behind_proxy(cluster):
    assert set(cluster.pids) == {*ROUTES, "postgres", "kafka", "proxy"}
    assert cluster.credentials["kafka"].startswith(HOST)
    with cluster.create_client() as api:
        assert {"/v1/trigger", "/v1/messages", "/v1/keys"} <= set(api.get("/openapi.json").json()["paths"])
        assert api.get("/no-such-path").json()["status"] == 404


async def test_broker_requires_password_and_flushes_every_write(cluster):
    options = build_kafka_options(cluster.credentials)
    for invalid_login in ({"security_protocol": "PLAINTEXT"}, {"sasl_plain_password": "wrong"}):
        admin = AIOKafkaAdminClient(**options | invalid_login)
        with pytest.raises(KafkaError):
            await admin.start()
        await admin.close()
    admin = AIOKafkaAdminClient(**options)
    await admin.start()
    topic = ConfigResource(ConfigResourceType.TOPIC, "tocsin.stops", {"flush.messages": None})
    [response] = await admin.describe_configs([topic])
    await admin.close()
    assert response.resources[0][4][0][:2] == ("flush.messages", "1")


async def test_cloudevent_from_source_topic_is_delivered_on_all_channels(cluster):
    options = build_kafka_options(cluster.credentials)
    kafka = AIOKafkaAdminClient(**options)
    await kafka.start()
    await kafka.create_topics([NewTopic("crm.events", 1, 1)])
    await kafka.close()
    event = {"specversion": "1.0", "source": "crm", "id": "1", "type": "deal.won", "data": DEAL}

    with cluster.create_client() as api, cluster.create_client("admin_key") as admin:
        async with (
            assert_delivered_on_all_channels(api),
            AIOKafkaProducer(**options) as producer,
        ):
            admin.put("/v1/sources/crm.events", json={"tenant": "default"}).raise_for_status()
            await producer.send_and_wait("crm.events", json.dumps(event).encode())


def test_oversized_body_returns_413_from_service(cluster):
    with cluster.create_client() as api:
        response = api.post("/v1/trigger", json={"data": "x" * 11 * 2**20})

    assert response.status_code == 413
    assert "10 MiB" in response.text


def test_proxy_restarts_after_sigkill(cluster):
    cluster.kill("proxy")

    cluster.wait_until_ready()
    assert is_running(cluster.pids["proxy"])


@pytest.mark.timeout(300)
def test_sigkill_of_each_service_loses_no_triggers(cluster, sink):
    with cluster.create_client() as api:
        define_workflow(api, f"http://{HOST}:{sink.server_port}")
        # Kill each service just after a batch is accepted, while its messages are in flight.
        starts = range(0, TRIGGER_COUNT, BATCH_SIZE)
        # Kill downstream services first, so that each service still has pending work when it is killed.
        kill_order = ("sender", "ledger", "inbox", "renderer", "policy", "scheduler", "admin", "ingestion")
        assert set(kill_order) == set(ROUTES)
        service_by_offset = dict(zip(starts[20::10], kill_order, strict=True))
        for start in starts:
            triggers = [build_trigger(number) for number in range(start, start + BATCH_SIZE)]
            items = request_with_retry(api, "POST", "/v1/trigger/batch", json={"triggers": triggers})["items"]
            assert all("trigger_id" in item for item in items)
            if start in service_by_offset:
                wait_until_sync(lambda: sink.webhook_ids)
                cluster.kill(service_by_offset[start])
        cluster.wait_until_ready()

        def get_counts():
            return request_with_retry(api, "GET", "/v1/stats?workflow=shipped")["counts"]

        # The killed sender's deliveries are retried when their leases expire.
        wait_until_sync(lambda: get_counts().get("sent", 0) >= 2 * TRIGGER_COUNT, 150)
        assert get_counts() == {"sent": 2 * TRIGGER_COUNT}
        unread = [
            request_with_retry(api, "GET", f"/v1/inbox/u{number}")["unread"]
            for number in range(RECIPIENT_COUNT)
        ]

    assert unread == [TRIGGER_COUNT // RECIPIENT_COUNT] * RECIPIENT_COUNT
    assert set(sink.webhook_ids) == set(range(TRIGGER_COUNT))
    assert all(len(ids) == 1 for ids in sink.webhook_ids.values())


def define_workflow(api, url):
    """Create a workflow that involves every service: a webhook, a delay and an inbox item."""
    recipients = [{"id": f"u{number}", "webhook": url} for number in range(RECIPIENT_COUNT)]
    channels = {
        "webhook": {"json": {"number": "{{ data.number }}"}},
        "in_app": {"title": "Shipped", "text": "Order {{ data.number }}"},
    }
    steps = [{"channel": "webhook"}, {"delay": "1s"}, {"channel": "in_app"}]
    request_with_retry(api, "POST", "/v1/recipients", json={"recipients": recipients})
    request_with_retry(api, "PUT", "/v1/templates/shipped", json={"channels": channels})
    request_with_retry(api, "PUT", "/v1/workflows/shipped", json={"steps": steps})


def build_trigger(number):
    to, key = f"u{number % RECIPIENT_COUNT}", f"order-{number}"
    return {"workflow": "shipped", "to": [to], "data": {"number": number}, "idempotency_key": key}
