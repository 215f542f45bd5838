"""`tocsin versions`, `tocsin diff` and `tocsin rollback`, which use the Python client."""

import json


async def test_template_is_compared_and_rolled_back(run_cli, api):
    for text in "Hello\nAna", "Hello\nBo\x1b":
        await api.put("/v1/templates/note", {"channels": {"sms": {"text": text}}})
    assert (await run_cli("diff", "template", "note")).stdout.splitlines() == [
        "template note, version 1 -> 2",
        "  channels.sms.text:",
        "    @@ -1,2 +1,2 @@",
        "     Hello",
        "    -Ana",
        "    +Bo\\x1b",
    ]
    assert "is at version 3" in (await run_cli("rollback", "template", "note", 1)).stdout
    diff = await run_cli("diff", "template", "note", "--from", 1, "--json")
    assert json.loads(diff.stdout) == {"from": 1, "to": 3, "changes": []}
    newest, *older = (await run_cli("versions", "template", "note")).stdout.splitlines()
    assert newest.endswith(f"key:{api.tenant}  rollback to 1") and len(older) == 2


async def test_unknown_definition_or_version_is_reported(run_cli, api):
    await api.create_workflow("note", "sms")
    assert "no version 7 of the workflow" in (await run_cli("rollback", "workflow", "note", 7, code=1)).stderr
    assert "there is no layout 'x'" in (await run_cli("versions", "layout", "x", code=1)).stderr
    assert "contains a slash" in (await run_cli("diff", "workflow", "a/b", code=1)).stderr
