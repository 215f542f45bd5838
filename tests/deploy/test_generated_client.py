"""A Go client that oapi-codegen generates from the served OpenAPI document, without any configuration."""

import asyncio
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.deploy.tools import find_system_program


@pytest.mark.timeout(600)  # The first run compiles the generator.
async def test_generated_go_client_sends_trigger_and_omits_unset_fields(api, tmp_path):
    go = find_system_program("go")
    module = shutil.copytree(Path(__file__).with_name("go_client"), tmp_path / "go")
    environment = os.environ | {"TOCSIN_URL": api.stack.settings.public_url, "TOCSIN_API_KEY": api.key}

    async def run_go(*arguments):
        result = await asyncio.to_thread(
            subprocess.run, [go, *arguments], cwd=module, env=environment, capture_output=True, text=True
        )
        assert not result.returncode, result.stderr
        return result.stdout

    await api.create_recipient()
    await api.create_workflow("welcome", "email")
    (module / "openapi.json").write_text(json.dumps(await api.get("/openapi.json")))
    await run_go(
        "tool", "oapi-codegen", "-generate=types,client", "-package=api", "-o=api/api.go", "openapi.json"
    )
    output = json.loads(await run_go("run", "."))

    assert (output["recipient"]["name"], output["recipient"]["email"]) == ("Ana", "ana@example.test")
    assert [*output["errors"]] == ["workflow"]
    await api.wait_for_messages(1, "sent", trigger_id=output["trigger_id"])
    [email] = await api.list_sandbox_items()
    assert email["content"]["subject"] == "Hello from Go"
