"""Waiting for the replication of a definition that another service has just saved."""

import asyncio
from collections.abc import Awaitable, Callable

from tocsin_runtime.runtime import Runtime


async def wait_for_replication[T](
    runtime: Runtime, read: Callable[[], Awaitable[T]], is_expected: Callable[[T], bool]
) -> T:
    """Call `read` for up to 1 s until `is_expected` accepts its result, and return the last result.

    With the in-process bus, which has no replication lag, `read` is called only once.
    """
    for _ in range(20 if runtime.settings.kafka.bootstrap_servers else 0):
        if is_expected(value := await read()):
            return value
        await asyncio.sleep(0.05)
    return await read()
