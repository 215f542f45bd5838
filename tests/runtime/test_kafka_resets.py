"""A killed broker resets its connections. uvloop detects the reset before aiokafka does."""

import asyncio
import socket
import struct

import pytest
from aiokafka.conn import create_conn
from aiokafka.errors import KafkaConnectionError
from aiokafka.protocol.metadata import MetadataRequest

from chaos.infrastructure.fault_proxy import FaultProxy, _ClientConnection
from tocsin_runtime.bus.kafka.aiokafka_patches import apply_patches


@pytest.mark.parametrize("loop_iterations", range(6))
async def test_request_after_connection_reset_raises_connection_error(kafka, loop_iterations):
    apply_patches()
    client_protocol = _ClientConnection(FaultProxy(0, int(kafka.rpartition(":")[2])))
    server = await asyncio.get_running_loop().create_server(lambda: client_protocol, "127.0.0.1", 0)
    async with server:
        connection = await create_conn(*server.sockets[0].getsockname())
        linger = struct.pack("ii", 1, 0)
        client_protocol.transport.get_extra_info("socket").setsockopt(
            socket.SOL_SOCKET, socket.SO_LINGER, linger
        )
        client_protocol.transport.abort()
        for _ in range(loop_iterations):
            await asyncio.sleep(0)

        with pytest.raises(KafkaConnectionError):
            await connection.send(MetadataRequest([]))
