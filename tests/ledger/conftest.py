import pytest

from tests.support.stack import run_stack


@pytest.fixture(scope="package")
async def ledger(postgres):
    """A stack with only the ledger, so that no other service reacts to the events that tests create."""
    async with run_stack(postgres, names=["ledger"]) as stack:
        yield stack


@pytest.fixture
async def ledger_api(ledger):
    """An API client for a new tenant of the `ledger` stack."""
    yield await ledger.create_tenant()
    ledger.reset_clock()
