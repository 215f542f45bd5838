"""Email: CSS, MJML, the text part, attachments, branding and digests."""

import csv
from html import escape

import pytest

from tests.renderer.builders import (
    build_envelope,
    build_request,
    build_template_set,
    render_content,
    render_email,
    render_message,
)
from tocsin.models.content import Content
from tocsin_events.messages import Digest, DigestEntry
from tocsin_renderer.engine.errors import RenderError

NAME = "O'Neil & Co <ops>"
FRAME_LAYOUT = {
    "html": "<html><head><style>main p { color: {{ style.brand_color }} } "
    "@media print { p { top: 0 } }</style>"
    "</head><body><main>{% block content %}{% endblock %}</main></body></html>"
}


def build_mjml(body, head=""):
    column = f"<mj-section><mj-column>{body}</mj-column></mj-section>"
    return f"<mjml><mj-head>{head}</mj-head><mj-body>{column}</mj-body></mjml>"


@pytest.mark.parametrize("line_break", ["\r\n", "\n", "\u2028", "\x85", "\x0b"])
def test_value_cannot_inject_header(line_break):
    data = {"title": f"Won{line_break}Bcc: cy@example.test", "who": "Müller, Zoë"}
    email_fields = {"subject": "{{ title }}", "text": "a", "reply_to": "{{ who }} <zoe@example.test>"}
    content = render_content("email", email_fields, data)
    assert (content.subject, content.reply_to) == (
        "Won Bcc: cy@example.test",
        '"Müller, Zoë" <zoe@example.test>',
    )
    with pytest.raises(RenderError, match="one address"):
        render_content("email", email_fields | {"reply_to": "zoe@example.test, {{ title }}"}, data)


def test_layout_css_is_inlined_and_media_queries_are_preserved():
    source = (
        "{% extends 'frame' %}{% block content %}{% for n in list %}<p>{{ n }}</p>{% endfor %}{% endblock %}"
    )
    content = render_email(source, {"list": [1, 2]}, layouts={"frame": FRAME_LAYOUT})
    assert content.html.count('<p style="color: #2563EB;">') == 2
    assert "@media print" in content.html


@pytest.mark.parametrize(
    ("css", "body", "expected"),
    [
        (".hot", '<p class="{{ kind }}">a</p>', '<p class="hot" style="top: 0;">a</p>'),
        ("b", "{{ markup|safe }}", '<b style="top: 0;">a</b>'),
        (
            "p:last-child",
            "{% for n in range(2) %}<p>{{ n }}</p>{% endfor %}",
            '<p>0</p><p style="top: 0;">1</p>',
        ),
        ("div", "{% if kind %}<div>{% else %}<div id=b>{% endif %}a</div>", '<div style="top: 0;">a</div>'),
        ("i b", "{% macro m() %}<b>a</b>{% endmacro %}<i>{{ m() }}</i>", '<i><b style="top: 0;">a</b></i>'),
    ],
)
def test_data_dependent_css_is_inlined_per_message(css, body, expected):
    content = render_email(
        f"<style>{css} {{ top: 0 }}</style><body>{body}</body>", {"kind": "hot", "markup": "<b>a</b>"}
    )
    assert f"<body>{expected}</body>" in content.html


def test_value_cannot_inject_css_declarations():
    source = '<style>@media print { p { font: {{ v }} } }</style><p style="font: {{ v }}">a</p>'
    content = render_email(source, {"v": "'A B'; top: 0}</style>"}).html
    assert "font: 'A B' top: 0/style" in content
    assert 'style="font: &#x27;A B&#x27; top: 0/style"' in content


def test_stylesheets_and_includes_are_not_read_from_files(tmp_path):
    (file := tmp_path / "a.css").write_text("p { color: teal }")
    link = f'<link rel="stylesheet" href="{file}">'
    inline = '<mj-style inline="inline">p { top: 0 }</mj-style>'
    for email_fields in (
        {"html": f"{link}<style>p {{ top: 0 }}</style><p>a</p>"},
        {"mjml": build_mjml(f"<mj-raw>{link}<p>a</p></mj-raw>", inline)},
    ):
        html = render_content("email", {"subject": "a", **email_fields}).html
        assert 'top: 0;">a</p>' in html
        assert "teal" not in html
    with pytest.raises(RenderError, match="mj-include"):
        render_content("email", {"subject": "a", "mjml": build_mjml(f'<mj-include path="{file}" />')})


def test_mjml_supports_layouts_loops_and_variables():
    inline = '<mj-style inline="inline">b { top: 0 }</mj-style>'
    source = """{% extends "frame" %}{% set label = "Open" %}{% block content %}
        {% for name in names if name < "z" %}<mj-text><b>{{ name }}</b></mj-text>{% endfor %}
        <mj-button href="{{ url }}" background-color="{{ style.brand_color }}">{{ label }}</mj-button>
    {% endblock %}"""
    content = render_content(
        "email",
        {"subject": "a", "mjml": source},
        {"names": ["A&B", "Cy"], "url": "https://e.test/?a=1&b"},
        layouts={"frame": {"mjml": build_mjml("{% block content %}{% endblock %}", inline)}},
    )
    assert '<b style="top: 0;">A&amp;B</b>' in content.html
    assert 'href="https://e.test/?a=1&amp;b"' in content.html
    assert 'bgcolor="#2563EB"' in content.html
    assert "@media only screen" in content.html
    assert "#outlook a" in content.html
    assert "googleapis" not in content.html
    assert content.text == "A&B\nCy\n\nOpen (https://e.test/?a=1&b)"


def test_variable_mjml_size_is_rejected():
    with pytest.raises(RenderError, match="size of <mj-image>"):
        render_content(
            "email", {"subject": "a", "mjml": build_mjml('<mj-image src="a.png" width="{{ w }}px" />')}
        )


def test_text_part_is_derived_from_html():
    source = """<head><title>T</title>{% set dash = "-" %}</head><div style="display:none"><div>x</div>y</div>
        <h1>Hello
            {{ name }}</h1><!-- note -->
        <ul>{% for n in range(2) %}<li>Line {{ n }}</li>{% endfor %}</ul>
        <p>a<br>b &amp; {% if nope %} x {% endif %} c {{ dash }} {{ markup|safe }}</p>
        <table><tr><th>Total</th><td>9</td></tr></table><pre>1  2\n3</pre>
        <a href="{{ url }}">Open</a> <a href="{{ url }}">{{ url }}</a>
        <a href="mailto:a@e.test">a@e.test</a>"""
    content = render_email(source, {"name": NAME, "url": "https://e.test", "markup": "<b>d</b>"})
    assert content.text == (
        f"Hello {NAME}\n\n- Line 0\n- Line 1\n\na\nb & c - d\n\nTotal 9\n\n1  2\n3\n\n"
        "Open (https://e.test) https://e.test a@e.test"
    )


def render_attachment(data, **attachment):
    email_fields = {"subject": "a", "text": "a", "attachments": [{"filename": "{{ name }}", **attachment}]}
    return render_content("email", email_fields, {"name": "a/b\n.txt"} | data).attachments


def test_icalendar_value_is_escaped_and_long_lines_are_folded():
    source = "BEGIN:VEVENT\n{% if nope %}X:1{% endif %}\nSUMMARY:{{ title }}\nEND:VEVENT"
    [file] = render_attachment(
        {"title": "a,b;\nATTENDEE:" + "é" * 80}, content_type="text/calendar", content=source
    )
    assert file.filename == "a-b .txt"
    assert max(len(line.encode()) for line in file.content.split("\r\n")) <= 75
    unfolded = file.content.replace("\r\n ", "")
    assert unfolded == f"BEGIN:VEVENT\r\nSUMMARY:a\\,b\\;\\nATTENDEE:{'é' * 80}\r\nEND:VEVENT\r\n"
    [entire_file] = render_attachment({"ics": unfolded}, content_type="text/calendar", content="{{ ics }}")
    assert entire_file.content == file.content


def test_csv_value_is_quoted_and_formula_is_escaped():
    source = 'a,b\n{% for v in list %}{{ v }},"{{ v }}, x"\n{% endfor %}'
    [file] = render_attachment({"list": ['a,"b', "=1+1", -5]}, content_type="text/csv", content=source)
    rows = list(csv.reader(file.content.splitlines()))
    assert rows == [["a", "b"], ['a,"b', 'a,"b, x'], ["'=1+1", "'=1+1, x"], ["-5", "'-5, x"]]


def test_attachment_url_is_rendered_and_empty_url_is_omitted():
    pdf = {"content_type": "application/pdf", "url": "{{ url }}"}
    assert render_attachment({"url": "https://e.test/a?b&c"}, **pdf)[0].url == "https://e.test/a?b&c"
    assert render_attachment({"url": None}, **pdf) is None
    with pytest.raises(RenderError, match="http or https"):
        render_attachment({"url": "a.pdf"}, **pdf)


def render_with_branding(brandings, html="<p>Own</p>", **email_fields):
    template = {"channels": {"email": {"subject": "Own", "html": html, **email_fields}}}
    message = build_request("email", workspace={"id": "leith", "parent": "uk"})
    return render_message(message, build_template_set({"note": template}, {"frame": FRAME_LAYOUT}, brandings))


def test_branding_is_inherited_per_field():
    brandings = {
        "": {
            "logo_url": "https://e.test/t",
            "footer": "t",
            "brand_color": "#000000",
            "style": {"a": "t", "b": "t"},
        },
        "uk": {"brand_color": "#111111", "footer": "p", "style": {"b": "p"}},
        "leith": {"footer": "<w>"},
        "other": {"footer": "no"},
    }
    source = "{{ style.logo_url }} {{ style.brand_color }} {{ style.footer }} {{ style.a }} {{ style.b }}"
    assert render_with_branding(brandings, source)[0].html == "https://e.test/t #111111 &lt;w&gt; t p"


def test_override_replaces_only_its_fields_and_can_extend_layout():
    html = "{% extends 'frame' %}{% block content %}<p>Leith</p>{% endblock %}"
    brandings = {
        "uk": {"templates": {"note": {"subject": "UK"}}},
        "leith": {"templates": {"note": {"html": html}}},
    }
    content, warnings = render_with_branding(brandings)
    assert (content.subject, content.text, warnings) == ("UK", "Leith", [])
    assert "<main><p style=" in content.html
    assert render_with_branding(brandings, text="Own text")[0].text == "Own text"


def test_failing_override_falls_back_to_next():
    brandings = {
        "": {"templates": {"note": {"subject": "Tenant"}}},
        "leith": {"templates": {"note": {"subject": "{{ nope }}", "html": "{{ nope }}"}}},
    }
    content, warnings = render_with_branding(brandings)
    assert (content.subject, content.html, content.text, len(warnings)) == ("Tenant", "<p>Own</p>", "Own", 2)


def build_entry(template, data=None, **fields):
    return DigestEntry(
        envelope=build_envelope(workflow=template), sequence=1, template=template, data=data or {}, **fields
    )


def render_digest(entries, template_set, count=None):
    digest = Digest(frequency="daily", entries=entries, count=count or len(entries))
    return render_message(
        build_request("email", template="digest", digest=digest, unsubscribe_url="https://e.test/u"),
        template_set,
    )[0]


ITEM_TEMPLATES = {
    "note": {
        "channels": {"email": {"subject": "S {{ v }}", "html": "<html><body><p>{{ v }}</p></body></html>"}}
    },
    "plain": {"channels": {"email": {"subject": "Plain", "text": "{{ v }}"}}},
}


def test_digest_lists_each_item_once_in_one_layout_with_total_count():
    entries = [
        build_entry("note", {"v": "a&b"}),
        build_entry("plain", {"v": "<c>"}),
        build_entry("welcome", {"product": "Acme"}),
        build_entry("sent", raw_content=Content(subject="Done", text="{{ d }}")),
    ]
    content = render_digest(entries, build_template_set(ITEM_TEMPLATES), count=250)
    assert content.subject == "Your daily digest: 250 updates"
    positions = [
        content.html.index(text) for text in (">a&amp;b</p>", "&lt;c&gt;", "Acme</h1>", "{{ d }}", "246 more")
    ]
    assert positions == sorted(positions)
    assert (
        content.html.count("<body")
        == content.html.count("Unsubscribe")
        == content.text.count("Unsubscribe")
        == 1
    )
    assert "* S a&b (Oct 28, 2026" in content.text


def test_tenant_can_replace_digest_template():
    html = "{% for i in items %}{{ i.workflow }} {{ i.category }} {{ i.data.v }} {{ i.html }}{% endfor %}"
    brandings = {"": {"templates": {"digest": {"subject": "{{ count }} {{ digest }}"}}}}
    custom_digest = {"digest": {"channels": {"email": {"subject": "a", "html": html}}}}
    content = render_digest(
        [build_entry("note", {"v": "x"})],
        build_template_set(ITEM_TEMPLATES | custom_digest, brandings=brandings),
    )
    assert (content.subject, content.html, content.text) == (
        "1 daily",
        "note notes x <p>x</p>",
        "note notes x x",
    )


def test_oversized_digest_lists_every_subject():
    content = render_digest(
        [build_entry("plain", {"v": "x" * 20_000})] * 100, build_template_set(ITEM_TEMPLATES)
    )
    assert content.html.count("Plain") == 100
    assert len(content.html) < 256 * 1024


def test_digest_error_identifies_failing_item():
    with pytest.raises(
        RenderError, match=r"digest item m1, template `note`, channels\.email\.subject: `v` is"
    ):
        render_digest([build_entry("note")], build_template_set(ITEM_TEMPLATES))


@pytest.mark.parametrize("value", ["""<a b="c">&'é""", """</a b="c">&'é"""])
def test_value_is_escaped_identically_with_and_without_slash(value):
    assert render_email("<p>{{ v }}</p>", {"v": value}).html == f"<p>{escape(value)}</p>"


def test_css_value_cannot_open_comment():
    html = render_email('<p style="color: {{ v }}; top: 0">a</p>', {"v": "red/;*//**"}).html
    assert html == '<p style="color: red/ *// **; top: 0">a</p>'
