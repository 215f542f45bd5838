"""Polling for a condition."""

import asyncio
import time
from collections.abc import Awaitable, Callable


async def poll_until(
    timeout: float, condition: Callable[[], Awaitable[object]], interval: float = 0.1
) -> bool:
    """Poll `condition` every `interval` seconds. Return whether it became true within `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not await condition():
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(interval)
    return True
