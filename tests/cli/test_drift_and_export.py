"""`tocsin validate`, `apply --check`, `apply --json` and `export definitions`."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tocsin.definitions import DEFINITION_CLASSES
from tocsin_cli.apply.export import build_file_path
from tocsin_cli.apply.variables import VariableSubstitution, escape_variables
from tocsin_cli.apply.yaml_files import read_yaml_file
from tocsin_runtime.definitions.yaml_format import format_yaml

EVERY_KIND = Path(__file__).parent / "samples/every-kind.yaml"
SECRETS = {"PASSWORD": "hunter2", "SLACK_URL": "http://127.0.0.1:9/services/T1/B1/hunter2hunter2hunter2"}
NO_SERVER = {"TOCSIN_URL": None, "TOCSIN_API_KEY": None}


@pytest.fixture
def read_key(api):
    return {"TOCSIN_API_KEY": api.stack.keys.issue_api_key("reader", api.tenant, ["read"])}


def read_files(directory):
    return {
        str(path.relative_to(directory)): path.read_text("utf-8") for path in Path(directory).rglob("*.yaml")
    }


async def list_drift(run_cli, path, env=SECRETS):
    result = await run_cli("apply", path, "--check", "--json", code=1, env=env)
    assert "hunter" not in result.output
    return {
        (change["kind"], difference["path"])
        for change in json.loads(result.stdout)["changes"]
        for difference in change["differences"]
    }


async def test_export_of_every_kind_has_no_secret_and_applies_without_change(run_cli):
    assert {
        document.content["kind"] for document in read_yaml_file(EVERY_KIND)
    } == DEFINITION_CLASSES.keys() - {"source"}
    await run_cli("apply", EVERY_KIND, "--check", code=1, env=SECRETS)
    await run_cli("apply", EVERY_KIND, env=SECRETS)
    await run_cli("apply", EVERY_KIND, "--check", "--prune", env=SECRETS)

    await run_cli("export", "definitions", "-o", "out")
    files = read_files("out")
    assert "hunter2" not in str(files) and "password: ${KEEP}" in files["providers/mail.yaml"]
    assert files["categories/deals.yaml"] == "kind: category\nkey: deals\ntitle: 'no'\n"
    result = await run_cli("apply", "out", "--check", "--prune")
    assert result.stdout.splitlines()[-1] == "0 to create, 0 to update, 0 to delete, 14 unchanged."
    assert (await run_cli("validate", "out", "--strict", env=NO_SERVER)).stdout == "14 definitions valid.\n"


async def test_check_reports_drift_in_every_kind_and_apply_removes_it(run_cli, api):
    await run_cli("apply", EVERY_KIND, env=SECRETS)
    edits = {
        "categories/deals": {"required": True},
        "layouts/signature": {"text": "Other"},
        "branding": {"footer": "Other"},
        "providers/mail": {"priority": 2},
        "workflows/deal": {"urgent": True},
        "status-webhooks/crm": {"events": ["sent"]},
        "segments/pro": {"filter": "true"},
        "campaigns/spring": {"rate": "1/s"},
        "workspaces/Nord & Süd": {"slack": "http://127.0.0.1:9/hunter4"},
        "settings": {"digest_day": "fri"},
    }
    for path, fields in edits.items():
        await api.put(f"/v1/{path}", await api.get(f"/v1/{path}") | fields)
    await api.patch("/v1/preferences", {"digest": "daily"})
    template = await api.get("/v1/templates/Deal")
    template["channels"]["webhook"]["json"] = dict(sorted(template["channels"]["webhook"]["json"].items()))
    await api.put("/v1/templates/Deal", template)

    assert await list_drift(run_cli, EVERY_KIND) == {
        ("category", "required"),
        ("layout", "text"),
        ("branding", "footer"),
        ("provider", "priority"),
        ("workflow", "urgent"),
        ("status_webhook", "events.0"),
        ("segment", "filter"),
        ("campaign", "rate"),
        ("workspace", "slack"),
        ("settings", "digest_day"),
        ("preferences", "digest"),
        ("template", "channels.webhook.json"),
    }
    result = json.loads((await run_cli("apply", EVERY_KIND, "--json", env=SECRETS)).stdout)
    assert (result["applied"], result["counts"]) == (
        True,
        {"create": 0, "update": 12, "delete": 0, "unchanged": 2},
    )
    await run_cli("apply", EVERY_KIND, "--check", env=SECRETS)
    assert await list_drift(run_cli, EVERY_KIND, SECRETS | {"PASSWORD": "hunter3"}) == {
        ("provider", "settings.password"),
        ("status_webhook", "url"),
    }


async def test_read_key_checks_kept_secrets_but_cannot_compare_a_value(run_cli, read_key):
    await run_cli("apply", EVERY_KIND, env=SECRETS)
    assert (
        "status webhooks are not exported"
        in (await run_cli("export", "definitions", "-o", "out", env=read_key)).stderr
    )
    await run_cli("apply", "out", "--check", env=read_key)

    provider = Path("out/providers/mail.yaml")
    provider.write_text(provider.read_text().replace("KEEP", "GUESS"))
    correct, wrong = [
        await run_cli("apply", provider, "--check", code=2, env=read_key | {"GUESS": guess})
        for guess in ("hunter2", "hunter3")
    ]
    assert correct.output == wrong.output and "requires a key with the scope manage" in correct.stderr


async def test_kept_secret_without_stored_value_is_an_error(run_cli, api):
    Path("a.yaml").write_text(
        EVERY_KIND.read_text("utf-8")
        .replace("${SLACK_URL}", "${KEEP}")
        .replace(": ${PASSWORD}", ": ${KEEP}"),
        "utf-8",
    )
    errors = json.loads((await run_cli("apply", "a.yaml", "--json", code=1, env=SECRETS)).stdout)["errors"]
    assert [(error["line"], error["field"]) for error in errors] == [(8, "slack"), (41, "settings.password")]
    assert (await api.get("/v1/workflows"))["items"] == []


async def test_check_exits_with_2_for_every_error(run_cli):
    Path("invalid.yaml").write_text("{kind: workflow, key: w}")
    Path("valid.yaml").write_text("{kind: category, key: c}")
    await run_cli("apply", "invalid.yaml", "--check", code=2)
    await run_cli("apply", "absent.yaml", "--check", code=2)
    await run_cli("apply", "valid.yaml", "--check", code=2, env=NO_SERVER)
    result = await run_cli(
        "apply", "valid.yaml", "--check", "--json", code=2, env={"TOCSIN_API_KEY": "wrong"}
    )
    assert "not valid" in json.loads(result.stdout)["errors"][0]["message"]


async def test_omitted_allowlist_and_retention_are_kept(run_cli, api):
    await api.patch(
        "/v1/settings", {"delivery_allowlist": ["*@example.test"], "retention": "365d", "digest_day": "fri"}
    )
    Path("s.yaml").write_text("kind: settings")
    await run_cli("apply", "s.yaml")
    saved = await api.get("/v1/settings")
    assert (saved["delivery_allowlist"], saved["retention"], saved["digest_day"]) == (
        ["*@example.test"],
        "365d",
        "mon",
    )

    Path("s.yaml").write_text("{kind: settings, delivery_allowlist: null}")
    await run_cli("apply", "s.yaml")
    assert (await api.get("/v1/settings"))["delivery_allowlist"] is None


async def test_many_definitions_are_compared_through_the_lists(run_cli, api):
    Path("a.yaml").write_text(
        json.dumps([{"kind": "workspace", "key": f"w{number}"} for number in range(25)])
    )
    await run_cli("apply", "a.yaml")
    await api.delete("/v1/workspaces/w3")
    await api.put("/v1/workspaces/w7", {"name": "Other"})
    assert (
        "1 to create, 1 to update, 23 unchanged"
        in (await run_cli("apply", "a.yaml", "--check", code=1)).stdout
    )


async def test_changed_layout_is_validated_against_unchanged_templates(run_cli):
    await run_cli("apply", EVERY_KIND, env=SECRETS)
    Path("a.yaml").write_text(
        EVERY_KIND.read_text("utf-8").replace('text: "  -- Acme', 'html: "Acme'), "utf-8"
    )
    assert (
        "a.yaml:23: channels.sms.text"
        in (await run_cli("apply", "a.yaml", "--check", code=2, env=SECRETS)).stderr
    )


async def test_export_replaces_an_earlier_export_only_with_overwrite(run_cli, api):
    await api.put("/v1/categories/old", {})
    await run_cli("export", "definitions", "-o", "out")
    Path("out/mine.yaml").write_text("{kind: category, key: mine}")
    await api.delete("/v1/categories/old")
    assert "--overwrite" in (await run_cli("export", "definitions", "-o", "out", code=1)).stderr
    await run_cli("export", "definitions", "-o", "out", "--overwrite")
    assert read_files("out").keys() == {"mine.yaml", "settings.yaml"}


async def test_validate_needs_no_server_and_no_secret(run_cli):
    Path("more.yaml").write_text("""
- {kind: source, key: s, tenant: t, schema_registry: {url: "${REGISTRY}"}}
- {kind: provider, key: p, channel: push, type: http_push, settings: {url: "${URL}"}}
- {kind: workflow, key: w, steps: [{channel: sms}]}
""")
    result = await run_cli("validate", EVERY_KIND, "more.yaml", env=NO_SERVER)
    assert result.stdout == "17 definitions valid.\n"
    assert result.stderr == "warning: more.yaml:4: steps.0: there is no template 'w' in these files\n"
    await run_cli("validate", "more.yaml", "--strict", code=1, env=NO_SERVER)

    text = EVERY_KIND.read_text("utf-8").replace("username", "user").replace("{% include", "{% includ")
    Path("bad.yaml").write_text(text.replace("attributes.plan", "plan"), "utf-8")
    *errors, summary = (await run_cli("validate", "bad.yaml", code=1, env=NO_SERVER)).stderr.splitlines()
    assert [error.split(": ")[1] for error in errors] == ["channels.sms.text", "settings.user", "filter"]
    assert summary == "tocsin: 3 errors"


def test_exported_file_names_are_distinct_and_inside_the_directory():
    paths = [
        build_file_path("workspace", key)
        for key in ("acme", "Acme", "ACME", "..", ".a", "a\\b", "nul", "é" * 255)
    ]
    assert len({str(path).lower() for path in paths}) == len(paths)
    assert all(
        path.parent == Path("workspaces") and path.name[0] != "." and len(path.name) < 110 for path in paths
    )


AWKWARD_PARTS = [
    *"\n\r\t \"'\\#:-{}[]|>&*!%@`$\x85\u2028\ufeff\x1b\xa0é🎉",
    *("${X}", "${KEEP}", "$${", "---", "null", "1e3", "0o7", "<<", "~", "1", "\\ud83d\\ude00", "if"),
]
texts = st.lists(st.sampled_from(AWKWARD_PARTS), max_size=6).map("".join)
json_values = st.recursive(
    texts | st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False),
    lambda children: st.lists(children, max_size=3) | st.dictionaries(texts, children, max_size=3),
    max_leaves=8,
)


@settings(max_examples=150)
@given(st.dictionaries(texts, texts | json_values, min_size=1, max_size=4))
def test_exported_values_are_read_back_exactly(tmp_path_factory, values):
    path, document = (
        tmp_path_factory.getbasetemp() / "round-trip.yaml",
        {"kind": "provider", "settings": values},
    )
    path.write_text(format_yaml(escape_variables(document)), "utf-8", newline="\n")
    variables = VariableSubstitution({}, allow_unset=False)
    assert json.dumps(variables.substitute_document(read_yaml_file(path)[0].content)) == json.dumps(document)
    assert not variables.unresolved
