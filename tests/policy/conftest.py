import pytest

from tests.support.sinks import HttpSink, SmtpServer, build_smtp_provider


@pytest.fixture
async def smtp_server(api):
    """An SMTP server that is configured as the tenant's email provider."""
    async with SmtpServer() as server:
        await api.put("/v1/providers/mail", build_smtp_provider(server))
        yield server


@pytest.fixture
async def sink():
    async with HttpSink() as sink:
        yield sink
