"""The outbound HTTP client."""

import math
import socket
import ssl
import time
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Self

from cachetools import LRUCache
from pyreqwest.client import Client
from pyreqwest.exceptions import RequestError
from pyreqwest.response import ResponseBodyReader

from tocsin_runtime.outbound.errors import (
    ConnectError,
    RequestBlockedError,
    classify_request_error,
)
from tocsin_runtime.outbound.pinned_clients import PinnedClientPool
from tocsin_runtime.outbound.request_validation import Target, validate_request
from tocsin_runtime.outbound.ssrf_guard import LOOPBACK_NETWORKS, Network, SsrfGuard
from tocsin_runtime.settings import Settings

MAX_RESPONSE_BYTES = 64 * 1024
_MAX_POOLS = 1000


class _ResponseHeaders(Mapping[str, str]):
    """Omits the values that are not ASCII, for which pyreqwest raises ValueError."""

    def __init__(self, headers: Mapping[str, str]) -> None:
        self._headers = headers

    def __getitem__(self, name: str) -> str:
        try:
            return self._headers[name]
        except ValueError:
            raise KeyError(name) from None

    def __iter__(self) -> Iterator[str]:
        return (name for name in dict.fromkeys(self._headers) if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


@dataclass(slots=True)
class OutboundResponse:
    status: int
    headers: Mapping[str, str]
    """Header names are case-insensitive."""
    body: bytes
    is_complete: bool = True
    """False if the body exceeded the size limit or the connection failed while it was being read."""

    @property
    def ok(self) -> bool:
        return 200 <= self.status < 300

    @property
    def is_transient_error(self) -> bool:
        """Whether the status reports a timeout, throttling or a server error, so a retry may succeed."""
        return self.status in (408, 425, 429) or self.status >= 500


class OutboundHttpClient:
    """An HTTP client with SSRF protection, a response size limit and a timeout.

    It ignores redirects, cookies and proxy environment variables.
    """

    def __init__(self, allow: Iterable[str | Network] = (), tls: ssl.SSLContext | None = None) -> None:
        """`allow` lists the private networks that may be connected to, such as `10.0.0.0/8`."""
        self._guard = SsrfGuard(allow)
        self._tls = tls
        self._pools: LRUCache[tuple[bool, str, float], PinnedClientPool] = LRUCache(_MAX_POOLS)

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        return cls([*settings.outbound.allow, *(LOOPBACK_NETWORKS if settings.development else ())])

    @cached_property
    def tls(self) -> ssl.SSLContext:
        return self._tls or ssl.create_default_context()

    async def request(
        self,
        method: str,
        url: str,
        *,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
        timeout: float = 15.0,
        limit: int = MAX_RESPONSE_BYTES,
        http2: bool = False,
        connection_key: str = "",
    ) -> OutboundResponse:
        """Send a request and return the response for any HTTP status, with at most `limit` bytes of body.

        Raise RequestBlockedError, ConnectError or NoResponseError if there is no response. `http2` selects
        HTTP/2. It is not the default, because slow requests of one tenant could then use all the streams of
        a connection that other tenants share. Requests with different `connection_key` values never share a
        connection, for servers that bind a connection to one account.
        """
        target = validate_request(method, url, *headers or ())
        if headers and not ((values := "".join(headers.values())).isascii() and values.isprintable()):
            raise RequestBlockedError("a header value contains a character that is not printable ASCII")
        deadline = time.monotonic() + timeout
        pool = self._get_pool(http2, connection_key, timeout)
        client = pool.get_cached_client(target) or await pool.pin_address(target, timeout / 2)
        try:
            return await _send_request(
                client, method, target, headers, body, pool.get_remaining_timeout(target, deadline), limit
            )
        except ConnectError:
            # Nothing was sent, and another address of the host may be reachable.
            other_client = await pool.fail_over(target, client, (deadline - time.monotonic()) / 2)
            if other_client is None:
                raise
        return await _send_request(
            other_client, method, target, headers, body, pool.get_remaining_timeout(target, deadline), limit
        )

    async def connect_socket(self, host: str, port: int) -> socket.socket:
        """Return a connected socket for a non-HTTP protocol, with the same SSRF checks.

        Raise RequestBlockedError or ConnectError.
        """
        return await self._guard.connect_socket(host, port)

    async def close(self) -> None:
        """Release every client. Each closes its connections once its requests have ended."""
        self._pools.clear()

    def _get_pool(self, http2: bool, connection_key: str, timeout: float) -> PinnedClientPool:
        connect_timeout = compute_connect_timeout(timeout)
        key = http2, connection_key, connect_timeout
        if key not in self._pools:
            self._pools[key] = PinnedClientPool(self._guard, self._tls, http2, connect_timeout)
        return self._pools[key]


def compute_connect_timeout(timeout: float) -> float:
    """Return 28% to 33% of `timeout`. The shorter limit distinguishes "not sent" from "no response".

    reqwest sets the connect timeout for a client, not for a request, so rounding keeps the pools few.
    """
    return math.exp2(math.floor(4 * math.log2(max(timeout, 0.01) / 3)) / 4)


async def _send_request(
    client: Client,
    method: str,
    target: Target,
    headers: Mapping[str, str] | None,
    body: bytes | None,
    timeout: timedelta,
    limit: int,
) -> OutboundResponse:
    # Without a read buffer, the status is available even if reading the body fails.
    builder = client.request(method, target.url).streamed_read_buffer_limit(0)
    builder = builder.timeout(timeout)
    if body:
        builder = builder.body_bytes(body)
    elif method not in ("GET", "DELETE"):
        builder = builder.header("Content-Length", "0")
    try:
        async with builder.headers(headers or {}).build_streamed() as response:
            response_headers = _ResponseHeaders(response.headers)
            content, is_complete = await _read_body(
                response.body_reader, response_headers.get("content-length"), limit
            )
            return OutboundResponse(response.status, response_headers, content, is_complete)
    except RequestError as error:
        raise classify_request_error(target.host, error) from None
    except ValueError:
        raise RequestBlockedError("the URL or a header is malformed") from None


async def _read_body(
    reader: ResponseBodyReader, content_length: str | None, limit: int
) -> tuple[bytes, bool]:
    body = bytearray()
    # Each read costs a switch to reqwest's thread, so a known length saves the read that finds the end.
    # reqwest removes the header from a response that it decompresses.
    try:
        while str(len(body)) != content_length and (chunk := await reader.read_chunk()) is not None:
            body += chunk
            if len(body) > limit:
                return bytes(body[:limit]), False
    except RequestError:
        return bytes(body), False
    return bytes(body), True
