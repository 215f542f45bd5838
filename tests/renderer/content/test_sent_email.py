"""What arrives over SMTP, through all the services."""

import base64
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.providers.support.smtp_server import SmtpServer
from tests.renderer.content.mail_client import list_computed_styles, list_style_differences
from tests.renderer.content.test_inlining import STYLESHEETS, build_document
from tocsin_events.messages import Delivery
from tocsin_renderer.built_in import load_built_in_templates

PDF = bytes(range(256))


@pytest.fixture
async def smtp(api):
    async with SmtpServer() as server:
        await api.put(
            "/v1/providers/main", {"channel": "email", "type": "smtp", "settings": server.get_settings()}
        )
        await api.create_recipient("ana")
        yield server


async def send_email(api, fields, data=None):
    await api.put("/v1/templates/note", {"channels": {"email": {"subject": "Hi", **fields}}})
    await api.put("/v1/workflows/note", {"steps": [{"channel": "email"}]})
    await api.trigger("note", data=data or {})
    [message] = await api.wait_for_messages(1, "sent")
    return await api.get(f"/v1/messages/{message['id']}")


async def test_received_html_has_same_styles_as_source(api, smtp, email_page):
    source = build_document(
        "".join(STYLESHEETS[name] for name in ("important in both", "dark mode", "minified id"))
    )
    await send_email(api, {"html": source + "{# footer #}"})
    received = smtp.received[0].message.get_body(["html"]).get_content()
    expected, actual = [await list_computed_styles(email_page, html) for html in (source, received)]
    assert not list_style_differences(expected, actual)


async def test_all_fields_arrive_and_preview_shows_same_result(api, smtp):
    fields = {
        "from": "{{ shop }} <orders@acme.test>",
        "cc": ["Bo <bo@example.test>", "ana@example.test"],
        "bcc": ["{{ archive }}"],
        "headers": {"X-Order": "{{ order }}", "References": "{{ references }}", "X-Empty": ""},
        "html": '{% extends "default" %}{% block content %}'
        '<img src="cid:logo.svg"><img src="cid:x">Hi{% endblock %}',
        "attachments": [
            {"filename": "logo.svg", "content_type": "image/svg+xml", "content": "<svg/>"},
            {"filename": "a.pdf", "content_type": "application/pdf", "content_base64": "{{ pdf }}"},
        ],
    }
    data = {
        "shop": 'Zoë "<z@other.test>", Inc',
        "archive": "archive@acme.test",
        "order": "Nº 7\r\nBcc: cy@other.test",
        "references": " ".join(f"<{number:030}@acme.test>" for number in range(40)),
        "pdf": base64.b64encode(PDF).decode(),
    }
    history = await send_email(api, fields, data)
    [received] = smtp.received
    message, [sender] = received.message, received.message["From"].addresses
    assert received.to == ["ana@example.test", "bo@example.test", "archive@acme.test"]
    assert (sender.display_name, sender.addr_spec) == (data["shop"], "orders@acme.test")
    assert (message["Cc"], message["X-Order"]) == ("Bo <bo@example.test>", "Nº 7 Bcc: cy@other.test")
    assert message["References"] == data["references"]
    assert max(map(len, received.raw.splitlines())) <= 998
    assert [message[name] for name in ("Bcc", "X-Empty", "List-Unsubscribe")] == [None] * 3
    parts = {part.get_content_type(): part for part in message.walk()}
    assert [part["Content-ID"] for part in parts["multipart/related"].iter_parts()] == [None, "<logo.svg>"]
    assert parts["application/pdf"].get_content() == PDF

    preview = await api.post("/v1/templates/note/preview", {"data": data})
    for name, media_type in [("html", "text/html"), ("text", "text/plain")]:
        assert parts[media_type].get_content().replace("\r\n", "\n") == preview["channels"]["email"][name]
        assert api.stack.settings.public_url not in parts[media_type].get_content()
    assert preview["warnings"] == history["warnings"]
    assert "`cid:` URL" in preview["warnings"][0]


async def test_delivery_with_copies_has_no_unsubscribe_url_for_provider(api):
    await api.create_recipient("ana")
    await send_email(api, {"text": "Hi", "bcc": ["bo@example.test"]})
    assert [delivery.unsubscribe_url for delivery in api.list_published_events(Delivery)] == [None]


async def test_suppressed_copies_are_omitted(api, smtp):
    for address in ("bo@example.test", "*@bücher.test"):
        await api.post("/v1/suppressions", {"channel": "email", "address": address, "reason": "manual"})
    copies = {"cc": ["Bo <BO@Example.test>", "cy@example.test"], "bcc": ["dev@xn--bcher-kva.test"]}
    history = await send_email(api, {"text": "Hi", **copies})
    [received] = smtp.received
    assert (received.to, received.message["Cc"]) == (
        ["ana@example.test", "cy@example.test"],
        "cy@example.test",
    )
    assert history["warnings"] == ["omitted 2 of the cc and bcc addresses: suppressed or not allowlisted"]
    preview = await api.post("/v1/templates/note/preview", {})
    email = preview["channels"]["email"]
    assert (email["cc"], email.get("bcc"), preview["warnings"]) == (
        ["cy@example.test"],
        None,
        history["warnings"],
    )


async def test_invalid_fields_are_rejected_on_save(api):
    override = {"templates": {"note": {"from": "ceo@acme.test"}}}
    problem = await api.call("PUT", "/v1/branding", override, status=400, workspace="leith")
    assert list(problem["errors"]) == ["templates.note.from"]
    for name, value, reason in [("from", "Acme", "one address"), ("mjml", "<mjml>\n<mj-x>", "line 2")]:
        template = {"channels": {"email": {"subject": "Hi", "text": "Hi", name: value}}}
        problem = await api.call("PUT", "/v1/templates/note", template, status=400)
        assert reason in problem["errors"][f"channels.email.{name}"][0]


async def test_direct_send_needs_subject_only_for_email(api):
    await api.create_recipient("ana")
    request = {"key": "note", "to": ["ana"], "idempotency_key": "1"}
    for content in ({"subject": " ", "text": "Hi"}, {"text": "Hi"}, {"subject": "Hi", "text": ""}):
        body = request | {"channels": ["sms", "email"], "content": content}
        assert "an email needs" in (await api.call("POST", "/v1/send", body, status=400))["detail"]
    await api.post("/v1/send", request | {"channels": ["sms"], "content": {"text": "Hi"}})
    await api.wait_for_messages(1, "sent")


async def test_example_emails_about_a_time_are_not_digested(api, smtp):
    templates, examples = load_built_in_templates(), Path(__file__).parents[3] / "examples/built-in.yaml"
    workflows = {
        workflow["key"]: workflow
        for workflow in YAML(typ="safe").load_all(examples)
        if "starts_at" in workflow.get("data_schema", {}).get("required", ())
    }
    assert {workflow["digest"] for workflow in workflows.values()} == {"never"}
    workflow = {name: workflows["event-registration"][name] for name in ("category", "digest", "steps")}
    await api.put("/v1/workflows/event-registration", workflow)
    await api.put("/v1/recipients/ana/preferences", {"digest": "weekly"})
    await api.trigger("event-registration", data=templates["event-registration"].sample)
    await api.wait_for_messages(1, "sent")
    assert [part.get_content_type() for part in smtp.received[0].message.iter_attachments()] == [
        "text/calendar"
    ]
