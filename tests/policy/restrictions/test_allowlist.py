"""The tenant setting `delivery_allowlist`."""

import json

import pytest
from pydantic import ValidationError

from tests.support.sinks import ScriptedResponse
from tests.support.stack import wait_until
from tocsin.models.channels import CHANNEL_SPECS
from tocsin.models.settings import TenantSettings
from tocsin_events.messages import Delivery
from tocsin_runtime.validation.allowlist import get_allowlist

PATTERNS = [
    "*@acme.example",
    "*@bücher.example",
    "kim@partner.example",
    "+15550100",
    "+4420794*",
    "https://hooks.acme.example/*",
    "https://shared.example/acme/*",
    "https://exact.example/in?key=1",
    "C0123",
    "token:1",
]
BLOCKED = ("skipped", "not_allowlisted")


def build_subscription(endpoint):
    return {"endpoint": endpoint, "keys": {"p256dh": "B" * 87, "auth": "A" * 22}}


async def set_allowlist(api, patterns):
    await api.patch("/v1/settings", {"delivery_allowlist": patterns})
    for name in ("policy", "sender", "ledger"):
        runtime = api.stack.runtimes[name]

        async def is_replicated(runtime=runtime):
            settings = await runtime.definitions.get_settings(runtime.db, api.tenant)
            return settings.delivery_allowlist == patterns

        await wait_until(is_replicated)


def get_outcomes(messages, *fields):
    return {tuple(map(message.get, fields)): (message["status"], message["reason"]) for message in messages}


ALLOWED = {
    "email": [
        "ana@acme.example",
        "Ana+qa@ACME.example",
        "Ana <ana@acme.example>",
        "KIM@partner.example",
        "ana@xn--bcher-kva.example",
    ],
    "sms": ["+15550100", "+442079460123"],
    "webhook": [
        "https://hooks.acme.example",
        "https://HOOKS.acme.example:443/a/b?c=d",
        "https://shared.example/acme/a..b",
        "https://exact.example/in?key=1",
    ],
    "slack": ["C0123", "https://hooks.acme.example/slack"],
    "push": ["token:1"],
    "web_push": [json.dumps(build_subscription("https://hooks.acme.example/1"))],
    "in_app": [""],
    "console": [""],
}
LOOK_ALIKES = {
    "email": [
        "ana@notacme.example",
        "ana@acme.example.other.example",
        "ana@mail.acme.example",
        "ana@\N{CYRILLIC SMALL LETTER A}cme.example",
        "ana@acme.example@other.example",
        '"ana@other.example"@acme.example',
        "ana%other.example@acme.example",
        "other.example!ana@acme.example",
        "ana@acme.example <ana@other.example>",
        "ana@other.example,ana@acme.example",
        "kim+1@partner.example",
        "\N{KELVIN SIGN}im@partner.example",
        "*@partner.example",
        "C0123",
    ],
    "sms": ["+155501000", "+1555010", "+4420794,+15550199", "+4420794*", "C0123"],
    "webhook": [
        "https://hooks.acme.example.other.example/",
        "https://hooks.acme.example@other.example/",
        "https://hooks.acme.example:x@other.example/",
        "https://other.example\\@hooks.acme.example/",
        "https://other.example#@hooks.acme.example/",
        "https://other.example/https://hooks.acme.example/",
        "https://hooks.acme.example:8443/",
        "http://hooks.acme.example/",
        "https://shared.example/acme-other/",
        "https://shared.example/acme/../other",
        "https://shared.example/acme/%2e%2E/other",
        "https://shared.example/acme/..%2fother",
        "https://shared.example/acme/..;/other",
        "https://shared.example/acme/..\\other",
        "https://exact.example/in?key=12",
        "https://exact.example/in/more?key=1",
    ],
    "slack": ["C01234", "c0123", "https://other.example/C0123"],
    "push": ["token:12"],
    "web_push": [json.dumps(build_subscription("https://other.example/1")), "https://hooks.acme.example/"],
}


def test_patterns_match_their_addresses_and_no_look_alike():
    allowlist = get_allowlist(TenantSettings(delivery_allowlist=PATTERNS))
    for addresses_by_channel, expected in [(ALLOWED, True), (LOOK_ALIKES, False)]:
        pairs = [(channel, item) for channel, items in addresses_by_channel.items() for item in items]
        assert [pair for pair in pairs if allowlist.allows_address(*pair) != expected] == []


@pytest.mark.parametrize(
    "pattern",
    [
        "",
        "*",
        "*acme.example",
        "*@*.acme.example",
        "*@acme.example*",
        "qa*@acme.example",
        "+*",
        "+1 555 0100",
        "https://hooks.acme.example*",
        "https://*.acme.example/*",
        "https://hooks.acme.example/a*",
        "https://hooks.acme.example/*/a",
        "https://hooks.acme.example/?a=/*",
        "https://a@hooks.acme.example/*",
        "ftp://acme.example/*",
    ],
)
def test_ambiguous_pattern_is_rejected(pattern):
    with pytest.raises(ValidationError, match=r"delivery_allowlist\.0"):
        TenantSettings(delivery_allowlist=[pattern])


async def test_every_external_channel_is_restricted(api, sink):
    await api.create_workflow("note", *CHANNEL_SPECS)
    for id, phone in [("ana", "+442079460123"), ("ben", "+442079460999")]:
        url = f"{sink.url}/{id}"
        await api.create_recipient(id, phone=phone, slack=f"C{id}", telegram=id, teams=url, webhook=url)
        await api.post(f"/v1/recipients/{id}/devices", {"token": f"{id}-phone"})
        await api.post(f"/v1/recipients/{id}/devices", {"subscription": build_subscription(url)})
    await api.post("/v1/recipients/ana/devices", {"token": "ana-tablet"})
    await set_allowlist(
        api, ["ana@example.test", "+442079460123", "Cana", "ana", f"{sink.url}/ana", "ana-phone"]
    )
    await api.trigger("note", ["ana", "ben"])
    outcomes = get_outcomes(await api.wait_for_messages(2 * len(CHANNEL_SPECS)), "recipient", "channel")
    external = {name for name, spec in CHANNEL_SPECS.items() if spec.needs_address}
    assert {key for key, outcome in outcomes.items() if outcome == BLOCKED} == {
        ("ben", name) for name in external
    }
    assert {status for status, _ in outcomes.values()} <= {"skipped", "sent", "delivered"}
    deliveries = api.list_published_events(Delivery)
    assert [delivery.to for delivery in deliveries if delivery.envelope.channel == "push"] == [["ana-phone"]]
    assert [request.path for request in sink.received] == ["/ana"]
    explanation = await api.post("/v1/explain", {"workflow": "note", "to": "ben"})
    assert {
        step["channel"] for step in explanation["steps"] if step["reason"] == "not_allowlisted"
    } == external


async def test_copies_direct_sends_workspaces_and_provider_tests(api, smtp_server):
    await set_allowlist(api, ["*@acme.test"])
    await api.create_recipient("ana", email="ana@acme.test", workspace="shop")
    await api.put("/v1/workspaces/shop", {"email": "team@customer.test"})
    await api.create_workflow("note", "email", {"channel": "email", "to": "workspace"})
    copies = {"cc": ["Bo <bo@acme.test>", "{{ manager }}"], "bcc": ["cy@customer.test", "log@acme.test"]}
    await api.put("/v1/templates/note", {"channels": {"email": {"subject": "Hi", "text": "Hi", **copies}}})
    await api.trigger("note", data={"manager": '"dev@acme.test" <dev@customer.test>'})
    inline = {"id": "ana", "email": "ana@customer.test"}
    content = {"subject": "Hi", "text": "Hi"}
    await api.post(
        "/v1/send",
        {"key": "direct", "idempotency_key": "1", "to": [inline], "channels": ["email"], "content": content},
    )
    assert get_outcomes(await api.wait_for_messages(3), "workflow", "recipient") == {
        ("note", "ana"): ("sent", None),
        ("note", "tocsin.workspace:shop"): BLOCKED,
        ("direct", "ana"): BLOCKED,
    }
    for address, expected in [
        ("qa@customer.test", ["skipped", "not_allowlisted"]),
        ("qa@acme.test", ["accepted", None]),
    ]:
        result = await api.post("/v1/providers/mail/test", {"to": address})
        assert [result["outcome"], result["error"]] == expected
    assert [email.to for email in smtp_server.received] == [
        ["ana@acme.test", "bo@acme.test", "log@acme.test"],
        ["qa@acme.test"],
    ]
    assert b"customer.test" not in smtp_server.received[0].raw


async def test_pending_messages_are_checked_again(api, smtp_server):
    await api.create_recipient("ana")
    await api.create_recipient("bo", email="bo@acme.test")
    await api.create_workflow("retried", "email")
    email = {"subject": "Hi", "text": "Hi", "cc": ["cy@example.test"]}
    await api.put("/v1/templates/retried", {"channels": {"email": email}})
    await api.create_workflow("delayed", {"delay": "1h"}, "email")
    await api.create_workflow("digested", "email", digest="hourly")
    smtp_server.queue_responses("MAIL", "451 4.3.0 Try again", "451 4.3.0 Try again")
    await api.trigger("retried", ["ana", "bo"])
    await api.wait_for_messages(2, "retrying")
    await api.trigger("delayed")
    await api.trigger("digested")
    await api.wait_for_messages(2, "held")
    await set_allowlist(api, ["*@acme.test"])
    api.stack.advance_clock("2h")
    assert get_outcomes(await api.wait_for_messages(4), "workflow", "recipient") == {
        ("retried", "bo"): ("sent", None),
        **{(workflow, "ana"): BLOCKED for workflow in ("retried", "delayed", "digested")},
    }
    assert [email.to for email in smtp_server.received] == [["bo@acme.test"]]


async def test_resends_and_campaigns_are_restricted(api, smtp_server):
    await api.create_recipient("ana")
    await api.create_recipient("bo", email="bo@acme.test")
    await api.create_workflow("note", "email", keep_content=True)
    email = {"subject": "Hi", "text": "Hi", "bcc": ["cy@example.test"]}
    await api.put("/v1/templates/note", {"channels": {"email": email}})
    await api.trigger("note", ["ana", "bo"])
    originals = await api.wait_for_messages(2, "sent")
    await set_allowlist(api, ["*@acme.test"])
    for message in originals:
        await api.post(f"/v1/messages/{message['id']}/resend")
    await api.post("/v1/audiences/all/members", {"recipients": ["ana"]})
    await api.put("/v1/campaigns/spring", {"workflow": "note", "audience": "all"})
    await api.post("/v1/campaigns/spring/start")
    skipped = await api.wait_for_messages(2, "skipped")
    assert [(message["recipient"], message["reason"]) for message in skipped] == [("ana", BLOCKED[1])] * 2
    await api.wait_for_messages(3, "sent")
    assert [email.to for email in smtp_server.received[2:]] == [["bo@acme.test"]]


async def test_rendered_digest_is_checked_again(api, smtp_server):
    await api.create_recipient("ana")
    await api.create_workflow("note", "email", digest="hourly")
    smtp_server.queue_responses("MAIL", "451 4.3.0 Try again")
    await api.trigger("note")
    await api.wait_for_messages(1, "held")
    api.stack.advance_clock("1h")
    await api.wait_for_messages(1, "retrying")
    await set_allowlist(api, [])
    api.stack.advance_clock("1h")
    assert set(get_outcomes(await api.wait_for_messages(2, "skipped"), "id").values()) == {BLOCKED}
    assert smtp_server.received == []


async def test_status_webhooks_are_restricted_and_fetch_steps_are_not(api, sink):
    await set_allowlist(api, [f"{sink.url}/staging/*"])
    for key in ("staging", "production"):
        await api.put(
            f"/v1/status-webhooks/{key}", {"url": f"{sink.url}/{key}/statuses", "events": ["skipped"]}
        )
    await api.create_recipient("ana")
    await api.create_workflow("note", {"fetch": {"url": f"{sink.url}/fetch", "as": "order"}}, "email")
    sink.queue_responses(ScriptedResponse(200, body={}))
    await api.trigger("note")
    outcomes = get_outcomes(await api.wait_for_messages(2, workflow="tocsin.status-webhook"), "recipient")
    assert outcomes == {
        ("tocsin.status-webhook.staging",): ("sent", None),
        ("tocsin.status-webhook.production",): BLOCKED,
    }
    assert [request.path for request in sink.received] == ["/fetch", "/staging/statuses"]
