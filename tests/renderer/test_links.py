"""Link tracking: which links are rewritten, and the redirect."""

import re
from datetime import timedelta

import asyncpg
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.ledger.reports import run_cleaner
from tests.support.stack import create_migrated_database, run_stack, wait_until
from tocsin.models.content import Content
from tocsin_events.engagement import MessageEngaged
from tocsin_events.messages import Delivery, RenderRequest
from tocsin_renderer.links.rewriting import rewrite_html_links, rewrite_text_links
from tocsin_renderer.links.tokens import LinkCipher, TrackedLink
from tocsin_renderer.links.tracking import MAX_TRACKED_LINKS, track_links
from tocsin_renderer.workers.queue import RenderQueueTask

TARGET = "https://acme.test/deals/7?ref=secret-code&copy=2#top"
TRACKED_URL = re.compile(r"http://127\.0\.0\.1:\d+/l/[\w-]+")


def list_urls(rewrite, source):
    urls = []
    rewrite(source, urls.append)
    return urls


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            '<a href="https://a.test/?x=1&amp;y=2&copy=3&#38;z&notit;">',
            ["https://a.test/?x=1&y=2&copy=3&z&notit;"],
        ),
        (
            "<A\nHREF = ' https://a.test/\nb '>, <area href=https://b.test>",
            ["https://a.test/b", "https://b.test"],
        ),
        (
            '<a title="1 > 0 href=\'https://b.test\'" data-href="x" href="https://a.test" href="y">',
            ["https://a.test"],
        ),
        ('<!--[if mso]><v:roundrect href="https://a.test"></v:roundrect><![endif]-->', ["https://a.test"]),
        (
            '<link href="https://a.test"><base href="https://a.test"><img src="https://a.test"> https://a.test',
            [],
        ),
        ('<html xmlns:v="http://a.test"><abbr href="https://a.test"><a name="top">', []),
    ],
)
def test_html_links_are_read_as_a_browser_reads_them(source, expected):
    assert list_urls(rewrite_html_links, source) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("See https://a.test/x?y=1.", ["https://a.test/x?y=1"]),
        (
            "Deal (https://a.test/Go_(game)), or <HTTP://b.test>!",
            ["https://a.test/Go_(game)", "HTTP://b.test"],
        ),
        ("«https://a.test/x», https://b.test。", ["https://a.test/x", "https://b.test"]),
        ("https://a.test/xをご覧ください ftp://a.test a@b.test", []),
    ],
)
def test_text_links_exclude_the_surrounding_sentence(text, expected):
    assert list_urls(rewrite_text_links, text) == expected


@given(st.lists(st.sampled_from([*"<>\"'= ().é", "<a ", "href", "https://", "a.test", "&amp;"])).map("".join))
def test_only_the_links_are_changed(source):
    assert rewrite_text_links(source, lambda url: url) == source
    assert rewrite_html_links(source, lambda url: None)[0] == source


@pytest.fixture
def cipher(stack):
    return stack.runtimes["renderer"].get_component(LinkCipher)


def build_request(api, channel):
    envelope = api.build_envelope(channel)
    return RenderRequest(
        envelope=envelope, sequence=1, approved_at=0, to=[], template="", data={}, recipient={}
    )


async def test_limits_leave_links_unchanged_with_a_warning(api, cipher):
    email, sms, push = (build_request(api, channel) for channel in ("email", "sms", "push"))
    for request, content, warning in [
        (sms, Content(text=f"{'a' * 1500} {TARGET}"), "would exceed 1600 characters"),
        (email, Content(text=TARGET, cc=["ben@example.test"]), "`cc` or `bcc`"),
        (email, Content(text=f"{TARGET}{'a' * 2000} https://a.test\\@b.test https://[x"), ""),
        (push, Content(text=TARGET), ""),
    ]:
        result, warnings = track_links(cipher, request, content, [])
        assert result == content and len(warnings) == bool(warning) and warning in "".join(warnings)
    result, warnings = track_links(cipher, email, Content(text=f"{TARGET} " * (MAX_TRACKED_LINKS + 2)), [])
    assert (result.text.count(TARGET), warnings) == (2, ["only the first 500 of 502 links are tracked"])


async def send_tracked_messages(api, **workflow_fields):
    """Send an email and an SMS, and return their sandbox items."""
    html = """<a href="{{ data.url }}">Deal</a> <a href="mailto:hi@acme.test">Write</a>
        <a data-track="false" href="https://acme.test/app">App</a> <a href="{{ unsubscribe_url }}">Stop</a>
        <a href="{{ preferences_url }}">Settings</a>"""
    await api.create_recipient("ana")
    await api.create_workflow("deal", "email", "sms", **{"track_links": True} | workflow_fields)
    channels = {"email": {"subject": "Deal", "html": html}, "sms": {"text": "Deal won: {{ data.url }}."}}
    await api.put("/v1/templates/deal", {"channels": channels})
    await api.trigger("deal", data={"url": TARGET})
    await api.wait_for_messages(2, "sent")
    return sorted(await api.list_sandbox_items(), key=lambda item: item["channel"])


async def test_links_are_not_tracked_by_default(api):
    _, sms = await send_tracked_messages(api, track_links=False)
    assert sms["content"]["text"] == f"Deal won: {TARGET}."


async def test_click_redirects_and_is_recorded_without_the_url(api):
    email, sms = await send_tracked_messages(api)
    [email_url], [sms_url] = (TRACKED_URL.findall(item["content"]["text"]) for item in (email, sms))
    assert TRACKED_URL.findall(email["content"]["html"]) == [email_url]
    for part in ("html", "text"):
        for url in ("https://acme.test/app", email["unsubscribe_url"], "/preferences/"):
            assert url in email["content"][part]
    assert (sms["content"]["text"], sms["content"]["segments"]) == (f"Deal won: {sms_url}.", 2)

    http = api.stack.http
    responses = [await http.head(sms_url), await http.get(sms_url, headers={"Sec-Purpose": "prefetch"})]
    responses += [await http.get(f"{email_url}?url=https://other.test") for _ in range(2)]
    assert {(response.status_code, response.headers["Location"]) for response in responses} == {(302, TARGET)}
    assert {event.message_id for event in await api.wait_for_events(MessageEngaged, 2)} == {
        email["message_id"]
    }

    async def get_clicked_at():
        return (await api.get(f"/v1/messages/{email['message_id']}"))["clicked_at"]

    await wait_until(get_clicked_at)
    groups = (await api.get("/v1/stats", group_by="step"))["groups"]
    assert [(group["step"], group["clicked"]) for group in groups] == [("email", 1), ("sms", 0)]
    rows = await api.stack.runtimes["ledger"].db.fetch("SELECT * FROM entries WHERE tenant = $1", api.tenant)
    assert "acme.test" not in str([dict(row) for row in rows])


async def test_links_are_tracked_after_a_render_in_the_worker_pool(api, cipher):
    # Multiplication needs the sandbox, so the event loop cannot render this template.
    await api.put("/v1/templates/deal", {"channels": {"sms": {"text": "{{ data.url * data.count }}"}}})
    envelope = api.build_envelope("sms", track_links=True)
    data = {"url": f"{TARGET} ", "count": 2}
    await api.stack.emit(build_request(api, "sms").replace(envelope=envelope, template="deal", data=data))
    [delivery] = await api.wait_for_events(Delivery)
    urls = delivery.content.text.split()
    assert urls == [cipher.build_url(TrackedLink(api.tenant, envelope.id, TARGET))] * 2
    assert api.tenant in api.stack.runtimes["renderer"].get_component(RenderQueueTask)._usage._samples
    assert (await api.stack.http.get(urls[0])).headers["Location"] == TARGET


async def test_changed_token_does_not_redirect_to_the_target(api, cipher):
    url = cipher.build_url(TrackedLink(api.tenant, api.build_envelope().id, TARGET))
    prefix, _, token = url.rpartition("/")
    for index in range(len(token) - 2):  # The last base64 digit has unused bits.
        assert not cipher.parse_token(token[:index] + "AB"[token[index] == "A"] + token[index + 1 :])
    for changed in (token[:-5], token[4:], "1", "é", "%20"):
        response = await api.stack.http.get(f"{prefix}/{changed}")
        assert response.headers["Location"] == f"{api.stack.settings.public_url}/preferences"


async def test_link_redirects_after_retention(api):
    _, sms = await send_tracked_messages(api)
    api.stack.host.clock.set(api.stack.host.clock.now() + timedelta(days=31))
    await run_cleaner(api.stack.runtimes["ledger"])
    await api.get(f"/v1/messages/{sms['message_id']}", status=404)
    response = await api.stack.http.get(TRACKED_URL.search(sms["content"]["text"])[0])
    assert response.headers["Location"] == TARGET


async def test_link_redirects_after_the_old_secret_key_is_removed(postgres):
    options = {"names": ["renderer"], "database_url": await create_migrated_database(postgres)}
    old_key, new_key = "0123456789abcdef" * 2, "fedcba9876543210" * 2
    async with run_stack(postgres, secret_key=old_key, **options) as stack:
        link = TrackedLink("acme", stack.admin.build_envelope().id, "https://acme.test/größe?q=a b")
        path = (
            stack.runtimes["renderer"]
            .get_component(LinkCipher)
            .build_url(link)
            .removeprefix(stack.settings.public_url)
        )
    for old_keys in [old_key], []:
        async with run_stack(postgres, secret_key=new_key, old_secret_keys=old_keys, **options) as stack:
            assert (await stack.http.get(path)).headers[
                "Location"
            ] == "https://acme.test/gr%C3%B6%C3%9Fe?q=a%20b"


async def test_link_redirects_during_a_database_outage(postgres):
    async with run_stack(postgres, names=["renderer"]) as stack:
        cipher = stack.runtimes["renderer"].get_component(LinkCipher)
        url = cipher.build_url(TrackedLink("acme", stack.admin.build_envelope().id, TARGET))
        database, name = await asyncpg.connect(postgres), stack.settings.database_url.rpartition("/")[2]
        await database.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS false")
        await database.execute(
            "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = $1", name
        )
        response = await stack.http.get(url)
        await database.execute(f"ALTER DATABASE {name} ALLOW_CONNECTIONS true")
        await database.close()
    assert response.headers["Location"] == TARGET
