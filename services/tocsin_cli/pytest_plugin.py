"""Pytest fixtures for testing applications that use Tocsin.

Pytest loads this plugin in every run and reads all of its module attributes, which would resolve lazy
imports. The fixtures therefore use function-level imports.
"""

import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from tocsin.client.credentials import Credentials
    from tocsin.testing import Harness

# The first start may have to download PostgreSQL.
_START_TIMEOUT_SECONDS = 300
_STOP_TIMEOUT_SECONDS = 60


@pytest.fixture(scope="session")
def tocsin_environment() -> dict[str, str]:
    """Return the TOCSIN_* variables of the server under test. Override this fixture to set them."""
    return {}


@pytest.fixture(scope="session")
def tocsin_server(tocsin_environment: dict[str, str]) -> Iterator[Credentials]:
    """Run `tocsin up` on a free port, with a temporary data directory."""
    from tocsin.client.credentials import read_credentials
    from tocsin_cli.up.executable import TOCSIN_COMMAND
    from tocsin_local.ports import find_free_port, is_http_ok

    # Ignore the shell's TOCSIN_* variables, which may point to a real database.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name == "TOCSIN_CACHE_DIR" or not name.upper().startswith("TOCSIN_")
    }
    port = find_free_port()
    with tempfile.TemporaryDirectory(prefix="tocsin-pytest-") as data_directory:
        log_path = Path(data_directory, "up.log")
        with log_path.open("wb") as output:
            server = subprocess.Popen(
                [*TOCSIN_COMMAND, "up", "--port", str(port), "--data-dir", data_directory],
                env=inherited | tocsin_environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        try:
            deadline = time.monotonic() + _START_TIMEOUT_SECONDS
            while not is_http_ok(port, "/readyz"):
                if server.poll() is not None or time.monotonic() > deadline:
                    log_tail = log_path.read_text(errors="replace")[-4000:]
                    pytest.fail(f"`tocsin up` did not become ready:\n{log_tail}", pytrace=False)
                time.sleep(0.05)
            yield read_credentials(Path(data_directory, "credentials.json"))
        finally:
            server.terminate()
            server.wait(_STOP_TIMEOUT_SECONDS)


@pytest.fixture
def tocsin(tocsin_server: Credentials, monkeypatch: pytest.MonkeyPatch) -> Iterator[Harness]:
    """Yield a client for a new tenant. A `Client()` in the code under test uses the same tenant."""
    from tocsin.testing import create_temporary_tenant
    from tocsin_cli.apply.pipeline import apply_for_tests

    with create_temporary_tenant(tocsin_server, apply_for_tests) as harness:
        monkeypatch.setenv("TOCSIN_URL", harness.credentials.url)
        monkeypatch.setenv("TOCSIN_API_KEY", harness.credentials.get_key(admin=False))
        monkeypatch.setenv("TOCSIN_ADMIN_KEY", harness.credentials.get_key(admin=True))
        yield harness
