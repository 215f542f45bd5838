"""The cluster's /readyz endpoint, which returns 200 only if every service is ready."""

import json
import threading
from collections.abc import Mapping
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tocsin_local.ports import HOST, is_http_ok


class ReadinessServer:
    def __init__(self, port: int, services: Mapping[str, int]) -> None:
        self.port = port
        self._services = services

    def start(self) -> None:
        """Start serving /readyz in a thread. Until this call, the proxy cannot connect and returns 503."""
        services = self._services

        class ReadinessHandler(BaseHTTPRequestHandler):
            def do_GET(self) -> None:
                unready_services = [
                    name for name, port in services.items() if not is_http_ok(port, "/readyz")
                ]
                with suppress(ConnectionError):  # The client disconnected.
                    _write_response(self, unready_services)

            do_HEAD = do_GET

            def log_message(self, format: str, *args: object) -> None:
                pass

        server = ThreadingHTTPServer((HOST, self.port), ReadinessHandler)
        threading.Thread(target=server.serve_forever, daemon=True).start()


def _write_response(request: BaseHTTPRequestHandler, unready_services: list[str]) -> None:
    body: dict[str, object] = {"status": "ok"}
    status, content_type = HTTPStatus.OK, "application/json"
    if unready_services:
        status, content_type = HTTPStatus.SERVICE_UNAVAILABLE, "application/problem+json"
        body = {
            "title": status.phrase,
            "status": status,
            "detail": f"Not ready: {', '.join(unready_services)}.",
        }
    request.send_response(status)
    request.send_header("Content-Type", content_type)
    request.end_headers()
    request.wfile.write(json.dumps(body).encode())
