"""Fuzzing of every API operation. Set FUZZ to replace the default Schemathesis options."""

import asyncio
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.support.isolated_server import run_isolated_server
from tests.support.sinks import HttpSink
from tocsin_local.cache import ensure_cached

DEFAULT_OPTIONS = "--phases examples,fuzzing --max-examples 2 --seed 1"
CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
]
# These parameters are biased towards existing resources, so that requests do not all return 404.
REFERENCE_PARAMETERS = [
    "path.key",
    "path.recipient",
    "body.workflow",
    "body.audience",
    "body.recipient",
    "body.tenant",
]
WORDS = [
    "known",
    "10m",
    "09:00",
    "de",
    "UTC",
    "data.a",
    "{{ data.a }}",
    "a@example.test",
    "https://example.test",
]


@pytest.fixture(scope="module")
def schemathesis():
    requirements = Path(__file__).with_name("requirements.txt")

    def install_schemathesis(directory):
        subprocess.run([sys.executable, "-m", "venv", directory], check=True)
        subprocess.run([directory / "bin/pip", "install", "--quiet", "-r", requirements], check=True)

    version = hashlib.sha256(requirements.read_bytes() + os.fsencode(sys.base_prefix)).hexdigest()[:8]
    return ensure_cached(f"schemathesis-{version}", install_schemathesis) / "bin/schemathesis"


@pytest.fixture(scope="module")
async def tocsin(postgres, tmp_path_factory):
    async with run_isolated_server(postgres, tmp_path_factory.mktemp("fuzz")) as tocsin:
        yield tocsin


async def seed_tenant(api, document):
    """Send the sample requests, add them to `document` as examples, and return the generated ids."""
    ids = []
    for operation, body in YAML(typ="safe").load(Path(__file__).with_name("samples.yaml")).items():
        method, path = operation.split()
        response = await api.call(method, re.sub(r"{\w+}", "known", path), body)
        ids += [response["id"]] if method == "POST" and "id" in (response or {}) else []
        content = document["paths"][path][method.lower()]["requestBody"]["content"]["application/json"]
        schema = document["components"]["schemas"][content["schema"]["$ref"].rpartition("/")[2]]
        content["example"] = body
        for name, value in body.items():
            schema["properties"][name]["examples"] = [value]
    messages = await api.wait_for_messages(4)
    return [*ids, messages[0]["run_id"], *(message["id"] for message in messages)]


def build_schemathesis_config(api, admin, document, ids):
    admin_operation_ids = [
        operation["operationId"]
        for methods in document["paths"].values()
        for operation in methods.values()
        if operation["description"].endswith("Needs the admin key.")
    ]
    parameter_lines = "\n".join(
        f'"{name}" = {{dictionary = "names", probability = 0.7}}' for name in REFERENCE_PARAMETERS
    )
    return f"""
        headers = {{Authorization = "Bearer {api.key}"}}
        max-redirects = 0
        request-timeout = 40
        dictionaries.names.values = ["known"]
        dictionaries.ids.values = {json.dumps(["known"] * len(ids) + ids)}
        dictionaries.words.values = {json.dumps(WORDS)}
        generation.dictionaries.string = {{dictionary = "words", probability = 0.3}}
        [parameters]
        {parameter_lines}
        "path.id" = {{dictionary = "ids", probability = 0.8}}
        [[operations]]
        include-operation-id = {json.dumps(admin_operation_ids)}
        headers = {{Authorization = "Bearer {admin.key}"}}
        [[operations]]
        include-path-regex = "/stream$"
        max-stream-events = 1
        request-timeout = 5
    """


async def test_fuzzed_server_makes_no_outbound_requests(tocsin):
    api = await tocsin.create_tenant("caller")
    async with HttpSink() as sink:
        await api.put("/v1/providers/hooks", {"channel": "webhook", "type": "webhook"})
        response = await api.post("/v1/providers/hooks/test", {"to": sink.url})
    assert response["outcome"] != "accepted" and not sink.received


@pytest.mark.timeout(0 if "FUZZ" in os.environ else 400)
async def test_responses_match_schema_without_server_errors(tocsin, schemathesis, tmp_path):
    # The key is signed directly, with no stored tenant or key row, so fuzzed requests cannot delete either.
    api = tocsin.admin.with_key(
        tocsin.keys.issue_api_key("unlisted", "unlisted", ["trigger", "read", "manage"])
    )
    document = await api.get("/openapi.json")
    ids = await seed_tenant(api, document)
    (tmp_path / "openapi.json").write_text(json.dumps(document))
    (tmp_path / "schemathesis.toml").write_text(build_schemathesis_config(api, tocsin.admin, document, ids))
    options = [
        f"--checks={','.join(CHECKS)}",
        "--no-shrink",
        "--warnings=off",
        "--suppress-health-check=all",
        "--generation-database=none",
        "--generation-with-security-parameters=false",
        *shlex.split(os.environ.get("FUZZ", DEFAULT_OPTIONS)),
    ]
    command = [schemathesis, "run", "openapi.json", f"--url={tocsin.url}", *options]
    result = await asyncio.to_thread(
        subprocess.run, command, cwd=tmp_path, env={"COLUMNS": "160"}, text=True, capture_output=True
    )
    print(result.stdout, result.stderr)
    assert not result.returncode, "see the output"
    assert "FUZZ" in os.environ or f"Tested: {sum(map(len, document['paths'].values()))}\n" in result.stdout
    assert await api.get("/v1/workflows"), "the API key became invalid during the run"
    assert [line for line in tocsin.log.read_text().splitlines() if '"exception"' in line] == []
