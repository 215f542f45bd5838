"""A TCP proxy that can forward a request and drop its response."""

import asyncio
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import cast

from tocsin_local.ports import HOST


@dataclass(eq=False)
class ResponseLoss:
    """A rule that selects requests whose responses are dropped."""

    matches: Callable[[bytes], bool]
    silent: bool
    """If true, the client waits until its timeout. If false, the proxy resets the client's connection."""
    remaining_count: int
    client_ports: Container[int] = ()
    """The local ports of the affected clients."""
    dropped_count: int = 0
    waiting_clients: set[_ClientConnection] = field(default_factory=set)


class FaultProxy:
    def __init__(self, port: int, target: int) -> None:
        self.port = port
        self.target = target
        self.losses: set[ResponseLoss] = set()

    async def open(self) -> asyncio.Server:
        return await asyncio.get_running_loop().create_server(
            lambda: _ClientConnection(self), HOST, self.port
        )


class _ProxyConnection(asyncio.Protocol):
    transport: asyncio.Transport
    peer: _ProxyConnection | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.peer and not self.peer.transport.is_closing():
            self.peer.transport.write(data)

    def connection_lost(self, error: Exception | None) -> None:
        if self.peer:
            self.peer.transport.close()


class _ClientConnection(_ProxyConnection):
    def __init__(self, proxy: FaultProxy) -> None:
        self.proxy = proxy
        self.loss: ResponseLoss | None = None
        self._early_data = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._port = transport.get_extra_info("peername", (HOST, 0))[1]
        self._connect_task = asyncio.create_task(self._connect_upstream())

    async def _connect_upstream(self) -> None:
        try:
            loop = asyncio.get_running_loop()
            _, self.peer = await loop.create_connection(
                lambda: _UpstreamConnection(self), HOST, self.proxy.target
            )
        except OSError:
            self.transport.abort()
            return
        super().data_received(self._early_data)
        if self.transport.is_closing():
            self.connection_lost(None)

    def data_received(self, data: bytes) -> None:
        if not self.peer:
            self._early_data += data
            return
        for loss in self.proxy.losses:
            if (
                not self.loss
                and loss.remaining_count
                and self._port in loss.client_ports
                and loss.matches(data)
            ):
                self.loss, loss.remaining_count = loss, loss.remaining_count - 1
                loss.waiting_clients.add(self)
        super().data_received(data)

    def connection_lost(self, error: Exception | None) -> None:
        if self.loss:
            self.loss.waiting_clients.discard(self)
        super().connection_lost(error)


class _UpstreamConnection(_ProxyConnection):
    def __init__(self, client: _ClientConnection) -> None:
        self.peer = self._client = client

    def data_received(self, data: bytes) -> None:
        if not (loss := self._client.loss):
            return super().data_received(data)
        loss.dropped_count += 1
        if not loss.silent:
            self._client.transport.abort()
        return None
