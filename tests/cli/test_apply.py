import sys
from pathlib import Path

import pytest

SAMPLE = Path(__file__).parent / "samples/deal-won.yaml"

MODULE = """
from pydantic import BaseModel
from tocsin import Template, Workflow

class DealWon(BaseModel):
    title: str

deal_won = Workflow[DealWon](key="deal-won", steps=[{"channel": "sms"}])
content = [Template(key="deal-won", channels={"sms": {"text": "{{ title }}"}})]
"""
SAME_IN_YAML = """
kind: workflow
key: deal-won
data_schema:
  title: DealWon
  type: object
  required: [title]
  properties: {title: {title: Title, type: string}}
steps: [{channel: sms}]
---
{kind: template, key: deal-won, channels: {sms: {text: "{{ title }}"}}}
"""


def write_file(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text, "utf-8")
    return name


@pytest.fixture
def isolated_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.partition(".")[0] == "myapp"]:
        del sys.modules[name]


async def test_reapply_saves_only_changed_definitions(run_cli, api):
    assert "2 created, 0 updated" in (await run_cli("apply", SAMPLE)).stdout
    write_file("deals.yaml", SAMPLE.read_text("utf-8").replace("10m", "1h").replace("2d", "48h"))

    assert (await run_cli("apply", "deals.yaml", "--dry-run")).stdout.splitlines() == [
        "unchanged template deal-won",
        "update    workflow deal-won",
        '            steps.1.delay: "10m" -> "1h"',
        "0 to create, 1 to update, 1 unchanged.",
    ]
    assert (await api.get("/v1/workflows/deal-won"))["version"] == 1
    assert "0 created, 1 updated, 1 unchanged" in (await run_cli("apply", "deals.yaml")).stdout
    assert (await api.get("/v1/workflows/deal-won"))["steps"][1]["delay"] == "1h"


async def test_directory_is_saved_in_dependency_order(run_cli, api):
    write_file("n/a.yaml", "{kind: campaign, key: spring, workflow: w, audience: all}")
    write_file("n/b.yml", "{kind: workflow, key: w, steps: [{channel: sms}]}")
    write_file("n/c.yaml", "{kind: template, key: w, channels: {sms: {text: '{% include \"outer\" %}'}}}")
    write_file("n/d/a.yaml", "{kind: layout, key: outer, text: '{% include \"inner\" %}!'}")
    write_file("n/d/b.yaml", "[{kind: layout, key: inner, text: Hi}, {kind: branding, footer: Acme}]")
    write_file("n/e.yaml", "[{kind: workspace, key: team, parent: org}, {kind: workspace, key: org}]")
    write_file("n/f.yaml", "{kind: category, key: w, required: true}")
    write_file("n/.hidden/x.yaml", "not: a definition")

    assert "9 created" in (await run_cli("apply", "n", "n/a.yaml")).stdout
    assert (await api.post("/v1/templates/w/preview"))["channels"]["sms"]["text"] == "Hi!"
    assert "9 unchanged" in (await run_cli("apply", "n")).stdout


async def test_all_validation_errors_are_reported_before_saving(run_cli, api):
    write_file("n/good.yaml", SAMPLE.read_text("utf-8"))
    write_file("n/t.yaml", "kind: template\nkey: t\nchannels:\n  sms:\n    text: '{{ oops'\n")
    write_file("n/w.yaml", "kind: workflow\nkey: w\nsteps:\n  - channel: sms\n    if: dtaa.x\n")
    write_file("n/x.yaml", "kind: campaign\nkey: c\naudience: all\nworkflow: deal-one\n")

    template, workflow, campaign, summary = (await run_cli("apply", "n", code=1)).stderr.splitlines()
    assert template.startswith("n/t.yaml:5: channels.sms.text: ")
    assert workflow.startswith("n/w.yaml:5: steps.0.if: 'dtaa' is not known")
    assert campaign == "n/x.yaml:4: workflow: there is no workflow 'deal-one'; did you mean 'deal-won'?"
    assert summary == "tocsin: 3 errors; nothing was changed"
    assert (await api.get("/v1/templates"))["items"] == (await api.get("/v1/workflows"))["items"] == []


async def test_provider_channel_mismatch_is_reported_before_saving(run_cli, api):
    settings = "{host: 127.0.0.1, from: hi@example.test}"
    write_file("p.yaml", f"{{kind: provider, key: p, channel: sms, type: smtp, settings: {settings}}}")

    result = await run_cli("apply", SAMPLE, "p.yaml", code=1)
    assert "p.yaml:1: channel: a provider of type smtp sends email" in result.stderr
    assert (await api.get("/v1/templates"))["items"] == []


async def test_dry_run_fails_for_step_without_content(run_cli, api):
    await api.put("/v1/templates/saved", {"channels": {"sms": {"text": "Hi"}}})
    steps = ["email, template: welcome", "whatsapp, template: saved", "email, template: saved", "sms"]
    write_file(
        "w.yaml", "kind: workflow\nkey: w\nsteps:\n" + "".join(f"  - {{channel: {step}}}\n" for step in steps)
    )

    assert (await run_cli("apply", "w.yaml", "--dry-run", code=1)).stderr.splitlines() == [
        "warning: w.yaml:6: steps.2: the template 'saved' has no content for email",
        "warning: w.yaml:7: steps.3: there is no template 'w'",
        "tocsin: 2 steps would have no content to send",
    ]
    assert "there is no template 'w'" in (await run_cli("apply", "w.yaml")).stderr


async def test_examples_apply_without_warnings(run_cli, pytestconfig):
    assert (await run_cli("apply", pytestconfig.rootpath / "examples")).stderr == ""


async def test_source_requires_admin_key_and_existing_tenant(run_cli, api, stack):
    write_file("s.yaml", f"{{kind: source, key: crm.{api.tenant}, tenant: {api.tenant}}}")
    assert "a source needs the admin key" in (await run_cli("apply", SAMPLE, "s.yaml", code=1)).stderr
    assert (await api.get("/v1/workflows"))["items"] == []

    admin = {"TOCSIN_ADMIN_KEY": stack.admin.key}
    assert (
        "s.yaml:1: tenant: there is no tenant" in (await run_cli("apply", "s.yaml", code=1, env=admin)).stderr
    )
    await stack.admin.put(f"/v1/tenants/{api.tenant}", {})
    assert "1 to create" in (await run_cli("apply", "s.yaml", "--dry-run", env=admin)).stdout


@pytest.mark.parametrize("target", ["myapp.notifications", "myapp", "myapp/notifications.py"])
async def test_python_and_yaml_definitions_are_equivalent(run_cli, isolated_imports, target):
    write_file("myapp/__init__.py", "")
    write_file("myapp/notifications.py", MODULE)
    write_file("myapp/views.py", "from .notifications import deal_won")

    assert "2 created" in (await run_cli("apply", target)).stdout
    assert "2 unchanged" in (await run_cli("apply", write_file("same.yaml", SAME_IN_YAML))).stdout


async def test_module_error_includes_line_number(run_cli, isolated_imports):
    write_file("myapp.py", MODULE.replace('"channel": "sms"', '"channel": "fax"'))
    assert (await run_cli("apply", "myapp", code=1)).stderr.startswith("myapp.py:8: steps.0.channel: ")
    assert "no such file, directory or module" in (await run_cli("apply", "myap.notes", code=1)).stderr


PROVIDER = """kind: provider
key: mail
channel: email
type: smtp
settings:
  host: 127.0.0.1
  port: ${PORT}
  from: $${Acme} <hi@example.test>
  username: acme
  password: ${PASSWORD}
---
{kind: template, key: t, channels: {sms: {text: "${PASSWORD}"}}}
"""


async def test_variables_are_substituted_only_in_provider_settings_and_not_printed(run_cli, api):
    write_file("p.yaml", PROVIDER)
    unset = await run_cli("apply", "p.yaml", code=1, env={"PORT": "2525"})
    assert "p.yaml:10: settings.password: the environment variable PASSWORD is not set" in unset.stderr
    invalid = await run_cli("apply", "p.yaml", code=1, env={"PORT": "x", "PASSWORD": "hunter2"})
    assert "p.yaml:7: settings.port: " in invalid.stderr

    saved = await run_cli("apply", "p.yaml", env={"PORT": "2525", "PASSWORD": "hunter2"})
    provider = await api.get("/v1/providers/mail")
    assert (provider["settings"]["from"], provider["secrets"]) == ("${Acme} <hi@example.test>", ["password"])
    assert (await api.get("/v1/templates/t"))["channels"]["sms"]["text"] == "${PASSWORD}"

    planned = await run_cli("apply", "p.yaml", "--dry-run", env={"PORT": "2526", "PASSWORD": "hunter2b"})
    assert [line.strip() for line in planned.stdout.splitlines() if line.startswith(" ")] == [
        "settings.port: 2525 -> 2526",
        "settings.password: secret, will be changed",
    ]
    assert "hunter2" not in invalid.output + saved.output + planned.output
