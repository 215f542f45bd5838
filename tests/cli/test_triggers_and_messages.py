import asyncio
import csv
import io
import json
import signal
import sys
import tomllib

from tocsin_cli.terminal import escape_control_characters


async def test_messages_lists_trigger_as_table_json_and_csv(run_cli, api):
    await api.create_workflow("note", "email", "sms")
    inline = '{"id": "=ana", "email": "ana@example.test"}'
    command = ("trigger", "note", "--to", inline, "--data", '{"text": "Hi"}', "--idempotency-key", "k")
    trigger_id = (await run_cli(*command)).stdout.strip()
    assert "nothing new is sent" in (await run_cli(*command)).stderr
    await api.wait_for_messages(2, trigger_id=trigger_id)
    assert [item["content"]["subject"] for item in await api.list_sandbox_items()] == ["Hi"]

    table = (await run_cli("messages", "--trigger", trigger_id)).stdout.splitlines()
    assert [line.split()[2:6] for line in table] == [
        ["note", "=ana", "email", "sent"],
        ["note", "=ana", "sms", "skipped"],
    ]
    assert json.loads((await run_cli("messages", "--json", "--status", "skipped")).stdout)["channel"] == "sms"
    rows = csv.DictReader(io.StringIO((await run_cli("messages", "--csv")).stdout))
    assert [(row["recipient"], row["status"]) for row in rows] == [("'=ana", "skipped"), ("'=ana", "sent")]


async def test_invalid_input_prints_one_line_error(run_cli, api):
    await api.create_workflow("note", "sms", data_schema={"required": ["order"]})
    for arguments, expected_error in [
        (("trigger", "nope", "--to", "ana"), "'nope'"),
        (("trigger", "note"), "--to ID"),
        (("trigger", "note", "--to", "ana"), "order"),
        (("trigger", "note", "--to", "ana", "--data", "{order: 1}"), "--data is not JSON"),
        (("trigger", "note", "--to", "ana", "--data", "@nope.json"), "cannot read nope.json"),
        (("trigger", "note", "--to", "ana", "--data", '{"order": "\\ud800"}'), "surrogate"),
        (("trigger", "note", "--to", "ana", "--data", '{"order": NaN}'), "JSON"),
        (("trigger", "note", "--to", "ana", "--data", '{"order":' * 3000 + "1" + "}" * 3000), "depth"),
        (("trigger", "note", "--to", "ana", "--send-at", "2030-01-01T09:00"), "add the offset"),
        (("messages", "--status", "snet"), "status"),
    ]:
        [line] = (await run_cli(*arguments, code=1)).stderr.splitlines()
        assert expected_error in line


async def test_follow_prints_changes_until_interrupted(run_cli, api):
    await api.create_workflow("note", "in_app")
    await api.create_recipient()
    command = (sys.executable, "-m", "tocsin_cli", "messages", "--follow")
    pipe = asyncio.subprocess.PIPE
    follower = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=pipe)
    try:
        assert b"No message yet" in await follower.stderr.readline()
        await api.trigger("note")
        while b"sent" not in await follower.stdout.readline():
            assert not follower.stdout.at_eof()
        [message] = await api.wait_for_messages(1)
        await api.post(f"/v1/messages/{message['id']}/read")
        assert (await follower.stdout.readline()).endswith(b"read\n")
    finally:
        follower.send_signal(signal.SIGINT)
    assert await follower.wait() == 0


async def test_terminal_control_characters_are_escaped(run_cli, api):
    assert (
        escape_control_characters("[red]é\x1b]0;x\x07\r\n\x9b\u202e") == r"[red]é\x1b]0;x\x07\r\n\x9b\u202e"
    )
    await api.create_workflow("note", "in_app")
    await api.trigger("note", {"id": "[b]a\x9b2J\u202e"})
    await api.wait_for_messages(1)
    assert r"[b]a\x9b2J\u202e" in (await run_cli("messages")).stdout
    assert (await run_cli("messages", "--json")).stdout.isascii()


async def test_explain_prints_decision_and_rule_without_sending(run_cli, api):
    await api.create_workflow("note", "email", "sms")
    await api.create_recipient(time_zone="Europe/Berlin")
    quiet = {"start": "22:00", "end": "07:00"}
    await api.put("/v1/recipients/ana/preferences", {"channels": {"sms": False}, "quiet_hours": quiet})

    result = await run_cli("explain", "note", "--to", "ana", "--at", "2030-01-01T23:00:00+01:00")
    title, email, sms = result.stdout.splitlines()
    assert title == "note for ana (Europe/Berlin)"
    assert email.split()[:7] == ["email", "email", "hold", "at", "Wed", "2030-01-02", "07:00;"]
    assert "skip" in sms and "channels.sms" in sms
    assert (await api.get("/v1/messages"))["items"] == []


async def test_version_matches_pyproject(run_cli, pytestconfig):
    project = tomllib.loads(pytestconfig.inipath.read_text())["project"]
    assert (await run_cli("--version")).stdout == f"tocsin {project['version']}\n"
