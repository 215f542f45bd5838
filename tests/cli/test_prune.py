"""`tocsin apply --prune`."""

import asyncio
import os
import subprocess
from pathlib import Path

import pytest

from tocsin_cli.up.executable import TOCSIN_COMMAND

DEFINITIONS = """
- {kind: category, key: KEY}
- {kind: layout, key: KEY-inner, text: Hi}
- {kind: layout, key: KEY, text: '{% include "KEY-inner" %}'}
- {kind: template, key: KEY, channels: {sms: {text: '{% include "KEY" %}'}}}
- {kind: provider, key: KEY, channel: sms, type: disabled}
- {kind: workflow, key: KEY, steps: [{channel: sms}]}
- {kind: status_webhook, key: KEY, url: "http://127.0.0.1:9/"}
- {kind: segment, key: KEY, filter: "true"}
- {kind: workspace, key: KEY}
- {kind: branding, key: KEY, footer: Acme}
- {kind: preferences, key: KEY, digest: daily}
- {kind: campaign, key: KEY, workflow: a, audience: all}
"""


@pytest.fixture
async def two_sets(run_cli):
    for key in "ab":
        Path(f"{key}.yaml").write_text(DEFINITIONS.replace("KEY", key))
    await run_cli("apply", "a.yaml", "b.yaml")


def list_actions(result, action):
    return [line.split(maxsplit=1)[1] for line in result.stdout.splitlines() if line.startswith(action)]


async def test_prune_deletes_dependents_first_and_only_prunable_kinds(run_cli, api, two_sets):
    other = await api.stack.create_tenant()
    await other.put("/v1/categories/b", {})
    await run_cli("apply", "a.yaml", "--check")
    planned = list_actions(await run_cli("apply", "a.yaml", "--check", "--prune", code=1), "delete ")
    assert planned == [
        *("segment b", "status_webhook b", "workflow b", "provider b"),
        *("template b", "layout b", "layout b-inner", "category b"),
    ]
    assert list_actions(await run_cli("apply", "a.yaml", "--prune"), "deleted ") == planned
    await run_cli("apply", "a.yaml", "--check", "--prune")

    remaining = list_actions(await run_cli("apply", "b.yaml", "--check", code=1), "unchanged")
    assert remaining == ["workspace b", "branding b", "preferences b", "campaign b"]
    await other.get("/v1/categories/b")


async def test_prune_ignores_kinds_that_the_files_lack(run_cli, two_sets):
    Path("c.yaml").write_text("{kind: category, key: a}")
    assert list_actions(await run_cli("apply", "c.yaml", "--prune"), "deleted") == ["category b"]


async def test_prune_rejects_deleting_what_is_still_used(run_cli, api, two_sets):
    await api.put("/v1/campaigns/later", {"workflow": "a", "segment": "b", "cron": "0 9 * * mon"})
    await api.post("/v1/campaigns/later/start")
    lines = Path("a.yaml").read_text().splitlines()
    for kind, expected_error in [
        ("template", "the saved workflow b: steps.0: --prune would delete the template 'b'"),
        ("layout", "the saved template b: channels.sms.text: "),
        ("segment", "the saved campaign later: segment: --prune would delete the segment 'b'"),
    ]:
        Path("c.yaml").write_text("\n".join(line for line in lines if f"kind: {kind}" in line))
        assert expected_error in (await run_cli("apply", "c.yaml", "--prune", code=1)).stderr
    await run_cli("apply", "b.yaml", "--check")


async def test_prune_rejects_empty_input(run_cli, api):
    await api.put("/v1/categories/a", {})
    Path("empty").mkdir()
    Path("comments.yaml").write_text("# nothing\n---\n[]")
    Path("c.yaml").write_text("{kind: category, key: c}")
    for paths in ["empty"], ["comments.yaml"], [""], ["c.yaml", "empty"]:
        assert "nothing was changed" in (await run_cli("apply", *paths, "--prune", code=1)).stderr
    await api.get("/v1/categories/a")


def run_in_terminal(*arguments, keystrokes):
    controller, terminal = os.openpty()
    try:
        os.write(controller, keystrokes)
        return subprocess.run(
            [*TOCSIN_COMMAND, *arguments], stdin=terminal, capture_output=True, text=True, timeout=60
        )
    finally:
        os.close(controller)
        os.close(terminal)


async def test_prune_asks_in_a_terminal_before_any_change(run_cli, api):
    await api.put("/v1/categories/old", {})
    Path("c.yaml").write_text("{kind: category, key: new}")
    for keystrokes, status, expected_keys in (b"\n", 1, ["old"]), (b"y\n", 0, ["new"]):
        result = await asyncio.to_thread(run_in_terminal, "apply", "c.yaml", "--prune", keystrokes=keystrokes)
        assert "delete    category old\nDelete 1 definition?" in result.stderr
        assert result.returncode == status
        assert [item["key"] for item in (await api.get("/v1/categories"))["items"]] == expected_keys
