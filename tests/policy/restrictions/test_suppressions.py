"""The suppression list, and the address reports that update it."""

import pytest

from tests.policy.support import (
    ANA_PREFERENCES,
    SENT,
    emit_address_report,
    list_suppressions,
    trigger_and_get_outcomes,
)
from tests.support.stack import wait_until
from tocsin_events.messages import RenderRequest


@pytest.mark.parametrize(
    ("channel", "profile", "entry_address"),
    [
        ("email", {"email": "Ana@example.test"}, " aNA@EXAMPLE.test "),
        ("email", {"email": "ana@bücher.example.test"}, "ana@xn--bcher-kva.example.test"),
        ("sms", {"phone": "020 7946 0123"}, "+44 (0)20-7946-0123"),
    ],
)
async def test_suppression_matches_normalized_addresses(api, channel, profile, entry_address):
    await api.patch("/v1/settings", {"phone_region": "GB"})
    await api.create_workflow("news", channel, "whatsapp")
    await api.create_recipient(**profile)
    saved = await api.post("/v1/suppressions", {"channel": channel, "address": entry_address})
    assert await trigger_and_get_outcomes(api, "news", count=2) == [("suppressed", "manual"), SENT]
    assert await trigger_and_get_outcomes(api, "news", {"id": "ben", **profile}, 2) != [SENT, SENT]
    assert await list_suppressions(api, address=next(iter(profile.values()))) == [saved]
    await api.delete(f"/v1/suppressions/{saved['id']}")
    assert await trigger_and_get_outcomes(api, "news", count=2) == [SENT, SENT]


@pytest.mark.parametrize("reason", ["bounce", "complaint", "opt_out", "manual"])
async def test_suppression_blocks_required_category_except_for_complaints(api, reason):
    await api.put("/v1/categories/reset", {"required": True})
    await api.create_workflow("reset", "email")
    await api.create_workflow("news", "email")
    await api.create_recipient()
    await api.post("/v1/suppressions", {"channel": "email", "address": "ana@example.test", "reason": reason})
    assert await trigger_and_get_outcomes(api, "news") == [("suppressed", reason)]
    assert await trigger_and_get_outcomes(api, "reset") == [
        SENT if reason == "complaint" else ("suppressed", reason)
    ]


async def test_expired_suppression_is_ignored(api):
    api.stack.set_clock("2030-01-01T00:00:00Z")
    await api.create_workflow("news", "email")
    await api.create_recipient()
    entry = {"channel": "email", "address": "ana@example.test", "expires_at": "2030-01-02T00:00:00Z"}
    await api.post("/v1/suppressions", entry)
    assert await trigger_and_get_outcomes(api, "news") == [("suppressed", "manual")]
    api.stack.advance_clock("1d")
    assert await trigger_and_get_outcomes(api, "news") == [SENT]


async def test_stop_is_scoped_to_the_sending_number_and_start_removes_it(api):
    await api.create_workflow("news", "sms")
    await api.create_recipient()
    await emit_address_report(api, "sms", "+442079460123", "opt_out", sender="+15005550006")
    await wait_until(lambda: list_suppressions(api))
    assert await trigger_and_get_outcomes(api, "news") == [SENT]
    assert api.list_published_events(RenderRequest)[0].opted_out_of == ["+15005550006"]
    await emit_address_report(api, "sms", "+442079460123", "opt_in", sender="+15005550006")

    async def is_deleted():
        return not await list_suppressions(api)

    await wait_until(is_deleted)


async def test_bounce_suppression_is_retained_as_a_hash_after_erasure(api):
    await api.create_workflow("news", "email")
    await api.create_recipient()
    await emit_address_report(api, "email", "ANA@example.test", "bounce")
    assert (await wait_until(lambda: list_suppressions(api)))[0]["address"] == "A***@example.test"
    await api.delete("/v1/recipients/ana")
    assert (await list_suppressions(api))[0]["address"] == "***"
    await api.create_recipient()
    assert await trigger_and_get_outcomes(api, "news") == [("suppressed", "bounce")]


@pytest.mark.parametrize("method", ["preference", "manual"])
async def test_an_opt_out_or_a_suppression_stops_a_message_that_is_retrying(api, sink, method):
    await api.create_workflow("news", "webhook")
    await api.create_recipient(webhook=sink.url)
    sink.queue_responses(503)
    await api.trigger("news")
    await api.wait_for_messages(1, "retrying")
    if method == "preference":
        await api.patch(ANA_PREFERENCES, {"channels": {"webhook": False}})
    else:
        await api.post("/v1/suppressions", {"channel": "webhook", "address": sink.url})
    api.stack.advance_clock("1h")
    [message] = await api.wait_for_messages(1)
    assert (message["reason"], len(sink.received)) == (method, 1)


async def test_opt_out_skips_a_message_queued_in_the_sender(api, smtp_server):
    provider = await api.get("/v1/providers/mail") | {"rate_limit": "1/m"}
    await api.put(
        "/v1/providers/mail", {name: provider[name] for name in ("channel", "type", "settings", "rate_limit")}
    )
    await api.create_workflow("news", "email")
    await api.create_recipient()
    await trigger_and_get_outcomes(api, "news")
    await api.trigger("news")
    await api.wait_for_messages(1, "queued")
    await api.patch(ANA_PREFERENCES, {"channels": {"email": False}})
    api.stack.advance_clock("1m")
    await api.put("/v1/providers/mail", {name: provider[name] for name in ("channel", "type", "settings")})
    await api.wait_for_messages(1, "skipped")
    assert len(smtp_server.received) == 1


async def test_invalid_device_is_deleted_and_a_device_has_one_recipient(api):
    await api.create_workflow("news", "push")
    for name in "ana", "ben":
        await api.create_recipient(name)
    for device in "one", "two", "two", "three":
        await api.post("/v1/recipients/ana/devices", {"token": device})
    await api.post("/v1/recipients/ben/devices", {"token": "three"})
    await emit_address_report(api, "push", "one", "dead_device", recipient="ana")

    async def has_only_two():
        return [device["token"] for device in (await api.get("/v1/recipients/ana/devices"))["items"]] == [
            "two"
        ]

    await wait_until(has_only_two)
    await trigger_and_get_outcomes(api, "news")
    assert api.list_published_events(RenderRequest)[0].to == ["two"]
