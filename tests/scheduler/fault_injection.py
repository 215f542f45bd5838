"""Corrupting rows, making the database reject them, and resolving the resulting failures."""

from contextlib import asynccontextmanager

import asyncpg

from tests.support.stack import wait_until

GARBAGE_HEX = "ffeeffee"


async def execute_sql(api, service, sql, *args):
    return await api.stack.runtimes[service].db.execute(sql, *args)


async def corrupt_column(api, service, table, column, where="TRUE"):
    """Prefix `column` with bytes that are not JSON, in the tenant's rows of `table` that match `where`."""
    sql = f"UPDATE {table} SET {column} = '\\x{GARBAGE_HEX}'::bytea || {column} WHERE tenant = $1 AND {where}"
    assert await execute_sql(api, service, sql, api.tenant)


async def repair_dead_letters(api, service, old=GARBAGE_HEX, new=""):
    sql = """UPDATE dead_letters
             SET record = convert_to(replace(convert_from(record, 'utf8'), $2, $3), 'utf8')
             WHERE tenant = $1"""
    assert await execute_sql(api, service, sql, api.tenant, old, new)


@asynccontextmanager
async def enforce_constraint(api, service, table, condition):
    """Make PostgreSQL reject each new or updated row that violates `condition`."""
    connection = await asyncpg.connect(api.stack.settings.database_url)
    alter = f"ALTER TABLE tocsin_{service}.{table}"
    await connection.execute(f"{alter} ADD CONSTRAINT injected CHECK ({condition}) NOT VALID")
    try:
        yield
    finally:
        await connection.execute(f"{alter} DROP CONSTRAINT injected")
        await connection.close()


def reject_rows(api, service, table, where="TRUE"):
    return enforce_constraint(api, service, table, f"NOT (tenant = '{api.tenant}' AND {where})")


def reject_events(api, service, text):
    return enforce_constraint(api, service, "outbox", f"position('{text}'::bytea IN records) = 0")


async def wait_for_failure(api):
    async def list_failures():
        return (await api.get("/v1/failures"))["items"]

    [failure] = await wait_until(list_failures, timeout=10)
    return failure


async def resolve_failure(api, action):
    await api.post(f"/v1/failures/{(await wait_for_failure(api))['id']}/{action}")


async def assert_discarded(api, count=1, **filters):
    messages = await api.wait_for_messages(count, "cancelled", **filters)
    assert {message["reason"] for message in messages} == {"discarded"}
