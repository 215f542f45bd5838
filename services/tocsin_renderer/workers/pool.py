"""The pool of worker processes in which slow and sandboxed templates run. Workers start on demand."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from weakref import WeakValueDictionary

from tocsin_renderer.engine.sandbox import SandboxRequiredError, call_with_deadline
from tocsin_renderer.workers.process import WorkerExitedError, WorkerProcess

POOL_SIZE = 3
_BLOCKED_SECONDS = 60
"""How long a source that exceeded a limit fails without running, for the tenant whose call it ended."""


def _yield_result[T](function: Callable[[], T]) -> Iterator[T]:
    yield function()


class WorkerPool:
    """Each tenant uses at most one worker at a time. Functions, arguments and results must be picklable."""

    def __init__(self) -> None:
        self.idle_workers = [WorkerProcess() for _ in range(POOL_SIZE)]
        """A stack, so that a second process starts only for concurrent calls."""
        # A thread completes its call even if the awaiting task is cancelled, so no response is left unread.
        self._executor = ThreadPoolExecutor(POOL_SIZE, "renderer")
        self._tenant_locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._blocked_by_tenant: dict[str, tuple[frozenset[int], float]] = {}

    async def collect_results[T](self, tenant: str, generate: Callable[[], Iterable[T]]) -> list[T]:
        """Run `generate` in a worker. If the worker exceeds a limit, return the results received so far."""
        async with self._tenant_locks.setdefault(tenant, asyncio.Lock()):
            return await asyncio.wrap_future(self._executor.submit(self.wait_for_results, tenant, generate))

    def wait_for_results[T](self, tenant: str, generate: Callable[[], Iterable[T]]) -> list[T]:
        """The blocking form of `collect_results`."""
        blocked_checksums, blocked_until = self._blocked_by_tenant.pop(tenant, (frozenset(), 0.0))
        # If a worker exits during an untraced result, the tenant's next call identifies the source.
        if not (traces_all := time.monotonic() <= blocked_until):
            blocked_checksums = frozenset()
        worker, results = self.idle_workers.pop(), []
        try:
            for result in worker.stream_results(generate, blocked_checksums, traces_all):
                results.append(result)
        except WorkerExitedError as error:
            blocked_until = time.monotonic() + _BLOCKED_SECONDS
            if error.checksum is not None:
                blocked_checksums |= {error.checksum}
            elif not results:
                raise
        finally:
            self.idle_workers.append(worker)
            if time.monotonic() <= blocked_until:
                self._blocked_by_tenant[tenant] = blocked_checksums, blocked_until
        return results


WORKER_POOL = WorkerPool()


async def call_with_limits[T, *Ts](tenant: str, function: Callable[[*Ts], T], *args: *Ts) -> T:
    """Call the pure `function`, and repeat the call in the worker pool if it is slow or needs the sandbox."""
    try:
        return call_with_deadline(function, *args)
    except SandboxRequiredError:
        generate = partial(_yield_result, partial(function, *args))
    # Each call without a result blocks one more source.
    while not (results := await WORKER_POOL.collect_results(tenant, generate)):
        pass
    return results[0]


def call_with_limits_blocking[T, *Ts](tenant: str, function: Callable[[*Ts], T], *args: *Ts) -> T:
    """The form of `call_with_limits` for a command-line program, which serves no other request."""
    try:
        return function(*args)
    except SandboxRequiredError:
        generate = partial(_yield_result, partial(function, *args))
    while not (results := WORKER_POOL.wait_for_results(tenant, generate)):
        pass
    return results[0]
