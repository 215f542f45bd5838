"""Measure how a second email sender scales with a slow provider: `python -m benchmarks.second_sender`."""

import asyncio
import time

import uvloop

from benchmarks.harness import sink
from benchmarks.harness.fixtures import start_tocsin
from benchmarks.harness.tocsin_system import TocsinSystem
from benchmarks.harness.workloads import WORKLOADS, BenchmarkTrigger
from tocsin_local.ports import HOST

EMAIL_COUNT = 2000
REPEATS = 3
PROVIDER_LATENCY_SECONDS = 0.2


class SlowSmtpProtocol(sink.SmtpSinkProtocol):
    def build_reply(self, part: bytes) -> bytes:
        was_message, reply = self.in_message, super().build_reply(part)
        if not was_message:
            return reply
        asyncio.get_running_loop().call_later(PROVIDER_LATENCY_SECONDS, self.write, reply)
        return b""


async def measure_senders(system: TocsinSystem, senders: int) -> None:
    run, started_at = str(senders), time.monotonic()
    for first in range(0, EMAIL_COUNT, 1000):
        await system.submit_triggers([BenchmarkTrigger(run, number) for number in range(first, first + 1000)])
    await system.wait_for_status("sent", EMAIL_COUNT * senders)
    arrivals = sink.arrivals[run]
    rate = len(arrivals) / (max(arrivals.values()) - started_at)
    duplicate_count = sink.duplicates[run]
    print(f"{senders} senders: {len(arrivals)} emails at {rate:.0f} per second, {duplicate_count} duplicates")


async def main() -> None:
    async with start_tocsin(cluster=True, workload=WORKLOADS["W2"]) as (system, _):
        port = system.supervisor.data_directory.allocate_port("smtp")
        await asyncio.get_running_loop().create_server(SlowSmtpProtocol, HOST, port)
        await system.configure_smtp_provider(port)
        await measure_senders(system, 1)
        await asyncio.to_thread(system.add_replica, "sender", "--channels=email")
        await measure_senders(system, 2)


if __name__ == "__main__":
    for _ in range(REPEATS):
        sink.arrivals.clear()
        sink.duplicates.clear()
        uvloop.run(main())
