"""Matching of addresses against the tenant setting `delivery_allowlist`.

An address is parsed as the sender parses it, so the destination that matches is the one that is contacted.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from urllib.parse import unquote

lazy import idna

from tocsin.models.channels import CHANNEL_SPECS
from tocsin.models.provider_settings import split_mailbox
from tocsin.models.recipients import Subscription
from tocsin.models.settings import TenantSettings, get_pattern_format
from tocsin_runtime.validation.phone_forms import list_phone_forms
lazy from tocsin_runtime.outbound.errors import RequestBlockedError
lazy from tocsin_runtime.outbound.request_validation import validate_request

NOT_ALLOWLISTED = "not_allowlisted"

_PHONE_NUMBER = re.compile(r"\+[0-9]+")
# The HTTP client resolves plain dot segments. Some servers also resolve encoded ones, and `..;`.
_PARENT_SEGMENT = re.compile(r"[/\\]\.\.(?:[/\\;]|$)")


def _parse_email(text: str) -> tuple[str, str]:
    """Return the local part and the ASCII domain. Only ASCII is lowercased, because U+212A would become k."""
    local_part, _, domain = split_mailbox(text)[1].partition("@")
    ascii_domain = domain if domain.isascii() else idna.encode(domain, uts46=True).decode()
    return local_part.encode().lower().decode(), ascii_domain.lower()


def _parse_url(text: str) -> tuple[str, str]:
    """Return the URL's origin and path, and its query."""
    try:
        url, host, port = validate_request("POST", text)
    except RequestBlockedError as error:
        raise ValueError(str(error)) from None
    return f"{url.scheme}://[{host}]:{port}{url.path}", url.query_string or ""


class Allowlist:
    def __init__(self, patterns: Iterable[str]) -> None:
        self._emails: set[tuple[str, str]] = set()
        self._urls: set[tuple[str, str]] = set()
        self._literals: set[str] = set()
        self._url_prefixes: tuple[str, ...] = ()
        self._phone_prefixes: tuple[str, ...] = ()
        for pattern in patterns:
            with suppress(ValueError):  # No message can be sent to an unparsable address.
                self._add_pattern(pattern)

    def _add_pattern(self, pattern: str) -> None:
        match get_pattern_format(pattern), pattern.endswith("*"):
            case "email", _:
                self._emails.add(_parse_email(pattern))
            case "url", True:
                self._url_prefixes += (_parse_url(pattern[:-1])[0],)
            case "url", False:
                self._urls.add(_parse_url(pattern))
            case "phone", True:
                self._phone_prefixes += (pattern[:-1],)
            case _:
                self._literals.update(list_phone_forms(pattern))

    def allows_address(self, channel: str, address: str) -> bool:
        """Return whether `channel` may send to `address`. A channel without addresses is not external."""
        spec = CHANNEL_SPECS[channel]
        try:
            match spec.address.format if spec.address else channel:
                case "email":
                    return self._allows_email(address)
                case "phone":
                    is_number = bool(_PHONE_NUMBER.fullmatch(address))
                    return is_number and (
                        address in self._literals or address.startswith(self._phone_prefixes)
                    )
                case "url":
                    return self._allows_url(address)
                case "id_or_url" if "://" in address:
                    return self._allows_url(address)
                case "web_push":
                    return self._allows_url(Subscription.from_stored_json(address).endpoint)
        except ValueError:
            return False
        return not spec.needs_address or address in self._literals

    def _allows_email(self, address: str) -> bool:
        local_part, domain = _parse_email(address)
        # A mail server may relay `ana%other.example@domain` and `other.example!ana@domain` to other.example.
        is_routed = "%" in local_part or "!" in local_part
        return not is_routed and not self._emails.isdisjoint([(local_part, domain), ("*", domain)])

    def _allows_url(self, address: str) -> bool:
        location, query = _parse_url(address)
        if (location, query) in self._urls:
            return True
        return location.startswith(self._url_prefixes) and not _PARENT_SEGMENT.search(unquote(location))


_compile_patterns = lru_cache(256)(Allowlist)


def get_allowlist(settings: TenantSettings) -> Allowlist | None:
    """Return None if the tenant may send to any address."""
    patterns = settings.delivery_allowlist
    return None if patterns is None else _compile_patterns(tuple(patterns))
