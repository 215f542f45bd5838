"""Digest items are sent to their resolved addresses, and their statuses match the digest's content."""

import time

import pytest

from tests.policy.support import ANA_PREFERENCES
from tests.scheduler.support import wait_for_rows
from tocsin_events.messages import Delivery, PolicyRecheckRequest, PolicyRecheckResponse, RecheckReplaced
from tocsin_events.outcomes import Outcome

LISTING = "{{ count }}:{% for item in items %} {{ item.data.text }}{% endfor %}"
INLINE = {"id": "ana", "email": "ana@example.test"}
OTHER_OFF = {"workflows": {"other": {"channels": {"email": False}}}}


@pytest.fixture(autouse=True)
async def daily_digest(api):
    api.stack.set_clock("2026-10-28T20:00:00Z")
    await api.create_recipient()
    await api.put("/v1/templates/digest", {"channels": {"email": {"subject": LISTING, "text": "News"}}})
    for key in ("news", "other"):
        await api.create_workflow(key, "email", digest="daily")


async def add_items(api, *items):
    for workflow, to, text in items:
        await api.trigger(workflow, to, data={"text": text})
    await wait_for_rows(api, "holds", len(items))


def get_digests(smtp_server):
    return sorted((*email.to, email.message["Subject"]) for email in smtp_server.received)


@pytest.mark.parametrize(
    ("email", "expected"),
    [
        ("ana@example.test", [("ana@example.test", "4: a b c d")]),
        ("new@example.test", [("ana@example.test", "2: a c"), ("new@example.test", "2: b d")]),
    ],
)
async def test_digest_items_are_grouped_by_address(api, smtp_server, email, expected):
    await add_items(api, *[("news", to, text) for to, text in zip([INLINE, "ana"] * 2, "abcd", strict=True)])
    await api.patch("/v1/recipients/ana", {"email": email})
    api.stack.advance_clock("1d")
    await api.wait_for_messages(4, "digested")
    await api.wait_for_messages(len(expected), "sent")
    assert get_digests(smtp_server) == expected


@pytest.mark.parametrize(("to", "expected"), [("ana", "new@example.test"), (INLINE, "ana@example.test")])
async def test_retried_digest_follows_the_profile_unless_its_address_is_inline(
    api, smtp_server, to, expected
):
    smtp_server.queue_responses("RCPT", "450 4.2.1 Try later")
    await add_items(api, ("news", to, "a"))
    api.stack.advance_clock("1d")
    await api.wait_for_messages(1, "retrying")
    await api.patch("/v1/recipients/ana", {"email": "new@example.test"})
    api.stack.advance_clock("1h")
    await api.wait_for_messages(1, "sent")
    assert get_digests(smtp_server) == [(expected, "1: a")]


async def test_ignored_recheck_response_does_not_change_item_status(api, smtp_server):
    await add_items(api, ("news", "ana", "a"), ("other", "ana", "b"))
    api.stack.advance_clock("1d")
    await api.wait_for_messages(1, "sent")
    await api.patch(ANA_PREFERENCES, OTHER_OFF)
    # Simulate a recheck that is requested before the sender claims the delivery and handled afterwards.
    [delivery] = api.list_published_events(Delivery)
    request = PolicyRecheckRequest(
        **delivery.to_dict("envelope", "sequence", "to", "digest"), requested_at=time.time()
    )
    await api.stack.emit(request)
    await api.wait_for_events(
        PolicyRecheckResponse, where=lambda response: isinstance(response, RecheckReplaced)
    )
    assert get_digests(smtp_server) == [("ana@example.test", "2: a b")]
    assert "skipped" not in {outcome.status for outcome in api.list_published_events(Outcome)}


@pytest.mark.parametrize(
    ("preferences", "skipped_count", "expected"),
    [(OTHER_OFF, 1, [("ana@example.test", "1: a")]), ({"channels": {"email": False}}, 3, [])],
)
async def test_applied_recheck_response_reports_dropped_items(
    api, smtp_server, preferences, skipped_count, expected
):
    await add_items(api, ("news", "ana", "a"), ("other", "ana", "b"))
    await api.put("/v1/pauses/all", {})
    api.stack.advance_clock("1d")
    await api.wait_for_messages(1, "held", workflow="tocsin.digest")
    await api.patch(ANA_PREFERENCES, preferences)
    await api.post("/v1/pauses/all/resume")
    assert {message["reason"] for message in await api.wait_for_messages(skipped_count, "skipped")} == {
        "preference"
    }
    await api.wait_for_messages(3)
    assert get_digests(smtp_server) == expected


async def test_disabled_item_is_removed_from_a_retried_digest(api, smtp_server):
    smtp_server.queue_responses("RCPT", "450 4.2.1 Try later")
    await add_items(api, ("news", "ana", "a"), ("other", "ana", "b"))
    api.stack.advance_clock("1d")
    await api.wait_for_messages(1, "retrying")
    await api.patch(ANA_PREFERENCES, OTHER_OFF)
    api.stack.advance_clock("1h")
    await api.wait_for_messages(1, "sent")
    assert get_digests(smtp_server) == [("ana@example.test", "1: a")]
    assert (await api.wait_for_messages(1, "skipped"))[0]["workflow"] == "other"


async def test_discard_does_not_apply_to_a_failed_digest_that_is_retried_later(api, smtp_server):
    smtp_server.queue_responses("RCPT", "550 5.7.1 Rejected by policy")
    await add_items(api, ("news", "ana", "a"))
    api.stack.advance_clock("1d")
    [digest] = await api.wait_for_messages(1, "failed")
    await api.put("/v1/pauses/all", {})
    await api.post("/v1/pauses/all/discard")
    await api.post(f"/v1/failures/{digest['id']}/retry")
    await api.wait_for_messages(1, "sent")
    assert get_digests(smtp_server) == [("ana@example.test", "1: a")]
