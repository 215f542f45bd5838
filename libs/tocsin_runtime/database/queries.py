"""Query execution, for both SQLModel statements and raw SQL."""

from collections.abc import Sequence
from typing import Any

import asyncpg
from sqlalchemy import ClauseElement, Table
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.dialects.postgresql.asyncpg import PGDialect_asyncpg
from sqlmodel import SQLModel
from sqlmodel.sql.expression import SelectOfScalar

from tocsin_runtime.settings import ConfigurationError

_DIALECT = PGDialect_asyncpg()  # type: ignore[no-untyped-call]


def get_schema_name(service: str) -> str:
    return f"tocsin_{service}"


def get_table(model: type[SQLModel]) -> Table:
    table: Table = model.__table__  # type: ignore[attr-defined]
    return table


def transpose_rows(rows: Sequence[Sequence[Any]]) -> list[list[Any]]:
    """Convert `rows` to one list per column, for use with `unnest`."""
    return [list(column) for column in zip(*rows, strict=True)]


def format_bytea_literal(value: bytes) -> str:
    """Format `value` for a multi-statement query, which cannot have parameters. Hex needs no escaping."""
    return f"$$\\x{value.hex()}$$"


def parse_row_count(status: str) -> int:
    count = status.rpartition(" ")[2]
    return int(count) if count.isdigit() else 0


def build_outdated_schema_error(service: str) -> ConfigurationError:
    return ConfigurationError(f"the tables of {service} are missing or old: run `tocsin migrate`")


def _compile_statement(statement: ClauseElement) -> tuple[Any, ...]:
    compiled: Any = statement.compile(dialect=_DIALECT, compile_kwargs={"render_postcompile": True})
    values = compiled.params
    return str(compiled), *(values[name] for name in compiled.positiontup)


class Queries:
    """Runs statements on one connection, or on a pool, where each statement commits separately."""

    def __init__(self, connection: asyncpg.Pool[Any] | asyncpg.pool.PoolConnectionProxy[Any]) -> None:
        self.connection = connection

    async def fetch(self, sql: str, *args: Any) -> list[asyncpg.Record]:
        return await self.connection.fetch(sql, *args)

    async def fetchrow(self, sql: str, *args: Any) -> asyncpg.Record | None:
        return await self.connection.fetchrow(sql, *args)

    async def fetchval(self, sql: str, *args: Any) -> Any:
        return await self.connection.fetchval(sql, *args)

    async def execute(self, sql: str, *args: Any) -> int:
        """Return the number of affected rows."""
        return parse_row_count(await self.connection.execute(sql, *args))

    async def execute_statement(self, statement: ClauseElement) -> int:
        return await self.execute(*_compile_statement(statement))

    async def fetch_rows(self, statement: ClauseElement) -> list[asyncpg.Record]:
        return await self.fetch(*_compile_statement(statement))

    async def fetch_all[R: SQLModel](self, statement: SelectOfScalar[R]) -> list[R]:
        model: type[R] = statement.column_descriptions[0]["type"]
        return [model(**row) for row in await self.fetch_rows(statement)]

    async def fetch_first[R: SQLModel](self, statement: SelectOfScalar[R]) -> R | None:
        return next(iter(await self.fetch_all(statement.limit(1))), None)

    async def upsert(self, row: SQLModel) -> None:
        """Insert `row`, or replace the row that has the same primary key."""
        table = get_table(type(row))
        values = {column.name: getattr(row, column.name) for column in table.columns}
        statement = insert(table).values(values)
        await self.execute_statement(
            statement.on_conflict_do_update(constraint=table.primary_key, set_=values)
        )

    async def acquire_locks(self, *names: str, shared: bool = False) -> None:
        """Take transaction-level advisory locks on `names`, in sorted order to prevent deadlocks.

        Use advisory locks when the row to lock does not exist yet.
        """
        function = "pg_advisory_xact_lock_shared" if shared else "pg_advisory_xact_lock"
        await self.execute(
            f"""SELECT {function}(lock) FROM (
                    SELECT DISTINCT hashtextextended(current_schema || name, 0) AS lock
                    FROM unnest($1::text[]) AS name ORDER BY 1) AS locks""",
            names,
        )
