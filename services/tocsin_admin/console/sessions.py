"""Console sessions. A session has the access of its key or its member, which is checked on every request."""

import secrets
from datetime import UTC, datetime, timedelta

from fastapi import Request, Response
from sqlmodel import select

from tocsin.models.admin import FULL_ACCESS_SCOPES, SCOPES
from tocsin_admin.members import Identity, build_credential, fetch_memberships
from tocsin_admin.tables import SessionRow
from tocsin_runtime.background.cleaner import delete_batch
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.runtime import Runtime
from tocsin_runtime.security.tokens import Credential

_SESSION_COOKIE = "tocsin_session"
_LIFETIME = timedelta(hours=12)


def set_cookie(runtime: Runtime, response: Response, name: str, value: str, max_age: int) -> None:
    secure = runtime.settings.public_url.startswith("https:")
    response.set_cookie(name, value, max_age, path="/console", secure=secure, httponly=True, samesite="lax")


async def create_session(
    runtime: Runtime, response: Response, principal: Credential | Identity, active_tenant: str
) -> None:
    secret = secrets.token_urlsafe(32)
    # A member's session stores a key without scopes, because an empty `key_tenant` means the admin key.
    key = principal if isinstance(principal, Credential) else Credential("", active_tenant)
    await runtime.db.upsert(
        SessionRow(
            token_hash=runtime.vault.hash("session", secret),
            key_id=key.id,
            key_tenant=key.tenant,
            scopes=[scope for scope in SCOPES if scope in key.scopes],
            identity=principal._asdict() if isinstance(principal, Identity) else None,
            active_tenant=active_tenant,
            expires_at=datetime.now(UTC) + _LIFETIME,
        )
    )
    # The cookie is signed, so that replacing TOCSIN_SECRET_KEY invalidates sessions as well as keys.
    cookie = runtime.keys.sign("session", secret)
    set_cookie(runtime, response, _SESSION_COOKIE, cookie, int(_LIFETIME.total_seconds()))


async def _resolve_credential(runtime: Runtime, session: SessionRow) -> Credential | None:
    if session.identity:
        identity = Identity(**session.identity)
        if identity.issuer != runtime.settings.oidc.issuer:
            return None
        member = (await fetch_memberships(runtime.db, identity)).get(session.active_tenant)
        return build_credential(member, identity) if member else None
    if await runtime.definitions.is_revoked(runtime.db, Credential(session.key_id, session.key_tenant)):
        return None
    if session.key_tenant:
        return Credential(session.key_id, session.key_tenant, tuple(session.scopes))
    return Credential(session.key_id, session.active_tenant, FULL_ACCESS_SCOPES, is_tenant_admin=True)


async def find_session(runtime: Runtime, request: Request) -> tuple[SessionRow, Credential] | None:
    """Return the session of `request`, and its current credential for its active tenant."""
    if not (fields := runtime.keys.unsign("session", request.cookies.get(_SESSION_COOKIE, ""))):
        return None
    token_hash = runtime.vault.hash("session", *fields)
    session = await runtime.db.fetch_first(select(SessionRow).where(SessionRow.token_hash == token_hash))
    if not session or session.expires_at < datetime.now(UTC):
        return None
    credential = await _resolve_credential(runtime, session)
    return (session, credential) if credential else None


async def end_session(runtime: Runtime, response: Response, session: SessionRow) -> None:
    await runtime.db.execute("DELETE FROM sessions WHERE token_hash = $1", session.token_hash)
    set_cookie(runtime, response, _SESSION_COOKIE, "", 0)


def compute_csrf_token(runtime: Runtime, session: SessionRow) -> str:
    """Return a CSRF token that is bound to `session` and its active tenant.

    A form that was loaded before the session switched tenants therefore cannot modify the new tenant.
    """
    return runtime.vault.hash("csrf", session.token_hash.hex(), session.active_tenant).hex()


async def delete_expired_sessions(tx: Transaction) -> int:
    return sum([await delete_batch(tx, table, "expires_at < now()") for table in ("sessions", "used_links")])
