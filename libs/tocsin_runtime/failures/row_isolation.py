"""Runs a background task's step so that one failing row does not block the others.

    HOLDS = IsolatedTable("holds", key="row_key", on_dead_letter=..., on_retry=..., on_discard=...)
    Service(..., isolated_tables=[HOLDS])

    async def release(tx, keys):  # Apply `($3::text[] IS NULL OR row_key = ANY($3))` before any LIMIT.
        ...
        return row_count

    await run_isolated(runtime, HOLDS, release, "lane = $1 AND due_at <= $2", lane, now, order_by="due_at")

The step runs in a transaction with `keys=None` and selects a page of rows, with no overhead. If it raises,
the rows that match the condition are bisected, and a row that fails in isolation is dead-lettered.
When nearly all rows fail, they stay in their table and are retried with backoff.
"""

import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from tocsin_runtime.background.health import record_retried_failure
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.errors import format_unexpected_error, get_log_fields, is_transient_error
from tocsin_runtime.failures.bisection import bisect_batch
from tocsin_runtime.failures.dead_letter_rows import IsolatedTable, dead_letter_row, report_dead_letter
from tocsin_runtime.failures.failure_rate import WINDOW_SIZE, FailureRateBreaker, get_blocking_timeout
from tocsin_runtime.telemetry.metrics import UNEXPECTED_ERRORS
lazy from tocsin_runtime.runtime import Runtime

__all__ = ["IsolatedStep", "IsolatedTable", "dead_letter_row", "report_dead_letter", "run_isolated"]

IsolatedStep = Callable[[Transaction, list[str] | None], Awaitable[int]]
"""Processes the rows with the given keys, or the next page if the keys are None. Returns the row count."""

_PAGE_SIZE = 500


async def run_isolated(
    runtime: Runtime, table: IsolatedTable, step: IsolatedStep, where: str, *args: Any, order_by: str = "1"
) -> int:
    """Run `step`, and return the number of rows processed or dead-lettered. Raise on an outage.

    `where`, with `args`, matches every row that `step` could select, and `order_by` is its order. Each
    combination of `where` and string `args` (a lane, for example) has a separate circuit breaker.
    """
    breaker = runtime.breakers[table.topic, where, *[arg for arg in args if isinstance(arg, str)]]
    if not breaker.is_open:
        try:
            async with runtime.transaction() as tx:
                row_count = await step(tx, None)
        except Exception as error:
            if is_transient_error(error) and not await _is_blocked_by_row(runtime, breaker, error):
                raise
            isolation = _RowIsolation(runtime, table, step, where, args, order_by, breaker)
            is_backing_off = time.monotonic() < breaker.retry_at
            if not await isolation.run() and not isolation.has_failed and not is_backing_off:
                raise  # No individual row reproduces the error.
            return isolation.row_count
        breaker.blocked_since = None
        breaker.record_success(row_count, (), time.monotonic())
        return row_count
    return await _RowIsolation(runtime, table, step, where, args, order_by, breaker).run()


async def _is_blocked_by_row(runtime: Runtime, breaker: FailureRateBreaker, error: Exception) -> bool:
    """Return whether a transient `error` has persisted while the database is writable."""
    now = time.monotonic()
    if not await runtime.database_monitor.is_writable():
        breaker.blocked_since = None
        return False
    breaker.blocked_since = breaker.blocked_since or now
    return now - breaker.blocked_since >= get_blocking_timeout(error)


@dataclass
class _RowIsolation:
    runtime: Runtime
    table: IsolatedTable
    step: IsolatedStep
    where: str
    args: tuple[Any, ...]
    order_by: str
    breaker: FailureRateBreaker
    row_count: int = 0
    has_failed: bool = False
    is_paused: bool = False
    tenants: dict[str, str] = field(default_factory=dict)
    """The tenant of each candidate key."""

    async def run(self) -> int:
        """Process tenants without recent failures first, so that a failing tenant cannot starve them."""
        breaker, failing_tenants = self.breaker, self.breaker.failing_tenants
        await self._process_page("<> ALL", failing_tenants, _PAGE_SIZE)
        if failing_tenants and time.monotonic() >= breaker.retry_at:
            await self._process_page("= ANY", failing_tenants, WINDOW_SIZE)
            if not self.tenants and not self.has_failed:
                breaker.reset()
        return self.row_count

    async def _process_page(self, operator: str, tenants: list[str], limit: int) -> None:
        """Bisect one page of rows. Rows that have failed before are selected last."""
        key, parameter = self.table.key, len(self.args) + 1
        rows = await self.runtime.db.fetch(
            f"""SELECT {key}, tenant FROM {self.table.name}
                WHERE ({self.where}) AND tenant {operator}(${parameter}::text[])
                ORDER BY ({key}) IN (SELECT unnest(${parameter + 1}::text[])), {self.order_by}
                LIMIT {limit}""",
            *self.args,
            tenants,
            list(self.breaker.retried_keys),
        )
        self.tenants = dict(map(tuple, rows))
        self.is_paused = False
        if rows:
            await bisect_batch(list(self.tenants), self._process_keys, self._handle_failure)

    async def _process_keys(self, keys: list[str]) -> None:
        if self.is_paused and len(self.tenants) > WINDOW_SIZE:
            failing_tenants = set(self.breaker.failing_tenants)
            keys = [key for key in keys if self.tenants[key] not in failing_tenants]
        if keys:
            try:
                async with self.runtime.transaction() as tx:
                    row_count = await self.step(tx, keys)
            except TimeoutError as error:
                # Bisection can span several timeouts. Report the task as failing so that it is not restarted
                # as stuck, which would only repeat the bisection.
                record_retried_failure(error)
                raise
            self.row_count += row_count
            self.breaker.record_success(row_count, (self.tenants[key] for key in keys), time.monotonic())

    async def _handle_failure(self, key: str, error: Exception) -> None:
        if is_transient_error(error) and not await self.runtime.database_monitor.is_writable():
            raise error
        self.has_failed = True
        runtime, cause = self.runtime, format_unexpected_error(error)
        runtime.metrics.increment(UNEXPECTED_ERRORS)
        record = (
            self.breaker.record_transient_error if is_transient_error(error) else self.breaker.record_failure
        )
        if not record(self.tenants[key], key, type(error).__name__, time.monotonic()):
            if not self.is_paused:
                runtime.log.error("rows.paused", table=self.table.name, **get_log_fields(error))
            self.is_paused = True
            return
        runtime.log.error("row.dead_lettered", table=self.table.name, **get_log_fields(error))
        async with runtime.transaction() as tx:
            self.row_count += await dead_letter_row(tx, self.table, key, cause, self.where, *self.args)
