import subprocess
import sys

TESTS = """
import asyncio
import signal
import pytest

async def hang():
    # Raise SIGALRM early, so that the test does not depend on the machine's speed.
    assert signal.getitimer(signal.ITIMER_REAL)[0] > 0
    asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGALRM)
    await asyncio.Future()

@pytest.fixture
async def never_closes():
    yield
    await hang()

async def test_hangs(never_closes):
    await hang()

async def test_later():
    pass
"""


def test_timeout_applies_on_uvloop_and_during_teardown(tmp_path, pytestconfig):
    path = tmp_path / "test_hanging.py"
    path.write_text(TESTS)
    options = [f"--config-file={pytestconfig.inipath}", "-p", "tests.conftest", "-p", "no:cacheprovider"]

    result = subprocess.run(
        [sys.executable, "-m", "pytest", *options, path], capture_output=True, text=True, timeout=120
    )

    assert "test_hangs:18 > hang:10" in result.stdout
    assert (
        "SystemExit: Timed out after" in result.stdout.partition("at teardown of")[2].partition("FAILURES")[0]
    )
    assert " 1 failed, 1 error in " in result.stdout
