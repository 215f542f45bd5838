"""`tocsin up --demo`: applies the examples, sends a notification and prints its status."""

import json
import os
import shlex
import subprocess
import time
from pathlib import Path
from typing import Any

import httpx
from rich.text import Text

from tocsin_cli.up.executable import TOCSIN_COMMAND
from tocsin_cli.up.output import console, print_error, print_progress

RECIPIENT = "ana"
TRIGGER = {
    "workflow": "order-shipped",
    "to": [{"id": RECIPIENT, "name": "Ana", "email": "ana@example.test"}],
    "data": {"order": "A-1001"},
}
NEXT_TRIGGER = {"workflow": "order-shipped", "to": [RECIPIENT], "data": {"order": "A-1002"}}
CHANNELS = {"in_app", "email", "console"}
TIMEOUT_SECONDS = 15

# In a wheel the examples are inside the package. In a checkout they are at the repository root.
_PACKAGE = Path(__file__).parents[1]
EXAMPLES = _PACKAGE / "examples" if (_PACKAGE / "examples").is_dir() else _PACKAGE.parents[1] / "examples"


def run_demo(url: str, api_key: str, has_sandbox: bool) -> None:
    print_progress("Applying the examples")
    environment = os.environ | {"TOCSIN_URL": url, "TOCSIN_API_KEY": api_key}
    if subprocess.run([*TOCSIN_COMMAND, "apply", EXAMPLES], env=environment).returncode:
        print_error("The examples could not be applied. Tocsin itself is running.")
        return
    authorization = f"Bearer {api_key}"
    try:
        with httpx.Client(base_url=url, headers={"Authorization": authorization}, trust_env=False) as api:
            _send_demo_notification(api, has_sandbox)
    except httpx.HTTPError as error:
        print_error(f"The first notification could not be sent: {error}")
        return

    curl = f"curl -H 'Authorization: {authorization}'"
    body = shlex.quote(json.dumps(NEXT_TRIGGER))
    console.print("\nSend another, from a second terminal:", style="bold")
    console.print(f"  {curl} \\\n    -H 'Content-Type: application/json' {url}/v1/trigger \\\n    -d {body}")
    console.print("\nThen read Ana's inbox:", style="bold")
    console.print(f"  {curl} \\\n    {url}/v1/inbox/{RECIPIENT}\n")


def _send_demo_notification(api: httpx.Client, has_sandbox: bool) -> None:
    trigger_id = api.post("/v1/trigger", json=TRIGGER).raise_for_status().json()["trigger_id"]
    console.print("\nTriggered the workflow `order-shipped` for Ana:", style="bold")
    for message in sorted(_wait_for_messages(api, trigger_id), key=lambda message: message["channel"]):
        style = "green" if message["status"] in ("sent", "delivered") else "yellow"
        status = (f"{message['status']:<10}", style)
        description = _describe_message(api, message, has_sandbox)
        console.print(Text.assemble(f"  {message['channel']:<9}", status, description))


def _wait_for_messages(api: httpx.Client, trigger_id: str) -> list[dict[str, Any]]:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        messages = _fetch_items(api, "/v1/messages", trigger_id=trigger_id)
        finished_channels = {message["channel"] for message in messages if message["status"] != "queued"}
        if finished_channels >= CHANNELS or time.monotonic() > deadline:
            return messages
        time.sleep(0.1)


def _describe_message(api: httpx.Client, message: dict[str, Any], has_sandbox: bool) -> str:
    """Return where a sent message can be read, or otherwise the reason for its status."""
    if message["status"] == "sent" and message["channel"] == "in_app":
        for item in _fetch_items(api, f"/v1/inbox/{RECIPIENT}", limit="1"):
            return f'"{item["text"]}" is in her inbox'
    if message["status"] == "sent" and message["channel"] == "console":
        return "a record in the sender's log"
    if message["status"] == "sent" and has_sandbox:
        for item in _fetch_items(api, "/v1/sandbox", recipient=RECIPIENT):
            if item["message_id"] == message["id"]:
                return f'"{item["content"].get("subject")}" is in the sandbox, as email has no provider yet'
    return str(message.get("reason") or "")


def _fetch_items(api: httpx.Client, path: str, **query: str) -> list[dict[str, Any]]:
    return list(api.get(path, params=query).raise_for_status().json()["items"])
