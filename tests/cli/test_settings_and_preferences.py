"""The kinds `settings` and `preferences` in definition files."""

import json
from pathlib import Path

NO_SERVER = {"TOCSIN_URL": None, "TOCSIN_API_KEY": None}

CONFLICTS = """\
- {kind: settings, switchable_channels: [email]}
- {kind: category, key: security, required: true}
- {kind: workflow, key: news, steps: [{channel: in_app}]}
- {kind: template, key: news, channels: {in_app: {title: Hi}}}
- kind: preferences
  channels: {sms: false}
  categories: {nwes: {digest: daily}, news: {digest: daily}, security: {channels: {email: false}}}
"""
CONFLICT_FIELDS = ["categories.nwes", "categories.security.channels.email", "channels.sms"]


def list_issue_fields(result):
    lines = result.stderr.splitlines()
    return sorted(line.removeprefix("warning: ").split(": ")[1] for line in lines if "a.yaml:" in line)


async def test_validate_rejects_what_the_server_always_rejects(run_cli, api):
    Path("a.yaml").write_text("""
- {kind: settings, phone_region: XX}
- {kind: preferences, time_zone: UTC, marketing: {email: true}}
""")
    expected_fields = ["marketing.email", "phone_region", "time_zone"]
    assert list_issue_fields(await run_cli("validate", "a.yaml", code=1, env=NO_SERVER)) == expected_fields
    assert list_issue_fields(await run_cli("apply", "a.yaml", "--check", code=2)) == expected_fields
    problem = await api.patch("/v1/settings", {"phone_region": "XX"}, status=400)
    assert "'XX' is not a country" in problem["detail"]


async def test_conflicting_preferences_are_reported_before_any_save(run_cli, api):
    Path("a.yaml").write_text(CONFLICTS)
    assert list_issue_fields(await run_cli("validate", "a.yaml", env=NO_SERVER)) == CONFLICT_FIELDS
    result = await run_cli("apply", "a.yaml", "--json", code=1)
    assert list_issue_fields(result) == CONFLICT_FIELDS
    report = json.loads(result.stdout)
    assert (report["applied"], report["changes"]) == (False, [])
    assert (await api.get("/v1/categories"))["items"] == []


async def test_preferences_can_name_saved_definitions_and_direct_send_keys(run_cli, api):
    await api.put("/v1/workflows/news", {"category": "updates", "steps": [{"channel": "in_app"}]})
    await api.create_recipient("ana")
    send = {"key": "receipt", "to": ["ana"], "channels": ["sms"], "content": {"text": "Hi"}}
    await api.post("/v1/send", send | {"idempotency_key": "1"})
    await api.wait_for_messages(1)
    Path("a.yaml").write_text("""
kind: preferences
categories: {updates: {digest: daily}}
workflows: {news: {digest: daily}, receipt: {digest: daily}}
""")
    await run_cli("apply", "a.yaml")
    assert (await api.get("/v1/preferences"))["data"]["workflows"].keys() == {"news", "receipt"}


async def test_allowlist_urls_with_credentials_are_neither_printed_nor_exported(run_cli, api):
    url = "http://127.0.0.1:9/services/T1/B1/hunter2hunter2hunter2"
    Path("a.yaml").write_text('{kind: settings, delivery_allowlist: ["${KEEP}"]}')
    assert list_issue_fields(await run_cli("apply", "a.yaml", code=1)) == ["delivery_allowlist.0"]

    Path("a.yaml").write_text('{kind: settings, delivery_allowlist: ["${URL}", "*@example.test"]}')
    await run_cli("validate", "a.yaml", env=NO_SERVER)
    added = await run_cli("apply", "a.yaml", "--check", "--json", code=1, env={"URL": url})
    await run_cli("apply", "a.yaml", env={"URL": url})
    changed = await run_cli("apply", "a.yaml", "--check", code=1, env={"URL": f"{url}3"})
    assert "delivery_allowlist.0: secret, will be changed" in changed.stdout
    await run_cli("export", "definitions", "-o", "out")
    exported = Path("out/settings.yaml")
    assert "hunter2" not in added.output + changed.output + exported.read_text()

    await run_cli("apply", "out", "--check")
    exported.write_text(exported.read_text().replace("example.test", "other.test"))
    await run_cli("apply", "out")
    assert (await api.get("/v1/settings"))["delivery_allowlist"] == ["*@other.test", url]
