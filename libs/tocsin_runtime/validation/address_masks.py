"""What a message's history records instead of its address: a masked form to show, and a digest to search by.

The digest has no key, so that services need no shared key and a key rotation cannot change it. It travels
only in events. The ledger stores a keyed hash of it.
"""

import re
from collections.abc import Sequence
from hashlib import blake2b
from typing import Any

from tocsin.models.channels import CHANNEL_SPECS
from tocsin_events.envelope import Envelope
from tocsin_runtime.validation.phone_forms import list_phone_forms

_ADDRESSED_CHANNELS = frozenset(name for name, spec in CHANNEL_SPECS.items() if spec.address)
_URL_HOST = re.compile(r"(?i:https?)://(?:[^/?#]*@)?([^/?#:]*)")


def mask_address(address: str) -> str:
    if url := _URL_HOST.match(address):
        # The user, the path and even the subdomain of a webhook URL can be its secret.
        labels = url[1].rsplit(".", 2)
        return f"***.{labels[1]}.{labels[2]}/***" if len(labels) == 3 else f"{url[1]}/***"
    mailbox, _, domain = address.rpartition("@")
    if mailbox:
        return f"{mailbox[0]}***@{domain}"
    return f"{address[:3]}***{address[-3:]}" if len(address) > 8 else "***"


def compute_address_digest(tenant: str, address: str) -> int:
    """Return a 48-bit digest that is equal for all letter cases and phone number forms of `address`."""
    canonical = list_phone_forms(address)[0].casefold()
    return int.from_bytes(blake2b(f"{tenant}\0{canonical}".encode(), digest_size=6).digest())


def build_address_details(envelope: Envelope, to: Sequence[str]) -> dict[str, Any]:
    """Return the address fields of an Outcome for a message to `to`. A message to devices has none."""
    if not to or envelope.channel not in _ADDRESSED_CHANNELS:
        return {}
    return {"address": mask_address(to[0]), "address_digest": compute_address_digest(envelope.tenant, to[0])}
