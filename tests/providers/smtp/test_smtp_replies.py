"""The classification of SMTP error replies, and the choice of the EHLO name."""

import socket

import pytest

from tests.providers.support.deliveries import build_delivery
from tests.providers.support.smtp_server import SmtpServer
from tests.support.sinks import build_smtp_provider
from tocsin_sender.providers import Accepted, AccountFault, DeadAddress, Rejected, Retry

SES_UNVERIFIED = "554 Message rejected: Email address is not verified. The following identities failed"
GMAIL_QUOTA = "550 5.4.5 Daily user sending limit exceeded."


class StrictRelay(SmtpServer):
    """Requires a fully qualified name or an address literal, like Postfix's reject_non_fqdn_helo_hostname."""

    ehlo_name = None

    async def handle_RCPT(self, server, session, envelope, address, options):
        self.ehlo_name = session.host_name
        if "." not in session.host_name:
            return "504 5.5.2 Helo command rejected: need fully-qualified hostname"
        return await super().handle_RCPT(server, session, envelope, address, options)


@pytest.mark.parametrize(
    ("command", "reply", "expected"),
    [
        ("DATA", SES_UNVERIFIED, AccountFault),
        ("DATA", "554 Access denied: User is not authorized to perform ses:SendRawEmail", AccountFault),
        ("DATA", "554 Message rejected: Sending paused for this account.", AccountFault),
        ("DATA", GMAIL_QUOTA, AccountFault),
        ("DATA", "554 5.2.252 SendAsDenied; a not allowed to send as b", AccountFault),
        ("DATA", "554 5.2.0 STOREDRV.Submission.Exception:SubmissionQuotaExceededException", AccountFault),
        ("DATA", "550 The from address does not match a verified Sender Identity", AccountFault),
        ("DATA", "550 5.7.26 Unauthenticated email is not accepted", AccountFault),
        ("DATA", "554 5.7.1 Message content rejected as spam", Rejected),
        ("DATA", "552 5.3.4 Message too big for system", Rejected),
        ("DATA", "552 5.2.2 Mailbox quota exceeded", Rejected),
        ("DATA", "554 Transaction failed: Illegal header", Rejected),
        ("DATA", "550 5.1.1 No such user", Rejected),
        ("MAIL", "550 5.1.1 No such user", AccountFault),
        ("MAIL", "552 5.7.1 Account over its limit", AccountFault),
        ("MAIL", "554 5.3.4 Message too big for system", Rejected),
        ("RCPT", GMAIL_QUOTA, AccountFault),
        ("RCPT", "504 5.5.2 <localhost>: Helo command rejected: need fully-qualified hostname", AccountFault),
        ("RCPT", "550 5.7.1 Authentication required", AccountFault),
        ("RCPT", "550 SMTP AUTH is required for message submission on port 587", AccountFault),
        ("RCPT", "550 5.7.1 Relaying denied", AccountFault),
        ("RCPT", "553 5.1.8 Domain does not exist", AccountFault),
        ("RCPT", "550 5.1.1 Sender verify failed", AccountFault),
        ("RCPT", "554 5.7.1 Service unavailable; Client host [192.0.2.1] blocked using a list", AccountFault),
        ("RCPT", "550 5.1.1 <sender@relay.test>: Recipient address rejected: User unknown", DeadAddress),
        ("RCPT", "550 5.1.1 <quota@example.test>: no such user", DeadAddress),
        ("RCPT", "554 5.7.1 <ana@example.test>: Recipient address rejected: Access denied", Rejected),
        ("RCPT", "552 5.2.2 User is over quota", Rejected),
        ("RCPT", "550 5.2.1 The email account is disabled", Rejected),
    ],
)
async def test_permanent_reply_is_classified(create_provider, smtp_server, command, reply, expected):
    smtp_server.queue_responses(command, reply)
    assert type(await create_provider("smtp").send(build_delivery("email"), "ana@example.test")) is expected


@pytest.mark.parametrize(
    ("command", "reply", "address_only"),
    [
        ("RCPT", "450 4.7.1 Greylisted", True),
        ("RCPT", "452 4.2.2 Over quota", True),
        ("DATA", "452 4.2.2 Mailbox full", True),
        ("RCPT", "451 4.3.5 Server configuration problem", False),
        ("RCPT", "454 4.7.1 <ana@example.test>: Relay access denied", False),
        ("RCPT", "450 4.1.8 <hi@acme.test>: Sender address rejected: Domain not found", False),
        ("DATA", "454 Throttling failure: Maximum sending rate exceeded", False),
    ],
)
async def test_transient_reply_is_classified(create_provider, smtp_server, command, reply, address_only):
    smtp_server.queue_responses(command, reply)
    result = await create_provider("smtp").send(build_delivery("email"), "ana@example.test")
    assert (type(result), result.address_only) == (Retry, address_only)


@pytest.mark.parametrize("reply", [SES_UNVERIFIED, GMAIL_QUOTA])
async def test_account_error_after_data_fails_over(api, smtp_server, reply):
    async with SmtpServer() as backup:
        await api.put("/v1/providers/main", build_smtp_provider(smtp_server))
        await api.put("/v1/providers/backup", build_smtp_provider(backup, priority=2))
        smtp_server.queue_responses("DATA", reply)
        await api.create_recipient("ana")
        await api.create_workflow("note", "email")
        await api.trigger("note")
        [message] = await api.wait_for_messages(1)
    assert (message["status"], len(backup.received)) == ("sent", 1)


@pytest.mark.parametrize(
    ("host_name", "settings", "expected"),
    [
        ("localhost", {}, "[127.0.0.1]"),
        ("localhost.localdomain", {}, "[127.0.0.1]"),
        ("sender_1.acme.test", {}, "[127.0.0.1]"),
        ("1.0.0.127.in-addr.arpa", {}, "[127.0.0.1]"),
        ("sender.acme.test", {}, "sender.acme.test"),
        ("localhost", {"ehlo_name": "mail.acme.test"}, "mail.acme.test"),
    ],
)
async def test_ehlo_name_is_valid(api, monkeypatch, host_name, settings, expected):
    monkeypatch.setattr(socket, "getfqdn", lambda: host_name)
    async with StrictRelay() as relay:
        await api.put(
            "/v1/providers/main", build_smtp_provider(relay, settings=relay.get_settings() | settings)
        )
        result = await api.post("/v1/providers/main/test", {"to": "ana@example.test"})
    assert (result["outcome"], relay.ehlo_name) == ("accepted", expected)


@pytest.mark.parametrize("name", ["localhost", "a b.test", "mail.test\r\nQUIT", "[300.0.0.1]", "192.0.2.1"])
async def test_invalid_ehlo_name_is_rejected(create_provider, name):
    with pytest.raises(ValueError, match="ehlo_name"):
        create_provider("smtp", ehlo_name=name)


@pytest.mark.parametrize("name", ["[192.0.2.1]", "[IPv6:2001:db8::1]"])
async def test_address_literal_is_valid_ehlo_name(create_provider, name):
    assert isinstance(
        await create_provider("smtp", ehlo_name=name).send(build_delivery("email"), "a@example.test"),
        Accepted,
    )
