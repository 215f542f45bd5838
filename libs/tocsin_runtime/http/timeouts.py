"""Request timeouts: long while the database responds, and short while it is unresponsive."""

import asyncio
import math
from collections.abc import Awaitable

from tocsin_runtime.runtime import Runtime

REQUEST_TIMEOUT_SECONDS = 30
DATABASE_TIMEOUT_SECONDS = 3.5
_PING_INTERVAL_SECONDS = 0.5


class RequestTimeoutWatchdog:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._start_times: dict[asyncio.Timeout, float] = {}
        self._watcher: asyncio.Task[None] | None = None

    async def wait_for[T](self, operation: Awaitable[T]) -> T:
        """Await `operation` and return its result.

        Raise TimeoutError after REQUEST_TIMEOUT_SECONDS, or shortly after DATABASE_TIMEOUT_SECONDS if the
        database fails a ping.
        """
        # The watcher sets the deadline, so that a fast request needs no timer.
        async with asyncio.timeout(None) as deadline:
            self._start_times[deadline] = asyncio.get_running_loop().time()
            self._watcher = self._watcher or asyncio.create_task(self._watch_database())
            try:
                return await operation
            finally:
                del self._start_times[deadline]

    async def _watch_database(self) -> None:
        try:
            while self._start_times:
                await asyncio.sleep(_PING_INTERVAL_SECONDS)
                self._limit_deadlines(REQUEST_TIMEOUT_SECONDS)
                if self._start_times and not await self._is_database_responsive():
                    self._limit_deadlines(DATABASE_TIMEOUT_SECONDS)
        finally:
            self._watcher = None

    def _limit_deadlines(self, timeout: float) -> None:
        for deadline, started_at in self._start_times.items():
            if not deadline.expired():
                deadline.reschedule(min(started_at + timeout, deadline.when() or math.inf))

    async def _is_database_responsive(self) -> bool:
        try:
            await asyncio.wait_for(
                self._runtime.db.execute("SELECT 1"), DATABASE_TIMEOUT_SECONDS - 2 * _PING_INTERVAL_SECONDS
            )
        except Exception:
            return False
        return True
