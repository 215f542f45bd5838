"""Database snapshots with pending work, which every later version must be able to migrate and complete.

    python -m tests.chaos.sample NAME

saves a snapshot of the current version as samples/NAME.json. Save one per release; never edit an old one.
"""

import asyncio
import json
import sys
from functools import partial
from itertools import chain
from pathlib import Path

import asyncpg
from alembic import command

from tests.chaos.sample_features import build_unobserved_events, create_feature_state
from tests.support import infrastructure
from tests.support.sinks import SmtpServer, build_smtp_provider
from tests.support.stack import TenantApi, run_stack, wait_until
from tocsin_cli.server.runner import load_services
from tocsin_runtime.bus import BusRecord
from tocsin_runtime.database.queries import get_schema_name
from tocsin_runtime.migrations import alembic, list_histories

SAMPLES_DIRECTORY = Path(__file__).parent / "samples"
# The clock time of a snapshot. It is far in the future, so that no row becomes due or expires until a test
# sets the clock.
SAVED_AT = "2100-01-04T12:00:00Z"

_SELECT_TABLES = (
    "SELECT schemaname || '.' || tablename FROM pg_tables WHERE schemaname LIKE 'tocsin%' ORDER BY 1"
)


async def _create_pending_work(api, smtp_server):
    await api.create_recipient("ana")
    await api.create_workflow("news", "email", digest="daily")
    await api.create_workflow("later", {"delay": "2h"}, "email")
    await api.create_workflow("bunched", {"batch": {"window": "3h"}}, "email")
    await api.create_workflow("receipt", "email")
    await api.put("/v1/providers/mail", build_smtp_provider(smtp_server, retry={"first_delay": "1h"}))
    smtp_server.queue_responses("DATA", "451 4.3.0 Try later")
    for workflow, trigger_count in {"news": 2, "later": 1, "bunched": 2, "receipt": 1}.items():
        for index in range(trigger_count):
            text = f"{workflow} {index}"
            await api.trigger(workflow, data={"text": text}, idempotency_key=text)
    await api.wait_for_messages(2, "held", workflow="news")
    await api.wait_for_messages(1, "retrying")

    async def has_all_runs():
        return len((await api.get("/v1/runs"))["items"]) == 6

    await wait_until(has_all_runs)
    # Delete the provider so that the sample contains no server address. The retry goes to the sandbox.
    await api.delete("/v1/providers/mail")


def _select_records(stack):
    """Return the longest record of each topic and event class, as a topic and a JSON value."""
    unobserved_records = [
        BusRecord.from_event(event, event.get_topic_and_lane()[0])
        for event in build_unobserved_events("shop", stack.host.clock.now())
    ]
    records = sorted(
        chain(unobserved_records, *stack.published.values()), key=lambda record: len(record.value)
    )
    longest_records = {(record.topic, type(record.decode()).__name__): record for record in records}
    return [[topic, json.loads(record.value)] for (topic, _), record in sorted(longest_records.items())]


async def _create_tenant(stack, tenant):
    await stack.admin.put(f"/v1/tenants/{tenant}", {})
    key = await stack.admin.post("/v1/keys", {"tenant": tenant, "scopes": ["trigger", "read", "manage"]})
    return TenantApi(stack, tenant, key["key"])


async def build_sample(postgres):
    async with run_stack(postgres) as stack, SmtpServer() as smtp_server:
        stack.set_clock(SAVED_AT)
        api = await _create_tenant(stack, "acme")
        await _create_pending_work(api, smtp_server)
        sample = {"key": api.key, "endpoint": (await api.get("/v1/endpoints/ana"))["secret"], "tables": {}}
        sample["features"] = await create_feature_state(await _create_tenant(stack, "shop"))
    sample["records"] = _select_records(stack)
    database = await asyncpg.connect(stack.settings.database_url)
    for [table] in await database.fetch(_SELECT_TABLES):
        if rows := await database.fetchval(f"SELECT json_agg(t) FROM {table} t"):
            sample["tables"][table] = json.loads(rows)
    await database.close()
    return sample


async def restore_sample(url, tables):
    """Migrate the database at `url` to the sample's revisions, and insert the rows of `tables`."""
    database, tables = await asyncpg.connect(url), dict(tables)
    for service in load_services():
        schema = get_schema_name(service.name)
        await database.execute(f"CREATE SCHEMA {schema}")
        for history in list_histories(service):
            for row in tables.pop(f"{schema}.{history.version_table}", []):
                await alembic.run_alembic(
                    url, service.name, history, partial(command.upgrade, revision=row["version_num"])
                )
    for table, rows in tables.items():
        await database.execute(
            f"INSERT INTO {table} SELECT * FROM json_populate_recordset(NULL::{table}, $1)", json.dumps(rows)
        )
    await database.close()


if __name__ == "__main__":
    output_path = SAMPLES_DIRECTORY / f"{sys.argv[1]}.json"
    with infrastructure.run_postgres() as superuser_url:
        output_path.write_text(json.dumps(asyncio.run(build_sample(superuser_url)), indent=1) + "\n")
