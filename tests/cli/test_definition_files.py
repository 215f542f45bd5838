import json
from importlib.resources import files
from pathlib import Path

import jsonschema_rs
import pytest

from tocsin.schema import format_definition_schema
from tocsin_cli.apply.documents import InvalidDefinitionsError
from tocsin_cli.apply.loader import load_definitions
from tocsin_cli.apply.yaml_files import find_yaml_files, read_yaml_file

SAMPLE = (Path(__file__).parent / "samples/deal-won.yaml").read_text("utf-8")
WORKFLOW = "kind: workflow\nkey: w\nsteps:\n  - channel: sms\n"
TEMPLATE = "kind: template\nkey: t\nchannels:\n  sms:\n"


@pytest.fixture
def load_yaml(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load_content(content, **environment):
        Path("a.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
        return [entry.definition for entry in load_definitions(["a.yaml"], environment)]

    return load_content


def test_yaml_1_1_implicit_types_are_not_applied(load_yaml):
    workflow, _ = load_yaml(SAMPLE)
    window = {
        "days": ["mon", "tue"],
        "country": "NO",
        "start": "09:00",
        "end": "22:00",
        "except": ["2026-12-24"],
    }
    assert (workflow.digest, workflow.to_request_body()["send_window"]) == ("off", window)
    [workspace] = load_yaml("{kind: workspace, key: 007, parent: 1_000, name: 2026-01-02}")
    assert (workspace.key, workspace.parent, workspace.name) == ("007", "1_000", "2026-01-02")


@pytest.mark.parametrize(
    "saved",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        SAMPLE.replace("\n", "\r\n"),
        f"# Deals\n---\n---\n{SAMPLE}...\n---\n",
    ],
    ids=["bom", "utf-16", "crlf", "empty documents"],
)
def test_encodings_and_line_endings_parse_identically(load_yaml, saved):
    assert load_yaml(saved) == load_yaml(SAMPLE)


def test_anchors_and_merge_keys_are_supported(load_yaml):
    steps = "  - &a {channel: email, template: x}\n  - {<<: *a, channel: push}\n"
    assert load_yaml(WORKFLOW + steps)[0].to_request_body()["steps"][2] == {
        "channel": "push",
        "template": "x",
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a: &order.shipped x\nb: *order.shipped\n", [{"a": "x", "b": "x"}]),
        ("a: &größe 1\nb: *größe\n", [{"a": 1, "b": 1}]),
        ("{title: :tada:, text: Your code:}", [{"title": ":tada:", "text": "Your code:"}]),
        ("html: |\n  \t<p>\n", [{"html": "\t<p>\n"}]),
        ("text: a\u2028b\n", [{"text": "a\u2028b"}]),
        ("a: no\n...\nb: 007\n", [{"a": "no"}, {"b": "007"}]),
        ("{<<: [{a: 1, b: 1}, {b: 2, c: 2}], d: 3}", [{"b": 1, "c": 2, "a": 1, "d": 3}]),
    ],
)
def test_values_and_key_order_are_those_of_version_0_1_0(tmp_path, text, expected):
    (path := tmp_path / "a.yaml").write_text(text, "utf-8")
    assert json.dumps([document.content for document in read_yaml_file(path)]) == json.dumps(expected)


def test_surrogate_pairs_are_joined_only_in_double_quotes(load_yaml):
    [template] = load_yaml(TEMPLATE + '    text: é \\ud83d\\ude00\ndescription: "\\ud83d\\ude00 \\\\ud83d"')
    assert (template.channels.sms.text, template.description) == ("é \\ud83d\\ude00", "😀 \\ud83d")


def test_node_modules_is_skipped(tmp_path):
    for name in "a/b.YML", "a/node_modules/c/d.yaml":
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    assert find_yaml_files(tmp_path) == [tmp_path / "a/b.YML"]


ALIAS_BOMB = "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("content", "expected_error"),
    [
        (WORKFLOW + "    templat: x\n", "a.yaml:5: steps.0.templat: unknown field"),
        (WORKFLOW + "  - delay: 10\n", "a.yaml:5: steps.1.delay: write a duration"),
        (WORKFLOW + "    if:\n", "a.yaml:5: steps.0.if: the condition is empty"),
        (WORKFLOW + "---\nkind: workflow\nkey: x\n", "a.yaml:6: steps: this field is required"),
        (WORKFLOW + "---\n" + WORKFLOW, "a.yaml:7: key: the workflow w is also defined at a.yaml:1"),
        (WORKFLOW + WORKFLOW, "a.yaml:5: kind: duplicate of the key on line 1; put --- between"),
        ("kind: Workflow\n", "a.yaml:1: kind: .* did you mean 'workflow'"),
        (TEMPLATE + "    text: {{ name }}\n", "a.yaml:5: channels.sms.text: .* in quotes"),
        (TEMPLATE + "    text: {{ name }} is here\n", "a.yaml:5: channels.sms.text: .* in quotes"),
        (TEMPLATE + "    text: Note: this\n", "a.yaml:5: not valid YAML.* in quotes"),
        (TEMPLATE + "    text: 1.10\n", "a.yaml:5: channels.sms.text: expected a string"),
        (TEMPLATE + "    text: !urgent call\n", "a.yaml:5: channels.sms.text: unknown tag"),
        (TEMPLATE + '    text: "a\\0b"\n', "a.yaml:5: channels.sms.text: .*NUL"),
        (TEMPLATE + '    text: "\\ud800"\n', "a.yaml:5: .*surrogate"),
        (TEMPLATE + '    text: "\\U00110000"\n', "a.yaml:5: not valid YAML.*escape code"),
        ("%YAML 1.3\n---\n" + WORKFLOW, "a.yaml:1: not valid YAML"),
        ("a: &x.y 1\nb: [\nc: d: e\n", "a.yaml:3: not valid YAML"),
        (TEMPLATE + "\ttext: hi\n", "a.yaml:5: .*use spaces, not tabs"),
        ((TEMPLATE + "    text: für\n").encode("cp1252"), "a.yaml:5: this is not UTF-8"),
        (TEMPLATE + "    text: *bold*\n", "a.yaml:5: .* in quotes"),
        (TEMPLATE + "    text: a\x07\n", "a.yaml:5: remove the control character U.0007"),
        ("{kind: status_webhook, key: s, url: 'http://a/${KEEP}'}", "url: .*must be the whole value"),
        ("a0: &a0 1\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(70)), "nested 64 deep"),
        (f"```yaml\n{WORKFLOW}```\n", "a.yaml:1: .*remove the Markdown code fence"),
        (TEMPLATE + "    text: @ana hi\n", "a.yaml:5: .* in quotes"),
        ("a: .nan\n", "a.yaml:1: a: not a valid JSON value"),
        ("a: &a [*a]\n", "nested 64 deep"),
        ("a: &a {<<: *a}\n", "nested 64 deep"),
        ("[" * 5000, "nested 64 deep"),
        ("a0: &a0 1\n" + ALIAS_BOMB, "limited to 100,000 values"),
        ("# nothing\n", "a.yaml: no definitions found"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_error_includes_file_line_and_field(load_yaml, content, expected_error):
    with pytest.raises(InvalidDefinitionsError, match=expected_error):
        load_yaml(content)


def test_published_schema_matches_models():
    published = (files("tocsin") / "schema.json").read_text("utf-8")
    assert json.loads(published) == json.loads(format_definition_schema()), (
        "run: tocsin schema > libs/tocsin/schema.json"
    )


def test_schema_accepts_examples_and_rejects_unknown_field(pytestconfig):
    validator = jsonschema_rs.validator_for(json.loads(format_definition_schema()))
    paths = [
        *find_yaml_files(pytestconfig.rootpath / "examples"),
        *find_yaml_files(Path(__file__).parent / "samples"),
    ]
    for document in (document for path in paths for document in read_yaml_file(path)):
        validator.validate(document.content)
    workflow = {"kind": "workflow", "key": "w", "steps": [{"channel": "sms"}]}
    assert validator.is_valid([workflow])
    assert not validator.is_valid(workflow | {"urgnet": True})
    assert not validator.is_valid(workflow | {"steps": [{"channel": "fax"}]})
