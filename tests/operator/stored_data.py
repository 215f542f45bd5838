"""Searches the tables of all services for stored data."""

import asyncio

import asyncpg

from tests.support.stack import wait_until
from tocsin_runtime.background.cleaner import Cleaner

_TABLES = "SELECT schemaname || '.' || tablename FROM pg_tables WHERE starts_with(schemaname, 'tocsin_')"


async def find_tables_containing(stack, *texts):
    """Return the tables, as `service.table`, that contain any of `texts` in a text or bytea column."""
    patterns = [f"%{encoding}%" for text in texts for encoding in (text, text.encode().hex())]
    db = await asyncpg.connect(stack.settings.database_url)
    try:
        return {
            table.removeprefix("tocsin_")
            for (table,) in await db.fetch(_TABLES)
            if await db.fetchval(f"SELECT TRUE FROM {table} AS row WHERE row::text LIKE ANY($1)", patterns)
        }
    finally:
        await db.close()


async def wait_for_tables(stack, texts, predicate):
    """Wait until `predicate` accepts the set of tables that contain any of `texts`."""
    tables = set()

    async def check_tables():
        tables.clear()
        tables.update(await find_tables_containing(stack, *texts))
        return predicate(tables) or await asyncio.sleep(0.2)

    try:
        await wait_until(check_tables)
    except AssertionError:
        raise AssertionError(f"found in {sorted(tables)}") from None


async def run_cleanups(stack):
    for runtime in stack.runtimes.values():
        while await runtime.get_component(Cleaner).run_once() < 1:
            pass
