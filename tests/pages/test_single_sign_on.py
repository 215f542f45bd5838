"""Sign-in with OpenID Connect, against `oidc-provider` from npm. The provider requires PKCE."""

import asyncio
import json
from pathlib import Path

import httpx
import pytest
from playwright.async_api import expect

from tests.pages.test_console import click_button, open_section
from tests.support.npm import install_npm_project
from tests.support.stack import find_free_port, run_stack


@pytest.fixture(scope="module")
async def stack(postgres):
    directory, port = install_npm_project(Path(__file__).parent / "oidc_provider"), find_free_port()
    oidc = {"issuer": f"http://127.0.0.1:{port}", "client_id": "tocsin", "client_secret": "test-secret"}
    async with run_stack(postgres, oidc=oidc) as stack:
        response = await stack.http.get("/console/oidc/start")
        stack.response_without_provider = response
        arguments = "server.mjs", str(port), f"{stack.settings.public_url}/console/oidc/callback"
        provider = await asyncio.create_subprocess_exec(
            "node", *arguments, cwd=directory, stdout=asyncio.subprocess.PIPE
        )
        try:
            while (line := await provider.stdout.readline()) != b"listening\n":
                assert line, "the provider exited"
            await stack.admin.put("/v1/tenants/acme", {"name": "Acme"})
            await stack.admin.put("/v1/members/ana", {"email": "ana@example.test", "role": "admin"})
            yield stack
        finally:
            provider.kill()
            await provider.wait()


def build_claims(name, **claims):
    return {"sub": name, "email": f"{name}@example.test", "email_verified": True} | claims


async def log_in(page, claims, link="Sign in with SSO"):
    await page.get_by_role("link", name=link).click()
    await page.get_by_label("Claims").fill(json.dumps(claims))
    await click_button(page, "Log in")


async def test_admin_adds_demotes_and_removes_a_member_whose_page_is_open(stack, browser, page):
    await page.goto("/console/members")
    await log_in(page, build_claims("Ana"))
    await page.get_by_label("Or group").fill("helpdesk")
    await page.get_by_label("Role", exact=True).select_option("support")
    await click_button(page, "Add member")
    await expect(page.get_by_role("status")).to_have_text("helpdesk has the role support.")

    async with await browser.new_context(base_url=stack.settings.public_url) as context:
        member_page = await context.new_page()
        await member_page.goto("/console/suppressions")
        await log_in(member_page, build_claims("ben", groups=["sales", "helpdesk"]))
        await member_page.get_by_label("Address", exact=True).fill("x@example.test")
        await click_button(member_page, "Suppress")
        await expect(member_page.get_by_role("button", name="Lift")).to_be_visible()
        await expect(member_page.get_by_role("link", name="Members")).to_have_count(0)

        row = page.get_by_role("row", name="helpdesk")
        await row.get_by_label("Role of helpdesk").select_option("viewer")
        await click_button(row, "Change role")
        await expect(member_page.get_by_role("button", name="Lift")).to_have_count(0)
        await expect(member_page.get_by_text("ben@example.test")).to_be_visible()
        await click_button(row, "Remove")
        await expect(member_page.get_by_role("heading", name="Sign in")).to_be_visible()

    await stack.admin.put("/v1/tenants/globex", {"name": "Globex"})
    await stack.admin.put(
        "/v1/members/ana", {"tenant": "globex", "email": "ana@example.test", "role": "viewer"}
    )
    await open_section(page, "Tenants")
    await click_button(page, "Switch")
    await expect(page.get_by_role("status")).to_have_text("Now showing Globex.")
    assert (await page.goto("/console/members")).status == 403


async def test_anybody_else_gets_no_session(page):
    await page.goto("/console")
    await log_in(page, None)
    await expect(page.get_by_role("alert")).to_contain_text("access_denied")
    await log_in(page, build_claims("eve"))
    await expect(page.get_by_role("alert")).to_contain_text("eve@example.test is not a member")
    await log_in(
        page, build_claims("eve", email="ana@example.test", email_verified=False), "Use another account"
    )
    await expect(page.get_by_role("alert")).to_contain_text("has not verified your email")
    assert [cookie for cookie in await page.context.cookies() if cookie["name"].startswith("tocsin")] == []


async def fetch_callback_url(http, **changed_params):
    """Log in at the provider as Ana, with `changed_params` in the request, and return the callback URL."""
    url = httpx.URL((await http.get("/console/oidc/start")).headers["location"])
    login_page = await http.get(url.copy_merge_params(changed_params), follow_redirects=True)
    response = await http.post(login_page.url, data={"claims": json.dumps(build_claims("ana"))})
    return (await http.send(response.next_request)).headers["location"]


@pytest.mark.parametrize(
    ("changed_params", "expected_text"),
    [
        ({"state": "x"}, "has expired"),
        ({"nonce": "x"}, "nonce"),
        ({"code_challenge": "x" * 43}, "invalid_grant"),
    ],
)
async def test_response_to_another_request_is_rejected(stack, changed_params, expected_text):
    async with httpx.AsyncClient(base_url=stack.settings.public_url) as http:
        assert expected_text in (await http.get(await fetch_callback_url(http, **changed_params))).text
        assert "tocsin_session" not in http.cookies


async def test_callback_works_once_and_only_in_its_own_browser(stack):
    async with httpx.AsyncClient(base_url=stack.settings.public_url) as http:
        callback_url = await fetch_callback_url(http)
        assert (await stack.http.get(callback_url)).status_code == 403
        cookies = httpx.Cookies(http.cookies)
        assert (await http.get(callback_url)).headers["location"] == "/console"
        http.cookies = cookies
        assert "invalid_grant" in (await http.get(callback_url)).text


async def test_unreachable_provider_is_reported_and_key_sign_in_remains(stack):
    response = stack.response_without_provider
    assert response.status_code == 502
    assert "Cannot use the identity provider" in response.text
    assert "Sign in with a key" in response.text
