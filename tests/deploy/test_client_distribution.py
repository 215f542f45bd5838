"""`pip install ./libs/tocsin` in a new virtual environment."""

import asyncio
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer
from packaging.requirements import Requirement

from tests.deploy.tools import ROOT

CLIENT_DIRECTORY = ROOT / "libs/tocsin"
TRIGGER_PROGRAM = """
import importlib, pkgutil, tocsin
for module in pkgutil.walk_packages(tocsin.__path__, "tocsin."):
    importlib.import_module(module.name)
with tocsin.Client() as client:
    print(client.trigger("welcome", to="ana").trigger_id)
"""


def test_client_has_the_server_version_and_accepts_its_pins():
    server, client = (
        tomllib.loads((directory / "pyproject.toml").read_text())["project"]
        for directory in (ROOT, CLIENT_DIRECTORY)
    )
    assert client["version"] == server["version"]
    pins = dict(dependency.split("==") for dependency in server["dependencies"])
    for requirement in map(Requirement, client["dependencies"]):
        assert pins[requirement.name] in requirement.specifier
        assert "==" not in str(requirement.specifier)


@pytest.mark.timeout(600)
async def test_client_installs_alone_under_40_mb_and_coexists_with_the_server(api, tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment |= {"TOCSIN_URL": api.stack.settings.public_url, "TOCSIN_API_KEY": api.key}
    directory = tmp_path / "venv"

    async def run_command(*command):
        result = await asyncio.to_thread(
            subprocess.run, command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert not result.returncode, result.stdout + result.stderr
        return result.stdout.strip()

    async def assert_trigger_is_sent():
        trigger_id = await run_command(directory / "bin/python", "-c", TRIGGER_PROGRAM)
        await api.wait_for_messages(1, "sent", trigger_id=trigger_id)

    def read_client_files():
        paths = (site_packages / "tocsin").rglob("*")
        return {path: path.read_bytes() for path in paths if path.is_file() and path.suffix != ".pyc"}

    await api.create_recipient()
    await api.create_workflow("welcome", "email")
    await run_command(sys.executable, "-m", "venv", directory)
    [site_packages] = directory.glob("lib/*/site-packages")

    await run_command(directory / "bin/pip", "install", CLIENT_DIRECTORY)
    size = sum(path.stat().st_size for path in site_packages.rglob("*") if path.is_file())
    print(f"site-packages, including pip: {size / 1e6:.1f} MB")
    assert size < 40e6
    assert (site_packages / "tocsin/py.typed").exists() and not (site_packages / "tocsin_runtime").exists()
    await assert_trigger_is_sent()
    client_files = read_client_files()

    # The server's dependencies come from this environment, which saves installing 350 MB.
    (site_packages / "dependencies.pth").write_text(str(Path(typer.__file__).parents[1]))
    for source in ROOT, CLIENT_DIRECTORY:
        await run_command(directory / "bin/pip", "install", "--no-deps", source)
        assert read_client_files() == client_files
        assert "serve" in await run_command(directory / "bin/tocsin", "--help")
    await assert_trigger_is_sent()
