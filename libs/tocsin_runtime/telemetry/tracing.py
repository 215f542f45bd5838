"""Tracing. Ingestion samples each trigger once, and its events carry that span's `traceparent`.

A batch contains events of many traces, so each event gets its own span with the batch's start and end times.
Spans end on commit; a rolled-back attempt exports none. Without an exporter, `runtime.tracer` is None.
"""

import os
import time
from collections.abc import Sequence
from typing import Any

from tocsin_events.base import Event
from tocsin_events.envelope import Envelope, MessageEvent
from tocsin_events.outcomes import Outcome
from tocsin_events.runs import RunEvent, WorkflowRun
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.settings import ConfigurationError
from tocsin_runtime.telemetry.metrics import PROVIDER_CALL_SECONDS, PROVIDER_CALLS
lazy from tocsin_runtime.runtime import Runtime
lazy from tocsin_runtime.telemetry.otlp import TraceExporter


def _get_otlp_variable(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")


def create_exporter() -> TraceExporter | None:
    """Return an exporter configured by the OTEL_* variables, or None if they do not enable tracing."""
    is_disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    if is_disabled or os.environ.get("OTEL_TRACES_EXPORTER") == "none" or not _get_otlp_variable("ENDPOINT"):
        return None
    if _get_otlp_variable("PROTOCOL") not in (None, "", "http/protobuf"):
        raise ConfigurationError(
            "set OTEL_EXPORTER_OTLP_PROTOCOL to http/protobuf, and the endpoint to the collector's HTTP port"
        )
    return TraceExporter()


def _get_sampled_traceparent(subject: WorkflowRun | Envelope) -> str | None:
    """Return the traceparent of `subject` if it is sampled.

    The bulk lane is never traced, because a campaign would put millions of spans into one trace.
    """
    parent = subject.traceparent
    return parent if parent and parent[-1] in "13579bdf" and subject.lane != "bulk" else None


def _get_subject(event: Event) -> WorkflowRun | Envelope | None:
    return getattr(event, "envelope", None) or getattr(event, "run", None)


def _build_attributes(subject: WorkflowRun | Envelope, **attributes: Any) -> dict[str, Any]:
    attributes.update(id=subject.id, tenant=subject.tenant, workflow=subject.workflow, lane=subject.lane)
    if isinstance(subject, Envelope):
        attributes.update(channel=subject.channel, step=subject.step)
    return {f"tocsin.{name}": value for name, value in attributes.items()}


def begin_trace(tx: Transaction, run: WorkflowRun) -> None:
    """Decide whether to trace a new trigger. If so, set `run.traceparent` to a new `accept` span."""
    if not (tracer := tx.runtime.tracer):
        return
    if tracer.should_sample(run.traceparent):
        span = tracer.start_span(
            "accept", "SERVER", tx.started_at_ns, _build_attributes(run), run.traceparent
        )
        run.traceparent = tracer.format_traceparent(span)
        tx.after_commit(span.end)
    elif run.traceparent:
        run.traceparent = run.traceparent[:-2] + "00"


def resume_trace[E: MessageEvent | RunEvent](tx: Transaction, event: E) -> E:
    """Return `event` in a new trace that links to its previous one, so that no trace spans a long delay."""
    if (
        not (tracer := tx.runtime.tracer)
        or not (subject := _get_subject(event))
        or not _get_sampled_traceparent(subject)
    ):
        return event
    span = tracer.start_span(
        "resume", "INTERNAL", tx.started_at_ns, _build_attributes(subject), link=subject.traceparent
    )
    tx.after_commit(span.end)
    new_subject = subject.replace(traceparent=tracer.format_traceparent(span))
    return event.replace(**{"run" if isinstance(new_subject, WorkflowRun) else "envelope": new_subject})  # type: ignore[return-value]


def trace_batch(tx: Transaction, events: Sequence[Event], *, failed: bool = False) -> None:
    """Export one span for each sampled event in `events`. Call it after `tx` has committed."""
    if not (tracer := tx.runtime.tracer):
        return
    now = time.time_ns()
    for event in events:
        if (
            event.get_traceparent()
            and (subject := _get_subject(event))
            and (parent := _get_sampled_traceparent(subject))
        ):
            attributes = _build_attributes(subject, batch=len(events))
            if isinstance(event, Outcome):
                reason = tx.runtime.metrics.get_reason_label(event)
                attributes |= {"tocsin.status": event.status, "tocsin.reason": reason}
            name = f"process {event.event_type}"
            tracer.start_span(name, "CONSUMER", tx.started_at_ns, attributes, parent, failed=failed).end(now)


def record_provider_call(
    runtime: Runtime, envelope: Envelope, provider: str, result: str, seconds: float
) -> None:
    """Record the metrics and span of a provider call that just ended.

    `provider` is the provider type. Provider keys are tenant-defined, so their cardinality is unbounded.
    """
    runtime.metrics.increment(PROVIDER_CALLS, envelope.channel, provider, result)
    runtime.metrics.observe(PROVIDER_CALL_SECONDS, seconds, envelope.channel, provider)
    if (tracer := runtime.tracer) and (parent := _get_sampled_traceparent(envelope)):
        started_at_ns = time.time_ns() - int(seconds * 1e9)
        attributes = _build_attributes(envelope, provider=provider, result=result)
        failed = result not in ("accepted", "skipped")
        tracer.start_span(
            f"call {provider}", "CLIENT", started_at_ns, attributes, parent, failed=failed
        ).end()
