"""The console's tenant page. The admin key sees every tenant, and a member sees their own."""

from fastapi import Response
from sqlmodel import col, select

from tocsin.models.base import Json
from tocsin_admin.api_client import build_path
from tocsin_admin.console.request_context import ConsoleRequest, is_console_url
from tocsin_admin.members import Identity, fetch_memberships
from tocsin_admin.tables import TenantRow
from tocsin_admin.web.routing import create_page_router
from tocsin_runtime.http.problems import build_field_error, build_not_found_error

router = create_page_router("/console")


async def _list_member_tenants(console: ConsoleRequest, identity: Json) -> list[Json]:
    db = console.runtime.db
    members = await fetch_memberships(db, Identity(**identity))
    rows = await db.fetch_all(select(TenantRow).where(col(TenantRow.id).in_(members)).order_by(TenantRow.id))
    return [row.model_dump(mode="json") | {"role": members[row.id].role} for row in rows]


@router.get("/tenants")
async def render_tenants(console: ConsoleRequest) -> Response:
    if identity := console.session.identity:
        page = {"items": await _list_member_tenants(console, identity)}
    else:
        page = await console.admin_api.get("/tenants", **console.pagination)
    return await console.render_page("tenants.html", page=page)


@router.post("/tenants")
async def create_tenant(console: ConsoleRequest) -> Response:
    api, id = console.admin_api, console.form.get_text("id")
    if await api.find(build_path("tenants", id)):
        raise build_field_error("id", "a tenant with this id already exists", 409)
    await api.request("PUT", build_path("tenants", id), console.form.get_filled_fields("name"))
    return await switch_tenant(console, id)


@router.post("/tenants/{id}/show")
async def switch_tenant(console: ConsoleRequest, id: str) -> Response:
    if identity := console.session.identity:
        tenant = next((row for row in await _list_member_tenants(console, identity) if row["id"] == id), None)
    else:
        tenant = await console.admin_api.find(build_path("tenants", id))
    if not tenant:
        raise build_not_found_error("tenant", id)
    await console.runtime.db.execute(
        "UPDATE sessions SET active_tenant = $2 WHERE token_hash = $1", console.session.token_hash, id
    )
    next_url = console.form.get_text("next")
    return console.redirect_with_notice(
        f"Now showing {tenant['name']}.", next_url if is_console_url(next_url) else "/console"
    )
