"""Mutations that disable one safeguard each, to prove that the checker detects the resulting violations.

A PostgreSQL trigger deletes each row of a table as it is inserted. The services' code is unchanged.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NamedTuple

from chaos.faults import catalog
from chaos.faults.catalog import Fault
from chaos.infrastructure.deployment import Deployment
from chaos.infrastructure.kafka_client import DELIVERIES_TOPIC


class Mutation(NamedTuple):
    table: str
    key: str
    exposed_by: Fault
    expected_violation: str
    """The kind of violation that the checker must report."""


MUTATIONS = {
    "outbox": Mutation(
        "tocsin_ingestion.outbox", "id", catalog.build_unpublished_kill_fault("ingestion"), "lost"
    ),
    "deduplication": Mutation(
        "tocsin_sender.processed_events",
        "deduplication_key",
        catalog.build_republish_fault(DELIVERIES_TOPIC),
        "duplicated",
    ),
}

_CREATE_DELETE_TRIGGER = """
CREATE FUNCTION {table}_delete_inserted() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN DELETE FROM {table} WHERE {key} IN (SELECT {key} FROM inserted); RETURN NULL; END $$;
CREATE TRIGGER delete_inserted AFTER INSERT ON {table} REFERENCING NEW TABLE AS inserted
EXECUTE FUNCTION {table}_delete_inserted()
"""


@asynccontextmanager
async def apply_mutation(deployment: Deployment, mutation: Mutation) -> AsyncIterator[None]:
    async with deployment.connect_database() as database:
        await database.execute(_CREATE_DELETE_TRIGGER.format(table=mutation.table, key=mutation.key))
        yield
        await database.execute(f"DROP FUNCTION {mutation.table}_delete_inserted CASCADE")
