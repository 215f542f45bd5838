"""Containers in a temporary SQLite database, so that memory use does not grow with the number of events."""

import pickle
import secrets
import sqlite3
from collections import deque
from collections.abc import Iterator, MutableMapping
from datetime import UTC, datetime, timedelta
from typing import Any

_CACHE_KIB = 8192
_PAGE_ROWS = 500
_SEPARATOR, _AFTER_SEPARATOR = "\x1f", "\x20"
_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_NEVER = 2**62


def open_temporary_database() -> sqlite3.Connection:
    """SQLite unlinks the file of an unnamed database as it opens it, so no data outlives the process."""
    database = sqlite3.connect("")
    database.executescript(f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -{_CACHE_KIB}")
    return database


def to_microseconds(timestamp: datetime) -> int:
    return (timestamp - _EPOCH) // _MICROSECOND


def from_microseconds(microseconds: int) -> datetime:
    return _EPOCH + microseconds * _MICROSECOND


def _generate_table_name() -> str:
    return f"table_{secrets.token_hex(8)}"


class DiskMap[K: tuple[str, ...], V](MutableMapping[K, V]):
    """A sorted mapping. A lookup returns a copy, so a changed value must be assigned again."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._execute, self._table = database.execute, _generate_table_name()
        self._execute(f"CREATE TABLE {self._table} (key TEXT PRIMARY KEY, value BLOB) WITHOUT ROWID")
        self._was_written = False

    def __bool__(self) -> bool:
        return self._was_written and bool(self._execute(f"SELECT 1 FROM {self._table} LIMIT 1").fetchone())

    def __len__(self) -> int:
        return int(self._execute(f"SELECT count(*) FROM {self._table}").fetchone()[0])

    def __getitem__(self, key: K) -> V:
        sql = f"SELECT value FROM {self._table} WHERE key = ?"
        if not (self._was_written and (row := self._execute(sql, [_SEPARATOR.join(key)]).fetchone())):
            raise KeyError(key)
        value: V = pickle.loads(row[0])
        return value

    def __setitem__(self, key: K, value: V) -> None:
        self._was_written = True
        self._execute(
            f"REPLACE INTO {self._table} VALUES (?, ?)", (_SEPARATOR.join(key), pickle.dumps(value))
        )

    def __delitem__(self, key: K) -> None:
        """Deleting a missing key has no effect."""
        self._execute(f"DELETE FROM {self._table} WHERE key = ?", [_SEPARATOR.join(key)])

    def __iter__(self) -> Iterator[K]:
        return (key for key, _ in self.iter_items())

    def iter_items(self, prefix: str | None = None) -> Iterator[tuple[K, V]]:
        """Yield the items whose key starts with the element `prefix`. The map may change meanwhile."""
        after, before = (
            ("", "\U0010ffff" * 2) if prefix is None else (prefix + _SEPARATOR, prefix + _AFTER_SEPARATOR)
        )
        sql = (
            f"SELECT key, value FROM {self._table} WHERE key > ? AND key < ? ORDER BY key LIMIT {_PAGE_ROWS}"
        )
        while self._was_written and (rows := self._execute(sql, (after, before)).fetchall()):
            for text, value in rows:
                key: Any = tuple(text.split(_SEPARATOR))
                yield key, pickle.loads(value)
            if len(rows) < _PAGE_ROWS:
                return
            after = rows[-1][0]


class TaskQueue:
    """A virtual clock and its timers. Tasks that are due at the same time run in the order of scheduling."""

    def __init__(self, database: sqlite3.Connection, now: datetime) -> None:
        self.now = now
        self._ready: deque[object] = deque()
        self._next_due = _NEVER
        self._execute = database.execute
        table = self._table = _generate_table_name()
        self._execute(f"CREATE TABLE {table} (id INTEGER PRIMARY KEY, due INTEGER, tag TEXT, task BLOB)")
        self._execute(f"CREATE INDEX {table}_due ON {table} (due)")
        self._execute(f"CREATE INDEX {table}_tag ON {table} (tag) WHERE tag IS NOT NULL")

    def run_soon(self, task: object) -> None:
        self._ready.append(task)

    def schedule(self, task: object, at: datetime | None, tag: str | None = None) -> None:
        """Run `task` at the time `at`, or when `wake` is called with its `tag`."""
        due = to_microseconds(max(at, self.now)) if at else _NEVER
        self._execute(f"INSERT INTO {self._table} VALUES (NULL, ?, ?, ?)", (due, tag, pickle.dumps(task)))
        self._next_due = min(self._next_due, due)

    def wake(self, tag: str) -> None:
        due = to_microseconds(self.now)
        if self._execute(f"UPDATE {self._table} SET due = ?, tag = NULL WHERE tag = ?", (due, tag)).rowcount:
            self._next_due = due

    def advance_to(self, until: datetime | None) -> Iterator[object]:
        """Move the clock to `until`, or to the last timer, and yield each task at its time."""
        limit = to_microseconds(until) if until else _NEVER - 1
        while self._ready or self._next_due <= limit:
            if self._ready:
                yield self._ready.popleft()
                continue
            rows = self._execute(
                f"SELECT due, id, task FROM {self._table} ORDER BY due, id LIMIT 2"
            ).fetchall()
            due, id, task = rows[0]
            self._execute(f"DELETE FROM {self._table} WHERE id = ?", [id])
            self.now, self._next_due = from_microseconds(due), rows[1][0] if len(rows) > 1 else _NEVER
            yield pickle.loads(task)
        self.now = until or self.now
