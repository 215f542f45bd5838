"""The examples in the previous release's manual run against the current server."""

import sys
from functools import partial

import pytest

from tests.docs.test_examples import (
    apply_definitions,
    build_placeholder_variables,
    run_page_examples,
    run_script,
)
from tests.support.isolated_server import run_isolated_server

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
async def tocsin(postgres, tmp_path_factory):
    async with run_isolated_server(postgres, tmp_path_factory.mktemp("server")) as tocsin:
        yield tocsin


def apply_with_cli(source, env, executable):
    env = env | build_placeholder_variables(source)
    run_script([executable, "-m", "tocsin_cli", "apply"], str(source), env, source.parent)


@pytest.mark.parametrize("client", ["released", "current"])
async def test_examples_run(release, tocsin, tmp_path_factory, subtests, client):
    executable, apply = {
        "released": (release.executable, partial(apply_with_cli, executable=release.executable)),
        "current": (sys.executable, apply_definitions),
    }[client]
    # The examples in contributing.md import the server's internal modules.
    pages = {*release.checkout.glob("docs/*.md")} - {release.checkout / "docs/contributing.md"}
    for page in [release.checkout / "README.md", *sorted(pages)]:
        if "```" in page.read_text():
            with subtests.test(page.name):
                directory = tmp_path_factory.mktemp(page.stem)
                await run_page_examples(page, tocsin, directory, release.checkout, executable, apply)
