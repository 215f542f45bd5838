"""`tocsin simulate --source`, on a real broker."""

import json
import time

import pytest
from aiokafka import AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from benchmarks.harness.schema_registry import run_schema_registry
from tests.cli.simulation.support import (
    build_event,
    build_template,
    build_workflow,
    save_definitions,
    simulate_counts,
    write_definitions,
)
from tests.ingestion.sources.support import build_change, build_record_schema, serialize_avro
from tests.support.stack import wait_until
from tocsin_ingestion.sources import preview


@pytest.fixture
async def api(kafka_stack):
    return await kafka_stack.create_tenant()


@pytest.fixture
async def admin(kafka):
    client = AIOKafkaAdminClient(bootstrap_servers=kafka)
    await client.start()
    yield client
    await client.close()


@pytest.fixture
async def topic(api, admin):
    await admin.create_topics([NewTopic(name := f"shop.{api.tenant}", 2, 1)])
    yield name
    await api.stack.admin.delete(f"/v1/sources/{api.tenant}")


async def test_past_records_are_replayed_and_no_offset_moves(api, run_cli, kafka, admin, topic, monkeypatch):
    await api.create_recipient("ana")
    await save_definitions(run_cli, build_workflow("won", "in_app"), build_template("won"))
    async with AIOKafkaProducer(bootstrap_servers=kafka, transactional_id=topic) as producer:

        async def send_event(partition, **options):
            value = json.dumps(build_event("won", to="ana")).encode()
            await producer.send_and_wait(topic, value, partition=partition, **options)

        async with producer.transaction():
            await send_event(0, timestamp_ms=int(time.time() - 3 * 86_400) * 1000)
            for number in range(5):
                await send_event(number % 2)
            await producer.send_and_wait(topic, b"{", partition=0)
            await producer.send_and_wait(topic, None, b"tombstone", partition=0)
        await producer.begin_transaction()
        await send_event(1)
        await producer.abort_transaction()
    await api.stack.admin.put(f"/v1/sources/{api.tenant}", {"tenant": api.tenant, "topic": topic})

    async def get_offsets():
        sql = "SELECT * FROM source_offsets WHERE topic = $1 ORDER BY partition"
        return await api.stack.runtimes["ingestion"].db.fetch(sql, topic)

    offsets = await wait_until(get_offsets)
    monkeypatch.setattr(preview, "MAX_PAGE_RECORDS", 3)
    write_definitions(build_workflow("won", "in_app", "sms"))
    assert await simulate_counts(run_cli, "--source", topic, "--since", "2d") == [
        {("won", "in_app", "send"): 5},
        {("won", "in_app", "send"): 5, ("won", "sms", "send"): 5},
    ]
    output = (await run_cli("simulate", "proposed.yaml", "--source", api.tenant)).stdout
    assert "would get 12 messages, instead of 6" in output and "partition 0, offset 4" in output
    assert await get_offsets() == offsets
    assert (await api.get("/v1/messages"))["items"] == (await api.get("/v1/failures"))["items"] == []

    path, query = f"/v1/sources/{topic}/preview", {"since": "2020-01-01T00:00:00Z"}
    await (await api.stack.create_tenant()).post(path, query, status=404)
    await api.with_key(api.stack.keys.issue_api_key("ci", api.tenant, ["read"])).post(path, query, status=403)
    assert list((await api.post(path, query | {"after": "x"}, status=400))["errors"]) == ["after"]


async def test_files_can_change_the_format_and_the_recipient_rules(api, run_cli, kafka, topic):
    row = build_record_schema("Row", id="string", email="string")
    origin = build_record_schema(
        "Origin", connector="string", table="string", ts_ms="long", snapshot="string"
    )
    schema = build_record_schema("Change", before="null", after=row, source=origin, op="string", ts_ms="long")
    await save_definitions(
        run_cli,
        build_workflow("users.created", "email", rule={"to": "data.id"}),
        build_template("users.created"),
    )
    with run_schema_registry() as registry:
        async with AIOKafkaProducer(bootstrap_servers=kafka) as producer:
            for id in ("ana", "ben"):
                change = build_change("c", after={"id": id, "email": f"{id}@example.test"}, table="users")
                await producer.send_and_wait(topic, serialize_avro(registry, schema, change))
        source = {"tenant": api.tenant, "topic": topic, "schema_registry": {"url": registry.url}}
        await api.stack.admin.put(f"/v1/sources/{api.tenant}", source | {"envelope": "debezium"})
        changes = {
            "schema_registry": {"url": "${REGISTRY_URL}", "password": "${REGISTRY_PASSWORD}"},
            "event": {"type": "'users.created'", "data": "value.after"},
            "recipients": [
                {"type": "users.created", "upsert": {"id": "data.id", "email": "data.email"}},
                {"type": "users.created", "add_to_audience": {"audience": "'users'", "id": "data.id"}},
            ],
        }
        write_definitions(
            {"kind": "source", "key": api.tenant, **source, **changes},
            build_workflow("users.created", "email", rule={"to": "{'audience': 'users'}"}),
        )
        assert await simulate_counts(run_cli, "--source", topic) == [
            {("users.created", "email", "skip"): 2},
            {("users.created", "email", "send"): 3},
        ]
    assert (await api.get("/v1/recipients"))["items"] == (await api.get("/v1/audiences"))["items"] == []
