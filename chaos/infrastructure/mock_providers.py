"""Mock providers that record every call: a webhook endpoint, a SendGrid API and an SMTP server."""

import asyncio
import email
import email.policy
import json
import random
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from typing import Any, Literal, cast, get_args

import httptools
from aiosmtpd.smtp import SMTP

from chaos.observations import ProviderCall
from tocsin_local.ports import HOST

FailureMode = Literal["hang", "reset", "429", "malformed", "5xx"]
"""In every mode except "429", the provider accepts the message and only its response fails."""
FAILURE_MODES: tuple[FailureMode, ...] = get_args(FailureMode)
THROTTLED_PATH = "closed"
"""The last path segment of an endpoint that always responds 429, so that its messages keep retrying."""

_REF = re.compile(r"ref-(\d+)")
_RECIPIENT = re.compile(r"to-(\w+)")
_FAILURE_PROBABILITY = {"webhook": 0.05, "email": 0.5}
_SUCCESS_RESPONSE = b"HTTP/1.1 204 No Content\r\n\r\n"
_THROTTLED_RESPONSE = b"HTTP/1.1 429 Too Many Requests\r\nRetry-After: 1\r\nContent-Length: 0\r\n\r\n"
_SERVER_ERRORS = tuple(
    b"HTTP/1.1 %s\r\nContent-Length: 0\r\n\r\n" % status
    for status in (b"500 Internal Server Error", b"502 Bad Gateway", b"504 Gateway Timeout")
)
_MALFORMED_RESPONSES = (
    b"\x00\xff\xfe junk\r\n\r\n",
    b"HTTP/1.1 2",
    b"<html>oops</html>\r\n",
    b"HTTP/1.1 200 OK\r\n\x00: \x00",
)


def parse_refs(text: str) -> tuple[int, ...]:
    return tuple(map(int, _REF.findall(text)))


class MockProviders:
    url: str
    smtp_port: int

    def __init__(self, rng: random.Random, call_seconds: int) -> None:
        self.call_seconds = call_seconds
        self.provider_calls: defaultdict[str, list[ProviderCall]] = defaultdict(list)
        """The recorded calls, by tenant name."""
        self.failure_mode: FailureMode | None = None
        self.failure_counts: Counter[str] = Counter()
        """The number of calls that `failure_mode` affected, by provider."""
        self.address_faults: dict[str, tuple[FailureMode, float]] = {}
        """By address: the failure mode of every call to it, and the Unix time at which the fault ends."""
        self.called_addresses: set[str] = set()
        self.on_accepted: Callable[[ProviderCall], None] = lambda provider_call: None
        self.rng = rng

    def _choose_response(self, provider: str, channel: str, address: str) -> FailureMode | None:
        if address.endswith(f"/{THROTTLED_PATH}"):
            return "429"
        if (fault := self.address_faults.get(address)) and time.time() < fault[1]:
            return fault[0]
        # The mode "5xx" does not apply to SMTP, where a 5xx reply is a conclusive rejection. Only an HTTP
        # gateway can respond 5xx after the message was accepted.
        if (
            not self.failure_mode
            or (self.failure_mode, provider) == ("5xx", "smtp")
            or self.rng.random() >= _FAILURE_PROBABILITY[channel]
        ):
            return None
        self.failure_counts[provider] += 1
        return self.failure_mode

    def receive_email(self, provider: str, address: str, id: str, text: str) -> FailureMode | None:
        tenant = address.removesuffix(".test").partition("@")[2]
        # The recipient comes from the content, so that the checker can compare it with the address.
        recipient = match[1] if (match := _RECIPIENT.search(text)) else ""
        # Normalize whitespace, because line endings differ between providers and would change the
        # fingerprint.
        return self.record_call(tenant, provider, address, id, recipient, " ".join(text.split()))

    def record_call(
        self, tenant: str, provider: str, address: str, id: str, recipient: str, text: str
    ) -> FailureMode | None:
        channel, address = "webhook" if provider == "webhook" else "email", sys.intern(address)
        failure_mode = self._choose_response(provider, channel, address)
        provider_call = ProviderCall(
            time.time(),
            id,
            channel,
            recipient,
            parse_refs(text),
            failure_mode != "429",
            hash(text),
            provider,
            address,
        )
        self.called_addresses.add(address)
        self.provider_calls[tenant].append(provider_call)
        if provider_call.is_accepted:
            self.on_accepted(provider_call)
        return failure_mode

    async def handle_DATA(self, server: Any, session: Any, envelope: Any) -> str | bytes:
        message: Any = email.message_from_bytes(envelope.content, policy=email.policy.default)
        id = message["Message-ID"].strip(" <>").partition("@")[0]
        match self.receive_email(
            "smtp", ",".join(envelope.rcpt_tos), id, message.get_body(["plain"]).get_content()
        ):
            case "429":
                return "451 4.7.1 Try again later"
            case "malformed":
                return self.rng.choice(_MALFORMED_RESPONSES)
            case "reset":
                server.transport.abort()
            case "hang":
                await asyncio.Future()
        return "250 OK"


class _HttpProviderProtocol(asyncio.Protocol):
    """Serves POST /TENANT/NAME and SendGrid's /v3/mail/send. A web framework would be the bottleneck."""

    def __init__(self, providers: MockProviders) -> None:
        self._providers = providers
        self._parser = httptools.HttpRequestParser(cast(Any, self))

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_begin(self) -> None:
        self._path = self._body = self._id = b""

    def on_url(self, part: bytes) -> None:
        self._path += part

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"webhook-id":
            self._id = value

    def on_body(self, part: bytes) -> None:
        self._body += part

    def _record_request(self) -> FailureMode | None:
        providers, path, text = self._providers, self._path.decode(), self._body.decode()
        body = json.loads(text)
        if path == "/v3/mail/send":
            [personalization] = body["personalizations"]
            address = ",".join(mailbox["email"] for mailbox in personalization["to"])
            id = personalization["custom_args"]["tocsin_message_id"]
            return providers.receive_email("sendgrid", address, id, body["content"][0]["value"])
        tenant, id = path.split("/")[1], self._id.decode()
        return providers.record_call(tenant, "webhook", providers.url + path, id, body["data"]["to"], text)

    def on_message_complete(self) -> None:
        match self._record_request():
            case None:
                self._transport.write(_SUCCESS_RESPONSE)
            case "429":
                self._transport.write(_THROTTLED_RESPONSE)
            case "5xx":
                self._transport.write(self._providers.rng.choice(_SERVER_ERRORS))
            case "reset":
                self._transport.abort()
            case "malformed":
                self._transport.write(self._providers.rng.choice(_MALFORMED_RESPONSES))
                self._transport.close()


@asynccontextmanager
async def serve_mock_providers(rng: random.Random, call_seconds: int) -> AsyncIterator[MockProviders]:
    providers, loop = MockProviders(rng, call_seconds), asyncio.get_running_loop()
    http_server = await loop.create_server(lambda: _HttpProviderProtocol(providers), HOST, 0, backlog=4096)
    smtp_server = await loop.create_server(lambda: SMTP(providers, hostname="chaos.test"), HOST, 0)
    with closing(http_server), closing(smtp_server):
        providers.url = f"http://{HOST}:{http_server.sockets[0].getsockname()[1]}"
        providers.smtp_port = smtp_server.sockets[0].getsockname()[1]
        yield providers
