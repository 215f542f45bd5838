"""Metric labels, log redaction and the OTEL_* settings."""

import json
import logging

import pytest
import structlog

from tocsin_events.outcomes import Outcome
from tocsin_runtime.settings import ConfigurationError, Settings
from tocsin_runtime.telemetry import tracing
from tocsin_runtime.telemetry.logs import configure_logs
from tocsin_runtime.telemetry.metrics import ServiceMetrics


def test_reason_labels_are_bounded_and_exclude_free_text():
    metrics = ServiceMetrics()

    def get_label(status, reason):
        return metrics.get_reason_label(
            Outcome(envelope=None, sequence=1, at=None, status=status, reason=reason)
        )

    assert get_label("held", "quiet_hours") == "quiet_hours"
    assert get_label("skipped", "ana@example.test") == "other"
    assert get_label("cancelled", "divorce") == get_label("bounced", "mailbox") == ""
    assert (
        len(
            {
                get_label("skipped", "a" * a_count + "b" * b_count)
                for a_count in range(1, 16)
                for b_count in range(16)
            }
        )
        <= 64
    )


def test_unexpected_error_is_logged_without_its_message(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    original_config, address = structlog.get_config(), "ana@example.test"
    configure_logs(Settings(log_format="json"))
    try:
        raise KeyError(address)
    except KeyError as error:
        structlog.get_logger().exception("record.parked")
        logging.getLogger("asyncio").exception(f"Task exception was never retrieved\nfuture: {error!r}")
    finally:
        structlog.configure(**original_config)
    log = capsys.readouterr().err
    assert [json.loads(line)["error"] for line in log.splitlines()] == ["KeyError", "KeyError"]
    assert address not in log


def test_otel_variables_configure_export_and_sampling(monkeypatch):
    monkeypatch.delenv("OTEL_EXPORTER_OTLP_ENDPOINT", raising=False)
    assert tracing.create_exporter() is None
    monkeypatch.setenv(
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "http://collector.test/v1/traces"
    )  # No span is created, so the exporter never connects to this endpoint.
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_traceidratio")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER_ARG", "0")
    exporter = tracing.create_exporter()
    tracer = exporter.create_tracer("ingestion")
    assert not tracer.should_sample(None)
    assert tracer.should_sample(f"00-{'a' * 32}-{'b' * 16}-01")
    exporter.close()

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    with pytest.raises(ConfigurationError, match="http/protobuf"):
        tracing.create_exporter()
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    assert tracing.create_exporter() is None
