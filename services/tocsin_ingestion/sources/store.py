"""Saving sources, and deciding whether a saved source keeps its offsets."""

import asyncio
from collections.abc import Callable

from sqlmodel import select
lazy from aiokafka.errors import TopicAuthorizationFailedError

from tocsin.models.base import Json
from tocsin.models.sources import Source
from tocsin_events import ids
from tocsin_ingestion.sources.clusters import fetch_cluster_id, get_kafka_settings, get_own_cluster
from tocsin_ingestion.sources.definition import decrypt_secrets, encrypt_secrets
from tocsin_ingestion.sources.positions import insert_baseline
from tocsin_ingestion.tables import SourceRow
from tocsin_runtime.bus.positions import PartitionState
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.errors import TransientError
from tocsin_runtime.http.problems import build_field_error
from tocsin_runtime.runtime import Runtime
lazy from tocsin_runtime.bus.kafka.inspection import TopicInspector

_CONNECT_TIMEOUT_SECONDS = 12
"""More than the inspector's request timeout, whose error names the broker."""


async def find_source(db: Queries, key: str) -> SourceRow | None:
    return await db.fetch_first(select(SourceRow).where(SourceRow.name == key))


def _get_stored_body(stored: SourceRow) -> Json:
    return stored.body if isinstance(stored.body, dict) else {"start": None}


def _should_keep_offsets(stored: SourceRow, row: SourceRow) -> bool:
    """Return whether replacing `stored` with `row` keeps the offsets.

    It does if the tenant, cluster, topic and `start` are unchanged. An invalid stored `start` counts as
    unchanged, so that repairing the definition skips no record.
    """
    stored_start = _get_stored_body(stored).get("start", "now")
    is_same_start = stored_start == row.body["start"] or stored_start not in ("now", "earliest")
    is_same_topic = (stored.cluster, stored.topic) == (row.cluster, row.topic)
    return stored.tenant == row.tenant and is_same_topic and is_same_start


def _has_same_brokers(stored: SourceRow, row: SourceRow) -> bool:
    stored_servers = (_get_stored_body(stored).get("kafka") or {}).get("bootstrap_servers")
    return "kafka" in row.body and stored_servers == row.body["kafka"]["bootstrap_servers"]


async def _identify_cluster(runtime: Runtime, inspector: TopicInspector) -> str:
    """Return the id of the cluster in a source's `kafka` field, or "" if that is Tocsin's own."""
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS):
            cluster_id = await fetch_cluster_id(inspector)
    except TransientError as error:
        raise build_field_error("kafka", str(error).removeprefix("Kafka: ")) from None
    except TimeoutError:
        raise build_field_error("kafka", "the brokers did not respond; check their addresses") from None
    own_cluster = get_own_cluster(runtime)
    return "" if own_cluster and await fetch_cluster_id(own_cluster.inspector) == cluster_id else cluster_id


async def _inspect_topic(inspector: TopicInspector, topic: str, body: Source) -> list[PartitionState] | None:
    """Return the state of each partition, or an empty list if the topic does not exist.

    If Kafka cannot be queried, return None for `start: earliest`, and raise otherwise.
    """
    try:
        return await inspector.inspect_partitions([topic])
    except TransientError as error:
        if body.start == "earliest":
            return None
        if isinstance(error.__cause__, TopicAuthorizationFailedError):
            raise build_field_error(
                "topic" if body.topic else "key",
                f"Tocsin is not authorized to describe the topic {topic}, so it cannot find the offsets for "
                "`start: now`; grant its Kafka principal Read on the topic, then save the source again",
            ) from None
        raise


async def _reject_second_reader(db: Queries, row: SourceRow) -> None:
    """A tenant processes each record once, so two of its sources would divide a topic between them."""
    query = select(SourceRow).filter_by(cluster=row.cluster, topic=row.topic, tenant=row.tenant)
    if other := await db.fetch_first(query.where(SourceRow.name != row.name)):
        raise build_field_error(
            "topic",
            f"the source {other.name!r} already reads this topic for this tenant; delete it first",
            409,
        )


async def save_source(
    runtime: Runtime,
    key: str,
    body: Source,
    on_replace: Callable[[Transaction, SourceRow | None, SourceRow], None],
) -> SourceRow:
    """Save the source. `on_replace` gets the stored row and the new one, under the source's lock."""
    secrets = body.get_secrets()
    row = SourceRow(
        name=key,
        topic=body.topic or key,
        tenant=body.tenant,
        body=body.dump_without_secrets(),
        secrets=encrypt_secrets(runtime.vault, secrets),
        generation=ids.get_current_timestamp(),
    )
    inspector = TopicInspector(get_kafka_settings(runtime, body))
    try:
        row.cluster = await _identify_cluster(runtime, inspector) if body.kafka else ""
        states = await _inspect_topic(inspector, row.topic, body)
    finally:
        await inspector.close()
    async with runtime.transaction() as tx:
        await tx.acquire_locks(f"source/{key}", f"source-topic/{row.topic}")
        if stored := await find_source(tx, key):
            # The reader has already followed a cluster that was replaced at the same addresses.
            if _has_same_brokers(stored, row):
                row.cluster = stored.cluster
            # A new ciphertext would restart the reader.
            if decrypt_secrets(runtime.vault, stored) == secrets:
                row.secrets = stored.secrets
        on_replace(tx, stored, row)
        await _reject_second_reader(tx, row)
        if stored and _should_keep_offsets(stored, row):
            row.generation, row.has_baseline = stored.generation, stored.has_baseline
            row.error, row.error_at = stored.error, stored.error_at
            row.is_failing = stored.is_failing and (stored.body, stored.secrets) == (row.body, row.secrets)
        elif states is not None:
            row.has_baseline = True
            await insert_baseline(tx, row, states)
        await tx.upsert(row)
    return row
