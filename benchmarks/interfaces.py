"""Time reads and writes through the REST API, the pages, the client and the CLI, at several tenant sizes.

python -m benchmarks.interfaces

A tenant of size N has N recipients and N messages. It has N/10 suppressions, failures and items in each of a
few inboxes, and N/100 workflows, templates, categories and workspaces.
"""

import argparse
import asyncio
import json
import tempfile
import time
from collections import defaultdict
from collections.abc import AsyncIterable, Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import uvloop

from benchmarks.features import CHANNELS, WEBHOOK, FeatureRun
from benchmarks.harness.fixtures import measure_baseline_rate, start_tocsin
from benchmarks.harness.report import print_size_table
from benchmarks.harness.tocsin_system import WORKFLOW, TocsinSystem
from tocsin import AsyncClient
from tocsin_cli.up.executable import TOCSIN_COMMAND

SIZES = (100, 10_000, 100_000)
RECIPIENT = "u0"
LISTS = "recipients workflows templates layouts categories workspaces audiences campaigns suppressions pauses"
PAGES = "messages recipients failures suppressions workflows templates campaigns providers settings"

Operation = Callable[[], Awaitable[Any]]


async def populate_tenant(system: TocsinSystem, url: str, size: int, increment: int, inboxes: int) -> None:
    def create_run(name: str, count: int) -> FeatureRun:
        return FeatureRun(system, url, f"{name}{size}", count)

    successful, failing = create_run("news", increment), create_run("broken", increment // 10)
    inbox = create_run("inbox", increment // 10 * inboxes)
    await successful.create_workflow()
    await system.call_api("POST", "/v1/trigger", await successful.create_audience())
    await inbox.create_workflow({"channel": "in_app"})
    await inbox.submit_triggers(lambda n: inbox.build_trigger(n, f"u{n % inboxes}"))
    await failing.create_workflow(WEBHOOK | {"template": "missing"})
    await failing.submit_triggers()
    for page in failing.split_into_pages(20):
        suppressions = [{"channel": "email", "address": f"{size}.{n}@example.test"} for n in page]
        await asyncio.gather(
            *(system.call_api("POST", "/v1/suppressions", suppression) for suppression in suppressions)
        )
    for number in range((size - increment) // 100, size // 100):
        await system.call_api("PUT", f"/v1/workspaces/w{number}", {"name": f"Workspace {number}"})
        await system.call_api("PUT", f"/v1/categories/d{number}", {"title": f"Category {number}"})
    await asyncio.gather(
        successful.wait_for_status(), inbox.wait_for_status(), failing.wait_for_status("failed")
    )


def write_definitions(path: Path, count: int, revision: str) -> None:
    bodies_by_kind: dict[str, Any] = {
        "template": {"channels": CHANNELS | {"sms": {"text": revision}}},
        "workflow": {"description": revision, "steps": [WEBHOOK, {"channel": "in_app"}]},
    }
    documents = [
        {"kind": kind, "key": f"d{n}", **body} for n in range(count) for kind, body in bodies_by_kind.items()
    ]
    path.write_text("\n---\n".join(map(json.dumps, documents)))


async def run_cli(system: TocsinSystem, *arguments: str) -> None:
    process = await asyncio.create_subprocess_exec(
        *TOCSIN_COMMAND,
        *arguments,
        env=system.environment,
        stdout=asyncio.subprocess.DEVNULL,
    )
    if await process.wait():
        raise RuntimeError(f"tocsin {' '.join(arguments)} failed")


def build_rest_operations(system: TocsinSystem) -> dict[str, Operation]:
    recipient_path = f"recipients/{RECIPIENT}"
    reads = [
        *LISTS.split(),
        *(
            "messages",
            "messages?status=failed",
            f"messages?recipient={RECIPIENT}",
            "runs",
            "runs?status=running",
        ),
        *("stats", "stats?bucket=hour", f"stats?recipient={RECIPIENT}", "failures", "failures/count"),
        *(
            recipient_path,
            f"{recipient_path}/preferences",
            f"inbox/{RECIPIENT}",
            f"inbox/{RECIPIENT}?unread=true",
        ),
    ]
    sample = {"data": {"ref": "ref-0-0", "order": "A1", "amount": "1"}}
    writes: list[tuple[str, str, Any]] = [
        ("PATCH", recipient_path, {"name": "Ana"}),
        ("PATCH", f"{recipient_path}/preferences", {"channels": {"sms": False}}),
        ("POST", "explain", {"workflow": WORKFLOW, "to": RECIPIENT}),
        ("POST", f"templates/{WORKFLOW}/preview", sample),
        ("POST", "tokens", {"recipient": RECIPIENT}),
    ]
    calls = [*(("GET", path, None) for path in reads), *writes]
    return {
        f"{method} /v1/{path}": partial(system.call_api, method, f"/v1/{path}", body)
        for method, path, body in calls
    }


async def build_page_operations(system: TocsinSystem, browser: aiohttp.ClientSession) -> dict[str, Operation]:
    async def load_page(path: str) -> None:
        async with browser.get(path, allow_redirects=False) as response:
            await response.read()
            if response.status != 200:
                raise RuntimeError(f"{path} returned status {response.status}")

    await browser.post("/console/sign-in", data={"key": system.credentials["api_key"]})
    details = f"recipients/{RECIPIENT}", f"workflows/{WORKFLOW}", f"templates/{WORKFLOW}"
    paths = ["/console", *(f"/console/{name}" for name in (*PAGES.split(), *details))]

    async def load_preferences_page() -> None:
        [item] = (await system.call_api("GET", f"/v1/inbox/{RECIPIENT}?limit=1"))["items"]
        await load_page(urlsplit(item["url"]).path)

    loads: dict[str, Operation] = {f"page {path}": partial(load_page, path) for path in paths}
    return loads | {"page /preferences, from an inbox item's link": load_preferences_page}


async def _read_all(items: AsyncIterable[Any]) -> None:
    async for _ in items:
        pass


async def measure_interfaces(repeats: int, temp_directory: Path) -> None:
    seconds: defaultdict[tuple[str, int], list[float]] = defaultdict(list)
    definitions, csv_path = temp_directory / "definitions.yaml", str(temp_directory / "recipients.csv")
    baseline_rate = await measure_baseline_rate()
    async with (
        start_tocsin(cluster=False) as (system, driver),
        AsyncClient(system.credentials["url"], system.credentials["api_key"]) as client,
        aiohttp.ClientSession(
            system.credentials["url"], cookie_jar=aiohttp.CookieJar(unsafe=True)
        ) as browser,
    ):
        tocsin = partial(partial, run_cli, system)
        cases: dict[str, Operation] = {
            "tocsin apply, all new or changed": tocsin("apply", str(definitions)),
            **build_rest_operations(system),
            **await build_page_operations(system, browser),
            "client: every recipient": lambda: _read_all(client.recipients.list()),
            "client: every message": lambda: _read_all(client.messages.list()),
            "client: export a recipient": lambda: client.recipients.export(RECIPIENT),
            "tocsin apply, unchanged": tocsin("apply", str(definitions)),
            "tocsin trigger": tocsin("trigger", "d0", "--to=u1", '--data={"n": 0}'),
            "tocsin explain": tocsin("explain", WORKFLOW, f"--to={RECIPIENT}"),
            "tocsin messages": tocsin("messages"),
            "tocsin messages --csv": tocsin("messages", "--csv"),
            "tocsin export recipients": tocsin("export", "recipients", "--output", csv_path),
            "tocsin import recipients": tocsin("import", "recipients", csv_path),
        }
        for previous_size, size in zip((0, *SIZES), SIZES, strict=False):
            await populate_tenant(system, driver.sink.url, size, size - previous_size, inboxes=repeats)
            for repetition in range(repeats):
                write_definitions(definitions, size // 100, f"Revision {size}.{repetition}")
                read_all = partial(system.call_api, "POST", f"/v1/inbox/u{repetition}/read-all")
                for name, operation in (cases | {"marking an inbox read": read_all}).items():
                    started_at = time.monotonic()
                    await operation()
                    seconds[name, size].append(time.monotonic() - started_at)
    print_size_table(f"Milliseconds, by the size of the tenant. B was {baseline_rate:.0f}.", seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-r", "--repeats", type=int, default=3)
    with tempfile.TemporaryDirectory(prefix="tocsin-bench-") as data_directory:
        uvloop.run(measure_interfaces(parser.parse_args().repeats, Path(data_directory)))
