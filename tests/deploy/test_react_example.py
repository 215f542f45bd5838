"""The packed npm tarball, installed into a new copy of examples/react and used in a browser."""

import asyncio
import json
import shutil
from contextlib import asynccontextmanager

import httpx
import pytest
from playwright.async_api import expect

from scripts.generate.typescript import PACKAGE_DIRECTORY, install_packages
from tests.deploy.tools import ROOT
from tests.docs.test_examples import apply_definitions
from tests.pages.conftest import browser, page  # noqa: F401
from tests.pages.test_inbox_widget import locate_bell
from tests.support.stack import find_free_port, wait_until
from tests.typescript.support import build_environment, run_command

SERVER_RENDERING = """
import { createElement } from "react";
import { renderToString } from "react-dom/server";
import { Inbox, Preferences, TocsinProvider } from "tocsin/react";

const props = { url: "", recipient: "ana", token: "unused" };
const element = createElement(TocsinProvider, props, createElement(Inbox), createElement(Preferences));
console.log(renderToString(element));
"""


@pytest.fixture(scope="module")
async def application(tmp_path_factory):
    """The directory of the built application."""
    install_packages()
    directory = tmp_path_factory.mktemp("react") / "application"
    shutil.copytree(ROOT / "examples/react", directory, ignore=shutil.ignore_patterns("node_modules", "dist"))
    packed = await run_command(
        "npm", "pack", "--json", f"--pack-destination={directory}", cwd=PACKAGE_DIRECTORY
    )
    await run_command("npm", "install", "--no-save", f"./{json.loads(packed)[0]['filename']}", cwd=directory)
    await run_command("npm", "run", "build", cwd=directory)
    return directory


@asynccontextmanager
async def serve_application(directory, api, vite_command):
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    await api.patch("/v1/settings", {"origins": [url]})
    arguments = vite_command, "--host=127.0.0.1", f"--port={port}", "--strictPort"
    process = await asyncio.create_subprocess_exec(
        directory / "node_modules/.bin/vite", *arguments, cwd=directory, env=build_environment(api)
    )

    async def is_serving():
        try:
            return (await api.stack.http.get(f"{url}/api/session")).is_success
        except httpx.TransportError:  # Vite first opens and closes the port, to check that it is free.
            return False

    try:
        await wait_until(is_serving)
        yield url
    finally:
        process.terminate()
        await process.wait()


@pytest.fixture
async def site(request, application, api, page):  # noqa: F811
    await asyncio.to_thread(apply_definitions, ROOT / "examples/order-shipped.yaml", build_environment(api))
    await api.create_recipient("ana")
    async with serve_application(application, api, getattr(request, "param", "preview")) as url:
        await page.goto(url)
        await expect(page.get_by_role("checkbox", name="Orders by Email")).to_be_checked()
        yield page


async def focus_with_tab_key(locator, key="Tab"):
    for _ in range(20):
        await locator.page.keyboard.press(key)
        if await locator.evaluate("element => element.matches(':focus')"):
            return
    pytest.fail(f"{key} does not reach {locator}")


async def get_email_decision(api):
    explanation = await api.post(
        "/v1/explain", {"workflow": "order-shipped", "to": "ana", "data": {"order": 1}}
    )
    return next(step["decision"] for step in explanation["steps"] if step["channel"] == "email")


def locate_saved_status(site):
    return site.get_by_role("status").filter(has_text="saved")


# The development server runs React's strict mode, which mounts each component twice.
@pytest.mark.parametrize("site", ["preview", "dev"], indirect=True)
async def test_notification_arrives_is_read_and_preference_is_changed(api, site):
    await site.get_by_role("button", name="Ship an order").click()
    await expect(site.get_by_text("New: Order A-")).to_be_visible()
    await expect(site).to_have_title("(1) Acme")
    await locate_bell(site, 1).click()
    await site.get_by_role("link", name="Order shipped").click()
    await expect(site.get_by_text("A router would now show /orders/A-")).to_be_visible()
    await expect(locate_bell(site, 0)).to_be_visible()
    assert (await api.get("/v1/inbox/ana"))["items"][0]["read_at"]

    assert await get_email_decision(api) == "send"
    await site.get_by_role("checkbox", name="Orders by Email").uncheck()
    await expect(locate_saved_status(site)).to_be_visible()
    assert await get_email_decision(api) == "skip"


async def test_application_is_usable_by_keyboard(api, site):
    await focus_with_tab_key(site.get_by_role("button", name="Ship an order"))
    await site.keyboard.press("Enter")
    await focus_with_tab_key(locate_bell(site, 1), "Shift+Tab")
    await site.keyboard.press("Enter")
    await focus_with_tab_key(site.get_by_role("button", name="Mark as read"))
    await site.keyboard.press("Enter")
    await expect(site.get_by_role("button", name="Mark as unread")).to_be_focused()
    await site.keyboard.press("Escape")
    await expect(locate_bell(site, 0)).to_be_focused()

    email = site.get_by_role("checkbox", name="Orders by Email")
    await focus_with_tab_key(email)
    await site.keyboard.press("Space")
    await expect(locate_saved_status(site)).to_be_visible()
    await expect(email).to_be_focused()
    assert await get_email_decision(api) == "skip"

    await focus_with_tab_key(site.get_by_role("checkbox", name="Do not disturb"))
    await site.keyboard.press("Space")
    await expect(locate_saved_status(site)).to_be_visible()
    await site.keyboard.press("Tab")
    await site.keyboard.press("ArrowDown")
    await expect(locate_saved_status(site)).to_be_hidden()
    await site.keyboard.press("Enter")
    await expect(locate_saved_status(site)).to_be_visible()
    assert (await api.get("/v1/recipients/ana/preferences"))["quiet_hours"] == {
        "start": "21:00",
        "end": "07:00",
    }


async def test_preference_that_is_not_saved_is_reverted_with_an_error(api, site):
    email = site.get_by_role("checkbox", name="Orders by Email")
    await site.route("**/preference-page*", lambda route: route.abort(), times=1)
    await email.click()
    # Without a response, the page cannot know that nothing was saved.
    await expect(site.get_by_role("alert")).to_have_text("Please try again in a few minutes.")
    await expect(email).to_be_checked()

    await api.put("/v1/categories/orders", {"required": True})
    await email.click()
    await expect(email).to_be_disabled()
    await expect(email).to_be_checked()
    await expect(site.get_by_role("alert")).to_contain_text("Nothing was saved")
    await expect(locate_saved_status(site)).to_be_hidden()
    assert await get_email_decision(api) == "send"


async def test_recipient_can_opt_out_of_a_channel_with_an_inline_address(api, site):
    await api.put("/v1/recipients/ana", {})
    await site.reload()
    await site.get_by_role("button", name="Show more settings").press("Enter")
    email = site.get_by_role("checkbox", name="Orders by Email")
    await expect(email).to_be_checked()
    await site.keyboard.press("Tab")
    await expect(email).to_be_focused()
    await site.keyboard.press("Space")
    await expect(locate_saved_status(site)).to_be_visible()
    await expect(email).not_to_be_checked()
    await api.create_recipient("ana")
    assert await get_email_decision(api) == "skip"


async def test_preferences_follow_the_recipients_locale(api, site):
    await api.patch("/v1/recipients/ana", {"locale": "ar"})
    await site.set_viewport_size({"width": 320, "height": 640})
    await site.reload()
    texts = (await api.get("/v1/recipients/ana/preference-page"))["texts"]
    await expect(site.get_by_role("region", name=texts["title"])).to_have_css("direction", "rtl")
    await site.get_by_label(texts["time_zone"]).select_option("Africa/Cairo")
    await expect(site.get_by_text(texts["saved"])).to_be_visible()
    assert (await api.get("/v1/recipients/ana/preferences"))["time_zone"] == "Africa/Cairo"
    assert await site.evaluate("document.documentElement.scrollWidth") == 320


async def test_components_render_on_a_server(application):
    html = await run_command("node", "--input-type=module", "--eval", SERVER_RENDERING, cwd=application)
    assert "tocsin-preferences" in html
