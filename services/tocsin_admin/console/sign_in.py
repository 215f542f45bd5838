"""Console sign-in, with a key, a single-use link or OpenID Connect, and sign-out."""

import time
from typing import NamedTuple

from fastapi import Request, Response
from fastapi.responses import JSONResponse, RedirectResponse

from tocsin.models.admin import expand_scopes
from tocsin_admin.console import sessions, sign_in_link
from tocsin_admin.console.oidc import CALLBACK_PATH, OidcClient, OidcError
from tocsin_admin.console.request_context import ConsoleRequest, is_console_url
from tocsin_admin.members import Identity, fetch_memberships
from tocsin_admin.web import html
from tocsin_admin.web.forms import PostedForm
from tocsin_admin.web.routing import create_page_router
from tocsin_runtime.http.auth import AnonymousCaller
from tocsin_runtime.runtime import Runtime
from tocsin_runtime.security.tokens import ADMIN_KEY_ID, Credential

router = create_page_router("/console")

_SELECT_TENANT = "SELECT id FROM tenants WHERE NOT deleted ORDER BY id <> $1, id <> 'default', id LIMIT 1"
# The cookie's name ends with the `state` parameter, so that two tabs can sign in at once.
_OIDC_COOKIE_PREFIX = "tocsin_oidc_"
_OIDC_TIMEOUT_SECONDS = 900
_MAX_COOKIE_URL_LENGTH = 1000


class _Destination(NamedTuple):
    """The page and the tenant to show after sign-in."""

    next: str = ""
    tenant: str = ""


def _render_form(
    runtime: Runtime,
    destination: _Destination,
    error: str | None = None,
    status: int = 403,
    **context: object,
) -> Response:
    context |= {
        "destination": destination._asdict(),
        "error": error,
        "development": runtime.settings.development,
        "has_oidc": bool(runtime.settings.oidc.issuer),
    }
    return html.render_page("console/sign_in.html", context, status if error else 200)


async def _start_session(
    runtime: Runtime, principal: Credential | Identity, tenant: str, next: str = ""
) -> Response:
    response = RedirectResponse(next if is_console_url(next) else "/console", 303)
    await sessions.create_session(runtime, response, principal, tenant)
    return response


async def _consume_link(runtime: Runtime, token: str) -> str | None:
    """Mark the sign-in link `token` as used, and return its tenant id.

    Return None if `token` is invalid, already used or expired.
    """
    match runtime.keys.unsign(sign_in_link.SIGNATURE_PURPOSE, token):
        case [id, str(tenant), expires] if expires > time.time():
            statement = (
                "INSERT INTO used_links (id, expires_at) VALUES ($1, to_timestamp($2)) ON CONFLICT DO NOTHING"
            )
            return tenant if await runtime.db.execute(statement, id, expires) else None
    return None


@router.get("/sign-in")
async def render_sign_in(caller: AnonymousCaller, next: str = "", tenant: str = "") -> Response:
    return _render_form(caller.runtime, _Destination(next, tenant))


@router.post("/sign-in")
async def sign_in(caller: AnonymousCaller, request: Request) -> Response:
    runtime, form = caller.runtime, await PostedForm.from_request(request)
    destination = _Destination(form.get_text("next"), form.get_text("tenant").replace("\0", ""))
    # There is no session to bind a CSRF token to yet, so check the Sec-Fetch-Site header instead.
    if request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        return _render_form(runtime, destination, "That form was on another site. Sign in here.")
    credential = runtime.keys.verify(form.get_text("key").strip("\"',"))
    if not credential or await runtime.definitions.is_revoked(runtime.db, credential):
        return _render_form(runtime, destination, "That key is not valid, or has been revoked.")
    if credential.tenant and "read" not in expand_scopes(credential.scopes):
        error = "The console needs a key with the scope read, support or manage."
        return _render_form(runtime, destination, error)
    tenant = credential.tenant or await runtime.db.fetchval(_SELECT_TENANT, destination.tenant) or ""
    return await _start_session(runtime, credential, tenant, destination.next)


@router.get("/sign-in/{token}")
async def sign_in_by_link(caller: AnonymousCaller, request: Request, token: str) -> Response:
    runtime = caller.runtime
    if tenant := await _consume_link(runtime, token):
        return await _start_session(runtime, Credential(ADMIN_KEY_ID), tenant)
    if await sessions.find_session(runtime, request):
        return RedirectResponse("/console", 303)
    error = "That link has been used, or is over an hour old. Sign in with a key."
    return _render_form(runtime, _Destination(), error)


@router.get("/oidc/start")
async def start_oidc_sign_in(
    caller: AnonymousCaller, next: str = "", tenant: str = "", switch_account: bool = False
) -> Response:
    runtime = caller.runtime
    destination = _Destination(
        *(text if len(text) <= _MAX_COOKIE_URL_LENGTH else "" for text in (next, tenant))
    )
    if not runtime.settings.oidc.issuer:
        return _render_form(runtime, destination, "Single sign-on is not configured.", 404)
    try:
        client = runtime.get_component(OidcClient)
        url, state, *secrets = await client.create_authorization_request("login" if switch_account else None)
    except OidcError as error:
        return _render_form(runtime, destination, f"Cannot use the identity provider: {error}.", 502)
    response = RedirectResponse(url, 303)
    cookie = runtime.keys.sign("oidc", state, time.time() + _OIDC_TIMEOUT_SECONDS, secrets, destination)
    sessions.set_cookie(runtime, response, _OIDC_COOKIE_PREFIX + state, cookie, _OIDC_TIMEOUT_SECONDS)
    return response


async def _start_member_session(runtime: Runtime, identity: Identity, destination: _Destination) -> Response:
    if memberships := await fetch_memberships(runtime.db, identity):
        tenant = min(memberships, key=lambda id: (id != destination.tenant, id != "default"))
        return await _start_session(runtime, identity, tenant, destination.next)
    error = (
        f"{identity.email} is not a member of any tenant. Ask an admin to add you."
        if identity.email
        else "The identity provider has not verified your email address, and none of your groups is a member."
    )
    return _render_form(runtime, destination, error, can_switch_account=True)


@router.get(CALLBACK_PATH.removeprefix(router.prefix))
async def finish_oidc_sign_in(
    caller: AnonymousCaller, request: Request, state: str = "", code: str = "", error: str = ""
) -> Response:
    runtime, cookie_name = caller.runtime, _OIDC_COOKIE_PREFIX + state
    fields = runtime.keys.unsign("oidc", request.cookies.get(cookie_name, ""))
    if not fields or fields[0] != state or fields[1] < time.time():
        message = (
            "That sign-in has expired, or was started in another browser or at another address. Try again."
        )
        return _render_form(runtime, _Destination(), message)
    (nonce, code_verifier), destination = fields[2], _Destination(*fields[3])
    if error:
        response = _render_form(runtime, destination, f"The identity provider did not sign you in: {error}.")
    else:
        try:
            identity = await runtime.get_component(OidcClient).fetch_identity(code, nonce, code_verifier)
            response = await _start_member_session(runtime, identity, destination)
        except OidcError as failure:
            response = _render_form(runtime, destination, f"Single sign-on failed: {failure}.", 502)
    sessions.set_cookie(runtime, response, cookie_name, "", 0)
    return response


@router.get("/session")
async def get_session_status(console: ConsoleRequest) -> Response:
    """Open pages poll this, to detect that the session has ended or has another tenant or role."""
    tenant = {"id": console.session.active_tenant, "name": console.tenant_name}
    return JSONResponse({"tenant": tenant, "access": console.format_access(), "csrf": console.csrf_token})


@router.post("/sign-out")
async def sign_out(console: ConsoleRequest) -> Response:
    response = RedirectResponse(html.build_url("sign-in"), 303)
    await sessions.end_session(console.runtime, response, console.session)
    return response
