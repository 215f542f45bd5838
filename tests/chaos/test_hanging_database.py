"""A database that receives statements and never responds, as after a freeze or network partition."""

import asyncio
from contextlib import closing
from urllib.parse import urlsplit

import pytest

from chaos.infrastructure.fault_proxy import FaultProxy, ResponseLoss
from tests.support.stack import create_database, run_stack
from tocsin_local.ports import HOST, find_free_port
from tocsin_runtime.http import timeouts
from tocsin_runtime.messaging import outbox

_SELECT_BACKEND_PID = "SELECT pg_backend_pid() FROM pg_sleep(0.05)"


@pytest.fixture(scope="module")
async def proxied_stack(postgres):
    url = urlsplit(await create_database(postgres))
    proxy = FaultProxy(find_free_port(), url.port)
    proxied_url = url._replace(netloc=f"{url.username}:{url.password}@{HOST}:{proxy.port}").geturl()
    with closing(await proxy.open()):
        async with run_stack(postgres, names=["admin"], database_url=proxied_url) as stack:
            yield stack, proxy


@pytest.fixture
def drop_responses(proxied_stack):
    _, proxy = proxied_stack
    yield lambda matches: proxy.losses.add(
        ResponseLoss(matches, silent=True, remaining_count=1000, client_ports=range(2**16))
    )
    for loss in proxy.losses:
        for client in list(loss.waiting_clients):
            client.transport.abort()
    proxy.losses.clear()


async def test_request_returns_503_if_database_hangs_after_authorization(
    proxied_stack, drop_responses, monkeypatch
):
    stack, _ = proxied_stack
    monkeypatch.setattr(timeouts, "REQUEST_TIMEOUT_SECONDS", 3600)
    drop_responses(lambda data: True)

    response = await stack.admin.request("GET", "/v1/tenants")

    assert (response.status_code, response.headers["Retry-After"]) == (503, "2")


async def test_timed_out_transaction_does_not_wait_for_its_connection(proxied_stack, drop_responses):
    runtime = proxied_stack[0].runtimes["admin"]
    drop_responses(lambda data: b"dropped" in data)

    async def run_until_timeout():
        async with asyncio.timeout(None) as deadline, runtime.transaction() as tx:
            deadline.reschedule(asyncio.get_running_loop().time() + 0.1)
            await tx.execute("SELECT 'dropped'")

    # By default, asyncpg would wait for the query's cancellation until its 60-second command timeout.
    [task], _ = await asyncio.wait([asyncio.create_task(run_until_timeout())], timeout=30)

    assert isinstance(task.exception(), TimeoutError)
    assert await runtime.db.fetchval("SELECT 1") == 1


async def test_commit_timeout_terminates_all_existing_connections(proxied_stack, drop_responses, monkeypatch):
    runtime = proxied_stack[0].runtimes["admin"]
    monkeypatch.setattr(outbox, "TRANSACTION_CONTROL_TIMEOUT_SECONDS", 0.5)

    async def fetch_backend_pids():
        return set(await asyncio.gather(*(runtime.db.fetchval(_SELECT_BACKEND_PID) for _ in range(3))))

    original_pids = await fetch_backend_pids()
    with pytest.raises(TimeoutError):
        async with runtime.transaction():
            drop_responses(lambda data: data.endswith(b"COMMIT\0"))

    assert not original_pids & await fetch_backend_pids()
