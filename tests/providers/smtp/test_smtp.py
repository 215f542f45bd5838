"""The SMTP provider: TLS, error replies, connection pooling, addresses and attachments."""

import asyncio
import ssl

import pytest
import trustme

from tests.providers.support.deliveries import MESSAGE_ID, build_delivery
from tests.providers.support.smtp_server import SmtpServer
from tests.providers.support.vendor_server import DISCONNECT, HANG, ScriptedResponse
from tocsin_sender.providers import Accepted, AccountFault, DeadAddress, Rejected, Retry, Unknown
from tocsin_sender.providers.email.message import MAX_ATTACHMENT_BYTES

ANA = "ana@example.test"
EMAIL = build_delivery("email")


@pytest.fixture(scope="module")
def authority():
    return trustme.CA()


def build_server_context(authority, name="127.0.0.1"):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert(name).configure_cert(context)
    return context


def build_login_settings(authority, password="pass wörd"):
    return {"username": "acme", "password": password, "ca_certificate": authority.cert_pem.bytes().decode()}


@pytest.mark.parametrize("tls", ["starttls", "implicit"])
async def test_tls_login_succeeds_and_wrong_password_is_account_error(create_provider, authority, tls):
    async with SmtpServer(tls, build_server_context(authority), password="pass wörd") as server:
        good = await create_provider("smtp", **server.get_settings(), **build_login_settings(authority)).send(
            EMAIL, ANA
        )
        bad = await create_provider(
            "smtp", **server.get_settings(), **build_login_settings(authority, "wrong")
        ).send(EMAIL, ANA)
    assert isinstance(good, Accepted)
    assert isinstance(bad, AccountFault) and "535" in bad.error
    assert [email_message.encrypted for email_message in server.received] == [True]


@pytest.mark.parametrize("tls", ["starttls", "implicit"])
async def test_untrusted_or_mismatched_certificate_is_rejected(create_provider, authority, tls):
    for issued in (build_server_context(trustme.CA()), build_server_context(authority, "other.test")):
        async with SmtpServer(tls, issued) as server:
            result = await create_provider(
                "smtp", **server.get_settings(), **build_login_settings(authority)
            ).send(EMAIL, ANA)
        assert isinstance(result, AccountFault) and "certificate is not trusted" in result.error
        assert not server.received


@pytest.mark.parametrize(("tls", "hint"), [("starttls", "STARTTLS"), ("implicit", "tls: starttls")])
async def test_tls_never_falls_back_to_plaintext(create_provider, smtp_server, tls, hint):
    result = await create_provider("smtp", tls=tls).send(EMAIL, ANA)
    assert isinstance(result, AccountFault) and hint in result.error
    assert not smtp_server.received


@pytest.mark.parametrize(
    ("command", "reply", "expected"),
    [
        ("MAIL", "451 4.3.0 Try later", Retry),
        ("MAIL", "530 5.7.0 Authentication required", AccountFault),
        ("MAIL", "553 5.7.1 Not your address", AccountFault),
        ("MAIL", "552 5.3.4 Too big", Rejected),
        ("MAIL", DISCONNECT, Retry),
        ("RCPT", "450 4.2.0 Greylisted", Retry),
        ("RCPT", "550 5.1.1 <ana@example.test>: no such user", DeadAddress),
        ("RCPT", "550 5.7.1 Blocked by policy", Rejected),
        ("RCPT", "550 No", Rejected),
        ("RCPT", "554 5.7.1 <ana@example.test>: Relay access denied", AccountFault),
        ("RCPT", "550 5.1.1 <hi@acme.test>: Sender address rejected: unknown", AccountFault),
        ("RCPT", "550 5.1.1 User unknown in relay recipient table", DeadAddress),
        ("RCPT", DISCONNECT, Retry),
        ("DATA", "451 4.3.0 Try\x00later", Retry),
        ("DATA", "554 5.6.0 Refused", Rejected),
        ("DATA", "gibberish", Unknown),
    ],
)
async def test_error_reply_is_classified_by_command_and_code(
    create_provider, smtp_server, command, reply, expected
):
    provider = create_provider("smtp")
    smtp_server.queue_responses(command, reply)
    result = await provider.send(EMAIL, ANA)
    assert isinstance(result, expected) and ANA not in result.error and result.error.isprintable()
    assert isinstance(await provider.send(EMAIL, "ben@example.test"), Accepted)
    assert smtp_server.received[-1].to == ["ben@example.test"]


async def test_timeout_before_data_is_retry(create_provider, smtp_server):
    provider = create_provider("smtp")
    provider.timeout = 0.4
    smtp_server.queue_responses("RCPT", HANG)
    assert isinstance(await provider.send(EMAIL, ANA), Retry)


async def test_resend_after_disconnect_has_same_message_id(create_provider, smtp_server):
    provider = create_provider("smtp")
    smtp_server.queue_responses("DATA", DISCONNECT, DISCONNECT, DISCONNECT)
    assert [type(await provider.send(EMAIL, ANA)) for _ in range(3)] == [Unknown] * 3
    assert len({email_message.raw for email_message in smtp_server.received}) == 1
    assert smtp_server.received[0].message["Message-ID"] == f"<{MESSAGE_ID}@acme.test>"


async def test_connections_are_reused_up_to_pool_size(create_provider, smtp_server):
    provider = create_provider("smtp", connections=3)
    results = await asyncio.gather(*(provider.send(EMAIL, f"p{n}@example.test") for n in range(30)))
    assert {type(result) for result in results} == {Accepted}
    assert len({email_message.to[0] for email_message in smtp_server.received}) == 30
    assert len(smtp_server.connections) == 3


@pytest.mark.parametrize(
    "failure_mode", ["dropped", DISCONNECT, "421 4.4.2 Idle too long", "554 Too many mails in one session"]
)
async def test_stale_connection_is_replaced_within_attempt(create_provider, smtp_server, failure_mode):
    provider = create_provider("smtp")
    await provider.send(EMAIL, ANA)
    smtp_server.drop_connections() if failure_mode == "dropped" else smtp_server.queue_responses(
        "MAIL", failure_mode
    )
    assert isinstance(await provider.send(EMAIL, ANA), Accepted)
    assert len(smtp_server.received) == 2


async def test_without_smtputf8_domain_is_punycode_and_unicode_local_part_is_rejected(
    create_provider, smtp_server
):
    provider = create_provider("smtp")
    assert isinstance(await provider.send(EMAIL, "ana@bücher.example.test"), Accepted)
    result = await provider.send(EMAIL, "zoë@example.test")
    assert isinstance(result, Rejected) and "SMTPUTF8" in result.error
    [email_message] = smtp_server.received
    assert email_message.to == [email_message.message["To"]] == ["ana@xn--bcher-kva.example.test"]


async def test_smtputf8_allows_unicode_local_part(create_provider):
    async with SmtpServer(smtputf8=True) as server:
        await create_provider("smtp", **server.get_settings()).send(EMAIL, "zoë@example.test")
    assert server.received[0].to == ["zoë@example.test"]


async def test_long_unsubscribe_url_is_not_encoded_or_folded(create_provider, smtp_server):
    url = "https://tocsin.example.test/v1/unsubscribe/" + "aZ_-" * 50
    await create_provider("smtp").send(build_delivery("email", unsubscribe_url=url), ANA)
    raw = smtp_server.received[0].raw.decode()
    assert f"\r\nList-Unsubscribe: <{url}>\r\nList-Unsubscribe-Post: List-Unsubscribe=One-Click\r\n" in raw


@pytest.mark.parametrize("sender", ["Müller, Zoë <zoe@acme.test>", '"Müller, Zoë" <zoe@acme.test>'])
async def test_subject_and_display_names_are_escaped(create_provider, smtp_server, sender):
    email_message = build_delivery(
        "email", subject="Deal\r\nBcc: cy@example.test\u2028won", name='Ana "A"\nB, <x>'
    )
    await create_provider("smtp", **{"from": sender}).send(email_message, ANA)
    message = smtp_server.received[0].message
    assert message["Subject"] == "Deal Bcc: cy@example.test won" and "Bcc" not in message
    assert [mailbox.display_name for mailbox in message["From"].addresses] == ["Müller, Zoë"]
    assert [mailbox.display_name for mailbox in message["To"].addresses] == ['Ana "A" B, <x>']


@pytest.mark.parametrize(
    "address", ["", "ana", "a@x.test, b@x.test", "a@x.test>\r\nRCPT TO:<b@x.test", "a@ü..test"]
)
async def test_invalid_address_is_rejected(create_provider, smtp_server, address):
    provider = create_provider("smtp")
    assert isinstance(await provider.send(EMAIL, address), Rejected)
    if address:
        result = await provider.send(build_delivery("email", reply_to=address), ANA)
        assert result == Rejected("reply_to is not one valid email address")
    assert not smtp_server.received


def build_email_with_attachments(vendors, *names):
    files = [
        {"filename": name, "content_type": "application/pdf", "url": f"{vendors.url}/files/{name}?key=secret"}
        for name in names
    ]
    return build_delivery("email", attachments=files)


async def test_attachment_size_limit_is_enforced(create_provider, smtp_server, vendors):
    vendors.files = {
        "big": ScriptedResponse(200, b"%" * (MAX_ATTACHMENT_BYTES - 1)),
        "byte": ScriptedResponse(200, b"%"),
    }
    provider = create_provider("smtp")
    assert isinstance(
        await provider.send(build_email_with_attachments(vendors, "big", "byte"), ANA), Accepted
    )
    result = await provider.send(build_email_with_attachments(vendors, "big", "byte", "byte"), ANA)
    assert result == Rejected("attachment 3: the total size of attachments exceeds 10 MiB")
    assert len(smtp_server.received) == 1


@pytest.mark.parametrize(
    ("response", "expected"),
    [(ScriptedResponse(404), Rejected), (ScriptedResponse(503), Retry), (DISCONNECT, Retry)],
)
async def test_email_is_not_sent_if_attachment_download_fails(
    create_provider, smtp_server, vendors, response, expected
):
    vendors.files["a"] = response
    result = await create_provider("smtp").send(build_email_with_attachments(vendors, "a"), ANA)
    assert isinstance(result, expected) and result.error.startswith("attachment 1: ")
    assert getattr(result, "address_only", True) and not smtp_server.received
