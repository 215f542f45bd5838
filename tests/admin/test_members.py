import pytest
from pydantic import ValidationError

from tests.admin.member_sessions import (
    add_member,
    build_identity,
    build_member_api,
    find_form,
    open_session,
    submit_form,
)
from tests.support.stack import wait_until
from tocsin import AsyncClient
from tocsin_admin.members import fetch_memberships, parse_identity
from tocsin_events.audit import ChangeRecorded
from tocsin_runtime.settings import OidcSettings, Settings


@pytest.mark.parametrize(
    ("id_token", "userinfo", "expected_email", "expected_groups"),
    [
        ({"email": "Ana@A.test", "email_verified": True, "groups": ["x", 1]}, {}, "ana@a.test", ["x"]),
        ({}, {"email": "ana@a.test", "email_verified": "true", "groups": "x"}, "ana@a.test", ["x"]),
        ({"email": "ana@a.test"}, {}, None, []),
        ({"email": "ana@a.test", "email_verified": "false"}, {"groups": {"x": 1}}, None, []),
        ({"email_verified": True}, {"email": "ana@a.test"}, None, []),
        ({"email": "\u212aim@a.test", "email_verified": True}, {}, "\u212aim@a.test", []),
    ],
)
def test_identity_has_only_a_verified_email(id_token, userinfo, expected_email, expected_groups):
    identity = parse_identity(id_token | {"sub": "1"}, userinfo, OidcSettings())
    assert (identity.email, identity.groups) == (expected_email, expected_groups)


def test_oidc_settings_must_be_complete_and_encrypted():
    def list_errors(**oidc):
        return [error for error in Settings(oidc=oidc).list_errors() if "OIDC" in error]

    client = {"client_id": "tocsin", "client_secret": "secret"}
    assert list_errors() == list_errors(issuer="https://id.example.com", **client) == []
    assert "together" in list_errors(issuer="https://id.example.com", client_id="tocsin")[0]
    assert "https://" in list_errors(issuer="http://id.example.com", **client)[0]
    with pytest.raises(ValidationError, match="issuer URL"):
        OidcSettings(issuer="https://id.example.com/.well-known/openid-configuration")


async def test_client_saves_lists_and_deletes_members_and_each_change_is_audited(api):
    await api.stack.admin.put(f"/v1/tenants/{api.tenant}", {})
    async with AsyncClient(api.stack.settings.public_url, api.key, admin_key=api.stack.admin.key) as client:
        for role in ("viewer", "viewer", "editor"):
            saved = await client.members.put(
                "ana", {"tenant": api.tenant, "email": "Ana@A.test", "role": role}
            )
        assert (saved.email, saved.role) == ("ana@a.test", "editor")
        assert [member async for member in client.members.list(api.tenant)] == [saved]
        assert await client.members.get("ana", api.tenant) == saved
        await client.members.delete("ana", api.tenant)
    await api.stack.admin.get("/v1/members/ana", tenant=api.tenant, status=404)
    entries = await api.wait_for_events(ChangeRecorded, 3, lambda entry: entry.resource == "members/ana")
    assert [(entry.actor, entry.action) for entry in entries] == [
        ("admin", action) for action in ("create", "update", "delete")
    ]


async def test_invalid_member_is_rejected_with_its_cause(api):
    identity = await add_member(api, "ana", "viewer")
    await api.stack.admin.put(f"/v1/tenants/{api.tenant}-2", {})
    for fields, status, expected_text in [
        ({}, 400, "exactly one"),
        ({"email": "b@a.test", "group": "x"}, 400, "exactly one"),
        ({"email": "Ben <b@a.test>"}, 400, "one email address"),
        ({"group": "x", "role": "owner"}, 400, "role"),
        ({"group": "x", "tenant": "nobody"}, 400, "no tenant"),
        ({"group": "x", "tenant": None}, 400, "tenant: required"),
        ({"email": identity.email.upper()}, 409, "already the member 'ana'"),
    ]:
        body = {"tenant": api.tenant, "role": "viewer"} | fields
        assert expected_text in (await api.stack.admin.put("/v1/members/b", body, status=status))["detail"]


async def test_highest_matching_role_applies_and_deleted_tenant_gives_none(api):
    await add_member(api, "ana", "support")
    for role in ("viewer", "editor"):
        body = {"tenant": api.tenant, "group": f"{api.tenant}-{role}", "role": role}
        await api.stack.admin.put(f"/v1/members/{role}", body)

    async def list_roles(name, *groups):
        identity = build_identity(api, name, [f"{api.tenant}-{group}" for group in groups])
        return [
            row.role for row in (await fetch_memberships(api.stack.runtimes["admin"].db, identity)).values()
        ]

    assert await list_roles("ana", "viewer") == ["support"]
    assert await list_roles("ana", "editor", "viewer") == ["editor"]
    assert await list_roles("ben", "VIEWER") == []
    await api.stack.admin.delete(f"/v1/tenants/{api.tenant}")
    assert await list_roles("ana", "editor") == []


async def test_admin_member_manages_only_own_tenant(api):
    other = await api.stack.create_tenant()
    await add_member(other, "ben", "admin")
    other_key = await api.stack.admin.post("/v1/keys", {"tenant": other.tenant, "scopes": ["read"]})
    identity = await add_member(api, "ana", "admin")
    admin = await build_member_api(api, identity)

    await admin.put("/v1/members/team", {"group": "team", "role": "viewer"})
    key = await admin.post("/v1/keys", {"tenant": api.tenant, "scopes": ["manage"]})
    assert [member["key"] for member in (await admin.get("/v1/members"))["items"]] == ["ana", "team"]
    assert [listed["id"] for listed in (await admin.get("/v1/keys"))["items"]] == [key["id"]]
    [entry] = await api.wait_for_events(ChangeRecorded, 1, lambda entry: entry.resource.startswith("keys/"))
    assert entry.actor == f"member:{identity.email}"

    await admin.put("/v1/members/x", {"tenant": other.tenant, "group": "x", "role": "admin"}, status=403)
    await admin.post("/v1/keys", {"tenant": other.tenant, "scopes": ["read"]}, status=403)
    for path in ("/v1/members", "/v1/members/ben", "/v1/keys"):
        await admin.get(path, tenant=other.tenant, status=403)
    await admin.delete("/v1/members/ben", tenant=other.tenant, status=403)
    for path in ("/v1/members/ben", f"/v1/keys/{other_key['id']}"):
        await admin.get(path, status=404)
        await admin.delete(path, status=404)
    async with open_session(api, identity) as browser:
        assert other.tenant not in (await browser.get("/console/tenants")).text
        fields = (await find_form(browser, "/console/keys", "/console/keys")).fields
        assert (await browser.post(f"/console/tenants/{other.tenant}/show", data=fields)).status_code == 404


async def test_demotion_applies_to_the_next_request_and_revokes_tokens(api):
    identity = await add_member(api, "ana", "editor")
    member_api = await build_member_api(api, identity)
    token = api.with_key((await member_api.post("/v1/tokens", {"recipient": "ben"}))["token"])
    await token.get("/v1/inbox/ben")
    async with open_session(api, identity) as browser:
        form = await find_form(browser, "/console/suppressions", "/console/suppressions")
        await add_member(api, "ana", "viewer")
        assert (await submit_form(browser, form, channel="email", address="b@a.test")).status_code == 403
        assert (await browser.get("/console/suppressions")).status_code == 200

    async def is_token_rejected():
        return (await token.request("GET", "/v1/inbox/ben")).status_code == 401

    await wait_until(is_token_rejected)


@pytest.mark.parametrize("subject", ["email", "group"])
async def test_removal_ends_sessions_even_if_the_member_is_added_again(api, subject):
    identity = build_identity(api, "ana", [api.tenant])
    body = {
        "tenant": api.tenant,
        "role": "viewer",
        subject: identity.email if subject == "email" else api.tenant,
    }
    await api.stack.admin.put(f"/v1/tenants/{api.tenant}", {})
    await api.stack.admin.put("/v1/members/ana", body)
    async with open_session(api, identity) as browser:
        assert (await browser.get("/console/session")).status_code == 200
        await api.stack.admin.delete("/v1/members/ana", tenant=api.tenant)
        await api.stack.admin.put("/v1/members/ana", body)
        assert (await browser.get("/console/session")).headers["location"].startswith("/console/sign-in")


@pytest.mark.parametrize("is_replaced", [False, True])
async def test_removal_also_applies_to_a_session_that_shows_another_tenant(api, is_replaced):
    admin, other = api.stack.admin, await api.stack.create_tenant()
    identity = (await add_member(api, "ana", "viewer"))._replace(groups=[other.tenant])
    body = {"tenant": other.tenant, "group": other.tenant, "role": "admin"}
    await admin.put(f"/v1/tenants/{other.tenant}", {})
    await admin.put("/v1/members/team", body)
    async with open_session(api, identity) as browser:
        form = await find_form(browser, "/console/tenants", f"/console/tenants/{other.tenant}/show")
        if is_replaced:
            await admin.put("/v1/members/team", body | {"group": "unused"})
        else:
            await admin.delete("/v1/members/team", tenant=other.tenant)
        await admin.put("/v1/members/team", body)
        assert (await submit_form(browser, form)).status_code == 404
        assert (await browser.get("/console/session")).json()["tenant"]["id"] == api.tenant
    async with open_session(other, identity) as browser:
        assert (await browser.get("/console/session")).status_code == 200


async def test_session_from_another_issuer_is_invalid(api):
    identity = await add_member(api, "ana", "admin")
    async with open_session(api, identity._replace(issuer="https://previous.example.test")) as browser:
        assert (await browser.get("/console/session")).status_code == 303
