import re
import time

import httpx
import pytest

from tocsin_admin.console.sign_in_link import create_sign_in_link


@pytest.fixture
async def browser(stack):
    async with httpx.AsyncClient(base_url=stack.settings.public_url) as http:
        yield http


async def create_key(api, *scopes):
    await api.stack.admin.put(f"/v1/tenants/{api.tenant}", {})
    return await api.stack.admin.post("/v1/keys", {"tenant": api.tenant, "scopes": scopes})


async def sign_in(browser, key, **fields):
    return await browser.post("/console/sign-in", data={"key": key, **fields})


async def post_form(browser, path, **fields):
    [csrf] = {*re.findall(r'name="csrf" value="(\w+)"', (await browser.get("/console/settings")).text)}
    return await browser.post(path, data={"csrf": csrf, **fields})


async def is_signed_in(browser):
    return (await browser.get("/console/settings")).status_code == 200


async def test_every_console_route_requires_a_session(stack, browser):
    routes = [route for route in stack.host.app.routes if route.path.startswith("/console")]
    protected_routes = [
        route for route in routes if not re.match("/console/(sign-in|oidc|static|$)", route.path)
    ]
    assert len(protected_routes) > 20
    for route in protected_routes:
        for method in route.methods:
            response = await browser.request(method, re.sub(r"\{.+?\}", "x", route.path))
            assert response.headers["location"].startswith("/console/sign-in"), route.path


async def test_sign_in_redirects_to_requested_console_page_only(api, browser):
    sign_in_url = (await browser.get("/console/messages?status=failed")).headers["location"]
    next_path = httpx.URL(sign_in_url).params["next"]
    response = await sign_in(browser, f' "{api.key}" ', next=next_path)
    assert response.headers["location"] == "/console/messages?status=failed"
    assert re.search("HttpOnly.*Path=/console.*SameSite=lax", response.headers["set-cookie"])
    assert (await sign_in(browser, api.key, next="//example.test/console/")).headers["location"] == "/console"


async def test_sign_in_rejects_tokens_invalid_keys_and_cross_site_forms(api, browser):
    token = (await api.post("/v1/tokens", {"recipient": "ana"}))["token"]
    for key in (token, api.key[:-1], "ключ", (await create_key(api, "trigger"))["key"]):
        assert (await sign_in(browser, key)).status_code == 403
    await browser.post("/console/sign-in", data={"key": api.key}, headers={"Sec-Fetch-Site": "cross-site"})
    assert not await is_signed_in(browser)


async def test_sign_in_link_is_single_use_and_expires_after_one_hour(api, browser, monkeypatch):
    await create_key(api, "read")
    link = create_sign_in_link(api.stack.settings, api.tenant)
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda now=time.time(): now - 3601)  # noqa: B008
        expired_link = create_sign_in_link(api.stack.settings, api.tenant)
    assert (await browser.get(expired_link)).status_code == 403
    await browser.get(link)
    assert (await browser.get("/console/keys")).status_code == 200
    browser.cookies.clear()
    assert (await browser.get(link)).status_code == 403


async def test_form_without_valid_csrf_token_is_rejected(api, browser):
    await sign_in(browser, api.key)
    for csrf in ({}, {"csrf": "é"}):
        assert (await browser.post("/console/settings", data={"retention": "1d"} | csrf)).status_code == 403
    assert (await api.get("/v1/settings"))["retention"] == "30d"
    await post_form(browser, "/console/settings", retention="1d", confirmed="on")
    assert (await api.get("/v1/settings"))["retention"] == "1d"


async def test_session_is_limited_to_the_scopes_of_its_key(api, browser):
    await sign_in(browser, (await create_key(api, "read"))["key"])
    assert (await post_form(browser, "/console/settings", retention="1d")).status_code == 403
    for path in ("keys", "tenants", "clock", "inbox?recipient=ana"):
        assert (await browser.get(f"/console/{path}")).status_code == 403
    assert (await post_form(browser, "/console/tenants/default/show")).status_code == 403
    assert (await post_form(browser, "/console/keys", scopes="manage")).status_code == 403


async def test_session_ends_on_key_revocation_and_on_sign_out(api, browser):
    key = await create_key(api, "read")
    await sign_in(browser, key["key"])
    assert await is_signed_in(browser)
    await api.stack.admin.delete(f"/v1/keys/{key['id']}")
    assert not await is_signed_in(browser)
    await sign_in(browser, api.key)
    cookies = dict(browser.cookies)
    await post_form(browser, "/console/sign-out")
    browser.cookies = cookies
    assert not await is_signed_in(browser)


async def test_content_security_policy_blocks_inline_code_other_hosts_and_framing(api, browser):
    await sign_in(browser, api.key)
    headers = (await browser.get("/console/settings")).headers
    sources = {
        source for rule in headers["content-security-policy"].split(";") for source in rule.split()[1:]
    }
    assert sources == {"'self'", "'none'"}
    assert "frame-ancestors 'none'" in headers["content-security-policy"]
    assert headers["cache-control"] == "no-store"
