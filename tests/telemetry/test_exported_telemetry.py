"""The metrics, logs and spans of a real process, after messages have ended in each status."""

import asyncio
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from tests.support.processes import UpProcess
from tests.support.sinks import HttpSink, ScriptedResponse
from tests.support.stack import TenantApi, create_database, find_free_port, wait_until
from tests.telemetry.collectors import build_otlp_environment, list_spans, scrape_metrics
from tocsin_runtime.telemetry.metrics import METRICS

ROOT = Path(__file__).parents[2]
RULES = ROOT / "deploy/helm/files/alerts.yaml"
DASHBOARD = json.loads((ROOT / "deploy/helm/files/dashboard.json").read_text())
QUERIES = [target["expr"] for panel in DASHBOARD["panels"] for target in panel["targets"]]
MANUAL = (ROOT / "docs/operations.md").read_text()

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
RECIPIENT, PHONE, CONTENT, TOKEN = (
    "ana.lind@example.test",
    "+442079460123",
    "diagnosis-9917",
    "hook-token-4471",
)
SECRET_KEY = "very-secret-" * 3


async def _generate_traffic(api, sink):
    await api.create_recipient(RECIPIENT, email=RECIPIENT, phone=PHONE)
    await api.create_recipient("ben")
    await api.create_workflow("note", "webhook")
    await api.create_workflow("mail", "email", "sms", "in_app")
    await api.put("/v1/templates/log", {"channels": {"console": {"text": "Hello"}}})
    await api.put("/v1/workflows/log", {"steps": [{"channel": "console"}]})
    data, sensitive_body = {"text": CONTENT}, f"{RECIPIENT} {PHONE} {CONTENT} {TOKEN}"
    sink.queue_responses(204, ScriptedResponse(410, sensitive_body), ScriptedResponse(503, sensitive_body))
    for status in ("sent", "failed", "retrying"):
        await api.patch(f"/v1/recipients/{RECIPIENT}", {"webhook": f"{sink.url}/{TOKEN}/{status}"})
        trigger_id = await api.trigger("note", RECIPIENT, data=data, idempotency_key=f"{RECIPIENT}/{status}")
        await api.wait_for_messages(1, status, trigger_id=trigger_id)
    await api.post("/v1/cancel", {"trigger_id": trigger_id})
    await api.wait_for_messages(1, "cancelled")
    await api.wait_for_messages(3, "sent", trigger_id=await api.trigger("mail", RECIPIENT, data=data))
    await api.wait_for_messages(1, "skipped", trigger_id=await api.trigger("note", "ben", data=data))
    await api.post(
        "/v1/trigger", {"workflow": "note", "to": [{"email": RECIPIENT}], "x": CONTENT}, status=400
    )
    trace_headers = {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"}
    await api.request("POST", "/v1/trigger", trace_headers, json={"workflow": "log", "to": ["ben"]})
    await api.wait_for_messages(1, "sent", workflow="log")


@pytest.fixture(scope="module")
async def telemetry(postgres, tmp_path_factory):
    async with HttpSink() as collector, HttpSink() as sink:
        port = find_free_port()
        env = build_otlp_environment(collector) | {
            "TOCSIN_DATABASE_URL": await create_database(postgres),
            "TOCSIN_SECRET_KEY": SECRET_KEY,
            "TOCSIN_METRICS_PORT": str(port),
            "TOCSIN_LOG_LEVEL": "debug",
        }
        up = UpProcess(tmp_path_factory.mktemp("telemetry"), env=env)
        try:
            await asyncio.to_thread(up.start)
            async with httpx.AsyncClient(base_url=up.url, trust_env=False, timeout=30) as http:
                api = TenantApi(SimpleNamespace(http=http), "default", up.credentials["api_key"])
                await _generate_traffic(api, sink)
                api_metrics_response = await api.request("GET", "/metrics")
            await wait_until(lambda: list_spans(collector, TRACE))
            metrics = await scrape_metrics(port)
        finally:
            await asyncio.to_thread(up.close)
    return SimpleNamespace(
        metrics=metrics,
        log=up.output,
        collector=collector,
        api_metrics_response=api_metrics_response,
        key=api.key,
    )


@pytest.fixture(scope="module")
def promtool():
    if not shutil.which("promtool") and not os.environ.get("CI"):
        pytest.skip("promtool is not on the PATH; it comes with Prometheus")

    def run_promtool(*arguments, text=None):
        process = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr

    return run_promtool


def test_outcomes_calls_and_latency_are_counted(telemetry):
    outcomes = {
        (sample.labels["status"], sample.labels["reason"]): sample.value
        for sample in telemetry.metrics.samples
        if sample.name == "tocsin_outcomes_total" and sample.labels["channel"] == "webhook"
        if sample.labels["status"] != "queued"
    }
    assert outcomes == {
        ("sent", ""): 1,
        ("failed", "rejected"): 1,
        ("retrying", "retry"): 1,
        ("cancelled", ""): 1,
        ("skipped", "no_address"): 1,
    }
    for result in ("accepted", "dead_address", "retry"):
        assert telemetry.metrics.get_values(
            "tocsin_provider_calls_total", provider="webhook", result=result
        ) == [1]
    assert (
        telemetry.metrics.sum_values("tocsin_events_emitted_total", component="ingestion", kind="decisions")
        == 6
    )
    assert telemetry.metrics.sum_values("tocsin_latency_seconds_bucket", lane="normal", le="30.0") == 5
    assert set(telemetry.metrics.get_values("tocsin_measured")) == {1}


def test_the_api_does_not_serve_metrics(telemetry):
    assert telemetry.api_metrics_response.status_code == 404


def test_log_line_is_json_with_trace_id(telemetry):
    [line] = [line for line in telemetry.log.splitlines() if "transactional.notification" in line]
    assert json.loads(line)["trace_id"] == TRACE


def test_a_trigger_without_a_traceparent_is_traced_and_its_failed_calls_are_marked(telemetry):
    calls = [span for span in list_spans(telemetry.collector) if span.name == "call webhook"]
    failed_by_result = {span.attributes["tocsin.result"]: span.failed for span in calls}
    assert failed_by_result == {"accepted": False, "dead_address": True, "retry": True}
    assert len({span.trace for span in calls}) == 3


def test_no_secret_address_or_content_is_in_logs_spans_or_metrics(telemetry):
    spans = b"".join(request.body for request in telemetry.collector.received).decode("latin-1")
    assert "call webhook" in spans
    for sensitive_value in (RECIPIENT, PHONE[1:], CONTENT, TOKEN, SECRET_KEY, telemetry.key):
        for text in (telemetry.log, spans, telemetry.metrics.text):
            assert sensitive_value not in text


def test_alerts_and_dashboard_reference_existing_metrics_and_labels(telemetry):
    names = {sample.name for sample in telemetry.metrics.samples}
    labels = {label for sample in telemetry.metrics.samples for label in sample.labels} | {"job", "instance"}
    text = RULES.read_text() + "\n".join(QUERIES)
    referenced_names = set(re.findall(r"\b(?:tocsin|process)_\w+", text))
    assert {metric.name for metric in METRICS} <= {name.removesuffix("_bucket") for name in referenced_names}
    # These metrics have series only on Kafka, after a record is dead-lettered, or for a source.
    conditional_names = {"tocsin_lost_records_total", "tocsin_dead_letters_total"}
    conditional_names |= {"tocsin_source_failing", "tocsin_source_lag", "tocsin_source_errors_total"}
    assert referenced_names - conditional_names <= names
    assert conditional_names <= {metric.name for metric in METRICS}
    labels |= {label for metric in METRICS if metric.name in conditional_names for label in metric.labels}
    grouping_labels = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", text)))
    assert {*grouping_labels, *re.findall(r'(\w+)[=!]~?=?"', text)} <= labels


def test_promtool_accepts_rules_dashboard_queries_and_metrics(telemetry, promtool, tmp_path):
    rules = [{"record": "panel", "expr": query.replace("$__rate_interval", "1m")} for query in QUERIES]
    groups = [{"name": str(number), "rules": [rule]} for number, rule in enumerate(rules)]
    (tmp_path / "panels.yaml").write_text(json.dumps({"groups": groups}))
    promtool("check", "rules", RULES, tmp_path / "panels.yaml")
    promtool("check", "metrics", text=telemetry.metrics.text)


def test_alerts_fire_on_failures_but_not_on_campaign_backlog(promtool):
    promtool("test", "rules", Path(__file__).with_name("alert_cases.yaml"))


def test_the_manual_has_a_row_for_every_metric_and_alert():
    alerts = re.findall(r"alert: (\w+)", RULES.read_text())
    rows = re.findall(r"^\| `([Tt]ocsin\w+)` \|", MANUAL, re.MULTILINE)
    assert set(rows) == {*alerts, *(metric.name for metric in METRICS)}


def test_every_task_reports_its_health(telemetry):
    for task in ("consumer control", "Outbox", "Cleaner", "DatabaseMonitor"):
        assert telemetry.metrics.get_values("tocsin_task_unhealthy", component="policy", task=task) == [0]
        assert telemetry.metrics.get_values("tocsin_task_success_age_seconds", component="policy", task=task)
