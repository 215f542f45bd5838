"""Row leases, which let a worker process a row without holding a connection or a lock.

`build_claim_sql` is sufficient when processing a row twice is harmless: the claim only sets an expiry time.
`LeaseManager` adds a fencing token and a heartbeat, so that only the current holder can record a result.

A `LeaseManager` table needs a text key `id`, a `lease_until` column with a partial index on non-null values,
and a `token` column that is 0 without a lease. Leases use the database's clock. They are short so that a
crash is detected quickly, and the holder extends them until it finishes.
"""

import random
import time
from typing import Any

import asyncpg

from tocsin_runtime.database.queries import Queries

LEASE_SECONDS = 15
LEASE_EXPIRY_SQL = f"clock_timestamp() + interval '{LEASE_SECONDS}s'"
RELEASE_LEASE_SQL = "lease_until = NULL, token = 0"

Lease = tuple[str, int]
"""A row id and its fencing token. Tokens are unique across claims and rows."""

_IS_HELD_SQL = "id = ANY($1) AND token = ANY($2)"


def build_claim_sql(
    table: str,
    *,
    where: str,
    assignments: str,
    limit: int | str,
    order_by: str = "",
    returning: str = "*",
    size_limit: tuple[str, int | str] | None = None,
    key_prefix: str = "TRUE",
) -> str:
    """Return an UPDATE that applies `assignments` to at most `limit` unlocked rows that match `where`.

    `where` must be a plain condition, without ORDER BY.
    `size_limit` is a bytea column and a byte count: rows are claimed in `id` order until their total size
    reaches that count. `key_prefix` is a condition on the primary key columns that precede `id`.
    """
    columns = f"id, octet_length({size_limit[0]}) AS size" if size_limit else "id"
    candidates = f"""SELECT {columns} FROM {table} WHERE {key_prefix} AND ({where})
                     {order_by and f"ORDER BY {order_by}"} LIMIT {limit} FOR UPDATE SKIP LOCKED"""
    if size_limit:
        candidates = f"""SELECT id FROM (
                SELECT id, sum(size) OVER (ORDER BY id) - size AS preceding_size FROM ({candidates}) AS locked
            ) AS sized WHERE preceding_size < {size_limit[1]}"""
    # ARRAY() runs the subquery once. With IN, the planner may run it repeatedly and exceed the limit.
    return f"""UPDATE {table} SET {assignments}
               WHERE {key_prefix} AND id = ANY(ARRAY({candidates})) RETURNING {returning}"""


def generate_lease_token() -> int:
    """Return a token for a row that is inserted as claimed, with `lease_until` set to LEASE_EXPIRY_SQL."""
    return random.getrandbits(62) + 1


class LeaseManager:
    """The leases that one process holds on one table."""

    def __init__(self, table: str) -> None:
        self.table = table
        self.held: set[Lease] = set()
        """The caller adds a lease after its claim commits, and removes it after its result commits."""
        self._extended_at = 0.0

    async def claim(self, tx: Queries, where: str, *args: Any, limit: int) -> list[asyncpg.Record]:
        """Lease at most `limit` unleased rows that match `where`, and return all their columns."""
        return await self._acquire_leases(tx, f"token = 0 AND {where}", args, limit)

    async def reclaim_expired(self, tx: Queries, limit: int) -> list[asyncpg.Record]:
        """Take over expired leases, except those in `held`, whose results are still pending."""
        held_tokens = [token for _, token in self.held]
        return await self._acquire_leases(
            tx, "lease_until < now() AND token <> ALL($1)", [held_tokens], limit
        )

    async def _acquire_leases(self, tx: Queries, where: str, args: Any, limit: int) -> list[asyncpg.Record]:
        assignments = f"lease_until = {LEASE_EXPIRY_SQL}, token = 1 + (random() * 9e15)::bigint"
        return await tx.fetch(
            build_claim_sql(self.table, where=where, assignments=assignments, limit=limit), *args
        )

    async def extend(self, db: Queries) -> None:
        """Extend the held leases. Call it at least once a second; it updates rows every LEASE_SECONDS / 4."""
        now = time.monotonic()
        if now - self._extended_at < LEASE_SECONDS / 4:
            return
        if self.held:
            await db.execute(
                f"""UPDATE {self.table} SET lease_until = {LEASE_EXPIRY_SQL} WHERE id = ANY(ARRAY(
                        SELECT id FROM {self.table} WHERE {_IS_HELD_SQL} FOR UPDATE SKIP LOCKED))""",
                *zip(*self.held, strict=True),
            )
        self._extended_at = now

    async def delete_held_rows(self, tx: Queries, leases: list[Lease]) -> set[Lease]:
        """Delete the rows whose token still matches `leases`, and return the matching leases."""
        return await self._fetch_held_leases(
            tx, f"DELETE FROM {self.table} WHERE {_IS_HELD_SQL} RETURNING id, token", leases
        )

    async def lock_held_rows(self, tx: Queries, leases: list[Lease]) -> set[Lease]:
        """Lock the rows whose token still matches `leases`, and return the matching leases.

        The caller then updates those rows with RELEASE_LEASE_SQL.
        """
        sql = f"SELECT id, token FROM {self.table} WHERE {_IS_HELD_SQL} ORDER BY id FOR UPDATE"
        return await self._fetch_held_leases(tx, sql, leases)

    async def _fetch_held_leases(self, tx: Queries, sql: str, leases: list[Lease]) -> set[Lease]:
        rows = await tx.fetch(sql, *zip(*leases, strict=True)) if leases else []
        return {(row[0], row[1]) for row in rows}
