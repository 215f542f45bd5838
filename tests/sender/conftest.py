import pytest

from tests.providers.support.vendor_server import VendorServer
from tests.sender.harness import SenderTenant, run_sender
from tests.support.sinks import HttpSink, SmtpServer
from tocsin_events import ids
from tocsin_events.control import Erasure


@pytest.fixture(scope="session")
async def sender(postgres):
    async with run_sender(postgres) as stack:
        yield stack


@pytest.fixture
async def tenant(sender):
    tenant = await SenderTenant.create(sender)
    yield tenant
    await sender.emit(Erasure(tenant=tenant.tenant, erased_at=ids.get_current_timestamp()))
    sender.reset_clock()


@pytest.fixture
async def sink():
    async with HttpSink() as sink:
        yield sink


@pytest.fixture
async def smtp_server():
    async with SmtpServer() as server:
        yield server


@pytest.fixture
async def backup_server():
    async with SmtpServer() as server:
        yield server


@pytest.fixture
async def vendors():
    async with VendorServer() as vendors:
        yield vendors
