"""Queries on one recipient's inbox."""

from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import blake2b
from typing import Literal, NamedTuple

import asyncpg

from tocsin.models.inbox import InboxCounts, InboxItem
from tocsin_runtime.database.queries import Queries

InboxKey = tuple[str, str]
"""A tenant and a recipient."""
ItemFilter = Literal["true", "read_at IS NULL", "seen_at IS NULL"]
"""An SQL condition on `items`. Each of the three conditions has a matching index."""

MAX_POSITION = 2**63 - 1
_ITEM_COLUMNS = (
    "id",
    "workflow",
    "category",
    "group_key",
    "group_id",
    "count",
    "created_at",
    "seen_at",
    "read_at",
)
_IN_SCOPE = "tenant = $1 AND recipient = $2 AND ($3::text IS NULL OR workspace IN ('', $3))"

_SELECT_STATE = f"""
SELECT (SELECT position FROM inboxes WHERE tenant = $1 AND recipient = $2) AS inbox_position,
    sum(total) AS total, sum(unread) AS unread, sum(unseen) AS unseen
FROM item_counters WHERE {_IN_SCOPE}
"""
# Without MATERIALIZED, the planner may scan the recipient's entire inbox instead of using the primary key.
_SELECT_BY_ID = f"""
WITH requested AS MATERIALIZED (
    SELECT id, tenant, recipient, workspace, seen_at, read_at FROM items WHERE id = ANY($4))
SELECT * FROM requested WHERE {_IN_SCOPE}
"""
# Merges the first rows of each workspace, so that the cost does not depend on the workspaces' sizes.
_SELECT_RANGE = f"""
SELECT items.* FROM (SELECT workspace FROM item_counters WHERE {_IN_SCOPE}) AS counter, LATERAL (
    SELECT * FROM items WHERE tenant = $1 AND recipient = $2 AND workspace = counter.workspace
    AND position > $4 AND position <= $5 AND {{item_filter}} ORDER BY position {{order}} LIMIT $6
) AS items ORDER BY position {{order}} LIMIT $6
"""
# One statement has one snapshot. With two, a grouped item that moves in between would be counted but missing.
_SELECT_PAGE = f"""
WITH state AS ({_SELECT_STATE})
SELECT * FROM state LEFT JOIN ({_SELECT_RANGE}) AS page ON true ORDER BY position DESC
"""


class InboxState(NamedTuple):
    """An inbox's position, and its counts at that position."""

    position: int
    item_count: int
    counts: InboxCounts


def _to_inbox_state(row: asyncpg.Record) -> InboxState:
    counts = InboxCounts(unread=row["unread"] or 0, unseen=row["unseen"] or 0)
    return InboxState(row["inbox_position"] or 0, row["total"] or 0, counts)


@dataclass(frozen=True, slots=True)
class InboxQuery:
    """A recipient's inbox. With `workspace`, only that workspace's items and items without a workspace."""

    tenant: str
    recipient: str
    workspace: str | None = None
    category: str | None = None
    """Limits the items that are listed. It does not apply to the counts."""

    @property
    def key(self) -> InboxKey:
        return self.tenant, self.recipient

    @property
    def stream_key(self) -> str:
        return blake2b(repr(self._args).encode(), digest_size=16).hexdigest()

    def contains_item(self, row: asyncpg.Record) -> bool:
        is_in_workspace = self.workspace is None or row["workspace"] in ("", self.workspace)
        return (row["tenant"], row["recipient"]) == self.key and is_in_workspace

    @property
    def _args(self) -> tuple[str, str, str | None]:
        return self.tenant, self.recipient, self.workspace

    def _build_condition(self, item_filter: ItemFilter) -> str:
        # Two statements, because a generic plan of `$7 IS NULL OR category = $7` cannot use the index.
        return f"{item_filter} AND {'category = $7' if self.category else '$7::text IS NULL'}"

    async def fetch_state(self, db: Queries) -> InboxState:
        [row] = await db.fetch(_SELECT_STATE, *self._args)
        return _to_inbox_state(row)

    async def find_items(self, db: Queries, item_ids: Sequence[str]) -> list[asyncpg.Record]:
        """Return the rows of those `item_ids` that are in this inbox."""
        return await db.fetch(_SELECT_BY_ID, *self._args, item_ids)

    async def fetch_page(
        self, db: Queries, limit: int, max_position: int, item_filter: ItemFilter
    ) -> tuple[list[asyncpg.Record], InboxState]:
        """Return the newest `limit` rows up to `max_position`, and the state at the same moment."""
        sql = _SELECT_PAGE.format(item_filter=self._build_condition(item_filter), order="DESC")
        rows = await db.fetch(sql, *self._args, 0, max_position, limit, self.category)
        return [row for row in rows if row["id"]], _to_inbox_state(rows[0])

    async def list_items(
        self,
        db: Queries,
        limit: int,
        *,
        after: int = 0,
        max_position: int = MAX_POSITION,
        item_filter: ItemFilter = "true",
        order: Literal["ASC", "DESC"] = "DESC",
    ) -> list[asyncpg.Record]:
        """Return up to `limit` rows with a position above `after` and at most `max_position`."""
        return await db.fetch(
            _SELECT_RANGE.format(item_filter=self._build_condition(item_filter), order=order),
            *self._args,
            after,
            max_position,
            limit,
            self.category,
        )


def to_inbox_item(row: asyncpg.Record) -> InboxItem:
    fields = {name: row[name] for name in _ITEM_COLUMNS}
    return InboxItem.from_stored({**row["content"], **fields, "workspace": row["workspace"] or None})
