"""The manual's examples and links. docs/contributing.md says which blocks are run."""

import ast
import asyncio
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest
from ruamel.yaml import YAML

from tests.deploy.tools import ROOT, render_chart
from tests.support.isolated_server import run_isolated_server
from tocsin import Client
from tocsin_cli.apply.loader import load_definitions
from tocsin_cli.apply.pipeline import prepare_plan

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
for_every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)

_BLOCK = re.compile(r"^( *)```(\w*)( no-run)?\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)
_CALLS_TOCSIN = re.compile(
    r"\bcurl |\btocsin (apply|simulate|rollback|trigger|explain|messages|import|export)\b"
)
_STARTS_SOMETHING = re.compile(r"\btocsin (up|serve)\b|^(make|docker|helm|kubectl|pip) ", re.MULTILINE)
# Redirect curl to the test server, regardless of the host in the example.
_SHELL = 'curl() {{ command curl --silent --show-error --fail-with-body --connect-to ::{address} "$@"; }}\n'
_PYTHON = """
from tests.support.network_restriction import restrict_network
restrict_network(({0.hostname!r}, {0.port}))
"""


class CodeBlock(NamedTuple):
    language: str
    is_runnable: bool
    text: str


def parse_code_blocks(page):
    return [
        CodeBlock(match[2], not match[3], dedent(match[4])) for match in _BLOCK.finditer(page.read_text())
    ]


@pytest.fixture(scope="module")
async def tocsin(postgres, tmp_path_factory):
    async with run_isolated_server(postgres, tmp_path_factory.mktemp("docs")) as tocsin:
        yield tocsin


def build_placeholder_variables(source):
    text = source.read_text() if source.is_file() else ""
    return dict.fromkeys(re.findall(r"\${(\w+)}", text), "secret")


def apply_definitions(source, env):
    """Apply the definitions in `source`, except Kafka sources, which would need a broker."""
    entries = load_definitions([source], build_placeholder_variables(source))
    with Client(env["TOCSIN_URL"], env["TOCSIN_API_KEY"]) as client:
        for change in prepare_plan(
            [entry for entry in entries if entry.definition.kind != "source"], client
        ).changes:
            change.save(client)


def run_script(command, script, env, directory):
    result = subprocess.run(
        [*command, script], env=env, cwd=directory, text=True, capture_output=True, timeout=120
    )
    assert result.returncode == 0, f"{script}\n{result.stdout[-1000:]}\n{result.stderr[-2000:]}"


def run_code_blocks(page, env, directory, executable, apply):
    address, python = urlsplit(env["TOCSIN_URL"]), []
    for number, (language, is_runnable, text) in enumerate(parse_code_blocks(page)):
        if not is_runnable:
            continue
        if language == "yaml" and re.search(r"^(- )?kind:", text, re.MULTILINE):
            (directory / f"{number}.yaml").write_text(text)
            apply(directory / f"{number}.yaml", env)
        elif language == "sh" and _CALLS_TOCSIN.search(text) and not _STARTS_SOMETHING.search(text):
            run_script(
                ["bash", "-euo", "pipefail", "-c"],
                _SHELL.format(address=address.netloc) + text,
                env,
                directory,
            )
        elif language == "python":
            python.append(text)
    if python:
        run_script([executable, "-c"], "\n".join([_PYTHON.format(address), *python]), env, directory)


async def run_page_examples(
    page, tocsin, directory, checkout=ROOT, executable=sys.executable, apply=apply_definitions
):
    """Run `page` on a new tenant that has the examples of `checkout`, with the client of `executable`."""
    api = await tocsin.create_tenant(f"docs-{secrets.token_hex(4)}")
    await api.create_recipient("ana")
    env = {
        "PATH": f"{Path(executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "PYTHONDONTWRITEBYTECODE": os.environ.get("PYTHONDONTWRITEBYTECODE", ""),
        "TOCSIN_URL": tocsin.url,
        "TOCSIN_API_KEY": api.key,
        "TOCSIN_ADMIN_KEY": tocsin.admin.key,
    }
    shutil.copytree(checkout / "examples", directory / "examples")
    await asyncio.to_thread(apply, directory / "examples", env)
    try:
        await asyncio.to_thread(run_code_blocks, page, env, directory, executable, apply)
    finally:
        await tocsin.admin.delete(f"/v1/tenants/{api.tenant}")


@for_every_page
async def test_examples_run(page, tocsin, tmp_path):
    await run_page_examples(page, tocsin, tmp_path)


@for_every_page
def test_every_block_parses(page):
    assert len(parse_code_blocks(page)) * 2 == len(re.findall(r"^ *```", page.read_text(), re.MULTILINE))
    for language, _, text in parse_code_blocks(page):
        if language == "json":
            json.loads(text)
        elif language == "python":
            compile(text, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        elif language == "sh":
            subprocess.run(["bash", "-n", "-c", text], check=True)
        elif language == "yaml":
            documents = list(YAML(typ="safe").load_all(text))
            if text.startswith("# values.yaml"):
                assert render_chart(*documents)["Deployment"]


def list_anchors(page):
    headings = re.findall(r"^#+ (.*)", _BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@for_every_page
def test_links_and_paths_exist(page):
    prose, broken = _BLOCK.sub("", page.read_text()), []
    for name, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", re.sub(r"`[^`\n]*`", "", prose)):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken.append(f"{name}#{anchor}")
    paths = re.findall(r"`((?:libs|services|tests|deploy|scripts|benchmarks)/[\w./-]*)`", prose)
    assert broken + [path for path in paths if not (ROOT / path).exists()] == []
