"""A message shows its masked address, and is found by the complete one, which the ledger does not store."""

from itertools import permutations

import pytest

from tests.ledger.reports import build_envelope, build_outcome, get_counts, list_all, record_events
from tests.support.sinks import HttpSink
from tests.support.stack import run_stack, wait_until
from tocsin_runtime.validation.address_masks import build_address_details, mask_address


async def find_messages(api, address):
    return [(message["channel"], message["status"]) for message in await list_all(api, address=address)]


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("ana@example.test", "a***@example.test"),
        ("+442079460123", "+44***123"),
        ("12345678", "***"),
        ("https://hooks.slack.com/services/T0/B0/secret", "***.slack.com/***"),
        ("HTTPS://user:secret@example.com:8443?key=a@b", "example.com/***"),
    ],
)
def test_mask_hides_secret_parts(address, expected):
    assert mask_address(address) == expected


async def test_messages_are_found_by_address_until_erasure(api):
    await api.create_recipient(telegram="2079460123")
    await api.create_recipient("ben", phone=None)
    await api.create_workflow("note", "email", "sms", "telegram", "in_app")
    await api.post("/v1/suppressions", {"channel": "sms", "address": "+442079460123"})
    await api.trigger("note", ["ana", "ben"])
    await api.wait_for_messages(8)
    messages = await api.wait_for_messages(4, recipient="ana")
    assert [item["address"] for item in messages] == ["a***@example.test", "+44***123", "207***123", None]

    assert await find_messages(api, " ANA@example.TEST") == [("email", "sent")]
    for phone in "+44 20 7946 0123", " 442079460123":
        assert await find_messages(api, phone) == [("sms", "suppressed")]
    assert await find_messages(api, "2079460123") == [("telegram", "sent")]
    assert "phone_region" in (await api.get("/v1/messages", address="020 7946 0123", status=400))["detail"]
    assert await get_counts(api, address="ana@example.test") == {"sent": 1}
    assert await find_messages(await api.stack.create_tenant(), "ana@example.test") == []

    db = api.stack.runtimes["ledger"].db
    stored = repr(await db.fetch("SELECT * FROM entries WHERE tenant = $1", api.tenant))
    digest = build_address_details(build_envelope(api), ["ana@example.test"])["address_digest"]
    assert [text for text in ("ana@", "2079460123", str(digest)) if text in stored] == []

    await api.delete("/v1/recipients/ana")
    await api.wait_for_messages(4, recipient="ben")

    async def is_erased():
        return not await find_messages(api, "ana@example.test")

    await wait_until(is_erased)


async def test_rerouted_retry_is_found_by_address_that_received_it(api):
    async with HttpSink() as sink:
        await api.create_recipient(webhook=f"{sink.url}/old")
        await api.create_workflow("note", "webhook")
        sink.queue_responses(503)
        await api.trigger("note")
        await api.wait_for_messages(1, "retrying", address=f"{sink.url}/old")
        await api.patch("/v1/recipients/ana", {"webhook": f"{sink.url}/new"})
        api.stack.advance_clock("1h")
        await api.wait_for_messages(1, "sent", address=f"{sink.url}/new")
    assert await find_messages(api, f"{sink.url}/old") == []


async def test_latest_address_wins_in_any_report_order(ledger_api):
    api, reports = (
        ledger_api,
        [(1, "queued", ["old@a.test"]), (3, "retrying", ["new@a.test"]), (4, "sent", [])],
    )
    for order in permutations(reports):
        envelope = build_envelope(api)
        for sequence, status, to in order:
            await record_events(
                api, build_outcome(envelope, sequence, status, **build_address_details(envelope, to))
            )
    messages = await list_all(api, address="new@a.test", detail=True)
    assert [message["address"] for message in messages] == ["n***@a.test"] * 6
    assert [entry["address"] for entry in messages[0]["timeline"]] == [
        None,
        "o***@a.test",
        "n***@a.test",
        None,
    ]
    assert await find_messages(api, "old@a.test") == []


async def test_address_is_found_after_old_secret_key_is_removed(postgres):
    old_key, new_key = "a1" * 16, "b2" * 16
    async with run_stack(postgres, names=["ledger"], secret_key=old_key) as stack:
        api = await stack.create_tenant()
        envelope = build_envelope(api)
        details = build_address_details(envelope, ["ana@example.test"])
        await record_events(api, build_outcome(envelope, 1, "sent", **details))
    options = {"names": ["ledger"], "database_url": stack.settings.database_url, "secret_key": new_key}
    for rotation in {"old_secret_keys": [old_key]}, {}:
        async with run_stack(postgres, **options, **rotation) as stack:
            reader = stack.admin.with_key(stack.keys.issue_api_key("key", api.tenant, ["read"]))
            assert await find_messages(reader, "ana@example.test") == [("email", "sent")]
