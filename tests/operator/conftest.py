import pytest

from tests.support.sinks import HttpSink, SmtpServer, build_smtp_provider


@pytest.fixture
async def smtp_server(api):
    async with SmtpServer() as server:
        await api.put(
            "/v1/providers/smtp", build_smtp_provider(server, retry={"attempts": 2, "first_delay": "1h"})
        )
        yield server


@pytest.fixture
async def sink():
    async with HttpSink() as sink:
        yield sink
