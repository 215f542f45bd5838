"""Round-trips the MIME encoder through two independent parsers: Python's and Mailpit's."""

import asyncio
import email
import email.policy
import random
from email.header import decode_header, make_header

import httpx
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.providers.support.deliveries import MESSAGE_ID, build_delivery
from tests.providers.support.vendor_server import ScriptedResponse
from tocsin_local.cache import install_conda_package
from tocsin_sender.providers import Accepted
from tocsin_sender.providers.email.message import AttachmentFile, EmailMessage, Mailbox
from tocsin_sender.providers.email.mime import encode_mime
from tocsin_sender.providers.redaction import replace_control_characters

EDGE_CASE_STRINGS = [
    "\n",
    "\r\n",
    "\r",
    " ",
    "\t",
    ".",
    "=",
    "=?utf-8?q?a?=",
    '"',
    "\\",
    "ë",
    "🔔",
    "\n--=_mixed\n",
    "x" * 74,
]
texts = st.lists(
    st.sampled_from(EDGE_CASE_STRINGS) | st.text(min_size=1, max_size=5), min_size=1, max_size=20
).map("".join)
lines = texts.map(lambda text: " ".join(replace_control_characters(text).split())[:255].strip()).filter(bool)


def convert_to_crlf(text):
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n", "\r\n")


@settings(derandomize=True, max_examples=150, deadline=None)
@given(subject=lines, name=lines, text=texts, html=texts, body=st.binary(max_size=200))
@example(subject="x" * 2000, name="🔔" * 255, text="x" * 5000, html="\x00", body=b"")
@example(subject="a", name="a", text="a", html="x" * 5000, body=b"")
@example(subject="a", name="a", text="a", html="a\n--=_alternative--\nb", body=b"")
@example(subject="a", name="a", text="a", html='<p class="a">\n.\nplain ', body=b"")
def test_mime_round_trips_any_text_within_line_limits(subject, name, text, html, body):
    mailbox, file = Mailbox(name, "ana@example.test"), AttachmentFile(f"a{name}z", "application/pdf", body)
    raw = encode_mime(EmailMessage(mailbox, mailbox, None, subject, text, html, [file], {}), 0)
    assert raw.isascii() and all(len(line) <= 998 and b"\n" not in line for line in raw.split(b"\r\n"))

    message = email.message_from_bytes(raw, policy=email.policy.default)
    assert not [defect for part in message.walk() for defect in part.defects]
    assert message["Subject"] == subject
    assert message.get_body(["plain"]).get_content() == convert_to_crlf(text)
    assert message.get_body(["html"]).get_content() == convert_to_crlf(html)
    assert [(part.get_filename(), part.get_content()) for part in message.iter_attachments()] == [
        (file.name, body)
    ]
    [to] = message["To"].addresses
    # `email.policy.default` inserts a space between the encoded words of a name, which violates RFC 2047. The
    # legacy parser does not.
    decoded = str(make_header(decode_header(email.message_from_bytes(raw)["To"])))
    assert to.display_name == name or decoded == f"{name} <ana@example.test>"


@pytest.fixture
async def mailpit(tmp_path, unused_tcp_port_factory):
    executable = await asyncio.to_thread(install_conda_package, "mailpit", "1") / "bin/mailpit"
    smtp, http = unused_tcp_port_factory(), unused_tcp_port_factory()
    process = await asyncio.create_subprocess_exec(
        *(executable, "--smtp", f"127.0.0.1:{smtp}", "--listen", f"127.0.0.1:{http}", "--quiet"),
        *("--database", tmp_path / "mail.db", "--disable-version-check", "--smtp-disable-rdns"),
    )
    try:
        for port in (smtp, http):
            while not await is_listening(port):
                assert process.returncode is None
                await asyncio.sleep(0.02)
        async with httpx.AsyncClient(base_url=f"http://127.0.0.1:{http}/api/v1", trust_env=False) as api:
            yield smtp, api
    finally:
        process.kill()
        await process.wait()


async def is_listening(port):
    try:
        _, writer = await asyncio.open_connection("127.0.0.1", port)
    except OSError:
        return False
    writer.close()
    return True


async def test_email_round_trips_through_mailpit(create_provider, vendors, mailpit):
    port, api = mailpit
    pdf = random.Random(7).randbytes(300_000)
    vendors.files["invoice"] = ScriptedResponse(200, pdf)
    name, unsubscribe = "Анастасия Константиновна Преображенская", "https://acme.test/u/" + "t" * 200
    email_message = build_delivery(
        "email",
        name=name,
        unsubscribe_url=unsubscribe,
        subject="O'Neil & Co <ops> 🔔 " + "größer " * 20 + "=?utf-8?q?x?=",
        text=".\n..two dots\ntrailing space \n" + "long " * 400 + "\nend",
        html='<p style="a=b">Zoë &amp; 你好</p>' * 200,
        reply_to="Help, Desk <help@acme.test>",
        attachments=[
            {
                "filename": "Rechnung für März.pdf",
                "content_type": "application/pdf",
                "url": f"{vendors.url}/files/invoice",
            },
            {"filename": 'a "b".csv', "content_type": "text/csv", "content": "name\nZoë\n"},
        ],
    )
    provider = create_provider("smtp", port=port, **{"from": "Müller, Zoë <zoe@acme.test>"})
    assert isinstance(await provider.send(email_message, "ana@example.test"), Accepted)

    parsed = (await api.get("/message/latest")).json()
    assert parsed["MessageID"] == f"{MESSAGE_ID}@acme.test"
    assert parsed["From"] == {"Name": "Müller, Zoë", "Address": "zoe@acme.test"}
    assert parsed["To"] == [{"Name": name, "Address": "ana@example.test"}]
    assert parsed["ReplyTo"] == [{"Name": "Help, Desk", "Address": "help@acme.test"}]
    assert parsed["Date"] == "2026-10-28T20:00:00Z"
    assert (parsed["Subject"], parsed["HTML"]) == (email_message.content.subject, email_message.content.html)
    assert parsed["Text"] == convert_to_crlf(email_message.content.text)
    assert (parsed["ListUnsubscribe"]["Links"], parsed["ListUnsubscribe"]["Errors"]) == ([unsubscribe], "")
    files = {
        file["FileName"]: (await api.get(f"/message/{parsed['ID']}/part/{file['PartID']}")).content
        for file in parsed["Attachments"]
    }
    assert files == {"Rechnung für März.pdf": pdf, 'a "b".csv': "name\nZoë\n".encode()}
