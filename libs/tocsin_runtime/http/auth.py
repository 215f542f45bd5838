"""Authentication and authorization. A route declares its access rule by the type of `caller`."""

import asyncio
import re
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Depends, Request
from fastapi.security import HTTPBearer

from tocsin.models.admin import SCOPES, Scope, expand_scopes
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.http.problems import HttpProblemError
from tocsin_runtime.runtime import Runtime
from tocsin_runtime.security.tokens import Credential

_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_ANONYMOUS_CREDENTIAL = Credential("")
REVOCATION_TIMEOUT_SECONDS = 4.0


def parse_traceparent(header: object) -> str | None:
    """Return `header` if it is a valid W3C `traceparent`, and None otherwise."""
    return header if isinstance(header, str) and _TRACEPARENT.fullmatch(header) else None


@dataclass(slots=True)
class Caller:
    runtime: Runtime
    credential: Credential
    traceparent: str | None = None

    @property
    def tenant(self) -> str:
        return self.credential.tenant

    @property
    def actor(self) -> str:
        return self.credential.actor

    def require_scope(self, scope: Scope, action: str) -> None:
        """Raise a 403 error if a tenant's credential lacks `scope`, which `action` needs beyond its route."""
        if self.tenant and scope not in expand_scopes(self.credential.scopes):
            raise HttpProblemError(403, f"{action} requires a key with the scope {scope}")

    def authorize_recipient(self, recipient: str) -> None:
        """Raise a 403 error if the credential is a recipient token for anyone other than `recipient`.

        Every route that accepts recipient tokens must call this.
        """
        if self.credential.recipient not in (None, recipient):
            raise HttpProblemError(403, "this token is for another recipient")


class _TimeoutQueries(Queries):
    """Queries with a short timeout, for the revocation lookup.

    The lookup is cached for only a second, so it is often the first query to reach an unresponsive database.
    """

    async def fetchval(self, sql: str, *args: Any) -> Any:
        async with asyncio.timeout(REVOCATION_TIMEOUT_SECONDS):
            return await super().fetchval(sql, *args)


class AccessRule:
    """The credentials that a route accepts. With no arguments, the route is public.

    `ServiceRoute` calls `authorize` before it reads the body. As a FastAPI dependency, the rule returns the
    resulting `Caller`.
    """

    def __init__(
        self, *scopes: Scope, admin: bool = False, tenant_admin: bool = False, recipient: bool = False
    ) -> None:
        self.scopes = frozenset(scope for scope in SCOPES if expand_scopes([scope]).intersection(scopes))
        """`scopes`, and every scope that includes one of them."""
        self.admin = admin or tenant_admin
        self.tenant_admin = tenant_admin
        self.recipient = recipient
        self.public = not (scopes or self.admin or recipient)

    async def __call__(self, request: Request) -> Caller:
        caller: Caller = request.scope["caller"]
        return caller

    async def authorize(self, runtime: Runtime, request: Request) -> Caller:
        """Return the caller of `request`. Raise 401 for an invalid credential, or 403 for a missing scope."""
        headers = request.headers
        if self.public:
            return Caller(runtime, _ANONYMOUS_CREDENTIAL)
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer":
            raise _build_unauthorized_error("send a key in the header `Authorization: Bearer ...`")
        credential = runtime.keys.verify(bearer.strip())
        if not credential:
            raise _build_unauthorized_error("this key is not valid, or this token has expired")
        if await runtime.definitions.is_revoked(_TimeoutQueries(runtime.pool), credential):
            raise _build_unauthorized_error("this key has been revoked")
        if credential.recipient is not None:
            if not self.recipient:
                raise HttpProblemError(
                    403,
                    "a recipient token can access only its own inbox, devices, mutes and preferences",
                )
        elif not self._allows_key(credential):
            raise HttpProblemError(403, self._describe_denial(credential))
        return Caller(runtime, credential, parse_traceparent(headers.get("traceparent")))

    def _allows_key(self, credential: Credential) -> bool:
        if not credential.tenant:
            return self.admin
        return not self.scopes.isdisjoint(credential.scopes) or (
            self.tenant_admin and credential.is_tenant_admin
        )

    def _describe_denial(self, credential: Credential) -> str:
        if credential.member:
            return "your role does not allow this; ask an admin of this tenant for another role"
        if self.scopes:
            return f"this route requires a tenant's key with the scope {' or '.join(sorted(self.scopes))}"
        return "this route requires the admin key"


class BearerAccessRule(AccessRule, HTTPBearer):  # type: ignore[misc]
    """An `AccessRule` that the OpenAPI document lists as requiring a bearer token."""

    def __init__(self, *scopes: Scope, **credential_types: bool) -> None:
        AccessRule.__init__(self, *scopes, **credential_types)
        HTTPBearer.__init__(self, scheme_name="bearer")


def _build_unauthorized_error(detail: str) -> HttpProblemError:
    return HttpProblemError(401, detail, headers={"WWW-Authenticate": "Bearer"})


AnonymousCaller = Annotated[Caller, Depends(AccessRule())]
AdminCaller = Annotated[Caller, Depends(BearerAccessRule(admin=True))]
TenantAdminCaller = Annotated[Caller, Depends(BearerAccessRule(tenant_admin=True))]
"""The admin key, or a member with the role `admin`. The route must confine a member to `caller.tenant`."""
TriggerCaller = Annotated[Caller, Depends(BearerAccessRule("trigger"))]
ReadCaller = Annotated[Caller, Depends(BearerAccessRule("read"))]
ManageCaller = Annotated[Caller, Depends(BearerAccessRule("manage"))]
TokensCaller = Annotated[Caller, Depends(BearerAccessRule("tokens"))]
SupportCaller = Annotated[Caller, Depends(BearerAccessRule("support"))]
ReadProfilesCaller = Annotated[Caller, Depends(BearerAccessRule("read", "recipients"))]
WriteProfilesCaller = Annotated[Caller, Depends(BearerAccessRule("recipients"))]

# These types also accept a recipient token.
ReadOrRecipientCaller = Annotated[Caller, Depends(BearerAccessRule("read", recipient=True))]
ManageOrRecipientCaller = Annotated[Caller, Depends(BearerAccessRule("manage", recipient=True))]
ReadProfilesOrRecipientCaller = Annotated[
    Caller, Depends(BearerAccessRule("read", "recipients", recipient=True))
]
WriteProfilesOrRecipientCaller = Annotated[Caller, Depends(BearerAccessRule("recipients", recipient=True))]
WritePreferencesOrRecipientCaller = Annotated[
    Caller, Depends(BearerAccessRule("recipients", "support", recipient=True))
]
