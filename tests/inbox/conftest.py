import pytest

from tests.support.stack import run_stack


@pytest.fixture(scope="module")
async def stack(postgres):
    """A stack without policy, so that each test controls the responses to recheck requests."""
    async with run_stack(postgres, names=["inbox", "admin"]) as stack:
        yield stack
