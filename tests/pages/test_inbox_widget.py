from pathlib import Path

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from playwright.async_api import expect

from tests.inbox.support import build_delivery, create_recipient_client, deliver_items, list_titles
from tests.support.stack import wait_until
from tocsin.models.content import Content

EXAMPLE = Path(__file__).parents[2] / "examples/inbox.html"
MARKUP = '<img src=x onerror="alert(1)"><b>bold</b>'


@pytest.fixture
async def site(api, page):
    """The example page, served from a separate origin."""

    async def serve_example(_):
        html = EXAMPLE.read_text().replace("http://localhost:8700", api.stack.settings.public_url)
        return web.Response(text=html, content_type="text/html")

    app = web.Application()
    app.router.add_get("/", serve_example)
    async with TestServer(app) as server:
        origin = str(server.make_url("")).rstrip("/")
        await api.patch("/v1/settings", {"origins": [origin]})
        await page.goto(origin)
        yield page


async def connect_widget(site, api, **token):
    await site.get_by_label("Ana's token").fill((await create_recipient_client(api, **token)).key)
    await site.get_by_role("button", name="Connect").click()


def locate_bell(page, unread):
    name = f"Notifications, {unread} unread" if unread else "Notifications"
    return page.get_by_role("button", name=name, exact=True)


async def test_unread_count_follows_new_and_read_items(api, site):
    await deliver_items(api, "First")
    await connect_widget(site, api)
    await expect(locate_bell(site, 1)).to_be_visible()
    await deliver_items(api, "Second", "Third")
    await locate_bell(site, 3).press("Enter")
    items = site.get_by_role("listitem")
    await expect(items).to_contain_text(["Third", "Second", "First"])
    await items.first.get_by_role("button", name="Mark as read").press("Enter")
    await expect(locate_bell(site, 2)).to_be_visible()
    await expect(items.first.get_by_role("button", name="Mark as unread")).to_be_focused()
    await items.last.get_by_role("button", name="Delete").click()
    await expect(locate_bell(site, 1)).to_be_visible()
    await site.get_by_role("button", name="Mark all as read").click()
    await expect(locate_bell(site, 0)).to_be_visible()
    assert (await list_titles(api), await list_titles(api, unread=True)) == (["Third", "Second"], [])
    await site.keyboard.press("Escape")
    await expect(site.get_by_role("dialog")).to_be_hidden()


async def test_older_items_are_paginated_and_link_click_marks_item_read(api, site):
    await deliver_items(api, *(f"Item {number}" for number in range(25)))
    await connect_widget(site, api)
    await locate_bell(site, 25).click()
    await site.get_by_role("button", name="Show older").click()
    await site.get_by_role("link", name="Item 0").click()
    await site.wait_for_url("**/deals/7")

    async def has_expected_counts():
        return await api.get("/v1/inbox/ana/counts") == {"unread": 24, "unseen": 0}

    await wait_until(has_expected_counts)


async def test_markup_is_escaped_and_javascript_url_is_not_linked(api, site):
    content = Content(title=MARKUP, text=MARKUP, url=" JavaScript:alert(1)")
    await api.stack.emit(build_delivery(api).replace(content=content))
    await connect_widget(site, api)
    await locate_bell(site, 1).click()
    await expect(site.get_by_role("listitem").get_by_text(MARKUP)).to_have_count(2)
    await expect(site.get_by_role("link")).to_have_count(0)


async def test_expired_token_emits_event_and_new_token_reconnects(api, site):
    await connect_widget(site, api, expires_after="1s")
    await expect(site.get_by_text("The token has expired")).to_be_visible()
    await deliver_items(api, "Meanwhile")
    await connect_widget(site, api)
    await expect(locate_bell(site, 1)).to_be_visible()
