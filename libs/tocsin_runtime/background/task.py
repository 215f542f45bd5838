"""The base class of background tasks, and retries of transient errors."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence

from tocsin_runtime.background.health import TaskHealth, record_retried_failure
from tocsin_runtime.errors import format_error, get_log_fields, is_transient_error
from tocsin_runtime.telemetry.metrics import TRANSIENT_ERRORS, UNEXPECTED_ERRORS, GaugeSample
lazy from tocsin_runtime.runtime import Runtime


def _get_backoff_seconds(failure_count: int) -> float:
    return min(2.0, 0.02 * 2.0 ** min(failure_count, 10))


async def retry_transient_errors[T](
    runtime: Runtime,
    operation: Callable[[], Awaitable[T]],
    *,
    get_timeout: Callable[[Exception], float] | None = None,
) -> T:
    """Call `operation`, retrying transient errors with backoff. Any other error propagates.

    With `get_timeout`, a transient error also propagates once it has lasted `get_timeout(error)` seconds
    while the database is writable.
    """
    failure_count, blocked_since = 0, None
    while True:
        try:
            return await operation()
        except Exception as error:
            if not is_transient_error(error):
                raise
            record_retried_failure(error)
            if get_timeout and await runtime.database_monitor.is_writable():
                blocked_since = blocked_since or time.monotonic()
                if time.monotonic() - blocked_since >= get_timeout(error):
                    raise
            else:
                blocked_since = None
            failure_count += 1
            runtime.metrics.increment(TRANSIENT_ERRORS)
            if failure_count % 30 == 5:
                runtime.log.warning("outage", error=format_error(error))
            await asyncio.sleep(_get_backoff_seconds(failure_count))


class BackgroundTask:
    """A task that calls `run_once` in a loop.

    List the subclass in `Service.background_tasks`. `Runtime.get_component` returns its instance.
    """

    min_interval = 0.0
    """The minimum seconds between the starts of two iterations after `wake`, so that work is batched."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.name = type(self).__name__
        self.health = TaskHealth(self.name)
        self._wakeup = asyncio.Event()
        self._is_stopping = False

    async def run_once(self) -> float:
        """Run one bounded iteration, and return the seconds until the next. `wake` ends the delay early."""
        raise NotImplementedError

    async def start(self) -> None:
        """Called before the service reports ready."""

    async def close(self) -> None:
        """Called after the last iteration, while the database and the outbox are still available."""

    async def has_scheduled_work(self) -> bool:
        """Return whether moving the test clock backward would delay any pending work."""
        return False

    async def collect_gauges(self) -> Sequence[GaugeSample]:
        """Return the task's gauge samples. Called on each metrics scrape."""
        return ()

    def wake(self) -> None:
        self._wakeup.set()

    def stop(self) -> None:
        self._is_stopping = True
        self.wake()

    def get_problem(self) -> str | None:
        """Describe a failure that `run_once` does not raise, for `/healthz`. None if healthy."""
        return None

    async def run(self) -> None:
        with self.runtime.health.track(self.name) as self.health:
            await self._run_iterations()

    async def _run_iterations(self) -> None:
        failure_count = 0
        while not self._is_stopping:
            self._wakeup.clear()
            started_at = self.health.busy_since = time.monotonic()
            try:
                delay = await self.run_once()
                failure_count = 0
            except Exception as error:
                failure_count += 1
                self.runtime.metrics.increment(
                    TRANSIENT_ERRORS if is_transient_error(error) else UNEXPECTED_ERRORS
                )
                if not is_transient_error(error):
                    self.runtime.log.error("chore.failed", chore=self.name, **get_log_fields(error))
                elif failure_count % 30 == 5:
                    self.runtime.log.warning("outage", chore=self.name, error=format_error(error))
                self.health.record_failure(error)
                await asyncio.sleep(_get_backoff_seconds(failure_count))
                continue
            self.health.record_success()
            if delay > 0:
                timer = asyncio.get_running_loop().call_later(delay, self.wake)
                await self._wakeup.wait()
                timer.cancel()
            await asyncio.sleep(
                max(0.0, started_at + self.min_interval - time.monotonic()) if delay > 0 else 0
            )
