"""An HTTP and SMTP server that records the first arrival time of each `ref-RUN-NUMBER` reference."""

import asyncio
import re
import sys
import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Self, cast

import uvloop
from aiohttp import web

from tocsin_local.ports import HOST, is_listening
from tocsin_local.supervisor import Program, Supervisor, Tier

ENDPOINTS = 50
SLOW_SECONDS = 0.2
REFERENCE = re.compile(rb"ref-([0-9a-f]+)-(\d+)")

arrivals: dict[str, dict[int, float]] = defaultdict(dict)
duplicates: Counter[str] = Counter()


@dataclass(frozen=True)
class SinkProcess:
    """The driver's handle to the sink process."""

    smtp_port: int
    http_ports: list[int]

    @classmethod
    def start(cls, supervisor: Supervisor) -> Self:
        ports = [supervisor.data_directory.allocate_port(f"sink-{number}") for number in range(1 + ENDPOINTS)]
        command = [sys.executable, "-m", "benchmarks.harness.sink", *map(str, ports)]
        supervisor.start(Program("sink", command, lambda: is_listening(ports[-1]), Tier.STORAGE))
        return cls(ports[0], ports[1:])

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.http_ports[0]}"

    def get_slow_url(self, number: int) -> str:
        return f"http://{HOST}:{self.http_ports[number % ENDPOINTS]}/slow"


def record_arrival(message: bytes) -> None:
    match = REFERENCE.search(message)
    if match is None:
        raise ValueError(f"The message contains no reference: {message[:200]!r}")
    run_id, number = match[1].decode(), int(match[2])
    if number in arrivals[run_id]:
        duplicates[run_id] += 1
    else:
        # The monotonic clock is system-wide, so this time is comparable with the load driver's times.
        arrivals[run_id][number] = time.monotonic()


async def handle_delivery(request: web.Request) -> web.Response:
    record_arrival(await request.read())
    return web.Response(body=b'{"id":"1"}', content_type="application/json")


async def handle_slow_delivery(request: web.Request) -> web.Response:
    await asyncio.sleep(SLOW_SECONDS)
    return await handle_delivery(request)


async def handle_report(request: web.Request) -> web.Response:
    run_id = request.match_info["run"]
    times = arrivals[run_id] if "times" in request.query else {}
    return web.json_response(
        {"count": len(arrivals[run_id]), "duplicates": duplicates[run_id], "times": times}
    )


class SmtpSinkProtocol(asyncio.Protocol):
    """A minimal SMTP server that accepts all email. A full server would use more CPU than the sender."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.write = cast(asyncio.Transport, transport).write
        self.buffer = b""
        self.in_message = False
        self.write(b"220 sink\r\n")

    def data_received(self, data: bytes) -> None:
        self.buffer += data
        while (terminator := b"\r\n.\r\n" if self.in_message else b"\r\n") in self.buffer:
            part, _, self.buffer = self.buffer.partition(terminator)
            self.write(self.build_reply(part))

    def build_reply(self, part: bytes) -> bytes:
        if self.in_message:
            record_arrival(part)
        self.in_message = part.upper() == b"DATA"
        if self.in_message:
            return b"354 go on\r\n"
        return b"221 bye\r\n" if part.upper() == b"QUIT" else b"250 ok\r\n"


async def serve_sink(smtp_port: int, *http_ports: int) -> None:
    app = web.Application()
    app.add_routes(
        [
            web.post("/deliver", handle_delivery),
            web.post("/slow", handle_slow_delivery),
            web.get("/runs/{run}", handle_report),
        ]
    )
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    smtp = await asyncio.get_running_loop().create_server(SmtpSinkProtocol, HOST, smtp_port)
    for port in http_ports:
        await web.TCPSite(runner, HOST, port, backlog=2048).start()
    await smtp.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve_sink(*map(int, sys.argv[1:])))
