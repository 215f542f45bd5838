"""Parsers for the spans and metrics that Tocsin exports."""

from dataclasses import dataclass

import httpx
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families


@dataclass
class ExportedSpan:
    service: str
    name: str
    trace: str
    id: str
    parent: str
    links: list[str]
    attributes: dict[str, str]
    failed: bool


def build_otlp_environment(collector):
    return {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url, "OTEL_BSP_SCHEDULE_DELAY": "50"}


def _parse_attributes(attributes):
    return {pair.key: pair.value.string_value or pair.value.int_value for pair in attributes}


def list_spans(collector, trace=None):
    """Return the spans that the HttpSink `collector` received over OTLP, optionally of one `trace`."""
    return [
        ExportedSpan(
            _parse_attributes(group.resource.attributes)["service.name"].removeprefix("tocsin-"),
            span.name,
            span.trace_id.hex(),
            span.span_id.hex(),
            span.parent_span_id.hex(),
            [link.trace_id.hex() for link in span.links],
            _parse_attributes(span.attributes),
            span.status.code == span.status.STATUS_CODE_ERROR,
        )
        for request in collector.received
        for group in ExportTraceServiceRequest.FromString(request.body).resource_spans
        for scope in group.scope_spans
        for span in scope.spans
        if trace in (None, span.trace_id.hex())
    ]


class ScrapedMetrics:
    def __init__(self, text):
        self.text = text
        self.samples = [
            sample for family in text_string_to_metric_families(text) for sample in family.samples
        ]

    def get_values(self, name, **labels):
        return [s.value for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def sum_values(self, name, **labels):
        return sum(self.get_values(name, **labels))


async def scrape_metrics(port):
    async with httpx.AsyncClient(trust_env=False, verify=False, timeout=30) as http:
        return ScrapedMetrics((await http.get(f"http://127.0.0.1:{port}/metrics")).raise_for_status().text)
