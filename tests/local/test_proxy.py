import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from tests.support.infrastructure import skip_without_kafka
from tocsin_local.ports import HOST, find_free_port
from tocsin_local.proxy import Upstream, start_proxy
from tocsin_local.supervisor import run_supervisor

first_event_received = threading.Event()


class UpstreamHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        size = len(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(f"{self.headers['Host']} {self.path} {size}".encode())

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"data: first\n\n")
        self.wfile.write(b"data: live\n\n" if first_event_received.wait(10) else b"data: buffered\n\n")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("proxy")


@pytest.fixture(scope="module")
def proxy(directory):
    with ThreadingHTTPServer((HOST, 0), UpstreamHandler) as service, run_supervisor(directory) as supervisor:
        threading.Thread(target=service.serve_forever, daemon=True).start()
        port = find_free_port()
        upstreams = {
            "live": Upstream(service.server_port, ["/v1/inbox"]),
            "down": Upstream(find_free_port(reserved=[port]), ["/"]),
        }
        with skip_without_kafka():
            start_proxy(supervisor, port, upstreams)
        supervisor.wait_until_ready()
        with httpx.Client(base_url=f"http://{HOST}:{port}", trust_env=False, timeout=30) as client:
            yield client
        service.shutdown()


def test_maximum_size_request_is_forwarded_unchanged(proxy):
    response = proxy.post("/v1/inbox/a%2Fb?c=%20", content=b"x" * 10 * 2**20)

    assert response.text == f"{HOST}:{proxy.base_url.port} /v1/inbox/a%2Fb?c=%20 {10 * 2**20}"


def test_event_stream_is_not_buffered(proxy):
    with proxy.stream("GET", "/v1/inbox/ada/stream") as response:
        lines = filter(None, response.iter_lines())
        assert next(lines) == "data: first"
        first_event_received.set()
        assert next(lines) == "data: live"


def test_unavailable_upstream_returns_503_without_logging_url(proxy, directory):
    response = proxy.post("/v1/unsubscribe/private-token.html", json={})

    assert (response.status_code, response.json()["status"]) == (503, 503)
    assert response.headers["Content-Type"] == "application/problem+json"
    assert response.headers["Retry-After"] == "1"
    assert "private-token" not in (directory / "logs/proxy.log").read_text()


@pytest.mark.parametrize("path", ["/v1/inbox/a%00b", "/v1/inbox/" + "a" * 20_000], ids=["NUL", "long"])
def test_malformed_url_returns_400_problem(proxy, path):
    response = proxy.get(path)

    assert response.status_code == 400
    assert "NUL byte" in response.json()["detail"]
