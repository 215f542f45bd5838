import os
import shutil

import pytest
from playwright.async_api import async_playwright, expect

from tocsin_admin.console.sign_in_link import create_sign_in_link

expect.set_options(timeout=20_000)

# The headless shell is first because it opens a page much faster than the full browser.
BROWSER_NAMES = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")


@pytest.fixture(scope="module")
async def browser():
    executable = next(filter(None, map(shutil.which, BROWSER_NAMES)), None)
    if not executable:
        abort_test = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        abort_test("these tests require Chromium; on Debian, install chromium-headless-shell")
    async with async_playwright() as playwright:
        yield await playwright.chromium.launch(executable_path=executable)


@pytest.fixture
async def page(browser, stack):
    """A browser page that fails the test on a script error or a content security policy violation."""
    page_errors = []
    async with await browser.new_context(base_url=stack.settings.public_url) as context:
        context.set_default_timeout(20_000)
        page = await context.new_page()
        page.on("pageerror", lambda error: page_errors.append(error))
        page.on(
            "console", lambda line: "Content Security Policy" in line.text and page_errors.append(line.text)
        )
        page.on(
            "dialog",
            lambda dialog: dialog.accept() if dialog.type == "confirm" else page_errors.append(dialog),
        )
        page.page_errors = page_errors
        yield page
    assert not page_errors


@pytest.fixture
async def console(page, api):
    """A page that is signed in to the console, with a tenant named Acme active."""
    await api.stack.admin.put(f"/v1/tenants/{api.tenant}", {"name": "Acme"})
    await page.goto(create_sign_in_link(api.stack.settings, api.tenant))
    return page
