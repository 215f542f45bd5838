"""Recovery from a PostgreSQL failover, on a real server."""

import asyncio
from contextlib import asynccontextmanager, suppress
from urllib.parse import urlsplit

import asyncpg
import httpx
import pytest

from tests.support.stack import create_migrated_database, run_stack, wait_until
from tocsin_cli.server.runner import build_openapi_document, load_services
from tocsin_runtime.host import Host


@pytest.fixture
async def superuser(postgres):
    connection = await asyncpg.connect(postgres)
    yield connection
    await connection.close()


async def set_read_only(superuser, url, is_read_only):
    """Simulate a standby. The setting applies only to new connections."""
    name = urlsplit(url).path[1:]
    await superuser.execute(f"ALTER DATABASE {name} SET default_transaction_read_only = {is_read_only}")
    if is_read_only:
        await superuser.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = $1", name
        )


async def wait_for_status(send_request, status, timeout=10):
    bodies = []

    async def has_status():
        with suppress(httpx.ConnectError):
            response = await send_request()
            bodies.append(response.text)
            return response.status_code == status

    try:
        await wait_until(has_status, timeout)
    except AssertionError:
        pytest.fail(f"expected status {status}, last response: {bodies[-1:]}")


async def test_read_only_failover_fails_readiness_and_recovers(postgres, superuser):
    async with run_stack(postgres) as stack:
        api, url = await stack.create_tenant(), stack.settings.database_url
        await api.create_workflow("note", "in_app")
        await api.create_recipient()

        def send_trigger():
            return api.request("POST", "/v1/trigger", json={"workflow": "note", "to": ["ana"]})

        await set_read_only(superuser, url, True)
        for _ in range(10):  # Each attempt may open a read-only connection.
            assert (await send_trigger()).status_code == 503
        assert (await stack.http.get("/readyz")).status_code == 503
        assert (await stack.http.get("/livez")).status_code == 200

        await set_read_only(superuser, url, False)
        await wait_for_status(send_trigger, 202)
        await wait_for_status(lambda: stack.http.get("/readyz"), 200)
        await api.wait_for_messages(1, "sent")
        await wait_for_status(lambda: stack.http.get("/healthz"), 200)


async def test_pooled_connection_that_becomes_read_only_is_replaced(postgres):
    async with run_stack(postgres, names=["admin"], database_connections=2) as stack:
        db = stack.runtimes["admin"].db
        backend_pid = await db.fetchval(
            "SELECT pg_backend_pid() FROM set_config('default_transaction_read_only', 'on', false)"
        )
        await db.execute("DELETE FROM processed_events")
        assert await db.fetchval("SELECT pg_backend_pid()") != backend_pid


async def test_startup_waits_for_a_read_only_server_and_stays_live(postgres, superuser):
    async with run_stack(postgres, names=["admin"]) as migrated:
        settings = migrated.settings
    await set_read_only(superuser, settings.database_url, True)
    host = Host(settings, load_services(["admin"]), build_openapi_document)

    async def end_failover():
        try:
            await wait_for_status(lambda: http.get("/livez"), 200)
            for path in ("/readyz", "/v1/tenants"):
                assert (await http.get(path)).status_code == 503
        finally:
            await set_read_only(superuser, settings.database_url, False)

    async with httpx.AsyncClient(base_url=settings.public_url) as http:
        failover = asyncio.create_task(end_failover())
        async with host.run():
            host.ready = True
            await failover
            assert (await http.get("/readyz")).status_code == 200


@asynccontextmanager
async def run_freezable_proxy(url):
    """Yield a proxy URL, and a function that makes the open connections silently drop all data."""
    target, frozen_writers, writers = urlsplit(url), set(), set()

    async def forward_bytes(reader, writer):
        with suppress(OSError):
            while data := await reader.read(65536):
                if writer not in frozen_writers:
                    writer.write(data)
        writer.close()

    async def accept_connection(client_reader, client_writer):
        server_reader, server_writer = await asyncio.open_connection(target.hostname, target.port)
        writers.update([client_writer, server_writer])
        await asyncio.gather(
            forward_bytes(client_reader, server_writer), forward_bytes(server_reader, client_writer)
        )

    server = await asyncio.start_server(accept_connection, "127.0.0.1", 0)
    credentials, port = target.netloc.rpartition("@")[0], server.sockets[0].getsockname()[1]
    try:
        yield (
            target._replace(netloc=f"{credentials}@127.0.0.1:{port}").geturl(),
            lambda: frozen_writers.update(writers),
        )
    finally:
        server.close()


async def test_statement_on_frozen_connection_fails_when_new_connections_succeed(postgres):
    async with (
        run_freezable_proxy(await create_migrated_database(postgres)) as (url, freeze),
        run_stack(postgres, names=["admin"], database_url=url) as stack,
    ):
        await wait_for_status(lambda: stack.http.get("/readyz"), 200)
        db = stack.runtimes["admin"].db
        await db.execute("SELECT 1")
        freeze()
        with pytest.raises((asyncpg.ConnectionDoesNotExistError, asyncpg.InterfaceError)):
            await asyncio.wait_for(db.execute("SELECT 1"), 15)
        await wait_for_status(lambda: stack.http.get("/readyz"), 200)
        await stack.admin.put("/v1/tenants/acme", {})
