"""Loopback servers that receive notifications.

async with HttpSink() as sink, SmtpServer() as smtp_server:
    await api.create_recipient("ana", webhook=sink.url)
    await api.put("/v1/providers/smtp", build_smtp_provider(smtp_server))
    sink.queue_responses(503, ScriptedResponse(429, headers={"Retry-After": "5"}), HANG, DISCONNECT)
    [request] = await sink.wait_for_requests(1)
"""

import asyncio
import json
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from aiohttp import web

from tests.providers.support.smtp_server import SmtpServer
from tests.providers.support.vendor_server import DISCONNECT, HANG, ScriptedResponse
from tests.support.stack import wait_until

__all__ = ["DISCONNECT", "HANG", "HttpSink", "ScriptedResponse", "SmtpServer", "build_smtp_provider"]


def build_smtp_provider(server, **fields):
    return {"channel": "email", "type": "smtp", "settings": server.get_settings(), **fields}


@dataclass
class ReceivedRequest:
    path: str
    headers: Any
    body: bytes
    at: float

    @property
    def json(self):
        return json.loads(self.body)


class HttpSink:
    """Records every request. A request scripted to HANG gets a 204 when `release` is called."""

    def __init__(self):
        self.received = []
        self.default_response = 204
        """Used when no response is queued: a status, a ScriptedResponse, HANG or DISCONNECT."""
        self._script = deque()
        self._released = asyncio.Event()

    async def __aenter__(self):
        server = web.Server(self._handle_request, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.01)
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024).start()
        self.url = f"http://127.0.0.1:{self._runner.addresses[0][1]}"
        return self

    async def __aexit__(self, *_):
        await self._runner.cleanup()

    def queue_responses(self, *responses):
        self._script.extend(responses)

    def release(self):
        self._released.set()

    async def wait_for_requests(self, count, timeout=20):
        await wait_until(lambda: len(self.received) >= count, timeout)
        return self.received

    async def _handle_request(self, request):
        self.received.append(
            ReceivedRequest(request.path, request.headers, await request.content.read(), time.monotonic())
        )
        response = self._script.popleft() if self._script else self.default_response
        if response is DISCONNECT:
            request.transport.abort()
        if response is HANG:
            await self._released.wait()
        if isinstance(response, ScriptedResponse):
            body = response.body if isinstance(response.body, str | bytes) else json.dumps(response.body)
            return web.Response(status=response.status, body=body, headers=response.headers)
        return web.Response(status=response if isinstance(response, int) else 204)
