"""Request body reading, with size limits per request, per tenant and per process."""

import asyncio
from collections import Counter

from fastapi import Request

from tocsin_runtime.http.problems import HttpProblemError, build_field_error

MAX_REQUEST_BYTES = 10 * 1024 * 1024
MAX_BUFFERED_BYTES = 3 * MAX_REQUEST_BYTES
MAX_BUFFERED_BYTES_PER_TENANT = 2 * MAX_REQUEST_BYTES
# Bodies up to this size are exempt from the shared limits. They use less memory than their connection,
# and large uploads must not starve them.
_SMALL_BODY_BYTES = 16 * 1024
_UPLOAD_TIMEOUT_SECONDS = 120

_buffered_bytes: Counter[str] = Counter()


class RequestBodyReader:
    """Reads one request body. Its bytes count against the buffer limits until the `with` block exits."""

    def __init__(self, tenant: str) -> None:
        self._tenant = tenant
        self._size = 0

    def __enter__(self) -> RequestBodyReader:
        return self

    def __exit__(self, *_: object) -> None:
        if self._size:
            _buffered_bytes[self._tenant] -= self._size
            if not _buffered_bytes[self._tenant]:
                del _buffered_bytes[self._tenant]

    async def read(self, request: Request) -> bytes:
        """Return the body of `request`. Raise 413 or 429 as soon as it exceeds a limit, or 408 on timeout."""
        content_length = request.headers.get("content-length", "")
        if content_length.isdigit():
            if int(content_length) <= _SMALL_BODY_BYTES:
                return await request.body()
            self._check_limits(int(content_length))
        chunks = []
        try:
            async with asyncio.timeout(_UPLOAD_TIMEOUT_SECONDS):
                async for chunk in request.stream():
                    if chunk:
                        self._check_limits(len(chunk))
                        self._size += len(chunk)
                        _buffered_bytes[self._tenant] += len(chunk)
                        chunks.append(chunk)
        except TimeoutError:
            raise HttpProblemError(408, "the body was not received within 2 minutes") from None
        return b"".join(chunks)

    def _check_limits(self, added_bytes: int) -> None:
        if self._size + added_bytes > MAX_REQUEST_BYTES:
            raise build_field_error(
                "body", "a request is limited to 10 MiB; split it into several requests", 413
            )
        is_full = (
            _buffered_bytes[self._tenant] + added_bytes > MAX_BUFFERED_BYTES_PER_TENANT
            or _buffered_bytes.total() + added_bytes > MAX_BUFFERED_BYTES
        )
        if is_full and self._size + added_bytes > _SMALL_BODY_BYTES:
            raise HttpProblemError(
                429, "too many large requests are in progress", headers={"Retry-After": "1"}
            )
