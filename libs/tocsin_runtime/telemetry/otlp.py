"""Span export through the OpenTelemetry SDK, which reads the OTEL_* variables."""

import os
import random
from typing import Any

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, Decision, Sampler
from opentelemetry.trace import Link, Span, SpanKind, StatusCode, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

_PROPAGATOR = TraceContextTextMapPropagator()
_SAMPLE = Decision.RECORD_AND_SAMPLE
_NO_PARENT = Context()


def _extract_context(traceparent: str | None) -> Context:
    return _PROPAGATOR.extract({"traceparent": traceparent}) if traceparent else _NO_PARENT


class ServiceTracer:
    """The tracer of one service.

    Callers check `should_sample` before `start_span`, because even an unsampled span is expensive to start.
    """

    def __init__(self, provider: TracerProvider, sampler: Sampler) -> None:
        self._tracer = provider.get_tracer("tocsin")
        self._sampler = sampler

    def should_sample(self, parent: str | None) -> bool:
        trace_id = int(parent[3:35], 16) if parent else random.getrandbits(128)
        return self._sampler.should_sample(_extract_context(parent), trace_id, "accept").decision is _SAMPLE

    def start_span(
        self,
        name: str,
        kind: str,
        started_at_ns: int,
        attributes: dict[str, Any],
        parent: str | None = None,
        *,
        link: str | None = None,
        failed: bool = False,
    ) -> Span:
        links = [Link(get_current_span(_extract_context(link)).get_span_context())] if link else None
        span = self._tracer.start_span(
            name, _extract_context(parent), SpanKind[kind], attributes, links, started_at_ns
        )
        if failed:
            span.set_status(StatusCode.ERROR)
        return span

    def format_traceparent(self, span: Span) -> str:
        context = span.get_span_context()
        return f"00-{context.trace_id:032x}-{context.span_id:016x}-01"


class TraceExporter:
    """The span exporter of a process. It runs in a thread and drops spans instead of blocking."""

    def __init__(self) -> None:
        self._processor = BatchSpanProcessor(OTLPSpanExporter())
        self._sampler = TracerProvider(shutdown_on_exit=False).sampler

    def create_tracer(self, service: str) -> ServiceTracer:
        name = os.environ.get("OTEL_SERVICE_NAME") or f"tocsin-{service}"
        provider = TracerProvider(ALWAYS_ON, Resource.create({"service.name": name}), shutdown_on_exit=False)
        provider.add_span_processor(self._processor)
        return ServiceTracer(provider, self._sampler)

    def close(self) -> None:
        """Flush the queued spans and stop. This call blocks."""
        self._processor.shutdown()  # type: ignore[no-untyped-call]
