"""Every route against every scope and role."""

import asyncio
import re
from html import unescape

import pytest

from tests.admin import expected_access as expected
from tests.admin.member_sessions import add_member, build_member_api, list_forms, open_session, submit_form
from tests.support.sinks import SmtpServer, build_smtp_provider
from tocsin_admin.web.routing import PageRoute
from tocsin_runtime.http.routing import ServiceRoute
from tocsin_runtime.security.tokens import Credential

API_ACCESS = expected.parse_table(expected.API_ROUTES)
FORM_LEVELS = expected.parse_table(expected.CONSOLE_FORMS)
# Enough input for each form to reach the API. Without `_page`, an error does not render the form again.
FORM_INPUT = {"scopes": "read", "group": "x", "to": "ana", "channel": "sms", "_page": ""}


@pytest.fixture
async def members(api):
    roles = expected.VIEWER, expected.SUPPORT, expected.EDITOR, expected.ADMIN
    return {role: await add_member(api, role.split()[1], role.split()[1]) for role in roles}


def list_routes(stack):
    return [route for route in stack.host.app.routes if isinstance(route, ServiceRoute)]


def test_tables_list_exactly_the_existing_routes(stack):
    api_routes, console_forms = set(), set()
    for route in list_routes(stack):
        if not isinstance(route, PageRoute):
            api_routes |= {(method, route.path) for method in route.methods}
        elif route.path.startswith("/console"):
            console_forms |= {(method, route.path) for method in route.methods - {"GET"}}
    differences = sorted((api_routes ^ API_ACCESS.keys()) | (console_forms ^ FORM_LEVELS.keys()))
    assert not differences, f"add or remove these in tests/admin/expected_access.py: {differences}"


async def is_accepted(client, method, path):
    """Call the ASGI application directly, because an HTTP client takes several times as long."""
    scope = {
        "type": "http",
        "method": method,
        "path": re.sub(r"\{.+?\}", "x", path),
        # A NUL character is rejected just after authorization, so that no handler runs.
        "query_string": b"%00",
        "headers": [(b"authorization", f"Bearer {client.key}".encode())],
    }
    responses = asyncio.Queue()
    await client.stack.host.app(scope, asyncio.Queue().get, responses.put)
    status, body = responses.get_nowait()["status"], responses.get_nowait()["body"]
    assert status in (401, 403) or b"NUL" in body, (method, path, body)
    return status == 400


async def test_each_api_route_accepts_exactly_the_expected_credentials(api, members):
    clients = {role: await build_member_api(api, identity) for role, identity in members.items()}
    for scope in expected.SCOPE_KEYS:
        key = await api.stack.admin.post("/v1/keys", {"tenant": api.tenant, "scopes": [scope]})
        clients[scope] = api.with_key(key["key"])
    clients[expected.TOKEN] = api.with_key((await api.post("/v1/tokens", {"recipient": "x"}))["token"])
    clients |= {expected.ADMIN_KEY: api.stack.admin, expected.NO_CREDENTIAL: api.with_key("none")}

    actual = {
        route: {name for name, client in clients.items() if await is_accepted(client, *route)}
        for route in API_ACCESS
    }
    assert actual == API_ACCESS


async def create_one_of_everything(api):
    async with SmtpServer() as smtp_server:
        await api.put("/v1/providers/mail", build_smtp_provider(smtp_server))
        await api.create_workflow("note", "email", keep_content=True)
        await api.create_workflow("paused", "in_app")
        await api.create_recipient()
        smtp_server.queue_responses("RCPT", "550 5.7.1 Relaying denied")
        await api.trigger("note")
        await api.wait_for_messages(1, "failed")
    await api.put("/v1/pauses/stop", {"workflow": "paused"})
    await api.put("/v1/recipients/ana/mutes/deal", {})
    await api.post("/v1/suppressions", {"channel": "email", "address": "ben@example.test"})
    await api.post("/v1/audiences/all/members", {"recipients": ["ana"]})
    await api.put("/v1/campaigns/launch", {"workflow": "note", "audience": "all"})
    await api.stack.admin.post("/v1/keys", {"tenant": api.tenant, "scopes": ["read"]})


async def crawl_forms(browser):
    """Follow the console's links, which must all open, and return its POST forms by action."""
    pending_urls, visited_paths, forms = ["/console"], set(), {}
    while pending_urls:
        url = pending_urls.pop(0)
        if (path := url.partition("?")[0]) in visited_paths:
            continue
        visited_paths.add(path)
        response = await browser.get(url, follow_redirects=True)
        assert response.status_code == 200, url
        forms |= {form.action: form for form in list_forms(response)}
        links = re.findall(r'<a [^>]*href="(.*?)"', response.text)
        pending_urls += [link for link in map(unescape, links) if link.startswith("/console")]
    return forms


def get_level_index(stack, action):
    path = action.partition("?")[0]
    route = next(
        route for route in list_routes(stack) if "POST" in route.methods and route.path_regex.match(path)
    )
    level = expected.EDITOR if path.endswith("/discard") else FORM_LEVELS["POST", route.path]
    return expected.CONSOLE_LEVELS.index(level)


async def test_each_role_is_offered_only_its_own_forms_and_cannot_submit_the_others(api, members):
    await create_one_of_everything(api)
    async with open_session(api, Credential("admin")) as browser:
        all_forms = await crawl_forms(browser)
    levels = {
        action: get_level_index(api.stack, action) for action in all_forms if not action.endswith("/show")
    }
    unexpected_statuses = {}
    for level_index, (role, identity) in enumerate(members.items()):
        expected_actions = {action for action, index in levels.items() if index <= level_index}
        async with open_session(api, identity) as browser:
            assert set(await crawl_forms(browser)) == expected_actions, role
            csrf = (await browser.get("/console/session")).json()["csrf"]
            for action in levels.keys() - expected_actions:
                is_new = "/-/new" in action  # Its empty form can be rejected before any API call.
                fields = FORM_INPUT | {"csrf": csrf, "command": "save" if is_new else "delete"}
                status = (await submit_form(browser, all_forms[action], **fields)).status_code
                if status not in ((400, 403) if is_new else (403,)):
                    unexpected_statuses[role, action] = status
    assert unexpected_statuses == {}
