"""Maps a person who signed in with OpenID Connect to their role in each tenant."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from sqlmodel import col, or_, select

from tocsin.models.admin import ROLE_SCOPES, ROLES, fold_email_case
from tocsin_admin.tables import MemberRow, TenantRow
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.security.tokens import Credential
from tocsin_runtime.settings import OidcSettings

_EXCLUDE_TENANT = """
UPDATE sessions SET identity = identity || jsonb_build_object(
    'excluded_tenants', (coalesce(identity->'excluded_tenants', '[]') - $1::text) || to_jsonb($1::text))
WHERE identity->>'email' = $2 OR identity->'groups' ? $3
"""


class Identity(NamedTuple):
    issuer: str
    subject: str
    email: str | None
    """None unless the provider has verified the address."""
    groups: list[str]
    excluded_tenants: Sequence[str] = ()
    """The tenants that removed a matching member during this session. They need a new sign-in."""

    @property
    def name(self) -> str:
        return self.email or self.subject


def parse_identity(
    id_token: Mapping[str, Any], userinfo: Mapping[str, Any], settings: OidcSettings
) -> Identity:
    """Build an identity from validated claims. A provider may put a claim in either mapping."""
    # `email_verified` applies only to the address beside it. Amazon Cognito sends it as a string.
    verified_emails = [
        fold_email_case(claims["email"])
        for claims in (id_token, userinfo)
        if isinstance(claims.get("email"), str) and claims.get("email_verified") in (True, "true")
    ]
    claim = id_token.get(settings.groups_claim) or userinfo.get(settings.groups_claim)
    groups = [group for group in (claim if isinstance(claim, list) else [claim]) if isinstance(group, str)]
    return Identity(settings.issuer, id_token["sub"], next(iter(verified_emails), None), groups)


async def fetch_memberships(db: Queries, identity: Identity) -> dict[str, MemberRow]:
    """Return, by tenant id, the member with the highest role among those that match `identity`."""
    matches = or_(
        col(MemberRow.email).in_([identity.email] if identity.email else []),
        col(MemberRow.group_name).in_(identity.groups),
    )
    active_tenants = select(TenantRow.id).where(
        ~col(TenantRow.deleted), col(TenantRow.id).not_in(identity.excluded_tenants)
    )
    rows = await db.fetch_all(select(MemberRow).where(matches, col(MemberRow.tenant).in_(active_tenants)))
    return {row.tenant: row for row in sorted(rows, key=lambda row: (row.tenant, ROLES.index(row.role)))}


async def end_member_sessions(db: Queries, member: MemberRow) -> None:
    """End the access to `member.tenant` of every session that matches `member`.

    A session that shows another tenant continues there, so that one tenant cannot sign out another's members.
    """
    await db.execute(_EXCLUDE_TENANT, member.tenant, member.email, member.group_name)


def build_credential(member: MemberRow, identity: Identity) -> Credential:
    return Credential(
        member.credential_id,
        member.tenant,
        ROLE_SCOPES[member.role],
        member=identity.name,
        is_tenant_admin=member.role == "admin",
    )
