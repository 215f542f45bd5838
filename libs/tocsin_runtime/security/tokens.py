"""API keys, recipient tokens and link tokens. All are signed, so every service can verify them locally."""

import base64
import hmac
import time
from dataclasses import astuple, dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic_core import from_json, to_json

from tocsin.models.admin import Scope
from tocsin_runtime.settings import Settings

ALL_KEYS = "*"
"""Revoking this key id revokes every key and token of a tenant."""
EVERY_CATEGORY = "*"
"""The `category` of a link that unsubscribes from all categories."""
ADMIN_KEY_ID = "admin"

_PREFIX = "tocsin_"
_SIGNATURE_LENGTH = 24  # 144 bits


@dataclass(frozen=True, slots=True)
class Credential:
    """The verified claims of an API key or a recipient token."""

    id: str
    """The key's id. For a recipient token, the id of the key that issued it."""
    tenant: str = ""
    """Empty for the admin key."""
    scopes: tuple[str, ...] = ()
    recipient: str | None = None
    workspace: str | None = None
    manage_workspace: bool = False
    expires_at: float | None = None
    member: str | None = None
    """The verified email address, or else the OIDC subject, of the member that the console acts for."""
    is_tenant_admin: bool = False
    """Whether the credential may manage its tenant's members and keys. An API key never may."""

    @property
    def actor(self) -> str:
        """The identity for the audit log: `admin`, `key:ID`, `member:EMAIL` or `recipient:ID`."""
        if self.recipient is not None:
            return f"recipient:{self.recipient}"
        if self.member:
            return f"member:{self.member}"
        return "admin" if self.id == ADMIN_KEY_ID else f"key:{self.id}"


class UnsubscribeClaims(NamedTuple):
    """The claims of a link token, which opens the preference page or unsubscribes from `category`."""

    tenant: str
    recipient: str
    workspace: str | None = None
    category: str | None = None
    marketing: bool = False


def _encode_base64url(raw: bytes) -> str:
    return base64.urlsafe_b64encode(raw).decode().rstrip("=")


class TokenSigner:
    def __init__(self, settings: Settings) -> None:
        self._secrets = settings.secret_keys
        self._parse_credential_cached = lru_cache(4096)(self._parse_credential)

    def sign(self, purpose: str, *fields: Any) -> str:
        """Return a URL-safe token that is valid only for `purpose`. `fields` are signed, not encrypted."""
        payload = _encode_base64url(to_json(fields))
        return payload + self._compute_signature(self._secrets[0], purpose, payload)

    def unsign(self, purpose: str, token: str) -> list[Any] | None:
        """Return the fields of `token`, or None unless a current or old key signed it for `purpose`."""
        payload, signature = token[:-_SIGNATURE_LENGTH], token[-_SIGNATURE_LENGTH:]
        if token.isascii() and any(
            hmac.compare_digest(signature, self._compute_signature(key, purpose, payload))
            for key in self._secrets
        ):
            fields: list[Any] = from_json(base64.urlsafe_b64decode(payload + "=="))
            return fields
        return None

    @staticmethod
    def _compute_signature(secret: bytes, purpose: str, payload: str) -> str:
        return _encode_base64url(hmac.digest(secret, f"{purpose}.{payload}".encode(), "sha256"))[
            :_SIGNATURE_LENGTH
        ]

    def issue_admin_key(self) -> str:
        return self.issue_api_key(ADMIN_KEY_ID, "", [])

    def issue_api_key(self, id: str, tenant: str, scopes: list[Scope]) -> str:
        return _PREFIX + self.sign("key", id, tenant, scopes)

    def issue_internal_key(self, credential: Credential) -> str:
        """Return a key with all the claims of `credential`, for the admin service's calls to the API."""
        return _PREFIX + self.sign("key", *astuple(credential))

    def issue_recipient_token(
        self,
        issuer: Credential,
        recipient: str,
        workspace: str | None,
        manage_workspace: bool,
        expires_at: int,
    ) -> str:
        fields = issuer.id, issuer.tenant, (), recipient, workspace, manage_workspace, expires_at
        return _PREFIX + self.sign("key", *fields)

    def verify(self, bearer: str) -> Credential | None:
        """Return the claims of `bearer`, or None if it is invalid or expired. Revocation is not checked."""
        credential = self._parse_credential_cached(bearer) if len(bearer) < 4096 else None
        is_expired = credential and credential.expires_at and credential.expires_at < time.time()
        return None if is_expired else credential

    def _parse_credential(self, bearer: str) -> Credential | None:
        fields = self.unsign("key", bearer.removeprefix(_PREFIX))
        return Credential(fields[0], fields[1], tuple(fields[2]), *fields[3:]) if fields else None

    def issue_link_token(self, link: UnsubscribeClaims) -> str:
        return self.sign("link", *link)

    def verify_link(self, token: str) -> UnsubscribeClaims | None:
        fields = self.unsign("link", token)
        return UnsubscribeClaims(*fields) if fields else None
