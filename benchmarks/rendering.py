"""Measure the CPU time to render one message with a compiled template.

python -m benchmarks.rendering
"""

import statistics
import time
from datetime import UTC, datetime
from functools import partial

import psutil

from tocsin.models.base import Channel
from tocsin.models.templates import Branding, Template
from tocsin_events.envelope import Envelope
from tocsin_events.messages import RenderRequest
from tocsin_renderer.built_in import load_built_in_templates
from tocsin_renderer.definitions.template_set import TENANT_BRANDING_KEY, TemplateSet
from tocsin_renderer.engine.sandbox import SandboxRequiredError
from tocsin_renderer.pipeline.render import render_message
from tocsin_renderer.workers.pool import WORKER_POOL
from tocsin_renderer.workers.turn import render_time_slice

ROUND_COUNT, MESSAGE_COUNT = 7, 1000

BODY = """<h1>Deal won: {{ data.title }}</h1>
<p>Hello {{ recipient.name }}, {{ data.customer }} signed for {{ data.amount|currency("EUR") }}.</p>
<p><a class="button" href="{{ data.url }}">Open the deal</a></p>"""
MJML = """<mjml><mj-body><mj-section><mj-column>
<mj-image src="{{ style.logo_url }}" width="120px" /><mj-text>BODY</mj-text>
<mj-button href="{{ data.url }}" background-color="{{ style.brand_color }}">Open</mj-button>
<mj-text>{{ style.footer }} <a href="{{ unsubscribe_url }}">Unsubscribe</a></mj-text>
</mj-column></mj-section></mj-body></mjml>""".replace("BODY", BODY)
HTML = '{% extends "default" %}{% block content %}' + BODY + "{% endblock %}"
SAFE_HTML = HTML.replace("data.customer", "data.customer|safe")
SUBJECT = "Deal won: {{ data.title }}"

CASES: dict[str, tuple[Channel, dict[str, object] | str]] = {
    "webhook": ("webhook", {"json": {"id": "{{ data.id }}", "deal": "{{ data.title }}"}}),
    "SMS": ("sms", {"text": SUBJECT}),
    "branded HTML email": ("email", {"subject": SUBJECT, "html": HTML}),
    "branded MJML email": ("email", {"subject": SUBJECT, "mjml": MJML}),
    "built-in booking reminder": ("email", "booking-reminder"),
    "built-in booking confirmation, with .ics": ("email", "booking-confirmation"),
    "SMS that multiplies, and so runs in the sandbox process": ("sms", {"text": "{{ data.amount * 2 }}"}),
    "HTML email, inlined for each message": (
        "email",
        {"subject": SUBJECT, "html": SAFE_HTML},
    ),
    "HTML email, inlined for each message, with a unique id": (
        "email",
        {"subject": SUBJECT, "html": SAFE_HTML.replace("<h1>", '<h1 id="deal-{{ data.id }}">')},
    ),
    "HTML email, inlined for each message, with markup that is never cached": (
        "email",
        {"subject": SUBJECT, "html": SAFE_HTML.replace("<h1>", '<h1 class="deal-{{ data.id }}">')},
    ),
}


def build_request(channel: Channel, template: str, number: int) -> RenderRequest:
    """Build a request whose amount and times depend on `number`, so that formatting cannot be cached."""
    starts_at = 1_793_000_000 + 3600 * number
    return RenderRequest(
        envelope=Envelope(
            id=str(number),
            tenant="acme",
            recipient="ana",
            workflow=template,
            version=1,
            category="deals",
            step=channel,
            channel=channel,
            lane="normal",
            accepted_at=datetime.now(UTC),
        ),
        sequence=1,
        approved_at=0,
        to=["ana@example.test"],
        template=template,
        data={
            **(load_built_in_templates()["booking-reminder"].sample or {}),
            "id": number,
            "title": f"Renewal {number}",
            "customer": "O'Neil & Co",
            "amount": 1000.5 + number,
            "starts_at": datetime.fromtimestamp(starts_at, UTC).isoformat(),
            "ends_at": datetime.fromtimestamp(starts_at + 1800, UTC).isoformat(),
        },
        recipient={"id": "ana", "name": "Ana", "locale": "en-GB", "time_zone": "Europe/London"},
        workspace={"id": "leith", "name": "Leith", "parent": None},
        unsubscribe_url=f"https://example.test/v1/unsubscribe/{number:0120}",
        preferences_url=f"https://example.test/preferences#{number:0120}",
    )


def get_total_cpu_seconds() -> float:
    children = (child.cpu_times() for child in psutil.Process().children())
    return time.process_time() + sum(times.user + times.system for times in children)


def render_batch(requests: list[RenderRequest], template_set: TemplateSet) -> None:
    """Render `requests` as the service does: in this process, or else in a worker, a time slice at a time."""
    try:
        for request in requests:
            render_message(request, template_set)
    except SandboxRequiredError:
        payloads = [request.to_json() for request in requests]
        while payloads:
            results = WORKER_POOL.wait_for_results(
                "acme", partial(render_time_slice, payloads, template_set, {})
            )
            assert all(isinstance(result, tuple) for result in results)
            payloads = payloads[len(results) :]


def measure_render_microseconds(channel: Channel, template: dict[str, object] | str) -> list[float]:
    template_set = TemplateSet(
        brandings={
            TENANT_BRANDING_KEY: Branding(
                logo_url="https://example.test/logo.png", footer="Acme Ltd, 1 Quay Road"
            ),
            "leith": Branding(brand_color="#0B7A5F"),
        }
    )
    key = template if isinstance(template, str) else "deal-won"
    if not isinstance(template, str):
        template_set.templates[key] = Template.model_validate({"channels": {channel: template}})
    render_batch([build_request(channel, key, 0)], template_set)
    rounds = []
    for first in range(1, ROUND_COUNT * MESSAGE_COUNT, MESSAGE_COUNT):
        messages = [build_request(channel, key, first + number) for number in range(MESSAGE_COUNT)]
        started_at = get_total_cpu_seconds()
        render_batch(messages, template_set)
        rounds.append((get_total_cpu_seconds() - started_at) / MESSAGE_COUNT * 1e6)
    return rounds


if __name__ == "__main__":
    print(
        f"Microseconds of CPU per message, the median and range of {ROUND_COUNT} rounds of {MESSAGE_COUNT:,}"
    )
    for name, case in CASES.items():
        rounds = measure_render_microseconds(*case)
        print(f"{statistics.median(rounds):8.0f} ({min(rounds):.0f} to {max(rounds):.0f})  {name}")
