"""Checks that apply to every page. The tests find the pages by following the console's links."""

import re
from urllib.parse import urlsplit

from tests.support.sinks import SmtpServer, build_smtp_provider
from tocsin_admin.console.monitoring.chart import CHART_RANGES
from tocsin_runtime.security.tokens import UnsubscribeClaims

MARKUP = "\"'><img src=x id=injected>{{7+7}}"
RECIPIENT = f"a?b#c%41&{MARKUP}"
FIND_PAGE_ERRORS = """() => [
    document.querySelector("#injected") && "markup became an element",
    document.documentElement.scrollWidth > innerWidth && "wider than the phone",
    ...[...document.querySelectorAll("input:not([type=hidden]), select, textarea")]
        .filter((field) => !field.ariaLabel && !field.labels.length)
        .map((field) => `${field.name} has no label`),
    ...[...document.querySelectorAll(".console form[method=post]:not(#editor, :has([name=_submit_id]))")]
        .map((form) => `${form.action} can be submitted twice`),
].filter(Boolean)"""


async def create_data_with_markup(api, smtp_server):
    await api.stack.admin.put(f"/v1/tenants/{api.tenant}", {"name": MARKUP})
    await api.stack.admin.post("/v1/keys", {"tenant": api.tenant, "scopes": ["read"], "name": MARKUP})
    await api.stack.admin.put("/v1/members/team", {"tenant": api.tenant, "group": MARKUP, "role": "viewer"})
    await api.put("/v1/workspaces/w", {"name": MARKUP})
    await api.put("/v1/branding", {"footer": MARKUP})
    await api.put("/v1/providers/mail", build_smtp_provider(smtp_server))
    steps = {"channel": "email", "if": 'data.text != "<img id=injected>"'}, "sms", "in_app"
    await api.create_workflow("note", *steps, description=MARKUP, keep_content=True)
    await api.put("/v1/categories/note", {"title": MARKUP})
    recipient = {"id": RECIPIENT, "name": MARKUP, "email": "a@example.test", "phone": "+442079460123"}
    await api.post("/v1/recipients", {"recipients": [recipient | {"attributes": {MARKUP: MARKUP}}]})
    await api.post("/v1/suppressions", {"channel": "telegram", "address": MARKUP})
    await api.post("/v1/audiences/all/members", {"recipients": [RECIPIENT]})
    await api.put("/v1/campaigns/launch", {"workflow": "note", "audience": "all"})
    smtp_server.queue_responses("RCPT", f"550 5.7.1 {MARKUP}")
    await api.trigger("note", RECIPIENT, data={"text": MARKUP}, idempotency_key=MARKUP, workspace="w")
    await api.wait_for_messages(3)
    await api.put("/v1/pauses/stop", {"workflow": "note", "note": MARKUP})


async def crawl_pages(page, *start_urls, follow=True):
    """Open each reachable page in a phone-sized viewport, and return the pages' texts by path."""
    await page.set_viewport_size({"width": 360, "height": 740})
    pending_urls, texts = list(start_urls), {}
    while pending_urls:
        url = pending_urls.pop()
        path = urlsplit(url).path
        if path in texts or re.search("/export$|/templates/(?!note)", path):
            continue
        assert (await page.goto(url)).status == 200, url
        assert await page.evaluate(FIND_PAGE_ERRORS) == [], url
        texts[path] = await page.locator("body").inner_text()
        pending_urls += await page.evaluate("[...document.links].map((link) => link.href)") if follow else []
    return texts


async def test_all_pages_of_new_tenant_load_and_fit_phone_viewport(console):
    texts = await crawl_pages(console, "/console")
    assert texts.keys() >= {"/console/messages", "/console/workflows", "/console/members", "/console/clock"}


async def test_markup_is_escaped_on_every_page(api, console):
    async with SmtpServer() as smtp_server:
        await create_data_with_markup(api, smtp_server)
    token = api.stack.keys.issue_link_token(UnsubscribeClaims(api.tenant, RECIPIENT, "w", "note"))
    texts = await crawl_pages(console, "/console", f"/preferences/{token}/unsubscribe")
    assert texts.keys() >= {"/console/workflows/note", "/console/templates/note", f"/preferences/{token}"}
    for span in CHART_RANGES:
        await crawl_pages(console, f"/console?span={span}", follow=False)
    assert [path for path, text in texts.items() if MARKUP not in text] == []
