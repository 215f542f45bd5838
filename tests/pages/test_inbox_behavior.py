"""The inbox component's focus, status texts, tabs, token and layout."""

import pytest
from playwright.async_api import expect

from tests.inbox.support import create_recipient_client, deliver_items, list_titles
from tests.pages.test_inbox_widget import connect_widget, locate_bell, site  # noqa: F401
from tests.support.stack import wait_until
from tocsin_inbox.items.stream import StreamNotifier

ALL_REQUESTS = "**/v1/inbox/**"


@pytest.fixture
def inbox(site):  # noqa: F811
    return site


async def open_panel(page, api, *titles):
    await deliver_items(api, *titles)
    await connect_widget(page, api)
    await locate_bell(page, len(titles)).click()
    await expect(page.get_by_role("listitem").first).to_be_visible()


def locate_row(page, title):
    return page.get_by_role("listitem").filter(has_text=title)


async def set_property(page, name, value):
    await page.locator("tocsin-inbox").evaluate(
        "(inbox, [name, value]) => { inbox[name] = value }", [name, value]
    )


def count_streams(api):
    notifier = api.stack.runtimes["inbox"].get_component(StreamNotifier)
    return len(notifier._listeners.get((api.tenant, "ana"), ()))


async def test_repeated_input_deletes_one_item(api, inbox):
    await open_panel(inbox, api, "One", "Two", "Three", "Four")
    await locate_row(inbox, "Four").get_by_role("button", name="Delete").click()
    await expect(locate_row(inbox, "Four")).to_be_hidden()
    # The second click of a slow double click, on the item that has moved under the pointer.
    await inbox.mouse.down(click_count=2)
    await inbox.mouse.up(click_count=2)

    await locate_row(inbox, "Two").get_by_role("button", name="Delete").press("Enter")
    await expect(locate_row(inbox, "One")).to_be_focused()
    await inbox.keyboard.press("Enter")
    await inbox.get_by_role("button", name="Mark all as read").click()
    await expect(locate_bell(inbox, 0)).to_be_visible()
    assert await list_titles(api) == ["Three", "One"]


async def test_focus_stays_on_its_item_and_inside_the_component(api, inbox):
    await open_panel(inbox, api, *(f"Old {number:02}" for number in range(21)))
    delete_button = locate_row(inbox, "Old 01").get_by_role("button", name="Delete")
    await delete_button.focus()
    await deliver_items(api, "New")
    await expect(locate_row(inbox, "New")).to_be_visible()
    await expect(delete_button).to_be_focused()

    await inbox.get_by_role("button", name="Show older").press("Enter")
    await expect(locate_row(inbox, "Old 00")).to_be_focused()
    await inbox.get_by_role("button", name="Mark all as read").press("Enter")
    await expect(inbox.get_by_role("dialog")).to_be_focused()
    await inbox.keyboard.press("Tab")
    await expect(inbox.get_by_role("link", name="New")).to_be_focused()
    await inbox.keyboard.press("Escape")
    await expect(locate_bell(inbox, 0)).to_be_focused()


async def test_status_text_matches_the_state(api, inbox):
    status = inbox.get_by_role("dialog").get_by_role("status")
    await inbox.route(ALL_REQUESTS, lambda route: route.abort())
    await connect_widget(inbox, api)
    await locate_bell(inbox, 0).click()
    await expect(status).to_have_text("Notifications could not be loaded.")
    await inbox.unroute(ALL_REQUESTS)
    await expect(status).to_have_text("You are all caught up.")

    await deliver_items(api, "First")
    await expect(locate_row(inbox, "First")).to_be_visible()
    await inbox.route("**/stream", lambda route: route.abort())
    # With the same `expires_after`, a token that is issued within the same second is identical.
    await set_property(inbox, "token", (await create_recipient_client(api, expires_after="2h")).key)
    await expect(status).to_have_text("Reconnecting…")
    await api.patch("/v1/settings", {"origins": []})
    await inbox.unroute("**/stream")
    await expect(status).to_have_text("Notifications are no longer updating.")

    await api.patch("/v1/settings", {"origins": [inbox.url.rstrip("/")]})
    await deliver_items(api, "Second")
    await inbox.get_by_role("button", name="Try again").click()
    await expect(locate_row(inbox, "Second")).to_be_visible()
    await expect(status).to_be_empty()
    await inbox.route("**/read", lambda route: route.abort())
    await locate_row(inbox, "First").get_by_role("button", name="Mark as read").click()
    await expect(status).to_have_text("The request failed. Try again.")


async def test_tabs_share_one_stream_and_another_takes_over(api, inbox):
    await open_panel(inbox, api, "First")
    await wait_until(lambda: count_streams(api) == 1)
    tabs = [await inbox.context.new_page() for _ in range(6)]
    for tab in tabs:
        await tab.goto(inbox.url)
        await set_property(tab, "token", (await create_recipient_client(api)).key)
    await locate_bell(tabs[-1], 1).click()
    await locate_row(inbox, "First").get_by_role("button", name="Mark as read").click()
    await expect(locate_bell(tabs[-1], 0)).to_be_visible()
    await locate_row(inbox, "First").get_by_role("button", name="Delete").click()
    await expect(tabs[-1].get_by_text("You are all caught up.")).to_be_visible()
    await wait_until(lambda: count_streams(api) == 1)

    for tab in [inbox, *tabs[:-2]]:
        await tab.close()
    await deliver_items(api, "Second")
    for tab in tabs[-2:]:
        await expect(tab.get_by_text("New: Second")).to_be_visible()
        await expect(locate_bell(tab, 1)).to_be_visible()
    await wait_until(lambda: count_streams(api) == 1)


async def test_tabs_with_tokens_for_different_workspaces_do_not_share_events(api, inbox):
    other_tab = await inbox.context.new_page()
    await other_tab.goto(inbox.url)
    await connect_widget(inbox, api, workspace="acme")
    await connect_widget(other_tab, api, workspace="beta")
    await wait_until(lambda: count_streams(api) == 2)
    await deliver_items(api, "For Acme", workspace="acme")
    await deliver_items(api, "For Beta", workspace="beta")
    await expect(other_tab.get_by_text("New: For Beta")).to_be_visible()
    await expect(inbox.get_by_text("New: For Acme")).to_be_visible()


async def test_properties_select_the_inbox_and_a_token_function_is_called_again(api, inbox):
    tokens = []

    async def create_token():
        tokens.append((await create_recipient_client(api, expires_after="1h" if tokens else "1s")).key)
        return tokens[-1]

    await inbox.expose_function("createToken", create_token)
    await inbox.evaluate("() => { document.querySelector('tocsin-inbox').token = createToken }")
    await wait_until(lambda: len(tokens) == 2)
    await deliver_items(api, "Order", category="orders")
    await deliver_items(api, "Tip", category="tips")
    await locate_bell(inbox, 2).click()
    await set_property(inbox, "category", "orders")
    await expect(inbox.get_by_role("link")).to_have_text(["Order"])
    await set_property(inbox, "token", None)
    await expect(locate_bell(inbox, 0)).to_be_visible()
    await wait_until(lambda: count_streams(api) == 0)


async def test_component_fits_a_phone_in_both_orientations(api, inbox):
    await inbox.set_viewport_size({"width": 640, "height": 320})
    await inbox.evaluate("document.body.style.padding = 0")
    await open_panel(inbox, api, *map(str, range(100)))
    for width, height in ((320, 640), (568, 320)):
        await inbox.set_viewport_size({"width": width, "height": height})
        await expect(inbox.get_by_role("dialog")).to_be_in_viewport(ratio=1)
        assert await inbox.evaluate("document.documentElement.scrollWidth") == width
    boxes = (
        await inbox.locator("tocsin-inbox")
        .get_by_role("button")
        .evaluate_all("buttons => buttons.map(button => [button.offsetWidth, button.offsetHeight])")
    )
    assert min(map(min, boxes)) >= 44


async def test_texts_follow_the_language_and_can_be_overridden(api, inbox):
    await open_panel(inbox, api, "First")
    element, panel = inbox.locator("tocsin-inbox"), inbox.get_by_role("dialog")
    await element.evaluate("inbox => { inbox.lang = 'de_AT'; inbox.setAttribute('text-unread', 'neu') }")
    await expect(inbox.get_by_role("button", name="Benachrichtigungen, 1 neu")).to_be_visible()
    await element.evaluate("inbox => { inbox.lang = 'ar' }")
    await expect(panel).to_have_accessible_name("الإشعارات")
    link, button = [
        await locator.bounding_box() for locator in (panel.get_by_role("link"), panel.get_by_title("حذف"))
    ]
    assert button["x"] < link["x"]
    await element.evaluate("inbox => { inbox.lang = 'not a language' }")
    await expect(panel).to_have_accessible_name("Notifications")


async def test_hidden_tab_counts_and_loads_its_list_when_shown(api, inbox):
    async def set_hidden(is_hidden):  # A headless browser never hides a tab.
        await inbox.evaluate(
            """value => {
                Object.defineProperty(document, "hidden", { value, configurable: true });
                document.dispatchEvent(new Event("visibilitychange"));
            }""",
            is_hidden,
        )

    await connect_widget(inbox, api)
    await locate_bell(inbox, 0).click()
    await expect(inbox.get_by_text("You are all caught up.")).to_be_visible()
    await set_hidden(True)
    await deliver_items(api, "First")
    await expect(locate_bell(inbox, 1)).to_be_visible()
    [item] = (await api.get("/v1/inbox/ana"))["items"]
    await api.delete(f"/v1/inbox/ana/{item['id']}")
    await expect(locate_bell(inbox, 0)).to_be_visible()
    await deliver_items(api, "Second")
    await expect(locate_bell(inbox, 1)).to_be_visible()
    await set_hidden(False)
    await expect(locate_row(inbox, "Second")).to_be_visible()
