"""Consumers, the outbox and background tasks under failure, and what the probes report."""

import asyncio
import os
import sys
import time
from collections import Counter
from dataclasses import replace
from subprocess import PIPE

import asyncpg
import httpx
import pytest

from tests.runtime.test_consumer import Note
from tests.support.stack import Stack, create_database, find_free_port, run_stack, wait_until
from tocsin_cli.server.runner import build_openapi_document, load_services, migrate_services
from tocsin_events import ids
from tocsin_events.control import Erasure, FailureActionRequest, RecordDeadLettered
from tocsin_runtime.background.cleaner import Cleaner
from tocsin_runtime.background.task import BackgroundTask
from tocsin_runtime.bus import RecordTooLargeError
from tocsin_runtime.host import Host
from tocsin_runtime.messaging.outbox import _get_first_id
from tocsin_runtime.service import EventHandler
from tocsin_runtime.settings import Settings

DEAD_LETTERS_BEFORE_PAUSE = 17


class NoteService:
    """A service whose handler, background task and cleanup raise on demand."""

    def __init__(self):
        self.handled = Counter()
        self.errors = {}
        self.cleanup_count = 0

    def raise_for(self, name):
        if name in self.errors:
            raise self.errors[name]

    async def handle(self, tx, notes):
        for note in notes:
            self.raise_for(note.text)
            if note.text == "needs workflow":
                await tx.runtime.definitions.get_workflow(tx, note.tenant, "absent", 1)
        tx.after_commit(lambda: self.handled.update(note.id for note in notes))

    async def fail_cleanup(self, tx):
        self.raise_for("cleanup")
        return 0

    async def count_cleanup(self, tx):
        self.cleanup_count += 1
        return 0

    def run(self, postgres, **settings):
        service = self

        class Poller(BackgroundTask):
            async def run_once(self):
                service.raise_for("poller")
                return 0.05

        [admin] = load_services(["admin"])
        cleanups = [self.fail_cleanup, self.count_cleanup]
        admin = replace(
            admin,
            handlers=[EventHandler(Note, self.handle)],
            routers=[],
            background_tasks=[Poller],
            cleanups=cleanups,
        )
        return run_stack(postgres, names=["admin"], custom_services=[admin], **settings)

    async def wait_for_notes(self, notes):
        await wait_until(lambda: all(self.handled[note.id] == 1 for note in notes))


@pytest.fixture(scope="module")
def service():
    return NoteService()


@pytest.fixture(scope="module")
async def stack(postgres, service):
    async with service.run(postgres) as stack:
        yield stack


@pytest.fixture(scope="module")
async def kafka_stack(postgres, isolated_kafka, service):
    async with service.run(postgres, kafka={"bootstrap_servers": isolated_kafka, "partitions": 2}) as stack:
        yield stack


@pytest.fixture(autouse=True)
def short_timeouts(monkeypatch, service):
    for name, seconds in {
        "background.health.FAILING_SECONDS": 0.1,
        "background.cleaner.RETRY_SECONDS": 0.1,
        "failures.failure_rate.BLOCKING_SECONDS": 0.1,
        "failures.failure_rate._MAX_BACKOFF_SECONDS": 0.5,
    }.items():
        monkeypatch.setattr(f"tocsin_runtime.{name}", seconds)
    yield
    service.errors.clear()


@pytest.fixture
async def api(stack):
    yield await stack.create_tenant()
    stack.runtimes["admin"].breakers.clear()


def build_notes(api, count, text=""):
    return [Note(tenant=api.tenant, id=ids.generate_id(), text=text) for _ in range(count)]


async def wait_for_health(stack, status):
    async def get_response():
        response = await stack.http.get("/healthz")
        return response.status_code == status and response

    return (await wait_until(get_response)).json()


async def wait_for_deferred(api, count):
    db = api.stack.runtimes["admin"].db
    await wait_until(
        lambda: db.fetchval("SELECT count(*) = $2 FROM deferred WHERE tenant = $1", api.tenant, count)
    )


async def test_handler_that_always_raises_pauses_reports_unhealthy_and_recovers(stack_on_each_bus, service):
    first, second = await stack_on_each_bus.create_tenant(), await stack_on_each_bus.create_tenant()
    service.errors["bug"] = KeyError("ana@example.test")
    notes = [*build_notes(first, 60, "bug"), *build_notes(second, 60, "bug")]
    await stack_on_each_bus.emit(*notes)
    problem = await wait_for_health(stack_on_each_bus, 503)
    assert "test-notes" in problem["detail"]
    assert "example.test" not in problem["detail"]
    for path in ("/livez", "/readyz"):
        assert (await stack_on_each_bus.http.get(path)).status_code == 200

    service.errors.clear()
    await wait_until(
        lambda: sum(service.handled[note.id] for note in notes) == 120 - DEAD_LETTERS_BEFORE_PAUSE
    )
    await wait_for_health(stack_on_each_bus, 200)
    assert (
        len(
            first.list_published_events(RecordDeadLettered) + second.list_published_events(RecordDeadLettered)
        )
        == DEAD_LETTERS_BEFORE_PAUSE
    )
    stack_on_each_bus.runtimes["admin"].breakers.clear()


async def test_poison_records_do_not_block_another_tenant(api, service):
    service.errors["poison"] = KeyError()
    await api.stack.emit(*build_notes(api, 80, "poison"))
    await wait_for_deferred(api, 80 - DEAD_LETTERS_BEFORE_PAUSE)
    valid = build_notes(await api.stack.create_tenant(), 1)
    await api.stack.emit(*valid)
    await service.wait_for_notes(valid)
    await api.wait_for_events(RecordDeadLettered, 80)
    await wait_for_health(api.stack, 200)


async def test_invalid_input_never_pauses_a_consumer(api, service):
    service.errors["large"] = RecordTooLargeError("the message is over the limit")
    await api.stack.emit(*build_notes(api, 40, "large"))
    await api.wait_for_events(RecordDeadLettered, 40)
    assert (await api.stack.http.get("/healthz")).status_code == 200


@pytest.mark.parametrize("text", ["needs workflow", "os error", "lock error"])
async def test_record_with_persistent_transient_error_is_deferred_then_dead_lettered(
    api, service, monkeypatch, text
):
    service.errors |= {"os error": FileNotFoundError(), "lock error": asyncpg.LockNotAvailableError("locked")}
    valid = build_notes(api, 3)
    await api.stack.emit(*build_notes(api, 1, text), *valid)
    await service.wait_for_notes(valid)

    async def is_reported():
        return "cannot handle test-notes" in (await wait_for_health(api.stack, 503))["detail"]

    await wait_until(is_reported)
    assert api.list_published_events(RecordDeadLettered) == []

    monkeypatch.setattr("tocsin_runtime.messaging.batch_handling.TRANSIENT_ERROR_SECONDS", 0)
    await api.wait_for_events(RecordDeadLettered)
    await wait_for_health(api.stack, 200)


async def test_erasure_deletes_deferred_records(api, service):
    service.errors["os error"] = FileNotFoundError()
    await api.stack.emit(*build_notes(api, 1, "os error"))
    await wait_for_deferred(api, 1)
    await api.stack.emit(Erasure(tenant=api.tenant, recipient="ana", erased_at=ids.get_current_timestamp()))
    await wait_for_deferred(api, 0)
    await wait_for_health(api.stack, 200)


async def test_failing_background_task_is_named_by_healthz_only(stack, service):
    service.errors["poller"] = KeyError()
    assert "admin: Poller (failing" in (await wait_for_health(stack, 503))["detail"]
    for path in ("/livez", "/readyz"):
        assert (await stack.http.get(path)).status_code == 200
    service.errors.clear()
    await wait_for_health(stack, 200)


async def test_tenant_scoped_task_degrades_health_without_failing_it(stack):
    with stack.runtimes["admin"].health.track("source orders", is_tenant_scoped=True) as health:
        health.record_failure(PermissionError())

        async def get_degraded():
            body = await wait_for_health(stack, 200)
            return body["status"] == "degraded" and body

        assert "source orders" in (await wait_until(get_degraded))["failing"][0]


async def test_failing_cleanup_does_not_stop_the_others(stack, service):
    service.errors["cleanup"] = KeyError()
    previous_count = service.cleanup_count
    stack.runtimes["admin"].get_component(Cleaner).wake()
    await wait_until(lambda: service.cleanup_count > previous_count)
    assert "fail_cleanup" in (await wait_for_health(stack, 503))["detail"]
    service.errors.clear()
    await wait_for_health(stack, 200)


async def test_corrupt_outbox_row_is_dead_lettered_and_its_intact_records_are_published(api, service):
    intact, truncated, later = build_notes(api, 3)

    def pack_record(note):
        return b"\n".join(
            [note.get_topic_and_lane()[0].encode(), note.get_partition_key().encode(), note.to_json()]
        )

    db = api.stack.runtimes["admin"].db
    row_id = _get_first_id(time.time())
    await db.execute(
        "INSERT INTO outbox VALUES ('normal', $3, now(), $1), ('normal', $3 + 1, now(), $2)",
        pack_record(intact) + b"\n\xff" + truncated.to_json()[:-3],
        pack_record(later),
        row_id,
    )
    await service.wait_for_notes([intact, later])
    [dead_letter] = await api.wait_for_events(RecordDeadLettered)
    assert dead_letter.topic == "outbox"
    await wait_until(lambda: db.fetchval("SELECT count(*) = 0 FROM outbox WHERE id - $1 IN (0, 1)", row_id))
    await api.stack.emit(
        FailureActionRequest(
            tenant=api.tenant, id=dead_letter.id, service="admin", action="retry", request_id="1"
        )
    )
    assert [event.id for event in await api.wait_for_events(RecordDeadLettered, 2)] == [dead_letter.id] * 2


async def test_record_that_the_bus_rejects_is_dead_lettered_and_can_be_retried(api, service, monkeypatch):
    publish = api.stack.host.bus.publish

    async def reject_marked_records(records):
        if any(b'"text":"rejected"' in record.value for record in records):
            raise ValueError
        await publish(records)

    valid, rejected = build_notes(api, 4), build_notes(api, 1, "rejected")
    with monkeypatch.context() as patch:
        patch.setattr(api.stack.host.bus, "publish", reject_marked_records)
        await api.stack.emit(*rejected, *valid)
        await service.wait_for_notes(valid)
        [dead_letter] = await api.wait_for_events(RecordDeadLettered)
    await api.stack.emit(
        FailureActionRequest(
            tenant=api.tenant, id=dead_letter.id, service="admin", action="retry", request_id="1"
        )
    )
    await service.wait_for_notes(rejected)


async def test_process_that_starts_without_kafka_is_ready_and_unhealthy(postgres):
    async with NoteService().run(postgres) as migrated:
        settings = migrated.settings
    kafka = settings.kafka.model_copy(update={"bootstrap_servers": [f"127.0.0.1:{find_free_port()}"]})
    host = Host(
        settings.model_copy(update={"kafka": kafka}), load_services(["admin"]), build_openapi_document
    )
    async with host.run(), httpx.AsyncClient(base_url=settings.public_url) as http:
        host.ready = True
        stack = Stack(host, http)
        await stack.admin.put("/v1/tenants/acme", {})
        assert "consumer control" in (await wait_for_health(stack, 503))["detail"]
        for path in ("/livez", "/readyz"):
            assert (await http.get(path)).status_code == 200


SERVE_AND_CANCEL_A_TASK = """
import asyncio, sys
from tocsin_cli.main import app
from tocsin_runtime.background.cleaner import Cleaner

async def run_once(self):
    raise asyncio.CancelledError

Cleaner.run_once = run_once
app(sys.argv[1:])
"""


async def test_dead_task_ends_the_process_with_a_nonzero_status(postgres):
    settings = Settings(database_url=await create_database(postgres))
    await migrate_services(settings)
    environment = os.environ | {
        "TOCSIN_DATABASE_URL": settings.database_url,
        "TOCSIN_ENV": "development",
        "TOCSIN_SECRET_KEY": "0123456789abcdef" * 2,
        "TOCSIN_PUBLIC_URL": "http://127.0.0.1",
        "TOCSIN_PORT": str(find_free_port()),
    }
    arguments = "-c", SERVE_AND_CANCEL_A_TASK, "serve", "all"
    process = await asyncio.create_subprocess_exec(sys.executable, *arguments, env=environment, stderr=PIPE)
    try:
        _, stderr = await asyncio.wait_for(process.communicate(), 90)
    finally:
        if process.returncode is None:
            process.kill()
    assert process.returncode == 1
    assert b"a task ended unexpectedly" in stderr
    assert b"Cleaner" in stderr.splitlines()[-1]
