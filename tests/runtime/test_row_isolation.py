"""A background task over a real table, with rows that fail to decode or to update."""

import json
from dataclasses import replace

import asyncpg
import pytest

from tests.support.stack import run_stack, wait_until
from tocsin_cli.server.runner import load_services
from tocsin_events import ids
from tocsin_events.control import Erasure
from tocsin_events.envelope import Envelope
from tocsin_runtime.background.cleaner import Cleaner
from tocsin_runtime.background.task import BackgroundTask
from tocsin_runtime.failures.failure_rate import FAILURE_THRESHOLD
from tocsin_runtime.failures.row_isolation import IsolatedTable, report_dead_letter, run_isolated

SCHEMA = """
SET search_path = tocsin_admin;
CREATE TABLE jobs (id text PRIMARY KEY, tenant text, recipient text, payload bytea, done bool DEFAULT false);
CREATE TABLE rejected (id text);
CREATE FUNCTION reject_update() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF EXISTS (SELECT FROM rejected WHERE id = NEW.id) THEN RAISE 'update rejected'; END IF;
    RETURN NEW;
END $$;
CREATE TRIGGER reject_update BEFORE UPDATE ON jobs FOR EACH ROW EXECUTE FUNCTION reject_update();
CREATE FUNCTION reject_delete() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN RAISE 'delete rejected'; END $$;
CREATE TRIGGER reject_delete BEFORE DELETE ON dead_letters FOR EACH ROW WHEN (OLD.tenant = 'a-undeletable')
EXECUTE FUNCTION reject_delete();
GRANT ALL ON jobs, rejected TO PUBLIC;
"""


def read_envelope(row):
    return Envelope.from_json(row["payload"])


async def report_failed(tx, row, error):
    return report_dead_letter(tx, read_envelope(row), 1, error)


async def report_queued(tx, row):
    tx.report_outcome(read_envelope(row), 2, "queued", reason="retried")


async def report_cancelled(tx, row):
    tx.report_outcome(read_envelope(row), 2, "cancelled", reason="discarded")


def remove_name(row, recipient):
    return {
        "payload": json.dumps([name for name in json.loads(row["payload"]) if name != recipient]).encode()
    }


JOBS = IsolatedTable(
    "jobs",
    on_dead_letter=report_failed,
    on_retry=report_queued,
    on_discard=report_cancelled,
    on_erase=remove_name,
)


async def finish_jobs(tx, keys):
    rows = await tx.fetch(
        """UPDATE jobs SET done = true WHERE id IN (
               SELECT id FROM jobs WHERE NOT done AND ($1::text[] IS NULL OR id = ANY($1))
               ORDER BY id LIMIT 50)
           RETURNING payload""",
        keys,
    )
    if any(b"absent" in row["payload"] for row in rows):
        await tx.runtime.definitions.get_workflow(tx, "tenant", "absent", 1)
    return len([read_envelope(row) for row in rows])


class JobRunner(BackgroundTask):
    async def start(self):
        connection = await asyncpg.connect(self.runtime.settings.database_url)
        await connection.execute(SCHEMA)
        await connection.close()

    async def run_once(self):
        await run_isolated(self.runtime, JOBS, finish_jobs, "NOT done", order_by="id")
        return 0.02


@pytest.fixture(scope="module")
async def stack(postgres):
    admin, ledger = load_services(["admin", "ledger"])
    services = [replace(admin, background_tasks=[JobRunner], isolated_tables=[JOBS]), ledger]
    async with run_stack(postgres, names=["admin", "ledger"], custom_services=services) as stack:
        yield stack


@pytest.fixture
async def db(stack):
    runtime = stack.runtimes["admin"]
    yield runtime.db
    await runtime.db.execute("DELETE FROM jobs; DELETE FROM rejected")
    runtime.breakers.clear()


async def insert_jobs(db, api, count, *, payloads=None, rejected=(), recipient="ana"):
    """Insert `count` jobs, and return their ids.

    `payloads` maps a job's index to a replacement payload. `rejected` lists the indexes of the jobs whose
    UPDATE raises.
    """
    envelopes = [api.build_envelope() for _ in range(count)]
    await db.connection.executemany(
        "INSERT INTO rejected VALUES ($1)", [(envelopes[i].id,) for i in rejected]
    )
    await db.connection.executemany(
        "INSERT INTO jobs VALUES ($1, $2, $3, $4)",
        [
            (envelope.id, api.tenant, recipient, (payloads or {}).get(index, envelope.to_json()))
            for index, envelope in enumerate(envelopes)
        ],
    )
    return [envelope.id for envelope in envelopes]


async def wait_for_done(db, api, count):
    await wait_until(
        lambda: db.fetchval("SELECT count(*) = $2 FROM jobs WHERE done AND tenant = $1", api.tenant, count)
    )


async def wait_for_failures(api, count):
    async def list_failures():
        items = (await api.get("/v1/failures", limit=1000))["items"]
        return len(items) == count and [items]

    return (await wait_until(list_failures))[0]


async def test_row_that_cannot_be_updated_fails_its_message_and_retry_restores_it(api, db):
    job_ids = await insert_jobs(db, api, 20, rejected=[7])
    await wait_for_done(db, api, 19)
    [failure] = await wait_for_failures(api, 1)
    assert (failure["id"], failure["kind"]) == (job_ids[7], "message")
    assert "update rejected" in failure["error"]

    await db.execute("DELETE FROM rejected")
    await api.post(f"/v1/failures/{failure['id']}/retry")
    await wait_for_done(db, api, 20)
    await api.wait_for_messages(1, "queued")


async def test_discard_runs_the_hook_and_deletes_the_row(api, db):
    await insert_jobs(db, api, 1, rejected=[0])
    [failure] = await wait_for_failures(api, 1)
    await api.post(f"/v1/failures/{failure['id']}/discard")
    await api.wait_for_messages(1, "cancelled")
    assert not await db.fetch("SELECT FROM dead_letters WHERE tenant = $1", api.tenant)


async def test_undecodable_row_is_listed_and_listed_again_after_a_failed_retry(api, db):
    await insert_jobs(db, api, 5, payloads={0: b"\xff\0"})
    await wait_for_done(db, api, 4)
    [failure] = await wait_for_failures(api, 1)
    assert (failure["kind"], failure["table"]) == ("record", "jobs")
    await api.post(f"/v1/failures/{failure['id']}/retry")
    [relisted] = await wait_for_failures(api, 1)
    assert relisted["id"] == failure["id"]
    assert relisted["at"] > failure["at"]


async def test_erasure_deletes_or_rewrites_dead_lettered_rows(api, db):
    await insert_jobs(db, api, 1, payloads={0: b"\xff"})
    await insert_jobs(db, api, 2, payloads={0: b'["ana", "ben"]', 1: b'"ana" \xff'}, recipient=None)
    await wait_for_failures(api, 3)
    await api.stack.emit(Erasure(tenant=api.tenant, recipient="ana", erased_at=ids.get_current_timestamp()))
    await wait_for_failures(api, 1)
    [(record,)] = await db.fetch("SELECT record FROM dead_letters WHERE tenant = $1", api.tenant)
    assert bytes.fromhex(json.loads(record)["payload"][2:]) == b'["ben"]'


async def test_systemic_failure_pauses_rows_until_fixed(api, db):
    await insert_jobs(db, api, 100, rejected=range(100))
    await wait_for_failures(api, FAILURE_THRESHOLD - 1)
    breaker = api.stack.runtimes["admin"].breakers["table:jobs", "NOT done"]
    await wait_until(lambda: len(breaker.retried_keys) > 20)
    assert "table:jobs (paused" in (await api.stack.http.get("/healthz")).text

    await db.execute("DELETE FROM rejected")
    await wait_for_done(db, api, 100 - (FAILURE_THRESHOLD - 1))


async def test_failing_rows_do_not_block_another_tenant(api, db):
    await insert_jobs(db, api, 70, rejected=range(70))
    await wait_for_failures(api, FAILURE_THRESHOLD - 1)
    other = await api.stack.create_tenant()
    await insert_jobs(db, other, 3)
    await wait_for_done(db, other, 3)
    await wait_for_failures(api, 70)


async def test_row_with_persistent_transient_error_is_skipped_then_dead_lettered(api, db, monkeypatch):
    await insert_jobs(db, api, 4, payloads={0: api.build_envelope(workflow="absent").to_json()})
    await wait_for_done(db, api, 3)
    assert "MissingDefinitionError" in (await api.stack.http.get("/healthz")).text
    await wait_for_failures(api, 0)

    monkeypatch.setattr("tocsin_runtime.failures.failure_rate.TRANSIENT_ERROR_SECONDS", 0)
    [failure] = await wait_for_failures(api, 1)
    assert "has not arrived" in failure["error"]


async def test_failing_tenant_erasure_does_not_block_other_erasures(stack, db):
    for tenant in ("a-undeletable", "b-deletable"):
        await db.execute("INSERT INTO dead_letters VALUES ($1, $1, NULL, 't', '', NULL, '', now())", tenant)
        await db.execute(
            "INSERT INTO copies VALUES ('', 'erasing', $1, $2)", tenant, ids.get_current_timestamp()
        )
    stack.runtimes["admin"].get_component(Cleaner).wake()
    await wait_until(
        lambda: db.fetchval("SELECT count(*) = 0 FROM dead_letters WHERE tenant = 'b-deletable'")
    )
    assert "finish_tenant_erasures" in await wait_until(
        stack.runtimes["admin"].get_component(Cleaner).get_problem
    )
