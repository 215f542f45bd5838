"""SMS and WhatsApp through Twilio, including status callbacks and inbound STOP and START keywords."""

import base64
import hmac
import json
import re
from collections.abc import Iterable, Iterator
from urllib.parse import parse_qsl, urlencode, urlsplit

import structlog

from tocsin.models.base import Channel, Json
from tocsin.models.provider_settings import TwilioSettings
from tocsin_runtime.outbound import OutboundHttpClient, OutboundResponse
from tocsin_sender.providers.base import Call, Callback, Provider
from tocsin_sender.providers.replies import (
    api_failure,
    build_basic_auth,
    describe,
    drop_empty,
    is_inconclusive,
    parse_retry_after,
    require_message_id,
    text_field,
)
from tocsin_sender.providers.results import (
    AccountFault,
    BadSignature,
    DeadAddress,
    Receipt,
    Result,
    Retry,
    SenderRejected,
)
from tocsin_sender.providers.sms.keywords import parse_keyword

MAX_VALIDITY_SECONDS = 36_000
_MAX_CALLBACK_FIELDS = 1000
"""Limits unauthenticated input: a callback must be parsed before its signature can be verified."""
_MESSAGE_SID = re.compile("[A-Z]{2}[0-9a-fA-F]{32}")

log = structlog.get_logger()

_BAD_CALLBACK_URL = "21609"
_OPTED_OUT = "21610"
# In order, these codes mean that `To` is invalid, is not a mobile number, or is not a WhatsApp user.
_INVALID_ADDRESS_CODES = ("21211", "21614", "63003")
_SENDER_REJECTED_CODES = (
    "21408",  # The destination's region is disabled for the account.
    "21606",  # `From` cannot send to this destination.
    "21608",  # A trial account has not verified `To`.
    "21612",  # No route between `From` and `To`.
    "21659",  # `From` is not a Twilio number, or is a short code of another country.
    "21703",  # The messaging service has no number for this destination.
    "30006",  # A landline, or a carrier that a short code cannot reach.
    "30032",  # An unverified toll-free number, in the US and Canada.
    "30034",  # An unregistered number, in the US.
    "63016",  # This WhatsApp sender has no open session with the recipient.
)
# These codes mean that the sending number is invalid, does not belong to the account or cannot send on this
# channel, or that the account is suspended.
_ACCOUNT_ERROR_CODES = ("21212", "21660", "21661", "63007", "30002")
# Queue overflow and rate limit errors.
_THROTTLING_CODES = ("21611", "30001", "63018")


def compute_signature(token: str, url: str, form: Iterable[tuple[str, str]]) -> bytes:
    signed = url + "".join(name + value for name, value in sorted(set(form)))
    return base64.b64encode(hmac.digest(token.encode(), signed.encode(), "sha1"))


class TwilioProvider(Provider[TwilioSettings]):
    settings_model = TwilioSettings
    channels = ("sms", "whatsapp")
    concurrency = 32
    supports_callbacks = True

    def __init__(self, settings: TwilioSettings, outbound: OutboundHttpClient) -> None:
        super().__init__(settings, outbound)
        self.sender_id = settings.messaging_service_sid or settings.from_
        self._token = settings.auth_token.get_secret_value()

    def get_redacted_values(self, address: str) -> Iterable[str]:
        return address, address.removeprefix("+")

    async def deliver(self, call: Call) -> Result:
        settings, envelope, content = self.settings, call.delivery.envelope, call.delivery.content
        prefix = "whatsapp:" if envelope.channel == "whatsapp" else ""
        form = drop_empty(
            To=prefix + call.address,
            From=settings.from_ and prefix + settings.from_,
            MessagingServiceSid=settings.messaging_service_sid,
            Body=None if content.content_sid else content.text,
            ContentSid=content.content_sid,
            ContentVariables=content.content_sid and content.variables and json.dumps(content.variables),
            ValidityPeriod=envelope.expires_at and call.get_time_to_live(MAX_VALIDITY_SECONDS),
            StatusCallback=_build_status_callback_url(call.callback_url, envelope.id),
        )
        reply = await self._post_message(call, form)
        if reply.status == 400 and text_field(reply, "code") == _BAD_CALLBACK_URL:
            # The callback URL is not public, as in local development. Send the message without receipts.
            log.warning("provider.no_receipts", fix="set TOCSIN_PUBLIC_URL to a URL that Twilio can reach")
            call.check_approval()
            reply = await self._post_message(call, drop_empty(**form | {"StatusCallback": None}))
        if reply.ok and text_field(reply, "status") not in ("failed", "undelivered"):
            return require_message_id(reply, text_field(reply, "sid"))
        code = text_field(reply, "code") or text_field(reply, "error_code")
        error = describe(reply, code, text_field(reply, "message") or text_field(reply, "error_message"))
        if is_inconclusive(reply.status):
            return api_failure(reply, error)
        if code in _SENDER_REJECTED_CODES:
            return SenderRejected(error)
        if code == _OPTED_OUT:
            return DeadAddress(error, "opt_out")
        if code in _INVALID_ADDRESS_CODES:
            return DeadAddress(error)
        if code in _ACCOUNT_ERROR_CODES:
            return AccountFault(error)
        if code in _THROTTLING_CODES:
            return Retry(error, parse_retry_after(reply), throttled=True)
        return api_failure(reply, error)

    def read_callback(self, callback: Callback) -> Iterator[Receipt]:
        if callback.body.count(b"&") >= _MAX_CALLBACK_FIELDS:
            raise BadSignature(f"a callback is limited to {_MAX_CALLBACK_FIELDS:,} fields")
        pairs = parse_qsl(callback.body.decode(errors="replace"), keep_blank_values=True)
        signature = callback.headers.get("x-twilio-signature", "").encode(errors="replace")
        if not any(
            hmac.compare_digest(signature, compute_signature(self._token, url, pairs))
            for url in _list_url_variants(callback.url)
        ):
            raise BadSignature("the signature does not match `auth_token` and the public URL")
        form = dict(pairs)
        if form.get("MessageStatus", "received") in ("received", "receiving"):
            yield self._parse_keyword_receipt(form)
        else:
            yield self._parse_status_receipt(
                form, dict(parse_qsl(urlsplit(callback.url).query)).get("message")
            )

    async def _post_message(self, call: Call, form: Json) -> OutboundResponse:
        settings = self.settings
        return await self.outbound.request(
            "POST",
            f"{settings.base_url}/2010-04-01/Accounts/{settings.account_sid}/Messages.json",
            headers={
                **build_basic_auth(settings.account_sid, self._token),
                "Content-Type": "application/x-www-form-urlencoded",
            },
            body=urlencode(form).encode(),
            timeout=call.remaining_seconds,
        )

    def _parse_keyword_receipt(self, form: dict[str, str]) -> Receipt:
        keyword = form.get("OptOutType") or form.get("Body", "")
        channel, address = _split_address(form["From"])
        # The signed text has no separators, so a replay could merge two fields to appear as a new report.
        is_intact = _MESSAGE_SID.fullmatch(form["MessageSid"]) and address.removeprefix("+").isdecimal()
        return Receipt(
            id=form["MessageSid"],
            channel=channel,
            address=address,
            report_type=parse_keyword(keyword) if is_intact else None,
            # A messaging service's numbers share one list of opt-outs.
            sender=self.settings.messaging_service_sid or _split_address(form["To"])[1],
        )

    def _parse_status_receipt(self, form: dict[str, str], message_id: str | None) -> Receipt:
        status, code = form["MessageStatus"], form.get("ErrorCode")
        channel, address = _split_address(form.get("To", ""))
        receipt = Receipt(
            id=f"{form['MessageSid']}/{status}",
            channel=channel,
            message_id=message_id,
            provider_message_id=form["MessageSid"],
            address=address,
        )
        if status in ("delivered", "read"):
            receipt.status, receipt.engagement = "delivered", "opened" if status == "read" else None
        elif status in ("undelivered", "failed"):
            receipt.status, receipt.error = "bounced", f"{status}: Twilio error {code}" if code else status
            if code == _OPTED_OUT:
                receipt.report_type, receipt.sender = "opt_out", self.sender_id
            elif code in _INVALID_ADDRESS_CODES:
                receipt.report_type = "bounce"
        return receipt


def _build_status_callback_url(url: str | None, message_id: str) -> str | None:
    return url and f"{url}{'&' if '?' in url else '?'}message={message_id}"


def _split_address(address: str) -> tuple[Channel, str]:
    number = address.removeprefix("whatsapp:")
    return "sms" if number == address else "whatsapp", number


def _list_url_variants(url: str) -> list[str]:
    """Return `url` with and without its port, because Twilio may sign either form."""
    parts = urlsplit(url)
    host = parts.netloc.removesuffix(f":{parts.port}")
    port = parts.port or (443 if parts.scheme == "https" else 80)
    return [parts._replace(netloc=netloc).geturl() for netloc in (host, f"{host}:{port}")]
