"""The tokenizers and parsers of Jinja, HTML, CSS and MJML."""

import pytest

from tests.fuzz.generators import check_input, generate_repetitive_texts, generate_texts
from tocsin.utils.jinja_tokenizer import TOKEN, JinjaTag, scan_source
from tocsin_renderer.engine.compiler import LayoutSet, RenderMode, compile_template
from tocsin_renderer.engine.errors import RenderError
from tocsin_renderer.engine.escaping import HTML_ESCAPING
from tocsin_renderer.engine.html.mjml_parser import parse_mjml
from tocsin_renderer.engine.html.selectors import SplitDocument
from tocsin_renderer.engine.html.stylesheet import Stylesheet
from tocsin_renderer.engine.html.to_text import convert_html_to_text, is_blank_html
from tocsin_renderer.engine.html.tokenizer import tokenize_html
from tocsin_renderer.engine.sandbox import SandboxRequiredError
from tocsin_renderer.links.rewriting import rewrite_html_links, rewrite_text_links

JINJA = [
    *"{}#-+\"'\\()[]|.=a1 \n",
    *("{{", "}}", "{%", "%}", "{#", "#}", "{#a", "1e+", "{{ a }}", "{% raw %}", "{% endraw %}", "{% if a %}"),
    *("{% endif %}", "{% block a %}", "{% endblock %}", "{% set a %}", "{% include ", "{% extends ", "²"),
]
HTML = [
    *"<>\"'=/&a \n",
    *("<a ", "<a href=", "</a>", "<p>", "</p>", "<br/>", "<!--", "-->", "<!", "<style>", "</style>", "<pre>"),
    *(
        "<script",
        "<img alt=",
        "<p style=",
        " hidden",
        "display:none",
        "&#",
        "&#1;",
        "9" * 50,
        "https://a.test/",
    ),
]
CSS = [
    *"{}()[];:,\"'\\*>a \n",
    *("@media ", "@layer ", "@import ", "a{", "color:red", "!important", ":not(", ":hover", "::", "/*", "*/"),
    *("url(", "</", "#a", "1e", ":nth-child(", "U+"),
]
MJML = [
    *"<>\"' a",
    *("<mj-section>", "</mj-section>", "<mj-column>", "</mj-column>", "<mj-text>", "</mj-text>", "<mj-raw>"),
    *("</mj-raw>", "<mj-image ", "<mj-column ", 'width="0%"', 'width="a"', "/>", "<mj", "<!--", "-->"),
    *("</mj-body>", "<mj-head>", "<mj-attributes>", "<mj-style>", "<mj-spacer/>", "{{ a }}"),
]


def check_jinja(text):
    for segment in scan_source(text):
        content = segment.code if isinstance(segment, JinjaTag) else segment
        assert text.startswith(content, segment.offset)
    assert "".join(TOKEN.split(text)) == text


def check_html(text):
    assert "".join(token.source for token in tokenize_html(text)) == text
    assert SplitDocument(text).serialize() == text
    assert rewrite_html_links(text, lambda _: None)[0] == text
    assert rewrite_text_links(text, lambda url: url) == text


def check_html_to_text(text):
    is_blank_html(text)
    converted = convert_html_to_text(text)
    assert converted == converted.strip()


def check_css(text):
    stylesheet = Stylesheet()
    stylesheet.add_element(text, False)
    assert "</" not in stylesheet.serialize_elements((), ())[0]


def check_mjml(text):
    source = f"<mjml><mj-body>{text}"
    root, end_index = parse_mjml(source)
    assert root.name == "mjml" and end_index <= len(source)


PARSERS = pytest.mark.parametrize(
    ("check_parser", "fragments", "allowed_errors"),
    [
        (check_jinja, JINJA, ()),
        (check_html, HTML, ()),
        (check_html_to_text, HTML, ()),
        (check_css, CSS, (RenderError,)),
        (check_mjml, MJML, (RenderError,)),
    ],
    ids=["jinja", "html", "html_to_text", "css", "mjml"],
)


@PARSERS
def test_parser_raises_only_documented_errors(check_parser, fragments, allowed_errors):
    for text in generate_texts(fragments, 500):
        with check_input(text, *allowed_errors):
            check_parser(text)


@PARSERS
def test_parser_handles_long_repetitive_input(check_parser, fragments, allowed_errors):
    for text in generate_repetitive_texts(fragments, 2):
        with check_input(text, *allowed_errors):
            check_parser(text)


@pytest.mark.parametrize(
    ("markup", "wrapper", "fragments"),
    [
        ("html", "{}", JINJA + HTML),
        ("html", "<style>{}</style><a id=a>a</a>", [*CSS, "{{ a }}"]),
        ("mjml", "<mjml><mj-body>{}</mj-body></mjml>", MJML),
    ],
    ids=["html", "css", "mjml"],
)
def test_compiler_raises_only_render_errors(markup, wrapper, fragments):
    for text in generate_texts(fragments, 100, 8):
        with check_input(text, RenderError, SandboxRequiredError):
            compile_template(wrapper.format(text), RenderMode(HTML_ESCAPING, markup), False, LayoutSet({}))
