"""Time `tocsin apply` for definitions that are already saved: python -m benchmarks.apply_definitions"""

import argparse
import asyncio
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from benchmarks.harness.fixtures import start_tocsin
from benchmarks.harness.resource_usage import get_cpu_seconds
from tocsin_cli.up.executable import TOCSIN_COMMAND

DEFINITIONS = """\
kind: workflow
key: order-NUMBER
category: orders
data_schema: {type: object, required: [order]}
events:
  - {type: order.changed.NUMBER, to: data.customer_id}
steps:
  - channel: in_app
  - delay: 10m
  - channel: email
    if: recipient.attributes.plan == "pro"
---
kind: template
key: order-NUMBER
channels:
  in_app: {title: Order NUMBER, text: "Order {{ order }} has changed (NUMBER).", url: "/orders/{{ order }}"}
  email:
    subject: "Order {{ order }} has changed (NUMBER)"
    html: |
      {% extends "default" %}
      {% block content %}
      <h1>Update NUMBER</h1>
      <p>Hi {{ recipient.name | default('there', true) }}, order {{ order }} has changed.</p>
      <a class="button" href="https://shop.test/orders/{{ order }}">Track it</a>
      {% endblock %}
"""


def run_apply(directory: Path, environment: dict[str, str]) -> tuple[str, float]:
    """Return the command's summary line and its CPU time in seconds."""
    before = os.times()
    command = [*TOCSIN_COMMAND, "apply", str(directory)]
    output = subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout
    after = os.times()
    cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return output.splitlines()[-1], cpu_seconds


async def measure_apply(directory: Path, definition_count: int, repeats: int) -> None:
    async with start_tocsin(cluster=False) as (system, _):
        pids = system.get_pids()
        for repeat in range(repeats + 1):
            before, started_at = sum(get_cpu_seconds(pids).values()), time.monotonic()
            summary, command_seconds = await asyncio.to_thread(run_apply, directory, system.environment)
            seconds = time.monotonic() - started_at
            server_seconds = sum(get_cpu_seconds(pids).values()) - before
            if repeat and summary != f"0 created, 0 updated, {definition_count} unchanged.":
                sys.exit(f"Unexpected result: {summary}")
            print(
                f"{summary:<42} {seconds:6.2f} s; CPU: command {command_seconds:.2f} s, "
                f"server {server_seconds:.2f} s",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", "--files", type=int, default=1000, help="Each has a workflow and a template.")
    parser.add_argument("-r", "--repeats", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tocsin-bench-") as temp_directory:
        for number in range(options.files):
            Path(temp_directory, f"{number}.yaml").write_text(DEFINITIONS.replace("NUMBER", str(number)))
        uvloop.run(measure_apply(Path(temp_directory), 2 * options.files, options.repeats))
