"""Applying a source that has secrets, and `tocsin sources`."""

import json
from pathlib import Path

from tests.support.stack import wait_until

DEFINITION = """
kind: source
key: {tenant}
tenant: {tenant}
topic: absent.topic
kafka: {{bootstrap_servers: ["${{SERVERS}}"]}}
schema_registry: {{url: "http://127.0.0.1:1", username: reader, password: "${{PASSWORD}}"}}
"""


async def test_source_is_applied_without_printing_its_secret_and_its_status_is_listed(api, kafka, run_cli):
    admin, path = api.stack.admin, f"/v1/sources/{api.tenant}"
    await admin.put(f"/v1/tenants/{api.tenant}", {})
    Path("source.yaml").write_text(DEFINITION.format(tenant=api.tenant))
    env = {"TOCSIN_ADMIN_KEY": admin.key, "SERVERS": kafka}
    assert "PASSWORD is not set" in (await run_cli("apply", "source.yaml", env=env, code=1)).output

    await run_cli("apply", "source.yaml", env=env | {"PASSWORD": "hunter2"})
    plan = await run_cli("apply", "--dry-run", "source.yaml", env=env | {"PASSWORD": "hunter3"})
    assert [line.strip() for line in plan.output.splitlines()[1:-1]] == [
        "schema_registry.password: secret, will be changed"
    ]
    await run_cli("apply", "--check", "source.yaml", env=env | {"PASSWORD": "hunter2"})

    await run_cli("export", "definitions", "-o", "out", "--sources-of", api.tenant, env=env)
    exported = Path(f"out/sources/{api.tenant}.yaml")
    assert "password: ${KEEP}" in exported.read_text()
    await run_cli("apply", "--check", "out", env=env)
    await admin.put(path, await admin.get(path))
    await run_cli("apply", "--check", "source.yaml", env=env | {"PASSWORD": "hunter2"})
    exported.write_text(exported.read_text().replace("127.0.0.1:1\n", "127.0.0.1:2\n"))
    assert "changing schema_registry.url requires" in (await run_cli("apply", "out", env=env, code=1)).stderr
    saved = await admin.get(path)
    saved["schema_registry"]["url"] = "http://127.0.0.1:2"
    await admin.put(path, saved, status=400)

    async def is_failing():
        return (await admin.get(path))["status"]["state"] == "failing"

    await wait_until(is_failing)
    assert (await run_cli("sources", api.tenant, env=env, code=1)).output.splitlines() == [
        f"{api.tenant}  failing  lag unknown  tenant {api.tenant}",
        "  the topic absent.topic does not exist; it is read once it is created",
    ]
    listed = json.loads((await run_cli("sources", api.tenant, "--json", env=env, code=1)).output)
    assert (listed["secrets"], "password" in listed["schema_registry"]) == (
        ["schema_registry.password"],
        False,
    )
    await admin.delete(path)
