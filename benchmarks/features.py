"""Time each feature from trigger to ledger, at three sizes: python -m benchmarks.features"""

import argparse
import asyncio
import json
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import uvloop

from benchmarks.harness.fixtures import measure_baseline_rate, start_tocsin
from benchmarks.harness.report import print_size_table
from benchmarks.harness.tocsin_system import TocsinSystem
from benchmarks.harness.workloads import RECIPIENT_COUNT
from tocsin import AsyncClient

SIZES = (1, 1000, 10_000)
TEXT = "ref-0-{{ data.n }}"
CHANNELS = {
    "webhook": {"json": {"text": TEXT}},
    "in_app": {"title": "News", "text": TEXT, "url": "{{ preferences_url }}"},
    "sms": {"text": TEXT},
}
WEBHOOK = {"channel": "webhook"}


@dataclass
class FeatureRun:
    """One run of a benchmark case with `size` triggers. Each run uses a separate workflow, named `key`."""

    system: TocsinSystem
    sink_url: str
    key: str
    size: int
    started_at: float = 0.0

    async def create_workflow(self, *steps: Any, **options: Any) -> None:
        await self.system.call_api("PUT", f"/v1/templates/{self.key}", {"channels": CHANNELS})
        await self.system.call_api(
            "PUT", f"/v1/workflows/{self.key}", {"steps": steps or [WEBHOOK], **options}
        )
        self.start_timer()

    def start_timer(self) -> None:
        self.started_at = time.monotonic()

    def split_into_pages(self, length: int = 100) -> list[range]:
        return [range(start, min(self.size, start + length)) for start in range(0, self.size, length)]

    def build_trigger(self, n: int, to: Any = None, **data: Any) -> dict[str, Any]:
        return {"workflow": self.key, "to": [to or f"u{n % RECIPIENT_COUNT}"], "data": {"n": n, **data}}

    async def submit_triggers(self, body: Callable[[int], dict[str, Any]] | None = None) -> None:
        for page in self.split_into_pages():
            await self.system.trigger_batch([*map(body or self.build_trigger, page)])

    async def wait_for_status(
        self, status: str = "sent", count: int | None = None, workflow: str = ""
    ) -> None:
        await self.system.wait_for_status(
            status, self.size if count is None else count, workflow or self.key, 0.02
        )

    async def create_audience(self) -> dict[str, Any]:
        """Create an audience of `size` new recipients, and return a trigger for it."""
        for page in self.split_into_pages(1000):
            recipients = [{"id": f"{self.key}-{n}", "webhook": f"{self.sink_url}/deliver"} for n in page]
            await self.system.call_api("POST", "/v1/recipients", {"recipients": recipients})
            members = {"recipients": [recipient["id"] for recipient in recipients]}
            await self.system.call_api("POST", f"/v1/audiences/{self.key}/members", members)
        return self.build_trigger(0, {"audience": self.key})


FeatureCase = Callable[[FeatureRun], Awaitable[None]]


def build_workflow_case(
    *steps: Any, body: Callable[[FeatureRun, int], dict[str, Any]] = FeatureRun.build_trigger
) -> FeatureCase:
    async def run_case(run: FeatureRun) -> None:
        await run.create_workflow(*steps)
        await run.submit_triggers(lambda n: body(run, n))
        await run.wait_for_status()

    return run_case


async def run_client_case(run: FeatureRun) -> None:
    credentials = run.system.credentials
    async with AsyncClient(credentials["url"], credentials["api_key"]) as tocsin:
        await run.create_workflow()
        for page in run.split_into_pages():
            await tocsin.trigger_batch(map(run.build_trigger, page))
    await run.wait_for_status()


async def run_events_case(run: FeatureRun) -> None:
    await run.create_workflow(events=[{"type": run.key, "to": "data.to", "if": "data.n >= 0"}])
    for page in run.split_into_pages():
        attributes = {"specversion": "1.0", "source": run.key, "type": run.key}
        batch = [attributes | {"id": str(n), "data": {"to": f"u{n % RECIPIENT_COUNT}", "n": n}} for n in page]
        headers = {"Content-Type": "application/cloudevents-batch+json"}
        async with run.system.http.post("/v1/events", data=json.dumps(batch), headers=headers) as response:
            response.raise_for_status()
    await run.wait_for_status()


async def run_send_case(run: FeatureRun) -> None:
    async def send_message(n: int) -> None:
        message = {"key": run.key, "to": [f"u{n % RECIPIENT_COUNT}"], "idempotency_key": f"{run.key}-{n}"}
        content = {"channels": ["webhook"], "content": {"subject": "News", "text": f"ref-0-{n}"}}
        await run.system.call_api("POST", "/v1/send", message | content)

    run.start_timer()
    for page in run.split_into_pages(64):
        await asyncio.gather(*map(send_message, page))
    await run.wait_for_status()


async def run_audience_case(run: FeatureRun) -> None:
    trigger = await run.create_audience()
    await run.create_workflow()
    await run.system.call_api("POST", "/v1/trigger", trigger)
    await run.wait_for_status()


async def run_cancel_case(run: FeatureRun) -> None:
    await run.create_workflow({"delay": "1d"}, WEBHOOK)
    accepted = await run.system.call_api("POST", "/v1/trigger", await run.create_audience())
    await run.wait_for_status("held")
    run.start_timer()
    await run.system.call_api("POST", "/v1/cancel", {"trigger_id": accepted["trigger_id"]})
    await run.wait_for_status("cancelled")


async def run_batch_case(run: FeatureRun) -> None:
    recipient_count = max(1, run.size // 10)
    await run.create_workflow({"batch": {"window": "1h", "max_items": run.size // recipient_count}}, WEBHOOK)
    await run.submit_triggers(lambda n: run.build_trigger(n, f"u{n % recipient_count}"))
    await run.wait_for_status(count=recipient_count)


async def run_fetch_case(run: FeatureRun) -> None:
    step = {"fetch": {"url": f"{run.sink_url}/deliver", "as": "order"}}
    await build_workflow_case(step, WEBHOOK, body=lambda run, n: run.build_trigger(n, ref="ref-0-0"))(run)


async def run_cap_case(run: FeatureRun) -> None:
    await run.system.call_api("PUT", f"/v1/categories/{run.key}", {"cap": {"limit": 100, "window": "1d"}})
    await build_workflow_case()(run)


async def run_resume_case(run: FeatureRun) -> None:
    await run.create_workflow()
    await run.system.call_api("PUT", f"/v1/pauses/{run.key}", {"workflow": run.key})
    await run.submit_triggers()
    await run.wait_for_status("held")
    run.start_timer()
    await run.system.call_api("POST", f"/v1/pauses/{run.key}/resume")
    await run.wait_for_status()


async def run_failure_case(run: FeatureRun) -> None:
    await run.create_workflow(WEBHOOK | {"template": f"{run.key}-late"})
    await run.submit_triggers()
    await run.wait_for_status("failed")


async def run_retry_case(run: FeatureRun) -> None:
    await run_failure_case(run)
    await run.system.call_api("PUT", f"/v1/templates/{run.key}-late", {"channels": CHANNELS})
    run.start_timer()
    while (await run.system.call_api("POST", "/v1/failures/retry", {"workflow": run.key}))["more"]:
        pass
    await run.wait_for_status()


async def run_status_webhook_case(run: FeatureRun) -> None:
    path, workflow = "/v1/status-webhooks/all", "tocsin.status-webhook"
    initial_count = (await run.system.call_api("GET", f"/v1/stats?workflow={workflow}"))["counts"].get(
        "sent", 0
    )
    await run.system.call_api("PUT", path, {"url": f"{run.sink_url}/deliver"})
    await build_workflow_case(
        body=lambda run, n: run.build_trigger(n) | {"idempotency_key": f"ref-{run.size}-{n}"}
    )(run)
    await run.wait_for_status(count=initial_count + run.size, workflow=workflow)
    await run.system.call_api("DELETE", path)


CASES: dict[str, FeatureCase] = {
    "webhook": build_workflow_case(),
    "client": run_client_case,
    "events": run_events_case,
    "send": run_send_case,
    "inline": build_workflow_case(
        body=lambda t, n: t.build_trigger(n, {"id": f"{t.key}-{n}", "webhook": f"{t.sink_url}/deliver"})
    ),
    "audience": run_audience_case,
    "one-person": build_workflow_case(body=lambda run, n: run.build_trigger(n, "u0")),
    "data-25kb": build_workflow_case(
        body=lambda run, n: run.build_trigger(n, lines=[{"sku": "x" * 115}] * 200)
    ),
    "inbox": build_workflow_case({"channel": "in_app"}),
    "one-inbox": build_workflow_case({"channel": "in_app"}, body=lambda run, n: run.build_trigger(n, "u0")),
    "sms": build_workflow_case(
        {"channel": "sms"}, body=lambda t, n: t.build_trigger(n, {"id": "u0", "phone": "+442079460123"})
    ),
    "condition": build_workflow_case(WEBHOOK | {"if": "data.n >= 0 and recipient.name != 'Nobody'"}),
    "fallback": build_workflow_case(
        {"channel": "sms", "ref": "a"}, WEBHOOK | {"if": "steps.a.status != 'sent'"}
    ),
    "delay": build_workflow_case({"delay": "1s"}, WEBHOOK),
    "throttle": build_workflow_case({"throttle": {"window": "1h", "limit": 100}}, WEBHOOK),
    "batch": run_batch_case,
    "fetch": run_fetch_case,
    "cap": run_cap_case,
    "cancel": run_cancel_case,
    "resume": run_resume_case,
    "fail": run_failure_case,
    "retry": run_retry_case,
    "statuses": run_status_webhook_case,
}


async def measure_features(names: list[str], cluster: bool, repeats: int) -> None:
    seconds: defaultdict[tuple[str, int], list[float]] = defaultdict(list)
    rates = []
    for _ in range(repeats):
        rates.append(f"{await measure_baseline_rate():.0f}")
        async with start_tocsin(cluster=cluster) as (system, driver):
            for name in names:
                for size in SIZES:
                    await CASES[name](run := FeatureRun(system, driver.sink.url, f"{name}-{size}", size))
                    seconds[name, size].append(time.monotonic() - run.started_at)
    print_size_table(f"Milliseconds by trigger count. B was {', '.join(rates)}.", seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", choices=[*CASES, []], help=", ".join(CASES))
    parser.add_argument("--cluster", action="store_true")
    parser.add_argument("-r", "--repeats", type=int, default=3)
    options = parser.parse_args()
    uvloop.run(measure_features(options.cases or [*CASES], options.cluster, options.repeats))
