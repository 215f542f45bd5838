"""Converts an address, as a person types it, to the hash that the ledger stores."""

import re
from contextlib import suppress

from tocsin_ledger.write.recorder import hash_address_digest
from tocsin_runtime.http.problems import build_field_error
from tocsin_runtime.runtime import Runtime
from tocsin_runtime.validation.address_masks import compute_address_digest
lazy from tocsin_runtime.validation.addresses import AddressNormalizer

_PHONE_PATTERN = re.compile(r"(tel:)?\+?[\d\s().-]+")
_CHAT_ID_PATTERN = re.compile(r"-?[1-9]\d*")
_IS_STORED = "SELECT TRUE FROM entries WHERE tenant = $1 AND address_hash = $2 LIMIT 1"


def list_address_candidates(normalizer: AddressNormalizer, text: str) -> list[str]:
    """Return the normalized addresses that `text` can mean. Raise ValueError for an invalid phone number."""
    text = text.strip()
    if _CHAT_ID_PATTERN.fullmatch(text):
        # Bare digits are a chat id, a national number, or an international one whose `+` a URL lost.
        with suppress(ValueError):
            return [text, normalizer.normalize_phone(text), f"+{text}"]
        return [text, f"+{text}"]
    if _PHONE_PATTERN.fullmatch(text):
        return [normalizer.normalize_phone(text)]
    with suppress(ValueError):
        return [normalizer.normalize_email(text)]
    return [text]


async def resolve_address_hash(runtime: Runtime, tenant: str, text: str) -> int:
    """Return the hash of the first candidate address of `text` that has messages, or else of the last."""
    settings = await runtime.definitions.get_settings(runtime.db, tenant)
    normalizer = AddressNormalizer(settings.phone_region, runtime.settings.development)
    try:
        addresses = list_address_candidates(normalizer, text)
    except ValueError as error:
        raise build_field_error("address", str(error)) from None
    hashes = [hash_address_digest(runtime.vault, compute_address_digest(tenant, item)) for item in addresses]
    for address_hash in hashes[:-1]:
        if await runtime.db.fetchval(_IS_STORED, tenant, address_hash):
            return address_hash
    return hashes[-1]
