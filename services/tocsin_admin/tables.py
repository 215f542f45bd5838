"""The admin service's tables."""

from datetime import datetime

from sqlalchemy.orm import registry
from sqlmodel import Field, SQLModel

from tocsin.models.admin import Role, Scope
from tocsin.models.base import Json
from tocsin_runtime.database.columns import (
    bigint_column,
    bytea_column,
    jsonb_column,
    primary_key_column,
    text_column,
)


class AdminTable(SQLModel, registry=registry()):
    pass


class TenantRow(AdminTable, table=True):
    """A tenant. The row of a deleted tenant remains, because its id stays revoked in every service."""

    __tablename__ = "tenants"

    id: str = primary_key_column()
    name: str = text_column()
    created_at: datetime
    deleted: bool = False


class KeyRow(AdminTable, table=True):
    """The name and scopes of an API key. The key itself is not stored."""

    __tablename__ = "keys"

    id: str = primary_key_column()
    tenant: str = text_column(index=True)
    name: str | None = text_column()
    scopes: list[Scope] = jsonb_column()
    created_at: datetime


class MemberRow(AdminTable, table=True):
    """The role of one email address or one group in a tenant."""

    __tablename__ = "members"

    tenant: str = primary_key_column()
    key: str = primary_key_column()
    email: str | None = text_column(index=True)
    group_name: str | None = text_column(index=True)
    role: Role = text_column()
    credential_id: str = text_column()
    """The key id of the member's API calls. Any change revokes it, and the tokens created with it."""
    created_at: datetime


class SettingsRow(AdminTable, table=True):
    __tablename__ = "settings"

    tenant: str = primary_key_column()
    version: int = bigint_column()
    overrides: Json = jsonb_column()
    """Only the settings that the tenant has set explicitly."""


class SessionRow(AdminTable, table=True):
    """A browser that is signed in to the console."""

    __tablename__ = "sessions"

    token_hash: bytes = bytea_column(primary_key=True)
    """The hash of the secret in the session cookie."""
    key_id: str = text_column()
    key_tenant: str = text_column()
    """The tenant of the key that was used to sign in, or "" for the admin key."""
    scopes: list[Scope] = jsonb_column()
    identity: Json | None = jsonb_column()
    """The `Identity` of a member's session, which has no key."""
    active_tenant: str = text_column()
    """The tenant whose data the console displays."""
    expires_at: datetime = Field(index=True)


class UsedLinkRow(AdminTable, table=True):
    """A single-use sign-in link that has been used. The row is deleted when the link expires."""

    __tablename__ = "used_links"

    id: str = primary_key_column()
    expires_at: datetime = Field(index=True)


class FormSubmissionRow(AdminTable, table=True):
    """A console form that has been submitted. The row expires with its session."""

    __tablename__ = "form_submissions"

    fingerprint: bytes = bytea_column(primary_key=True)
    """A keyed hash of the form's URL and fields."""
    encrypted_headers: bytes | None = bytea_column()
    submitted_at: datetime
    expires_at: datetime = Field(index=True)
