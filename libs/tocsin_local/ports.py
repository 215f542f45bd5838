"""TCP ports on the loopback address."""

import os
import random
import socket
from collections.abc import Container
from contextlib import closing
from http.client import HTTPConnection, HTTPException

from tocsin_local.errors import LocalError

HOST = "127.0.0.1"

# Stay below the ephemeral port range. Otherwise an outgoing connection could take a server's port while the
# server restarts.
_PORT_RANGE = range(20_000, 32_000)


def is_port_free(port: int) -> bool:
    try:
        socket.create_server((HOST, port)).close()
    except OSError:
        return False
    return True


def require_free_port(port: int) -> None:
    try:
        socket.create_server((HOST, port)).close()
    except OSError as error:
        reason = os.strerror(error.errno or 0).lower()
        raise LocalError(
            f"Cannot listen on {HOST}:{port}: {reason}. Choose another port with --port."
        ) from None


def is_listening(port: int) -> bool:
    try:
        socket.create_connection((HOST, port), timeout=1).close()
    except OSError:
        return False
    return True


def is_http_ok(port: int, path: str) -> bool:
    try:
        with closing(HTTPConnection(HOST, port, timeout=3)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status == 200
    except OSError, HTTPException:
        return False


def find_free_port(reserved: Container[int] = ()) -> int:
    while True:
        port = random.SystemRandom().choice(_PORT_RANGE)
        if port not in reserved and is_port_free(port):
            return port
