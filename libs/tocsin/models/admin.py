"""Tenants, keys, members, recipient tokens and the test clock."""

import re
from collections.abc import Iterable
from datetime import timedelta
from typing import Annotated, Literal, Self, get_args

from pydantic import AfterValidator, Field, model_validator

from tocsin.models.base import Duration, Id, Key, Model, SingleLineText, Timestamp

Scope = Literal["trigger", "read", "manage", "tokens", "recipients", "support"]
SCOPES: tuple[Scope, ...] = get_args(Scope)
FULL_ACCESS_SCOPES: tuple[Scope, ...] = ("trigger", "read", "manage")
_INCLUDED_SCOPES: dict[str, tuple[Scope, ...]] = {
    "manage": ("read", "tokens", "recipients", "support"),
    "support": ("read",),
}

Role = Literal["viewer", "support", "editor", "admin"]
ROLES: tuple[Role, ...] = get_args(Role)
"""In ascending order of access. Each role includes the previous ones."""
ROLE_SCOPES: dict[Role, tuple[Scope, ...]] = {
    "viewer": ("read",),
    "support": ("support",),
    "editor": ("trigger", "manage"),
    "admin": ("trigger", "manage"),
}


def expand_scopes(scopes: Iterable[str]) -> set[str]:
    """Return `scopes` and the scopes that they include."""
    return {included for scope in scopes for included in (scope, *_INCLUDED_SCOPES.get(scope, ()))}


class Tenant(Model):
    name: SingleLineText | None = Field(default=None, description="The display name. Default: the id.")


class SavedTenant(Model):
    id: str
    name: str
    created_at: Timestamp


class KeyRequest(Model):
    tenant: Key
    scopes: list[Scope] = Field(min_length=1, max_length=10)
    name: SingleLineText | None = Field(default=None, description="A label that describes the key's purpose.")


class ApiKey(Model):
    id: str
    tenant: str
    scopes: list[Scope]
    name: str | None = None
    created_at: Timestamp


class NewKey(ApiKey):
    key: str = Field(description="Returned only in this response. Tocsin does not store it.")


def fold_email_case(address: str) -> str:
    """Lowercase only ASCII letters. `str.lower` would equate different addresses, as it maps U+212A to k."""
    return address.encode().lower().decode()


def _validate_member_email(address: str) -> str:
    if not re.fullmatch(r"[^@\s<>,;]+@[^@\s<>,;]+", address):
        raise ValueError("must be one email address, such as ana@example.com")
    return fold_email_case(address)


class Member(Model):
    tenant: Key | None = Field(default=None, description="Required if there is more than one tenant.")
    email: Annotated[SingleLineText, AfterValidator(_validate_member_email)] | None = Field(
        default=None, description="An address that the identity provider has verified. Case-insensitive."
    )
    group: SingleLineText | None = Field(
        default=None, description="A value of the identity provider's groups claim. Case-sensitive."
    )
    role: Role

    @model_validator(mode="after")
    def _require_email_or_group(self) -> Self:
        if (self.email is None) == (self.group is None):
            raise ValueError("set exactly one of `email` and `group`")
        return self


class SavedMember(Model):
    key: str
    tenant: str
    email: str | None = None
    group: str | None = None
    role: Role
    created_at: Timestamp


class TokenRequest(Model):
    recipient: Id
    workspace: Id | None = None
    manage_workspace: bool = Field(
        default=False, description="Whether the token may change the workspace's default preferences."
    )
    expires_after: Duration = timedelta(hours=1)

    @model_validator(mode="after")
    def _validate_expiry_and_workspace(self) -> Self:
        if not timedelta(seconds=1) <= self.expires_after <= timedelta(days=1):
            raise ValueError("expires_after must be from 1s to 24h; request a new token when one expires")
        if self.manage_workspace and self.workspace is None:
            raise ValueError("manage_workspace requires `workspace`")
        return self


class Token(Model):
    token: str
    expires_at: Timestamp


class ClockTime(Model):
    now: Timestamp


class ClockChange(ClockTime):
    run_timers: bool = Field(
        default=False,
        description="Stop at each timer before `now` until its work is done, instead of moving in one jump.",
    )
