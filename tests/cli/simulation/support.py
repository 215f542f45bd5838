"""Helpers for the tests of `tocsin simulate`."""

import json
from itertools import count
from pathlib import Path

_event_ids = count(1)


def build_event(type, time=None, **data):
    event = {"specversion": "1.0", "source": "shop", "id": f"e{next(_event_ids)}", "type": type, "data": data}
    return event | ({"time": time} if time else {})


def write_events(events):
    Path("events.jsonl").write_text("".join(f"{json.dumps(event)}\n" for event in events))


def write_definitions(*definitions):
    Path("proposed.yaml").write_text("\n---\n".join(map(json.dumps, definitions)))


def build_workflow(key, *steps, rule=None, **fields):
    """Return a workflow that the event type `key` triggers. A string in `steps` is a channel step."""
    return {
        "kind": "workflow",
        "key": key,
        "events": [{"type": key, "to": "data.to", **(rule or {})}],
        "steps": [{"channel": step} if isinstance(step, str) else step for step in steps],
        **fields,
    }


def build_template(key, **channels):
    defaults = {
        "email": {"subject": "Hi", "text": "Hi"},
        "sms": {"text": "Hi"},
        "in_app": {"title": "Hi"},
        "push": {"title": "Hi"},
    }
    return {"kind": "template", "key": key, "channels": defaults | channels}


async def save_definitions(run_cli, *definitions):
    write_definitions(*definitions)
    await run_cli("apply", "proposed.yaml")


async def simulate_counts(run_cli, *options):
    """Return the current and the proposed counts, each by (workflow, channel, decision)."""
    options = options if "--source" in options else (*options, "--events", "events.jsonl")
    output = (await run_cli("simulate", "proposed.yaml", "--json", *options)).stdout
    # The services run in this process, so their log lines are captured too.
    [report] = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    assert list(report) == ["current", "proposed"]
    return [
        {(row["workflow"], row["channel"], row["decision"]): row["count"] for row in rows}
        for rows in report.values()
    ]


def parse_table_rows(markdown):
    lines = [line for line in markdown.splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in line[1:-1].split(" | ")] for line in lines]
