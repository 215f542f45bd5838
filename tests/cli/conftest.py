import asyncio

import pytest
from typer.testing import CliRunner

from tocsin_cli.main import app


@pytest.fixture
def run_cli(api, tmp_path, monkeypatch):
    """Return a function that runs a command as the test's tenant and asserts its exit code.

    The working directory is empty.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TOCSIN_URL", api.stack.settings.public_url)
    monkeypatch.setenv("TOCSIN_API_KEY", api.key)
    monkeypatch.delenv("TOCSIN_ADMIN_KEY", raising=False)

    async def invoke_command(*arguments, code=0, **options):
        # Run the command in a thread, because it blocks on services that run on this event loop.
        arguments = [str(argument) for argument in arguments]
        result = await asyncio.to_thread(
            CliRunner().invoke, app, arguments, catch_exceptions=False, **options
        )
        assert result.exit_code == code, result.output
        return result

    return invoke_command
