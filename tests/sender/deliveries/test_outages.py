"""Calls that fail in a provider-wide outage do not count as attempts for 24 hours."""

from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.sinks import DISCONNECT, ScriptedResponse, build_smtp_provider
from tests.support.stack import wait_until
from tocsin_events import ids
from tocsin_events.control import FailureActionRequest
from tocsin_sender.deliveries.backoff import BackoffPolicy

UNAVAILABLE = "421 4.3.2 Service not available"
FAST_RETRY = {"attempts": 2, "first_delay": "10ms"}


@given(st.floats(0.001, 3600), st.floats(0.001, 86_400), st.floats(0, 1))
def test_outage_delay_increases_up_to_cap(first, max_delay, jitter):
    backoff = BackoffPolicy(initial_delay=first, max_delay=max_delay)
    delays = [backoff.get_outage_delay(call_count, jitter) for call_count in range(1, 21)]
    assert delays == sorted(delays) and delays[0] >= min(first, max_delay)
    assert 24.9 <= delays[-1] <= max(first, 300)


async def advance_until_called(tenant, received, duration):
    """Advance the clock by `duration`, and wait until the next call is recorded."""
    call_count = len(received)
    tenant.stack.advance_clock(duration)
    await wait_until(lambda: len(received) > call_count)

    async def is_recorded():
        return not await tenant.count_rows(where="token > 0")

    await wait_until(is_recorded)


@pytest.mark.parametrize("status", [503, 429])
async def test_single_message_is_sent_after_outage(api, vendors, status):
    settings = vendors.get_settings("resend")
    body = {"channel": "email", "type": "resend", "settings": settings, "retry": FAST_RETRY}
    await api.put("/v1/providers/main", body)
    vendors.queue_responses(*[ScriptedResponse(status)] * 4)
    await api.create_recipient("ana")
    await api.create_workflow("note", "email")
    await api.trigger("note")
    [message] = await api.wait_for_messages(1)
    assert (message["status"], len(vendors.received)) == ("sent", 5)


async def test_circuit_breaker_probes_use_no_attempts(tenant, vendors):
    await tenant.save_provider(vendors, "resend", "email", retry={"attempts": 1})
    vendors.queue_responses(*[ScriptedResponse(503)] * 10)
    await tenant.send_many(6, "email")
    await wait_until(lambda: len(vendors.received) >= 5)
    await wait_until(lambda: tenant.count_rows(where="state = 'waiting'"), 5)
    while len(vendors.received) < 10:
        await advance_until_called(tenant, vendors.received, "30m")
    tenant.stack.advance_clock("301s")
    assert {outcome.status for outcome in await tenant.wait_for_terminal_outcomes(6)} == {"sent"}


@pytest.mark.parametrize(
    "replies", [(UNAVAILABLE, UNAVAILABLE), (UNAVAILABLE, "535 5.7.8 No"), ("535 5.7.8 No", UNAVAILABLE)]
)
async def test_message_is_sent_after_outage_of_all_providers(tenant, smtp_server, backup_server, replies):
    await tenant.put("/v1/providers/main", build_smtp_provider(smtp_server, retry=FAST_RETRY))
    await tenant.put("/v1/providers/backup", build_smtp_provider(backup_server, priority=2, retry=FAST_RETRY))
    for server, reply in zip((smtp_server, backup_server), replies, strict=True):
        server.queue_responses("RCPT", *[reply] * 3)
    await tenant.send("email")
    [outcome] = await tenant.wait_for_terminal_outcomes(1)
    assert outcome.status == "sent"


async def test_outage_history_is_bounded_and_attempts_count_after_24_hours(tenant, vendors):
    await tenant.save_provider(vendors, "resend", "email", retry={"attempts": 2})
    vendors.queue_responses(*[ScriptedResponse(503)] * 100)
    message_id = await tenant.send("email")
    await tenant.wait_for_status(message_id, "retrying")
    for _ in range(13):
        await advance_until_called(tenant, vendors.received, "301s")
        assert await tenant.count_rows() == 1
    assert len(tenant.list_attempts(message_id)) == 10
    await advance_until_called(tenant, vendors.received, "24h")
    await advance_until_called(tenant, vendors.received, "1h")
    await tenant.wait_for_status(message_id, "failed", attempts=12)


async def test_retry_after_is_respected_during_outage(tenant, vendors):
    await tenant.save_provider(vendors, "resend", "email", retry={"attempts": 1})
    vendors.queue_responses(ScriptedResponse(429, headers={"Retry-After": "7200"}))
    retrying = await tenant.wait_for_status(await tenant.send("email"), "retrying")
    assert retrying.release_at - retrying.at == timedelta(hours=2)


async def test_unknown_attempt_counts_during_outage(tenant, vendors):
    await tenant.save_provider(vendors, "resend", "email", retry=FAST_RETRY)
    vendors.queue_responses(DISCONNECT, ScriptedResponse(503), ScriptedResponse(503), DISCONNECT)
    await tenant.wait_for_status(await tenant.send("email"), "failed", attempts=4)


async def test_recipient_endpoint_error_is_not_provider_outage(tenant, sink):
    await tenant.put("/v1/providers/hooks", {"channel": "webhook", "type": "webhook", "retry": FAST_RETRY})
    sink.default_response = 503
    await tenant.wait_for_status(await tenant.send("webhook", sink.url), "failed", attempts=2)


@pytest.mark.parametrize(("status", "expected"), [(503, "failed"), (429, "retrying")])
async def test_only_throttling_is_uncounted_while_provider_accepts_other_messages(
    tenant, vendors, status, expected
):
    await tenant.save_provider(vendors, "resend", "email", retry={"attempts": 1})
    vendors.queue_responses(ScriptedResponse(status))
    message_id = await tenant.send("email")
    await tenant.wait_for_status(message_id, "retrying")
    await tenant.wait_for_status(await tenant.send("email"), "sent")
    vendors.queue_responses(ScriptedResponse(status))
    tenant.stack.advance_clock("73s")
    await tenant.wait_for_status(message_id, expected, attempts=2)


async def test_operator_retry_is_sent_after_outage(tenant, smtp_server):
    await tenant.put("/v1/providers/main", build_smtp_provider(smtp_server, retry=FAST_RETRY))
    smtp_server.queue_responses("DATA", "554 5.6.0 No", UNAVAILABLE, UNAVAILABLE)
    message_id = await tenant.send("email")
    await tenant.wait_for_status(message_id, "failed")
    await tenant.stack.emit(
        FailureActionRequest(
            tenant=tenant.tenant,
            id=message_id,
            service="sender",
            action="retry",
            request_id=ids.generate_id(),
        )
    )
    await tenant.wait_for_status(message_id, "sent", attempts=4)
