"""Sync and async execution of API calls. This is the only code that differs between the two clients."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from functools import wraps
from typing import Any, Concatenate, overload

import httpx

from tocsin.client.calls import ApiCall, AttemptOutcome, CallAttempts, PagedQuery
from tocsin.client.credentials import Credentials
from tocsin.errors import NotConfigured
from tocsin.models.base import Page


def _build_http_options(credentials: Credentials, timeout: float) -> dict[str, Any]:
    try:
        url = httpx.URL(credentials.url)
    except httpx.InvalidURL as error:
        raise NotConfigured(f"{credentials.url} is not a URL: {error}") from None
    # Ignore proxy environment variables for a loopback http URL. A proxy would receive the API key in
    # plaintext, and could not connect to this machine's loopback address.
    is_local = url.scheme == "http" and url.host in ("localhost", "127.0.0.1", "::1")
    return {"base_url": url, "timeout": timeout, "trust_env": not is_local}


class SyncTransport:
    def __init__(self, credentials: Credentials, timeout: float, retries: int) -> None:
        self.credentials = credentials
        self.retries = retries
        self.http = httpx.Client(**_build_http_options(credentials, timeout))

    def run[T](self, call: ApiCall[T]) -> T:
        request = call.build_request(self.http, self.credentials.get_key(call.admin))
        attempts = CallAttempts(call, self.retries)
        while True:
            try:
                outcome: AttemptOutcome = self.http.send(request)
            except httpx.RequestError as error:
                outcome = error
            if (delay := attempts.get_retry_delay(outcome)) is None:
                return attempts.get_result(outcome)
            time.sleep(delay)

    def iterate[T](self, query: PagedQuery[T]) -> Iterator[T]:
        call: ApiCall[Page[T]] | None = query.build_first_call()
        while call:
            page = self.run(call)
            yield from page.items
            call = query.build_next_call(page)


class AsyncTransport:
    def __init__(self, credentials: Credentials, timeout: float, retries: int) -> None:
        self.credentials = credentials
        self.retries = retries
        self.http = httpx.AsyncClient(**_build_http_options(credentials, timeout))

    async def run[T](self, call: ApiCall[T]) -> T:
        request = call.build_request(self.http, self.credentials.get_key(call.admin))
        attempts = CallAttempts(call, self.retries)
        while True:
            try:
                outcome: AttemptOutcome = await self.http.send(request)
            except httpx.RequestError as error:
                outcome = error
            if (delay := attempts.get_retry_delay(outcome)) is None:
                return attempts.get_result(outcome)
            await asyncio.sleep(delay)

    async def iterate[T](self, query: PagedQuery[T]) -> AsyncIterator[T]:
        call: ApiCall[Page[T]] | None = query.build_first_call()
        while call:
            page = await self.run(call)
            for item in page.items:
                yield item
            call = query.build_next_call(page)


type Transport = SyncTransport | AsyncTransport


class CallGroup[Mode: Transport]:
    """A group of related calls, such as `client.recipients`."""

    def __init__(self, transport: Mode) -> None:
        self._transport: Mode = transport


def _bind_method(
    build_call: Callable[..., Any], group: CallGroup[Any] | None, transport_method_name: str
) -> Callable[..., Any]:
    if group is None:
        return build_call
    method = build_call.__get__(group)

    @wraps(method)
    def execute_call(*args: Any, **kwargs: Any) -> Any:
        return getattr(group._transport, transport_method_name)(method(*args, **kwargs))

    return execute_call


class operation[**P, T]:
    """A decorator for a method that builds an `ApiCall`.

    The decorated method executes the call and returns the result. On an async client, it returns a coroutine.
    """

    def __init__(self, build_call: Callable[Concatenate[Any, P], ApiCall[T]]) -> None:
        self._build_call = build_call

    @overload
    def __get__(self, group: CallGroup[SyncTransport], owner: Any) -> Callable[P, T]: ...
    @overload
    def __get__(
        self, group: CallGroup[AsyncTransport], owner: Any
    ) -> Callable[P, Coroutine[Any, Any, T]]: ...
    def __get__(self, group: Any, owner: Any) -> Any:
        return _bind_method(self._build_call, group, "run")


class paged[**P, T]:
    """A decorator for a method that builds a `PagedQuery`.

    The decorated method returns an iterator over the items of all pages.
    """

    def __init__(self, build_call: Callable[Concatenate[Any, P], PagedQuery[T]]) -> None:
        self._build_call = build_call

    @overload
    def __get__(self, group: CallGroup[SyncTransport], owner: Any) -> Callable[P, Iterator[T]]: ...
    @overload
    def __get__(self, group: CallGroup[AsyncTransport], owner: Any) -> Callable[P, AsyncIterator[T]]: ...
    def __get__(self, group: Any, owner: Any) -> Any:
        return _bind_method(self._build_call, group, "iterate")
