"""Matching of addresses against suppression entries. An entry is one address, or `*@domain` for email."""

from tocsin_runtime.validation.addresses import AddressNormalizer
from tocsin_runtime.validation.phone_forms import list_phone_forms

DOMAIN_PREFIX = "*@"


def parse_pattern(normalizer: AddressNormalizer, channel: str, text: str) -> str:
    """Normalize the entry `text`. Raise ValueError for an invalid address or an unsupported wildcard."""
    text = text.strip()
    is_email = channel == "email"
    literal = text.removeprefix(DOMAIN_PREFIX) if is_email else text
    if "*" in literal or (is_email and text.startswith(("@", "%@"))):
        raise ValueError("the only supported wildcard is an entire email domain, written as *@example.com")
    return normalizer.normalize_for_channel(channel, text)


def escape_address(address: str) -> str:
    """Quote a mailbox that is literally named `*`, so that its bounce cannot suppress the entire domain."""
    return f'"*"{address[1:]}' if address.startswith(DOMAIN_PREFIX) else address


def list_patterns(channel: str, address: str) -> tuple[str, ...]:
    """Return the entries that can match the normalized `address`."""
    if channel == "email":
        return escape_address(address), DOMAIN_PREFIX + address.rpartition("@")[2]
    return list_phone_forms(address)


def is_match(channel: str, address: str, pattern: str, reason: str) -> bool:
    """Return whether an entry for `pattern`, from `list_patterns`, suppresses `address`.

    A bounce does not apply to the alternative form of a phone number, which may be deliverable.
    """
    return channel == "email" or pattern == address or reason != "bounce"
