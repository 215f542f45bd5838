"""The renderer service: its event handler and its template, layout, branding and preview routes."""

import pytest

from tests.renderer.builders import build_request
from tests.support.stack import run_stack, wait_until
from tocsin_events.control import DefinitionChanged, FailureActionRequest
from tocsin_events.messages import Delivery, Digest, DigestEntry
from tocsin_events.outcomes import Outcome


def build_sms_template(text):
    return {"channels": {"sms": {"text": text}}}


def build_email_template(html, **email_fields):
    return {"channels": {"email": {"subject": "Hi", "html": html, **email_fields}}}


def is_rendered(delivery):
    return delivery.failed_request is None


async def render_delivery(api, channel="sms", data=None, **fields):
    message = build_request(api.build_envelope(channel), data, **fields)
    await api.stack.emit(message)
    [delivery] = await api.wait_for_events(
        Delivery, where=lambda event: event.envelope.id == message.envelope.id
    )
    return delivery


async def test_render_request_produces_complete_delivery(api_on_each_bus):
    await api_on_each_bus.put("/v1/templates/note", build_email_template("<p>{{ title }}</p>"))
    delivery = await render_delivery(
        api_on_each_bus,
        "email",
        {"title": "Won"},
        recipient={"name": "Ana"},
        workspace={"id": "leith", "parent": "uk"},
        unsubscribe_url="https://example.test/u",
        opted_out_of=["+15555550100"],
    )
    assert (delivery.content.html, delivery.content.text) == ("<p>Won</p>", "Won")
    assert (delivery.to, delivery.name, delivery.sequence) == (["ana@example.test"], "Ana", 2)
    assert (delivery.parent_workspace, delivery.unsubscribe_url) == ("uk", "https://example.test/u")
    assert delivery.opted_out_of == ["+15555550100"]


async def test_missing_variable_fails_one_message_and_retry_succeeds_after_fix(api):
    await api.put("/v1/templates/note", build_sms_template("Hi {{ data.nmae }}"))
    bad, good = (
        build_request(api.build_envelope("sms"), data) for data in ({"name": "Ana"}, {"nmae": "Ben"})
    )
    await api.stack.emit(bad, good)
    [failure] = await api.wait_for_events(Outcome, where=lambda event: event.status == "failed")
    assert (failure.envelope.id, failure.owner_service) == (bad.envelope.id, "renderer")
    assert failure.reason.startswith("template `note`, channels.sms.text: `data.nmae` is missing")

    await api.put("/v1/templates/note", build_sms_template("Hi {{ data.name }}"))
    retry = FailureActionRequest(
        tenant=api.tenant, id=bad.envelope.id, service="renderer", action="retry", request_id="r"
    )
    await api.stack.emit(retry)
    deliveries = await api.wait_for_events(Delivery, 2, where=is_rendered)
    assert [delivery.content.text for delivery in deliveries] == ["Hi Ben", "Hi Ana"]


async def test_failing_digest_does_not_affect_other_digests(api):
    await api.put("/v1/templates/note", build_email_template("<p>{{ title }}</p>"))
    digests = []
    for recipient, data in [("ana", {"title": "A"}), ("ben", {}), ("cy", {"title": "C"})]:
        entry = DigestEntry(
            envelope=api.build_envelope("email", recipient), sequence=1, template="note", data=data
        )
        digest = Digest(frequency="daily", entries=[entry], count=1)
        digests.append(
            build_request(api.build_envelope("email", recipient), template="digest", digest=digest)
        )
    await api.stack.emit(*digests)
    sent = await api.wait_for_events(Delivery, 2, where=is_rendered)
    assert sorted((delivery.envelope.recipient, delivery.digest.count) for delivery in sent) == [
        ("ana", 1),
        ("cy", 1),
    ]
    [failure] = await api.wait_for_events(Outcome, where=lambda event: event.status == "failed")
    assert failure.envelope.recipient == "ben"
    assert "`title` is missing" in failure.reason


async def test_change_saved_on_one_replica_applies_on_another(postgres):
    async with (
        run_stack(postgres, names=["renderer"]) as first,
        run_stack(postgres, names=["renderer"], database_url=first.settings.database_url) as second,
    ):
        writer = await first.create_tenant()
        reader = type(writer)(second, writer.tenant, writer.key)
        await writer.put("/v1/layouts/frame", {"text": "a"})
        await writer.put("/v1/templates/note", build_sms_template("{% include 'frame' %}{{ style.footer }}"))
        texts = [(await render_delivery(reader)).content.text]
        for path, body in [
            ("/v1/layouts/frame", {"text": "b"}),
            ("/v1/branding", {"footer": "c"}),
            ("/v1/templates/note", build_sms_template("d")),
        ]:
            await writer.put(path, body)
            texts.append((await render_delivery(reader)).content.text)
    assert texts == ["a", "b", "bc", "d"]


async def test_failing_override_is_recorded_as_warning(api):
    await api.put("/v1/templates/note", build_email_template("<p>Own</p>"))
    await api.put("/v1/branding", {"templates": {"note": {"html": "{{ nope }}"}}}, workspace="leith")
    delivery = await render_delivery(api, "email", workspace={"id": "leith"})
    [outcome] = await api.wait_for_events(Outcome, where=lambda event: event.warnings)
    assert delivery.content.html == "<p>Own</p>"
    assert "workspace leith at templates.note.html: `nope` is missing" in outcome.warnings[0]
    assert outcome.sequence <= delivery.sequence


async def test_definitions_are_isolated_between_tenants(api):
    other = await api.stack.create_tenant()
    await api.put("/v1/layouts/frame", {"text": "tenant A"})
    await api.put("/v1/templates/note", build_sms_template("{% include 'frame' %}"))
    assert (await render_delivery(api)).content.text == "tenant A"
    await other.get("/v1/templates/note", status=404)
    await other.put("/v1/templates/note", build_sms_template("{% include 'frame' %}"), status=400)
    await other.put("/v1/layouts/frame", {"text": "tenant B"})
    await other.put("/v1/templates/note", build_sms_template("{% include 'frame' %}"))
    assert (await render_delivery(other)).content.text == "tenant B"


async def test_version_increments_on_change_and_old_versions_are_readable(api):
    versions = [(await api.put("/v1/templates/note", build_sms_template(text)))["version"] for text in "aab"]
    assert versions == [1, 1, 2]
    assert (await api.get("/v1/templates/note", version=1))["channels"] == {"sms": {"text": "a"}}
    await api.delete("/v1/templates/note")
    await api.get("/v1/templates/note", status=404)
    assert await api.get("/v1/templates") == {"items": [], "next": None}
    assert (await api.put("/v1/templates/note", build_sms_template("c")))["version"] > 2


async def test_webhook_json_preserves_key_order_and_values(api):
    payload = {"zebra": None, "a": ["{{ n }}", 10**30]}
    saved = await api.put("/v1/templates/note", {"channels": {"webhook": {"json": payload}}})
    assert saved["channels"]["webhook"]["json"] == payload
    sent = (await render_delivery(api, "webhook", {"n": 1})).content.payload
    assert list(sent.items()) == [("zebra", None), ("a", [1, 10**30])]


async def test_built_in_template_applies_unless_overridden(api):
    assert (await api.get("/v1/templates/welcome"))["built_in"]
    await api.delete("/v1/templates/welcome", status=409)
    await api.put("/v1/templates/welcome", build_sms_template("Custom"))
    assert (await render_delivery(api, template="welcome")).content.text == "Custom"
    await api.delete("/v1/templates/welcome")
    assert (await render_delivery(api, template="welcome")).content.text.startswith("Welcome.")
    first_page = await api.get("/v1/templates", built_in=True, limit=10)
    second_page = await api.get("/v1/templates", built_in=True, cursor=first_page["next"])
    assert len({item["key"] for item in first_page["items"] + second_page["items"]}) == 13


@pytest.mark.parametrize(
    ("path", "body", "field", "reason"),
    [
        (
            "templates/t",
            build_email_template("<p>é\né {{ a b }}"),
            "channels.email.html",
            "line 2, column 8: unexpected",
        ),
        ("templates/t", build_sms_template("{% if a %}x"), "channels.sms.text", "line 1, column"),
        (
            "templates/t",
            build_sms_template("{{ a|uper }}"),
            "channels.sms.text",
            "column 6: there is no filter `uper`; did",
        ),
        (
            "templates/t",
            build_email_template("{% extends 'defualt' %}"),
            "channels.email.html",
            "did you mean 'default'",
        ),
        (
            "templates/t",
            build_email_template("{% include data.name %}"),
            "channels.email.html",
            "name the layout in quotes",
        ),
        (
            "templates/t",
            build_email_template(None, mjml="<mjml><mj-body><p></mjml>"),
            "channels.email.mjml",
            "line 1, column 16",
        ),
        ("templates/t", {"channels": {"email": {"text": "a"}}}, "channels", "email needs `subject`"),
        ("templates/t", {"channels": {"fax": {}}}, "channels.fax", "unknown field"),
        (
            "templates/t",
            build_sms_template("a") | {"locales": {"de": {"sms": {"text": "{{"}}}},
            "locales.de.sms.text",
            "line",
        ),
        (
            "templates/t",
            {"channels": {"webhook": {"json": {"a": ["{{"]}}}},
            "channels.webhook.json.a.0",
            "line",
        ),
        ("templates/t", {"channels": {"webhook": {"json": [0] * 1001}}}, "channels.webhook", "1000 values"),
        ("layouts/me", {"html": "{% include 'me' %}"}, "html", "layout that includes itself"),
        ("branding", {"logo_url": "http://example.test/a.png"}, "logo_url", "https"),
        ("branding", {"brand_color": "red"}, "brand_color", "#RRGGBB"),
        ("branding", {"footer": "a" * 1001}, "footer", "1000"),
        ("branding", {"style": {"font": ["a"]}}, "style.font", "a style variable is"),
        ("branding", {"templates": {"t": {"subject": "a" * 501}}}, "templates.t.subject", "500"),
        ("branding", {"templates": {"t": {"html": "{% for %}"}}}, "templates.t.html", "line 1, column 8"),
    ],
)
async def test_invalid_definition_is_rejected_with_field_path(api, path, body, field, reason):
    problem = await api.put(f"/v1/{path}", body, status=400)
    assert reason in problem["errors"][field][0]


async def test_layout_used_by_template_cannot_be_deleted(api):
    await api.put("/v1/layouts/frame", {"html": "<main>{% block content %}{% endblock %}</main>"})
    await api.put("/v1/templates/note", build_email_template("{% extends 'frame' %}"))
    assert (
        "the template 'note' needs the `html`"
        in (await api.delete("/v1/layouts/frame", status=409))["detail"]
    )
    await api.put("/v1/layouts/frame", {"text": "no html"}, status=409)
    await api.delete("/v1/templates/note")
    await api.delete("/v1/layouts/frame")
    assert await api.get("/v1/layouts") == {"items": [], "next": None}


INCLUDE_PARTIAL = "{% include 'partial' %}"
HTML_ATTACHMENT = {"filename": "a.html", "content_type": "text/html", "content": INCLUDE_PARTIAL}


@pytest.mark.parametrize(
    ("markup", "path", "body"),
    [
        ("html", "templates/note", build_email_template("a", attachments=[HTML_ATTACHMENT])),
        ("text", "templates/note", {"channels": {"webhook": {"json": {"description": INCLUDE_PARTIAL}}}}),
        ("text", "templates/note", {"channels": {"webhook": {"json": {"html": INCLUDE_PARTIAL}}}}),
        ("html", "branding", {"templates": {"sample": {"html": INCLUDE_PARTIAL}}}),
        ("html", "layouts/frame", {"html": INCLUDE_PARTIAL}),
    ],
)
async def test_referenced_layout_can_be_updated_but_not_deleted(api, markup, path, body):
    await api.put("/v1/layouts/partial", {markup: "a"})
    await api.put(f"/v1/{path}", body)
    await api.put("/v1/layouts/partial", {markup: "b"})
    assert f"needs the `{markup}`" in (await api.delete("/v1/layouts/partial", status=409))["detail"]


async def test_custom_default_layout_applies_to_built_in_emails(api):
    await api.put("/v1/layouts/default", {"html": "<main>{% block content %}{% endblock %}</main>"})
    mail = (await api.post("/v1/templates/digest/preview"))["channels"]["email"]
    assert mail["html"].startswith("<main>")
    assert mail["text"].startswith("Your daily digest: 2 updates")


async def test_branding_is_saved_listed_and_deleted_per_workspace(api):
    await api.put("/v1/branding", {"brand_color": "#112233"})
    await api.put("/v1/branding", {"footer": "Leith"}, workspace="leith")
    assert (await api.get("/v1/branding", workspace="leith"))["brand_color"] is None
    assert [item["workspace"] for item in (await api.get("/v1/branding/workspaces"))["items"]] == ["leith"]
    await api.delete("/v1/branding", workspace="leith")
    assert (await api.get("/v1/branding", workspace="leith"))["version"] == 0
    assert (await api.get("/v1/branding"))["brand_color"] == "#112233"


async def test_preview_uses_recipient_workspace_and_locale_without_sending(api):
    source = "{{ recipient.name }} {{ style.footer }} {{ at|time }}"
    await api.put(
        "/v1/templates/note", build_sms_template("en") | {"locales": {"de": {"sms": {"text": source}}}}
    )
    await api.put("/v1/branding", {"footer": "UK"}, workspace="uk")
    body = {"parent": "uk", "time_zone": "Asia/Kolkata"}
    await api.stack.emit(
        DefinitionChanged(tenant=api.tenant, kind="workspace", name="leith", version=1, body=body)
    )
    request = {
        "data": {"at": "2026-10-28T10:00:00Z"},
        "recipient": {"id": "ben", "name": "Ben"},
        "workspace": "leith",
        "locale": "de-AT",
    }

    async def has_inherited_branding():
        return (await api.post("/v1/templates/note/preview", request))["channels"] == {
            "sms": {"text": "Ben UK 15:30", "segments": 1}
        }

    await wait_until(has_inherited_branding)
    assert api.list_published_events(Delivery) == []


async def test_preview_renders_draft_and_reports_missing_variable(api):
    draft = build_sms_template("{{ count }}: {% for item in items %}{{ item.data.n }}{% endfor %}")
    request = {"template": draft, "items": [{"data": {"n": 1}}, {"data": {"n": 2}}]}
    assert (await api.post("/v1/templates/new/preview", request))["channels"]["sms"]["text"] == "2: 12"
    assert (
        "`count` is missing"
        in (await api.post("/v1/templates/new/preview", {"template": draft}, status=400))["detail"]
    )
    await api.post("/v1/templates/new/preview", {}, status=404)


async def test_read_only_key_cannot_save_definitions(api):
    reader = api.with_key(api.stack.keys.issue_api_key(api.tenant, "reader", ["read"]))
    await reader.post("/v1/templates/welcome/preview")
    for path, body in [
        ("templates/t", build_sms_template("a")),
        ("layouts/l", {"text": "a"}),
        ("branding", {}),
    ]:
        await reader.put(f"/v1/{path}", body, status=403)


async def test_large_email_batch_renders_each_message_and_isolates_failure(api):
    await api.put("/v1/templates/note", build_email_template("<p>{{ title }}</p>"))
    good = [build_request(api.build_envelope("email", f"p{n}"), {"title": f"p{n}"}) for n in range(120)]
    await api.stack.emit(*good[:60], bad := build_request(api.build_envelope("email")), *good[60:])
    deliveries = await api.wait_for_events(Delivery, 120, where=is_rendered)
    assert all(delivery.content.text == delivery.envelope.recipient for delivery in deliveries)
    [failure] = await api.wait_for_events(Outcome, where=lambda event: event.status == "failed")
    assert failure.envelope.id == bad.envelope.id
