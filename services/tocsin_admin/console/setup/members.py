"""The console's member page."""

import re
import secrets

from fastapi import Response

from tocsin.models.admin import ROLES
from tocsin_admin.api_client import build_path
from tocsin_admin.console.request_context import ConsoleRequest
from tocsin_admin.web.html import build_url
from tocsin_admin.web.routing import create_page_router
from tocsin_runtime.http.problems import build_field_error

router = create_page_router("/console/members")


def _generate_member_key(name: str) -> str:
    """Return a unique key that resembles `name`, so that the audit log shows which member changed."""
    return "-".join([*re.findall("[a-z0-9]+", name.lower()[:60]), secrets.token_hex(4)])


@router.get("")
async def render_members(console: ConsoleRequest) -> Response:
    return await console.render_page(
        "members.html",
        page=await console.api.get("/members", **console.pagination),
        roles=ROLES,
        has_oidc=bool(console.runtime.settings.oidc.issuer),
    )


@router.post("")
async def create_member(console: ConsoleRequest) -> Response:
    subject = console.form.get_filled_fields("email", "group")
    if len(subject) != 1:
        raise build_field_error("email", "enter either an email address or a group")
    [name] = subject.values()
    body = subject | {"role": console.form.get_text("role")}
    await console.api.request("PUT", build_path("members", _generate_member_key(name)), body)
    return console.redirect_with_notice(f"{name} has the role {body['role']}.", build_url("members"))


@router.post("/{key}/role")
async def change_member_role(console: ConsoleRequest, key: str) -> Response:
    path, role = build_path("members", key), console.form.get_text("new_role")
    response = await console.api.send("GET", path)
    member = response.json()
    subject = {name: member[name] for name in ("email", "group") if member.get(name)}
    # Without If-Match, this would add back a member that another admin has just removed.
    api = console.api.with_headers({"If-Match": response.headers["etag"]})
    await api.request("PUT", path, subject | {"role": role})
    [name] = subject.values()
    return console.redirect_with_notice(f"{name} has the role {role}.", build_url("members"))


@router.post("/{key}/remove")
async def remove_member(console: ConsoleRequest, key: str) -> Response:
    await console.api.request("DELETE", build_path("members", key))
    return console.redirect_with_notice("The member is removed.", build_url("members"))
