"""The input of the rules (`EvaluationContext`) and their result (`Allow`, `Defer` or `Deny`)."""

from collections.abc import Collection, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

from tocsin.models.base import Json
from tocsin.models.policy import Cap, Category
from tocsin.models.settings import TenantSettings
from tocsin.models.statuses import Status
from tocsin.models.workflows import Frequency, Workflow
from tocsin_events.device_addresses import build_device_address
from tocsin_events.envelope import Envelope
from tocsin_events.runs import PolicyRequest
from tocsin_policy.preferences.resolution import PreferenceLayer
from tocsin_runtime.shared_data.references import EMPTY_RESOLVER, DataResolver
from tocsin_runtime.validation.allowlist import Allowlist, get_allowlist


class Allow(NamedTuple):
    """Send the message now. `rule` is the explanation that the message's timeline shows."""

    rule: str


class Defer(NamedTuple):
    """Hold the message until `release_at`, or until the policy changes if `release_at` is None."""

    reason: str
    rule: str
    release_at: datetime | None = None
    digest: Frequency | None = None
    """The frequency of the digest that the message is held for, if any."""


class Deny(NamedTuple):
    """Do not send the message, and record the final `status`."""

    status: Status
    reason: str
    rule: str


Decision = Allow | Defer | Deny


class ActivePause(NamedTuple):
    """A pause that is in effect, or a discarded pause that can still cancel a pending message."""

    name: str
    scope: Json
    """A serialized `tocsin.models.policy.Pause`."""
    discarded_at: int | None


class SuppressionMatch(NamedTuple):
    reason: str
    sender: str
    """The sending number that the suppression is limited to, or an empty string."""
    expires_at: datetime | None


@dataclass(slots=True)
class TenantContext:
    revision: int
    settings: TenantSettings
    preferences: Json | None
    categories: Mapping[str, Category]
    pauses: Sequence[ActivePause]
    has_suppressions: bool
    stops: MutableMapping[tuple[str, str], str] = field(default_factory=dict)
    """Stop reasons by trigger id and recipient id. An empty recipient id matches all recipients."""
    allowlist: Allowlist | None = field(init=False)

    def __post_init__(self) -> None:
        self.allowlist = get_allowlist(self.settings)


@dataclass(slots=True)
class RecipientContext:
    """A recipient's data, resolved for the workspace of one message."""

    is_known: bool
    profile: Json
    """The profile with the run's overrides, `id` and the effective `time_zone`."""
    stored_email: str | None
    workspace: Json | None
    layers: Sequence[PreferenceLayer]
    """The preference documents that apply, highest precedence first."""
    devices: Sequence[Sequence[str]]
    """The channel, address and provider key of each device."""

    @property
    def time_zone(self) -> str:
        time_zone: str = self.profile["time_zone"]
        return time_zone


@dataclass(slots=True)
class EvaluationContext:
    """One message and the data that the rules read.

    The caller sets the fields before `tenant`, and `loader.load_contexts` sets the others.
    """

    envelope: Envelope
    workflow: Workflow
    request: PolicyRequest | None = None
    """None in a recheck, which does not evaluate the step condition or the frequency cap again."""
    condition: str | None = None
    to: list[str] = field(default_factory=list)
    copies: Sequence[str] = ()
    """In a recheck, the mailboxes in the email's `cc` and `bcc`."""
    in_digest: bool = False
    """True for an item of a due digest. Quiet hours and send windows apply to the digest, not the item."""
    digest_envelope: Envelope | None = None
    """In a recheck, the envelope of the digest that contains this item.

    The digest's envelope determines the item's address, and which discarded pauses apply to the item.
    """

    is_for_workspace: bool = False
    """True for a `to: workspace` step in a recipient's run. The workspace's message has its own context."""

    tenant: TenantContext = field(init=False)
    recipient: RecipientContext = field(init=False)
    is_required: bool = False
    """True if the message's category is required and the message is not marketing."""
    suppressions: Mapping[str, Sequence[SuppressionMatch]] | None = None
    """The matching suppressions by address."""
    suppressed_copies: list[str] | None = None
    muted_subjects: Collection[str] = ()
    """The recipient's mutes that can match the message or its batch items. Empty if `is_required`."""
    data_resolver: DataResolver = EMPTY_RESOLVER
    """Resolves the shared data that `condition` reads."""
    cap: Cap | None = None
    cap_usage: dict[str, datetime] | None = None
    """Approval times by message id. Contexts with the same recipient and category share this dict."""

    def _list_active_suppressions(self, address: str, now: datetime) -> list[SuppressionMatch]:
        matches = self.suppressions.get(address, ()) if self.suppressions else ()
        return [match for match in matches if not match.expires_at or match.expires_at > now]

    def find_blocking_suppression(self, address: str, now: datetime) -> SuppressionMatch | None:
        for match in self._list_active_suppressions(address, now):
            if not match.sender and not (self.is_required and match.reason == "complaint"):
                return match
        return None

    def filter_by_allowlist(self, addresses: Iterable[str]) -> list[str]:
        allowlist, channel = self.tenant.allowlist, self.envelope.channel
        return [
            address for address in addresses if not allowlist or allowlist.allows_address(channel, address)
        ]

    def list_deliverable_addresses(self, now: datetime) -> list[str]:
        """Return the addresses that are not suppressed. A device's address includes its provider key."""
        addresses = self.to
        if self.suppressions:
            addresses = [address for address in addresses if not self.find_blocking_suppression(address, now)]
        if self.envelope.channel != "push":
            return addresses
        providers = {address: provider for _, address, provider in self.recipient.devices}
        return [build_device_address(address, providers.get(address)) for address in addresses]

    def list_opted_out_senders(self, now: datetime) -> list[str] | None:
        """Return the sending numbers that the recipient has opted out of.

        The sender service enforces these opt-outs, because it selects the sending number.
        """
        if not self.suppressions:
            return None
        matches = (match for address in self.to for match in self._list_active_suppressions(address, now))
        return sorted({match.sender for match in matches} - {""}) or None
