"""Console sessions for tests without a browser or an identity provider."""

import re
from contextlib import asynccontextmanager
from html import unescape
from typing import NamedTuple

import httpx
from fastapi import Response

from tocsin_admin.console.sessions import create_session
from tocsin_admin.members import Identity, build_credential, fetch_memberships


class Form(NamedTuple):
    action: str
    fields: dict
    """The hidden fields."""


def build_identity(api, name, groups=()):
    return Identity(api.stack.settings.oidc.issuer, name, f"{name}@{api.tenant}.test", [*groups])


async def add_member(api, name, role):
    identity = build_identity(api, name)
    await api.stack.admin.put(f"/v1/tenants/{api.tenant}", {})
    await api.stack.admin.put(
        f"/v1/members/{name}", {"tenant": api.tenant, "email": identity.email, "role": role}
    )
    return identity


async def build_member_api(api, identity):
    """Return a client with the key that the console signs for `identity`."""
    member = (await fetch_memberships(api.stack.runtimes["admin"].db, identity))[api.tenant]
    return api.with_key(api.stack.keys.issue_internal_key(build_credential(member, identity)))


@asynccontextmanager
async def open_session(api, principal):
    """Yield an HTTP client that is signed in as `principal`, an `Identity` or a `Credential`."""
    response = Response()
    await create_session(api.stack.runtimes["admin"], response, principal, api.tenant)
    name, _, value = response.headers["set-cookie"].partition(";")[0].partition("=")
    async with httpx.AsyncClient(base_url=api.stack.settings.public_url, timeout=30, verify=False) as browser:
        browser.cookies.set(name, value)
        yield browser


def list_forms(response):
    """Return the POST forms of a page that have a submit button."""
    forms = []
    html = re.sub("<template.*?</template>", "", response.text, flags=re.S)
    for attributes, content in re.findall(r'<form([^>]*method="post"[^>]*)>(.*?)</form>', html, re.S):
        action = re.search(r' action="(.*?)"', attributes)
        fields = re.findall(r'<input type="hidden" name="(.*?)" value="(.*?)"', content)
        # An editor's other buttons only switch tabs and update its preview.
        button = 'value="save"' if 'id="editor"' in attributes else "<button"
        if button in content and not content.lstrip().startswith('<fieldset class="stack" disabled'):
            url = unescape(action[1]) if action else response.url.raw_path.decode()
            forms.append(Form(url, {name: unescape(value) for name, value in fields}))
    return forms


async def find_form(browser, page_url, action):
    return next(form for form in list_forms(await browser.get(page_url)) if form.action == action)


async def submit_form(browser, form, **fields):
    return await browser.post(form.action, data=form.fields | fields)
