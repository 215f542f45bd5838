"""Inlining changes nothing that a mail client shows. Chromium compares each source with its result."""

import random
import re

import pytest

from tests.renderer.builders import render_content, render_email, render_text
from tests.renderer.content.mail_client import (
    convert_to_outlook_markup,
    list_computed_styles,
    list_style_differences,
)
from tocsin_renderer.engine.errors import RenderError

PHONE, DARK = "@media (max-width:600px)", "@media (prefers-color-scheme:dark)"
BODY = """<p>Plain <a href="https://example.test/">link</a></p><p class="a" id="code">Class</p>
<p class="b" style="color:#008000;margin-top:3px">Own style</p>
<table><tr><td class="a b">Cell <b style='font-family:"A B", serif'>bold</b></td></tr></table>"""
STYLESHEETS = {
    "important in both": f".a{{display:none !important}}{PHONE}{{.a{{display:block !important}}}}",
    "dark mode": f"p{{color:#111}}{DARK}{{body{{background:#000}}p{{color:#eee}}}}",
    "minified id": f"{PHONE}{{#code{{font-size:24px}}}}p{{font-size:12px}}",
    "more specific than the query": f"p{{color:red}}.a{{color:blue}}{DARK}{{p{{color:#eee}}}}",
    "query first": f"{PHONE}{{p{{padding:1px}}}}p{{padding:9px}}",
    "important before the query": f"p{{color:red !important}}.a{{color:blue}}{DARK}{{.a{{color:#eee}}}}",
    "important over own style": "p{color:red !important}",
    "shorthands": f"p{{font:20px/30px serif;border-top-color:red;border:1px solid}}"
    f"{PHONE}{{p{{line-height:9px}}}}",
    "longhand order": "p{margin:1px;margin-top:7px}.a{margin-top:5px;margin:2px}#code{margin-top:4px}",
    "fallback": "p{color:red;color:unknown(1)}.a{background:#00f}#code{background:-ms-linear-gradient(red)}",
    "state": "a{color:red}a:link{color:blue}p,p:hover{top:1px}p:not(:focus){left:1px}p{left:2px}",
    "pseudo-element": f"p,p::before{{color:red;content:'x'}}"
    f"{DARK}{{p,p::before{{color:blue}}}}.a::before{{color:#0f0}}",
    "invalid selector list": "p,p:unknown{color:red}b,b::-moz-selection{color:blue}",
    "layers and nesting": "@layer x{#code{color:blue !important}}p{color:red;top:1px}"
    ".a{top:2px;&#code{top:3px}}",
    "supports": "p{display:block}@supports (display:flex){p{display:flex}}",
    "implied element": "tbody{color:red}table>tbody td{padding:4px}*{letter-spacing:1px}",
    "quotes": """p{font-family:"O'Neil","B";background:url("https://example.test/?a&copy=1")}b{color:red}""",
    "animation": f"@keyframes k{{from,to{{top:5px}}}}p{{top:1px;animation:k 9s paused}}"
    f"{PHONE}{{p{{top:2px}}}}",
    "variables": f":root{{--c:red}}p{{color:var(--c)}}{DARK}{{:root{{--c:blue}}}}",
    "media attribute": 'p{color:red}</style><style media="(max-width:600px)">p{color:blue}',
}
CONDITIONAL_COMMENTS = """<!DOCTYPE html PUBLIC "-//W3C//DTD XHTML 1.0 Transitional//EN" "x.dtd">
<html xmlns:v="urn:schemas-microsoft-com:vml"><head><style>p{color:#111;top:1px}.ghost{padding:9px}</style>
<!--[if mso]><style>p{color:#a00}</style><![endif]-->
<!--[if !mso]><!--><style>p{top:2px}</style><!--<![endif]-->
<!-- <style>p{left:7px}</style> -->
</head><body>
<!--[if (gte mso 9)|(IE)]><table><tr><td class="ghost"><![endif]--><p class="ghost">All</p>
<!--[if (gte mso 9)|(IE)]></td></tr></table><![endif]-->
<![if !mso]><p>Revealed</p><![endif]>
<!--[if !mso]><!-- --><p>Revealed too</p><!--<![endif]-->
<!--[if mso]><v:rect fill="t"><v:fill src="a.png" /></v:rect><![endif]--><p>Last&zwnj;<o:p></o:p></p>
</body></html>"""


def build_document(css, body=BODY):
    return f"<!DOCTYPE html><html><head><style>{css}</style></head><body>{body}</body></html>"


async def assert_same_styles(page, source, result, **options):
    expected = await list_computed_styles(page, source, **options)
    assert not list_style_differences(expected, await list_computed_styles(page, result, **options)), result


@pytest.mark.parametrize("name", STYLESHEETS)
async def test_inlining_preserves_computed_styles(email_page, name):
    source = build_document(STYLESHEETS[name])
    await assert_same_styles(email_page, source, render_email(source).html)


def generate_document(seed):
    generator = random.Random(seed)

    def generate_declarations(important_share):
        names = [
            "color",
            "background",
            "background-color",
            "border",
            "border-left-color",
            "margin",
            "margin-top",
        ]
        declarations = []
        for name in generator.choices(names, k=generator.randint(1, 3)):
            color, size = f"#{generator.randrange(4096):03x}", f"{generator.randrange(1, 20)}px"
            value = size if "margin" in name else f"{size} solid {color}" if name == "border" else color
            declarations.append(f"{name}:{value}{'!important' * (generator.random() < important_share)}")
        return ";".join(declarations)

    selectors = [
        "p",
        "div",
        ".a",
        ".b",
        ".c",
        "#x",
        "div p",
        ".a .b",
        "p.c",
        "*",
        "p:first-child",
        ".a:not(:hover)",
    ]
    css = "".join(
        generator.choice(["%s", "%s", f"{PHONE}{{%s}}", f"{DARK}{{%s}}"])
        % f"{','.join(generator.sample(selectors, generator.randint(1, 2)))}{{{generate_declarations(0.15)}}}"
        for _ in range(generator.randint(3, 12))
    )
    tags = [
        f'class="{" ".join(generator.sample("abc", generator.randint(0, 2)))}"'
        + f' style="{generate_declarations(0.2)}"' * (generator.random() < 0.25)
        for _ in range(5)
    ]
    return build_document(
        css, '<div {}><p {}>1</p><p id="x" {}>2</p></div><p {}>3</p><div {}>4</div>'.format(*tags)
    )


@pytest.mark.parametrize("seed", range(8))
async def test_inlining_preserves_computed_styles_of_generated_documents(email_page, seed):
    source = generate_document(seed)
    await assert_same_styles(email_page, source, render_email(source).html)


async def test_conditional_comments_have_same_effect_with_and_without_outlook(email_page):
    result = render_email(CONDITIONAL_COMMENTS).html
    for convert in (str, convert_to_outlook_markup):
        await assert_same_styles(
            email_page, convert(CONDITIONAL_COMMENTS), convert(result), views=["desktop"]
        )
    styles = r'(?s) style="[^"]*"|<style>.*?</style>'
    assert re.sub(styles, "", result) == re.sub(styles, "", CONDITIONAL_COMMENTS)


def test_overridden_declarations_are_still_inlined_for_clients_without_stylesheets():
    css = f"p{{color:#111}}.a{{display:none!important}}{DARK}{{p{{color:#eee}}}}"
    html = render_email(build_document(css, '<p>a</p><i class="a">b</i>')).html
    assert '<p style="color: #111;">a</p><i class="a" style="display: none;">b</i>' in html


def test_each_message_gets_its_own_text_urls_and_styles():
    css = 'p{top:0}.hot{left:0}[data-state="late"]{right:0}'
    source = build_document(css, '<p class="{{ c }}" data-state="{{ s }}"><a href="{{ u }}">{{ t }}</a></p>')
    for kind, state, style in [("hot", "a", "left: 0;"), ("a", "late", "right: 0;"), ("a", "a", "")] * 2:
        data = {"c": kind, "s": state, "u": f"https://example.test/{kind}", "t": f"<{state}>"}
        assert (
            f'style="top: 0;{style}"><a href="{data["u"]}">&lt;{state}&gt;</a>'
            in render_email(source, data).html
        )


@pytest.mark.parametrize("selector", ["img", '[alt="b"]', '[title="b"]', '[src="b"]'])
def test_cached_markup_gets_each_messages_attribute_values(selector):
    source = build_document(f"{selector}{{top:0}}", '<img src="{{ v }}" alt="{{ v }}" title="{{ v|safe }}">')
    for value in "aba":
        style = ' style="top: 0;"' * (selector == "img" or value == "b")
        expected = f'<img src="{value}" alt="{value}" title="{value}"{style}>'
        assert expected in render_email(source, {"v": value}).html


@pytest.mark.parametrize(
    "selector", ["p", "#b", "#b,i", '[ID="b"]', '[data-state="b"]', 'p:is([ lang ="b"])']
)
def test_cached_markup_follows_the_attributes_that_selectors_read(selector):
    attributes = 'id="{0}" data-state="{0}" lang="{0}" style="{1}font: {0}"'
    source = build_document(f"{selector}{{top:0}}", f"<p {attributes.format('{{ v|safe }}', '')}>Hi</p>")
    for value in "aba":
        style = "top: 0;" * (selector == "p" or value == "b")
        assert f"<p {attributes.format(value, style)}>" in render_email(source, {"v": value}).html


@pytest.mark.parametrize("value", ['a style="--s99:0"', 'a style="--s0:0;--tag:999"'])
def test_value_that_resembles_match_list_stays_text(value):
    source = build_document("i:first-child{display:none}", "<i>Preview</i><p>{{ v }}</p>")
    assert render_email(source, {"v": value}).text == value


def test_style_element_in_branch_applies_only_if_rendered():
    source = "{% if hot %}<style>p{color:red}</style>{% endif %}<p>a</p>"
    assert render_email(source, {"hot": False}).html == "<p>a</p>"
    assert render_email(source, {"hot": True}).html == '<p style="color: red;">a</p>'


@pytest.mark.parametrize(
    "source",
    [
        "<style>@media (max-width:600px){#code{font-size:24px}}</style><p>Code {{ code }}</p>{# footer #}",
        "<style>@media print{#code{font-size:24px}{# note #}#b{top:0}}</style><p>Code {{ code }}</p>",
        '{% extends "default" %}{% block style %}@media print{#code{font-size:24px}}{% endblock %}'
        "{% block content %}Code {{ code }}{#old{top:0}#}{% endblock %}",
    ],
)
def test_id_selector_after_brace_does_not_start_comment(source):
    content = render_email(source, {"code": 42})
    assert content.text == "Code 42"
    assert "#code{font-size:24px}" in content.html


def test_comment_that_contains_braces_is_removed():
    assert render_text("a{#p{color:red}#}{#if {{ x }} #}b") == "ab"


@pytest.mark.parametrize(
    "fields",
    [
        {"html": "{# all #}"},
        {"html": "<html><head><title>T</title><style>p{top:0}</style></head><p>{{ v }}&nbsp;</p></html>"},
        {"text": " {{ v }}"},
    ],
)
def test_email_with_empty_body_fails(fields):
    with pytest.raises(RenderError, match="body is empty"):
        render_content("email", {"subject": "Hi", **fields}, {"v": ""})


def test_blank_html_is_omitted_and_image_counts_as_content():
    content = render_content("email", {"subject": "Hi", "html": "<p>{{ v }}</p>", "text": "Body"}, {"v": ""})
    assert (content.html, content.text) == (None, "Body")
    assert render_email('<img src="https://example.test/a.png">').html.startswith("<img")


@pytest.mark.parametrize(
    ("css", "attribute"),
    [
        (".pre{display:none}", 'class="pre"'),
        (".pre{display:none !important;mso-hide:all}", 'class="pre" style="display:block"'),
        ("div:first-child{max-height:0;overflow:hidden}", ""),
        (".pre{visibility:hidden}", "class=\"{{ 'pre' }}\""),
        ("", 'style="opacity:0"'),
        ("", "hidden"),
    ],
)
def test_text_part_omits_hidden_preheader(css, attribute):
    css += f"{PHONE}{{p{{display:none}}}}p{{opacity:0.9}}"
    body = f'<div {attribute}>Preview&zwnj;&nbsp;&#847;</div><p title="not hidden">Only the {{{{ v }}}}.</p>'
    assert render_email(build_document(css, body), {"v": "<body>"}).text == "Only the <body>."


def test_deeply_nested_css_is_rejected():
    with pytest.raises(RenderError, match="nested more than 20"):
        render_email(build_document("@media print{ " * 2000))


@pytest.mark.parametrize(
    ("digits", "expected"),
    [("9" * 5000, "\ufffd"), ("0" * 5000 + "65", "A"), ("0" * 5000, "\ufffd")],
    ids=["nines", "padded", "zeros"],
)
def test_character_reference_with_many_digits_is_decoded(digits, expected):
    assert render_email(f"<p>a&#{digits};</p>").text == f"a{expected}"


@pytest.mark.parametrize(("css", "style"), [("top:{}", ""), ("top:0", "top:{}")])
def test_css_number_with_too_many_digits_is_rejected(css, style):
    css, style = css.format("9" * 5000), style.format("9" * 5000)
    with pytest.raises(RenderError, match="too many digits"):
        render_email(build_document(f"p{{{css}}}", f'<p style="{style}">a</p>'))


def test_escaped_surrogate_in_css_is_replaced():
    assert "\ufffd" in render_email(build_document(r"p{content:'\d800 '}", "<p>a</p>")).html
