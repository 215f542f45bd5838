"""One process: the service runtimes, the bus and the HTTP server."""

import asyncio
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
    nullcontext,
)
from typing import Any, NoReturn

import uvicorn
from prometheus_client import Metric
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from tocsin.models.base import Channel
from tocsin_runtime.background.health import ProcessHealth, TaskDiedError
from tocsin_runtime.bus import Bus
from tocsin_runtime.bus.in_process import InProcessBus
from tocsin_runtime.clock import AdjustableClock
from tocsin_runtime.http.app import build_app
from tocsin_runtime.http.direct_router import DirectRouter
from tocsin_runtime.http.problems import build_problem_response, build_unavailable_error
from tocsin_runtime.runtime import Runtime
from tocsin_runtime.service import Service
from tocsin_runtime.settings import ConfigurationError, Settings
from tocsin_runtime.telemetry import tracing
lazy from tocsin_runtime.bus.kafka.bus import KafkaBus
lazy from tocsin_runtime.telemetry.scraping import collect_families, serve_metrics


class _UvicornServer(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Install no signal handlers. The caller handles signals, because it must also drain the services."""
        yield


class Host:
    def __init__(
        self,
        settings: Settings,
        services: Sequence[Service],
        build_openapi_document: Callable[[], dict[str, Any]],
        channels: Sequence[Channel] | None = None,
    ) -> None:
        if errors := settings.list_errors():
            raise ConfigurationError("; ".join(errors))
        self.settings = settings
        self._opened = asyncio.Event()
        self.bus = self._create_bus()
        self.clock = AdjustableClock()
        shared = settings, self.bus, self.clock, channels
        self.runtimes = {
            service.name: Runtime(service, *shared, is_standalone=len(services) > 1) for service in services
        }
        self._exporter = tracing.create_exporter()
        for name, runtime in self.runtimes.items():
            runtime.tracer = self._exporter.create_tracer(name) if self._exporter else None
        self.app = build_app(self, build_openapi_document)
        self._router = DirectRouter(self.app)
        self.ready = False
        """The caller of `run` sets this when its setup is complete."""
        self._dead_tasks: asyncio.Queue[str] = asyncio.Queue()
        for runtime in self.runtimes.values():
            runtime.on_task_death = self._dead_tasks.put_nowait

    def _create_bus(self) -> Bus:
        return KafkaBus(self.settings.kafka) if self.settings.kafka.bootstrap_servers else InProcessBus()

    async def get_health(self) -> ProcessHealth:
        now, health = time.monotonic(), ProcessHealth([], [], [])
        for name, runtime in self.runtimes.items():
            health.stuck.extend(
                f"{name}: {task.name} ({task.get_problem(now)})"
                for task in runtime.health.tasks
                if task.is_stuck(now) and not task.is_tenant_scoped
            )
            for problem in runtime.list_problems():
                (health.degraded if problem.is_tenant_scoped else health.failing).append(f"{name}: {problem}")
        return health

    async def collect_metrics(self) -> list[Metric]:
        return await collect_families(self.runtimes.values())

    async def supervise_tasks(self) -> NoReturn:
        """Wait until a task dies, and raise TaskDiedError."""
        raise TaskDiedError(f"a task ended unexpectedly ({await self._dead_tasks.get()}); see the log")

    async def _serve_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Respond 503 to every request except the probes until the runtimes have connected to the database.

        The probes must respond during that time, so that the process is not restarted.
        """
        if self._opened.is_set() or scope["path"] in ("/livez", "/readyz", "/healthz"):
            await self._router(scope, receive, send)
        else:
            response = await build_problem_response(
                Request(scope), build_unavailable_error("Tocsin is starting")
            )
            await response(scope, receive, send)

    def _create_listening_socket(self) -> socket.socket:
        host, port = self.settings.host, self.settings.port
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, backlog=4096)
        except OSError as error:
            raise ConfigurationError(f"cannot listen on {host}:{port}: {error.strerror}") from None
        # Accepted sockets inherit the option. Unlike uvloop, asyncio does not set it for this socket.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener

    def _serve_api(self) -> AbstractAsyncContextManager[None]:
        return self._run_http_server()

    @asynccontextmanager
    async def _run_http_server(self) -> AsyncIterator[None]:
        server = _UvicornServer(
            uvicorn.Config(
                self._serve_request,
                interface="asgi3",
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,
                server_header=False,
                proxy_headers=False,
                backlog=4096,
                timeout_keep_alive=90,
                timeout_graceful_shutdown=5,
            )
        )
        server_task = asyncio.create_task(server.serve([self._create_listening_socket()]))
        server_task.add_done_callback(lambda _: self._dead_tasks.put_nowait("HTTP server"))
        try:
            yield
        finally:
            server.should_exit = True
            await server_task

    def _serve_metrics(self) -> AbstractAsyncContextManager[None]:
        port = self.settings.metrics_port
        return serve_metrics(self.collect_metrics, self.settings.host, port) if port else nullcontext()

    async def _drain_services(self) -> None:
        await asyncio.gather(*(runtime.drain() for runtime in self.runtimes.values()))

    @asynccontextmanager
    async def run(self) -> AsyncIterator[None]:
        """Run the services. On exit, wait for in-flight requests, batches and provider calls."""
        runtimes, api, telemetry = self.runtimes.values(), AsyncExitStack(), AsyncExitStack()
        if self._exporter:
            telemetry.push_async_callback(asyncio.to_thread, self._exporter.close)
        try:
            await api.enter_async_context(self._serve_api())
            await self.bus.start()
            await asyncio.gather(*(runtime.open() for runtime in runtimes))
            self._opened.set()
            await telemetry.enter_async_context(self._serve_metrics())
            await asyncio.gather(*(runtime.start() for runtime in runtimes))
            yield
        finally:
            self.ready = False
            for runtime in runtimes:
                runtime.stopping.set()
            await api.aclose()
            await self._drain_services()
            await asyncio.gather(*(runtime.close() for runtime in runtimes))
            await self.bus.close()
            await telemetry.aclose()
