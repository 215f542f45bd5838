"""`tocsin simulate --events`."""

import json
from pathlib import Path

import pytest

from tests.cli.simulation.support import (
    build_event,
    build_template,
    build_workflow,
    parse_table_rows,
    save_definitions,
    simulate_counts,
    write_definitions,
    write_events,
)
from tests.support.sinks import HttpSink
from tocsin_cli.simulation.storage import DiskMap, open_temporary_database

SIMULATE = ("simulate", "proposed.yaml", "--events", "events.jsonl")


async def test_report_compares_files_with_saved_definitions_and_has_no_effect(api, run_cli, monkeypatch):
    await api.create_recipient("ana")
    await api.create_recipient("ben")
    await save_definitions(run_cli, build_workflow("shipped", "email"), build_template("shipped"))
    await api.put("/v1/recipients/ben/preferences", {"channels": {"sms": False}})
    write_definitions(
        build_workflow("shipped", "email", "sms"),
        build_template("shipped", sms={"text": "Order {{ order }}"}),
        {
            "kind": "provider",
            "key": "sms",
            "channel": "sms",
            "type": "twilio",
            "settings": {"account_sid": "${SID}", "auth_token": "${TOKEN}", "from": "+15550100"},
        },
    )
    events = [
        build_event("shipped", "2026-03-01T10:00:00Z", to=["ana", "ben"], order="A-1"),
        build_event("shipped", "2026-03-02T10:00:00Z", to="ana", card="4242"),
        build_event("shipped", "2026-03-03T10:00:00Z", to={"id": "@x|`y`", "email": "new@example.test"}),
        build_event("shipped", "2026-03-03T11:00:00Z"),
    ]
    write_events([*events, events[0]])
    monkeypatch.setenv("TOCSIN_API_KEY", api.stack.keys.issue_api_key("ci", api.tenant, ["read"]))
    published_count = len(api.stack.published[api.tenant])

    result = await run_cli(*SIMULATE)
    rows = [row for row in parse_table_rows(result.stdout) if not row[0].startswith("-")]
    assert "Replayed 5 events from 2026-03-01 10:00 to 2026-03-03 11:00 UTC." in result.stdout
    assert "Recipients would get 5 messages, instead of 4." in result.stdout
    assert rows[:9] == [
        ["Workflow", "Channel", "Decision", "Current", "Proposed", "Change"],
        ["`shipped`", "email", "send", "4", "4", ""],
        ["`shipped`", "sms", "send", "0", "1", "+1"],
        ["`shipped`", "sms", "skip", "0", "2", "+2"],
        ["`shipped`", "sms", "fail", "0", "1", "+1"],
        ["Recipient", "Current", "Proposed", "Change"],
        ["`ana`", "2", "3", "+1"],
        ["`` @x\\|`y` ``", "1", "1", ""],
        ["`ben`", "1", "1", ""],
    ]
    _, render_error, _, rule_error = rows[9:]
    assert render_error[:4] == ["`shipped (sms)`", "0", "1", "+1"] and "order" in render_error[4]
    assert render_error[5] == f"`events.jsonl:2 (shipped, id {events[1]['id']})`"
    assert rule_error[:5] == [
        "`workflows.shipped.events.0`",
        "1",
        "1",
        "",
        "`` to: the event has no `data.to` ``",
    ]
    assert "Events simulated: 5 of 5 (100%)" in result.stderr
    assert "4242" not in result.output
    assert '"card":"4242"' in (await run_cli(*SIMULATE, "--show-events")).stdout

    assert len(api.stack.published[api.tenant]) == published_count
    assert [item["id"] for item in (await api.get("/v1/recipients"))["items"]] == ["ana", "ben"]
    assert (await api.get("/v1/workflows/shipped"))["version"] == 1
    assert (await api.post("/v1/events", events[0]))["items"][0]["duplicate"] is False


async def test_unpredictable_steps_depend_and_nothing_is_fetched(api, run_cli):
    await api.create_recipient("ana")
    await api.create_recipient("ben", email=None)
    fallback = {"on": ["bounced", "skipped"], "steps": [{"channel": "sms"}]}
    read_branch = [
        {"if": "steps.in_app.read", "steps": [{"channel": "sms"}]},
        {"steps": [{"channel": "email"}]},
    ]
    async with HttpSink() as sink:
        workflows = [
            build_workflow("fetch", "in_app", {"fetch": {"url": sink.url, "as": "order"}}, "sms"),
            build_workflow(
                "unread", "in_app", {"delay": "1h"}, {"channel": "email", "if": "not steps.in_app.read"}
            ),
            build_workflow("branch", "in_app", {"delay": "1h"}, {"branch": read_branch}),
            build_workflow("stop", "in_app", "sms", {"delay": "1h"}, "sms", stop_on_read=True),
            build_workflow(
                "wait",
                {"wait_for": {"event": "paid", "key": "data.id", "event_key": "data.id", "timeout": "1d"}},
                "sms",
            ),
            build_workflow("fallback", {"channel": "email", "fallback": fallback}),
        ]
        write_definitions(*workflows, *(build_template(workflow["key"]) for workflow in workflows))
        write_events(build_event(workflow["key"], to=["ana", "ben"], id=1) for workflow in workflows)
        current, proposed = await simulate_counts(run_cli)
    assert (current, sink.received) == ({}, [])
    assert proposed == {
        **{(key, "in_app", "send"): 2 for key in ("fetch", "unread", "branch", "stop")},
        **{(key, "sms", "depends"): 2 for key in ("fetch", "branch", "stop", "wait")},
        ("stop", "sms", "send"): 2,
        ("branch", "email", "depends"): 2,
        ("unread", "email", "depends"): 1,
        ("unread", "email", "skip"): 1,
        ("fallback", "email", "send"): 1,
        ("fallback", "email", "skip"): 1,
        ("fallback", "sms", "send"): 1,
        ("fallback", "sms", "depends"): 1,
    }


async def test_events_are_replayed_at_their_times_and_caps_start_from_earlier_usage(api, run_cli):
    await api.create_recipient("ana")
    await save_definitions(
        run_cli,
        build_workflow("alert", "sms"),
        build_template("alert"),
        {"kind": "category", "key": "alert", "cap": {"limit": 2, "window": "1d"}},
    )
    await api.trigger("alert")
    await api.wait_for_messages(1, "sent")
    write_definitions(build_workflow("alert", {"throttle": {"window": "1h"}}, "sms"))
    times = ["02T12:00", "01T11:00", "01T10:30", "01T10:00"]
    write_events(build_event("alert", f"2026-03-{time}:00Z", to="ana") for time in times)
    assert await simulate_counts(run_cli) == [{("alert", "sms", "send"): 3, ("alert", "sms", "skip"): 1}] * 2
    write_events(build_event("alert", to="ana") for _ in range(3))
    assert await simulate_counts(run_cli) == [{("alert", "sms", "send"): 1, ("alert", "sms", "skip"): 2}] * 2


async def test_every_kind_of_definition_applies(api, run_cli, tmp_path):
    await api.create_recipient("ana", workspace="shop", locale="de")
    await api.create_recipient("ben", phone="+442079460999")
    mjml = '{% extends "frame" %}{% block content %}<mj-text>{{ to }}</mj-text>{% endblock %}'
    column = "<mj-column>{% block content %}{% endblock %}</mj-column>"
    frame = f"<mjml><mj-body><mj-section>{column}</mj-section></mj-body></mjml>"
    await save_definitions(
        run_cli,
        {"kind": "layout", "key": "frame", "mjml": frame},
        {"kind": "segment", "key": "all", "filter": 'recipient.locale == "de"'},
        {"kind": "workspace", "key": "shop", "slack": "C1"},
        build_template("news", email={"subject": "Hi", "mjml": mjml}, slack={"text": "Hi"}),
        build_workflow("news", "email", "sms", "in_app", {"channel": "slack", "to": "workspace"}),
        build_workflow("old", {"channel": "in_app", "template": "news"}),
    )
    write_definitions(
        {
            "kind": "layout",
            "key": "frame",
            "mjml": frame.replace("</mj-column>", "<mj-text>{{ missing }}</mj-text></mj-column>"),
        },
        {"kind": "segment", "key": "all", "filter": "true"},
        {"kind": "settings", "delivery_allowlist": ["*@example.test", "+442079460123", "C1"]},
        {"kind": "preferences", "key": "shop", "channels": {"in_app": False}},
        {"kind": "workspace", "key": "shop", "slack": "${SLACK_CHANNEL}"},
        build_workflow("news", "email", "sms", "in_app", {"channel": "slack", "to": "workspace"}),
    )
    write_events([build_event("news", to={"segment": "all"}), build_event("old", to="ben")])
    current, proposed = await simulate_counts(run_cli, "--prune")
    assert current == {
        ("old", "in_app", "send"): 1,
        **{("news", channel, "send"): 1 for channel in ("email", "sms", "in_app", "slack")},
    }
    assert proposed == {
        ("news", "email", "fail"): 2,
        **{("news", channel, name): 1 for channel in ("sms", "in_app", "slack") for name in ("send", "skip")},
    }


async def test_invalid_input_names_its_cause(api, run_cli):
    write_definitions(build_workflow("note", "in_app"), build_template("note"))
    valid = json.dumps(build_event("note", to={"id": "ana"})).encode()
    lines = [valid, b"", b'{"id": ', b"[]", valid.replace(b'"source"', b'"origin"'), b'"\xff"']
    Path("events.jsonl").write_bytes(b"\n".join(lines))
    result = await run_cli(*SIMULATE, code=1)
    errors = [line for line in result.stderr.splitlines() if line.startswith("events.jsonl")]
    for error, expected in zip(
        errors, ["3: not valid JSON", "4: expected one", "5: source", "6: not valid"], strict=True
    ):
        assert error.startswith(f"events.jsonl:{expected}") and "line 1" not in error
    assert result.stdout == ""
    Path("events.jsonl").write_text(valid.decode(), encoding="utf-16")
    assert "events.jsonl:1: the file is UTF-16" in (await run_cli(*SIMULATE, code=1)).stderr

    result = await run_cli(*SIMULATE[:3], "-", input=b"\xef\xbb\xbf" + valid + b"\r\n\r\n")
    assert "Recipients would get 1 message, instead of 0." in result.stdout
    assert "There are no events" in (await run_cli(*SIMULATE[:3], "-", input="")).stdout
    for options, expected in [
        ([], "either --events FILE or --source TOPIC"),
        (["--events", "absent.jsonl"], "cannot read absent.jsonl"),
        (["--events", "events.jsonl", "--since", "1d"], "only to --source"),
        (["--source", "orders", "--since", "week"], "--since: write a duration"),
        (["--source", "orders"], "no saved source with the key or topic 'orders'"),
    ]:
        assert expected in (await run_cli(*SIMULATE[:2], *options, code=1)).stderr
    write_definitions(build_workflow("note", {"channel": "sms", "if": "dta.paid"}))
    assert "proposed.yaml:1: steps.0.if" in (await run_cli(*SIMULATE, code=1)).stderr


async def test_policy_data_is_scoped_to_the_tenant(api):
    await api.create_recipient("ana")
    await api.put("/v1/recipients/ana/mutes/task:1", None)
    await api.post("/v1/suppressions", {"channel": "email", "address": "*@example.test"})
    query = {"recipients": ["ana"], "addresses": [{"channel": "email", "address": "ana@example.test"}]}
    for caller, expected in [(api, True), (await api.stack.create_tenant(), False)]:
        data = await caller.post("/v1/explain/data", query)
        [recipient] = data["recipients"]
        assert [*map(bool, (recipient["profile"], recipient["mutes"], data["suppressions"]))] == [
            expected
        ] * 3


@pytest.mark.parametrize("size", [0, 500, 1201])
def test_disk_map_iterates_one_prefix_in_order_while_it_changes(size):
    mapping, ids = DiskMap(open_temporary_database()), sorted(f"é{number}" for number in range(size))
    for id in reversed(ids):
        mapping["a", id] = mapping["ab", id] = id
    values = []
    for key, value in mapping.iter_items("a"):
        del mapping[key]
        values.append(value)
    assert (values, list(mapping)) == (ids, [("ab", id) for id in ids])
