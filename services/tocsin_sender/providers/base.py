"""The base class of all providers, and the values that are passed to it."""

import asyncio
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar

import structlog

from tocsin.models.base import Channel
from tocsin.models.provider_settings import ProviderSettings
from tocsin_events.messages import Delivery
from tocsin_runtime.outbound import ConnectError, NoResponseError, OutboundHttpClient, RequestBlockedError
from tocsin_sender.providers.redaction import redact_text, replace_control_characters
from tocsin_sender.providers.results import (
    RESULT_LABELS,
    Accepted,
    AccountFault,
    BadCallback,
    BadSignature,
    DeadAddress,
    DeliveryAbortedError,
    Receipt,
    Rejected,
    Result,
    Retry,
    Skipped,
    Unknown,
)

# `Call.deadline` precedes the provider's timeout by this margin, so that the step in progress times out
# first. Only that step can tell whether the request was already sent.
_DEADLINE_MARGIN_SECONDS = 0.25

_MAX_RETRY_AFTER_SECONDS = 86_400.0
_MAX_WARNINGS = 10

log = structlog.get_logger()

current_valid_until = ContextVar("current_valid_until", default=math.inf)
"""The default of `Call.valid_until`.

It is not a parameter of `Provider.send`, because plug-ins may override `send` with its existing signature.
"""

_MAX_EPOCH_SECONDS = 1e12


@dataclass(slots=True)
class ApprovalExpired(Retry):
    """Nothing was sent, because the policy approval expired during a wait inside the call."""

    error: str = "the policy approval expired while the call waited for a connection, token or attachment"
    address_only: bool = True


@dataclass(slots=True)
class Call:
    """The input of one attempt to send `delivery` to `address`."""

    delivery: Delivery
    address: str
    secrets: Sequence[str]
    callback_url: str | None
    deadline: float
    valid_until: float = field(default_factory=current_valid_until.get)
    """The monotonic time at which the policy approval expires."""

    @property
    def is_approval_expired(self) -> bool:
        return time.monotonic() > self.valid_until

    def check_approval(self) -> None:
        """Abort the call with ApprovalExpired if the policy approval has expired.

        Call this after any wait that precedes sending. The sender then requests a new approval.
        """
        if self.is_approval_expired:
            raise DeliveryAbortedError(ApprovalExpired())

    @property
    def remaining_seconds(self) -> float:
        return self.deadline - time.monotonic()

    @property
    def rendered_at(self) -> float:
        """The time of rendering, in epoch seconds. It does not change when the message is resent."""
        return (self.delivery.rendered_at or self.delivery.envelope.accepted_at).timestamp()

    def get_time_to_live(self, max_seconds: int) -> int:
        """Return the seconds until the message expires, from 1 to `max_seconds`.

        Vendors use this TTL to stop retrying, so that an expired message is not delivered.
        """
        expires_at = self.delivery.envelope.expires_at
        return (
            max(1, min(max_seconds, int(expires_at.timestamp() - time.time()))) if expires_at else max_seconds
        )


@dataclass(slots=True)
class Callback:
    """An unmodified HTTP request from a vendor's webhook."""

    url: str
    """The public URL that the provider called, with its query."""
    headers: Mapping[str, str]
    """The keys are lower-case header names."""
    body: bytes


_RENAMED_MEMBERS = {
    "endpoint": "get_endpoint",
    "private_parts": "get_redacted_values",
    "sends_from": "sender_id",
    "takes_callbacks": "supports_callbacks",
    "keeps_deadline": "enforces_deadline",
}


class Provider[S: ProviderSettings](ABC):
    """The base class of providers.

    A subclass implements `deliver`, and also `read_callback` if the vendor sends receipts. The constructor
    must not do I/O. It raises ValueError, with a message for the user, if a key cannot be parsed.
    """

    settings_model: ClassVar[type[ProviderSettings]] = ProviderSettings
    channels: ClassVar[tuple[Channel, ...]]
    concurrency: int = 64
    """The maximum number of concurrent calls to the provider, or to each endpoint (see `get_endpoint`)."""
    sender_id: str | None = None
    """The phone number or messaging service that sends the messages. An opt-out applies to this id."""
    supports_callbacks: bool = False
    receipt_poll_delay: float | None = None
    """The seconds from an accepted call to the first `poll_receipts`. None disables polling."""
    receipt_poll_batch_size: int = 100
    """The maximum number of ids in one call of `poll_receipts`."""
    enforces_deadline: bool = False
    """Whether `deliver` always returns by `Call.deadline`. If so, `send` does not set a second timer."""

    def __init_subclass__(cls) -> None:
        """Reject a subclass that defines a member under its old name in `_RENAMED_MEMBERS`.

        Such a member would be ignored, which could silently disable redaction or opt-outs.
        """
        super().__init_subclass__()
        for old_name, new_name in _RENAMED_MEMBERS.items():
            if old_name in vars(cls):
                raise TypeError(f"{cls.__name__}.{old_name} is no longer used; rename it to {new_name}")

    def __init__(self, settings: S, outbound: OutboundHttpClient) -> None:
        self.settings = settings
        self.outbound = outbound
        self.timeout = settings.timeout.total_seconds()

    async def send(
        self,
        delivery: Delivery,
        address: str = "",
        *,
        secrets: Sequence[str] = (),
        callback_url: str | None = None,
    ) -> Result:
        """Make one attempt and return its result within `timeout` seconds. Exceptions become results.

        `secrets` are the webhook signing secrets. `callback_url` is the URL to which the vendor should post
        receipts.
        """
        call = Call(
            delivery,
            address,
            secrets,
            callback_url,
            time.monotonic() + self.timeout - _DEADLINE_MARGIN_SECONDS,
        )
        result: Result
        try:
            async with nullcontext() if self.enforces_deadline else asyncio.timeout(self.timeout):
                result = await self.deliver(call)
        except DeliveryAbortedError as aborted:
            result = aborted.result
        except RequestBlockedError as error:
            result = Rejected(str(error)) if self.get_endpoint(address) else AccountFault(str(error))
        except ConnectError as error:
            result = Retry(str(error))
        except NoResponseError as error:
            result = Unknown(str(error))
        except TimeoutError:
            result = Unknown("the provider did not respond in time")
        except Exception as error:
            # Report only the exception's class, because its message may contain a secret.
            result = Unknown(f"{type(self).__name__} failed with {type(error).__name__}")
            log.error("provider.failed", message_id=delivery.envelope.id, error=result.error)
        return self.sanitize_result(result, address, secrets)

    def sanitize_result(self, result: Result, address: str, secrets: Sequence[str]) -> Result:
        """Return `result` with valid field types, and with `address` and all secrets redacted.

        A provider may copy any value from a response, and event constructors do not validate types.
        """
        if isinstance(result, Accepted):
            warnings = result.warnings and [
                redact_text(str(warning), (address, *self.settings.get_secrets().values()))
                for warning in result.warnings[:_MAX_WARNINGS]
            ]
            return Accepted(_sanitize_identifier(result.provider_message_id), warnings or ())
        if isinstance(result, Skipped):
            return Skipped(redact_text(str(result.reason)))
        if type(result) not in RESULT_LABELS and not isinstance(result, ApprovalExpired):
            return Unknown(f"{type(self).__name__} failed with TypeError")
        try:
            if isinstance(result, DeadAddress) and result.report_type not in (
                "bounce",
                "opt_out",
                "dead_device",
            ):
                return Rejected(f"{type(self).__name__} returned DeadAddress with an invalid `report_type`")
            if isinstance(result, Retry | Unknown) and (after := result.after) is not None:
                result.after = None  # `after` remains None if `float` raises.
                result.after = min(max(0.0, float(after)), _MAX_RETRY_AFTER_SECONDS)
            redacted_values = (
                *self.settings.get_secrets().values(),
                *secrets,
                *self.get_redacted_values(address),
            )
            result.error = redact_text(str(result.error), redacted_values)
        except Exception as error:
            # Redaction failed, so keep the result type and replace the error text.
            result.error = f"{type(self).__name__} failed with {type(error).__name__} in reporting an error"
        return result

    async def parse_receipts(self, callback: Callback) -> list[Receipt]:
        """Verify and parse `callback`.

        Raise BadSignature or BadCallback if it is invalid, and OutboundError if it cannot be verified now.
        """
        try:
            receipts = [
                receipt
                for receipt in await self.load_receipts(callback)
                if receipt.has_effect or receipt.nonce
            ]
            for receipt in receipts:
                sanitize_receipt(receipt, self, str(receipt.address or ""))
        except ValueError, LookupError, TypeError, AttributeError, OverflowError:
            raise BadCallback("the callback body does not match the provider's documented format") from None
        return receipts

    @abstractmethod
    async def deliver(self, call: Call) -> Result:
        """Send `call.delivery` to `call.address`.

        This may raise DeliveryAbortedError or an error of the outbound client. `send` converts both to
        results.
        """

    def read_callback(self, callback: Callback) -> Iterable[Receipt]:
        raise BadSignature("this provider type does not support callbacks")

    async def load_receipts(self, callback: Callback) -> Iterable[Receipt]:
        """Override this instead of `read_callback` if verifying `callback` needs I/O."""
        return self.read_callback(callback)

    async def poll_receipts(self, provider_message_ids: Sequence[str]) -> Iterable[Receipt]:
        """Return a receipt, with `provider_message_id` set, for each id whose receipt is ready.

        The sender fills in the message and the address. It polls the other ids again, or all ids if this
        raises an exception, for up to 24 hours.
        """
        return ()

    def get_endpoint(self, address: str) -> str | None:
        """Return the endpoint's name if `address` determines which server is called, or else None.

        The name may be a secret URL. Failures of an endpoint do not count against the provider's circuit
        breaker.
        """
        return None

    def get_redacted_values(self, address: str) -> Iterable[str]:
        """Return the forms of `address` that must be redacted from error messages."""
        return (address,)

    async def close(self) -> None:
        """Close the provider's connections. Calls in flight must still be able to finish."""
        return


def sanitize_receipt(receipt: Receipt, provider: Provider[Any], address: str) -> None:
    """Give the fields of `receipt` valid types, and redact `address` and all secrets from its error."""
    receipt.id = _sanitize_identifier(receipt.id) or ""
    receipt.message_id = _sanitize_identifier(receipt.message_id)
    receipt.provider_message_id = _sanitize_identifier(receipt.provider_message_id)
    receipt.address = _sanitize_identifier(receipt.address)
    receipt.sender = _sanitize_identifier(receipt.sender)
    redacted_values = (*provider.settings.get_secrets().values(), *provider.get_redacted_values(address))
    receipt.error = redact_text(str(receipt.error), redacted_values) if receipt.error else None
    # This comparison also discards NaN.
    receipt.occurred_at = receipt.occurred_at if 0 < (receipt.occurred_at or 0) < _MAX_EPOCH_SECONDS else None


def _sanitize_identifier(value: object) -> str | None:
    return replace_control_characters(str(value))[:320] if value else None
