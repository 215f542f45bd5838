"""The console's API key page."""

from fastapi import Response

from tocsin_admin.api_client import build_path
from tocsin_admin.console.request_context import ConsoleRequest
from tocsin_admin.web.html import build_url
from tocsin_admin.web.routing import create_page_router
from tocsin_runtime.http.problems import build_field_error

router = create_page_router("/console")


@router.get("/keys")
async def render_keys(console: ConsoleRequest) -> Response:
    page = await console.api.get("/keys", tenant=console.tenant, **console.pagination)
    created_key = None
    if (id := console.get_notice().created_id) and (key := await console.api.find(build_path("keys", id))):
        created_key = console.runtime.keys.issue_api_key(id, key["tenant"], key["scopes"])
    return await console.render_page("keys.html", page=page, created_key=created_key)


@router.post("/keys")
async def create_key(console: ConsoleRequest) -> Response:
    """Create a key. The next page signs it again from its id, so that it is in no URL, cookie or table."""
    if "scopes" not in console.form:
        raise build_field_error("scopes", "choose at least one")
    body = {"tenant": console.tenant, "scopes": console.form["scopes"]}
    created = await console.api.request("POST", "/keys", body | console.form.get_filled_fields("name"))
    return console.redirect_with_notice("", build_url("keys"), created_id=created["id"])


@router.post("/keys/{id}/revoke")
async def revoke_key(console: ConsoleRequest, id: str) -> Response:
    await console.api.request("DELETE", build_path("keys", id))
    return console.redirect_with_notice("The key is revoked.", build_url("keys"))
