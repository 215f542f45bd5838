"""Routes for one-click unsubscribe (RFC 8058).

Only POST modifies data, because email security scanners send a GET request to every link in an email.
"""

from urllib.parse import quote

from fastapi import Response
from fastapi.responses import PlainTextResponse, RedirectResponse

from tocsin_policy.preferences.schema import PreferenceSchema
from tocsin_policy.preferences.unsubscribe import apply_unsubscribe
from tocsin_policy.recipients.profiles import fetch_profile
from tocsin_runtime.http.auth import AnonymousCaller, Caller
from tocsin_runtime.http.problems import HttpProblemError
from tocsin_runtime.http.routing import create_service_router
from tocsin_runtime.security.tokens import UnsubscribeClaims

router = create_service_router("policy", "Unsubscribe")


def _verify_token(caller: Caller, token: str) -> UnsubscribeClaims:
    claims = caller.runtime.keys.verify_link(token)
    if not claims:
        raise HttpProblemError(
            404, "this link is incomplete or no longer valid; use the one in your latest message"
        )
    return claims


@router.head("/unsubscribe/{token}", include_in_schema=False)
@router.get("/unsubscribe/{token}", status_code=303, response_class=RedirectResponse)
async def ask_to_unsubscribe(caller: AnonymousCaller, token: str) -> Response:
    """Redirect to the confirmation page, which also explains an invalid link."""
    public_url = caller.runtime.settings.public_url
    return RedirectResponse(f"{public_url}/preferences/{quote(token, safe='')}/unsubscribe", 303)


@router.get("/unsubscribe", include_in_schema=False)
@router.get("/unsubscribe/", include_in_schema=False)
async def redirect_incomplete_link(caller: AnonymousCaller) -> Response:
    return RedirectResponse(f"{caller.runtime.settings.public_url}/preferences", 303)


@router.post("/unsubscribe/{token}", response_class=PlainTextResponse)
async def unsubscribe(caller: AnonymousCaller, token: str) -> Response:
    """Disable email for the link's category, or withdraw consent to marketing email, in every workspace."""
    claims = _verify_token(caller, token)
    schema = await PreferenceSchema.load(caller.runtime, claims.tenant)
    async with caller.runtime.transaction() as tx:
        # A link remains valid after its recipient is erased. Do nothing in that case, so that the erased
        # recipient's id is not stored again.
        if await fetch_profile(tx, claims.tenant, claims.recipient, block_erasure=True) is not None:
            await apply_unsubscribe(tx, claims, schema)
    if required := [name for name in (claims.category or "").split(",") if schema.is_required(name)]:
        return PlainTextResponse(f"Email about {', '.join(required)} is required, and is still sent.")
    return PlainTextResponse("You are unsubscribed.")
