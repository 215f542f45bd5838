"""MJML, with the official compiler from npm as the oracle for what is accepted and what shows."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.renderer.builders import render_content
from tests.renderer.content.mail_client import convert_to_outlook_markup, list_painted_items
from tests.support.npm import install_npm_project
from tocsin_renderer.engine.errors import RenderError
from tocsin_renderer.engine.html.mjml_parser import KNOWN_ELEMENTS

DIRECTORY = Path(__file__).parent
SAMPLES = {path.stem: path.read_text("utf-8") for path in sorted(DIRECTORY.glob("mjml_samples/*.mjml"))}
# The official compiler truncates the percentages of a group's columns.
TOLERANCE_PIXELS = 2
BOX = re.compile(r"(?<!\S)(-?\d+),(-?\d+),(\d+),(\d+)(?!\S)")


def build_mjml(content):
    section = f"<mj-section>\n<mj-column>\n{content}\n</mj-column>\n</mj-section>"
    return f"<mjml>\n<mj-body>\n{section}\n</mj-body>\n</mjml>"


INVALID_SOURCES = {
    "is not an MJML element; did you mean 'mj-text'": build_mjml("<mj-spacer />\n<mj-txet>a</mj-txet>"),
    "put HTML inside": build_mjml("\n\n<div>a</div>"),
    "cannot be inside <mj-image>": build_mjml('<mj-image src="a.png">\n<mj-text>a</mj-text>'),
    "cannot be inside <mj-spacer>": build_mjml("<mj-spacer>\n\n<mj-divider />"),
}
EXPANDED_LOOPS = build_mjml(
    "<mj-social>%s</mj-social><mj-navbar>%s</mj-navbar><mj-accordion>%s</mj-accordion>%s"
)
LOOP_BODIES = (
    '<mj-social-element name="web" href="https://example.test/{{ n }}">{{ n }}</mj-social-element>',
    '<mj-navbar-link href="https://example.test/{{ n }}">{{ n }}</mj-navbar-link>',
    "<mj-accordion-element><mj-accordion-title>{{ n }}</mj-accordion-title></mj-accordion-element>",
    "<mj-text>{{ n }}</mj-text>",
)


def render_mjml(source, data=None, **options):
    return render_content("email", {"subject": "Hi", "mjml": source}, data, **options)


@pytest.fixture(scope="module")
def official_results():
    """Compile every source of this module."""
    install_directory = install_npm_project(DIRECTORY / "official_mjml")
    loops = EXPANDED_LOOPS % tuple("".join(body.replace("{{ n }}", n) for n in "ab") for body in LOOP_BODIES)
    sources = json.dumps(SAMPLES | INVALID_SOURCES | {"loops": loops})
    return json.loads(
        subprocess.check_output(["node", "compile.cjs"], cwd=install_directory, input=sources, text=True)
    )


async def assert_same_appearance(page, expected_html, actual_html, views=("desktop", "phone")):
    expected, actual = [await list_painted_items(page, html, views) for html in (expected_html, actual_html)]
    for view in views:
        assert [BOX.sub("", item) for item in actual[view]] == [BOX.sub("", item) for item in expected[view]]
        for expected_item, actual_item in zip(expected[view], actual[view], strict=True):
            expected_box, actual_box = (
                [int(number) for box in BOX.findall(item) for number in box]
                for item in (expected_item, actual_item)
            )
            assert actual_box == pytest.approx(expected_box, abs=TOLERANCE_PIXELS), (view, expected_item)


def test_samples_cover_every_component(official_results):
    components = set(re.findall(r"<(mj-[a-z-]+)", "".join(SAMPLES.values())))
    assert components == KNOWN_ELEMENTS
    assert {name: official_results[name]["errorLines"] for name in SAMPLES} == {name: [] for name in SAMPLES}


@pytest.mark.parametrize("name", SAMPLES)
async def test_sample_looks_like_official_output(email_page, official_results, name):
    expected, actual = official_results[name]["html"], render_mjml(SAMPLES[name]).html
    await assert_same_appearance(email_page, expected, actual)
    if name != "version_5_attributes":  # The markup for Outlook lacks a section's gutter.
        await assert_same_appearance(
            email_page, *map(convert_to_outlook_markup, (expected, actual)), ["desktop"]
        )


async def test_loop_looks_like_repeated_components(email_page, official_results):
    source = EXPANDED_LOOPS % tuple(f"{{% for n in list %}}{body}{{% endfor %}}" for body in LOOP_BODIES)
    expected, actual = official_results["loops"]["html"], render_mjml(source, {"list": ["a", "b"]}).html
    await assert_same_appearance(email_page, expected, actual, ["desktop"])
    await assert_same_appearance(email_page, *map(convert_to_outlook_markup, (expected, actual)), ["desktop"])


def test_text_part_keeps_spaces_between_elements():
    text = render_mjml(SAMPLES["lenient_markup"]).text
    assert text.startswith("Order shipped\n\n- One\n- Two\n\nFirst\n\nSecond")


@pytest.mark.parametrize("reason", INVALID_SOURCES)
def test_error_has_same_line_as_official_error(official_results, reason):
    [line] = official_results[reason]["errorLines"]
    with pytest.raises(RenderError, match=f"line {line}, column 1: .*{reason}"):
        render_mjml(INVALID_SOURCES[reason])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            build_mjml("{#\n\n#}{% if a -%}\n\n<mj-text>a{% endif %}"),
            "mjml: line 9, column 1: <mj-text> has no end",
        ),
        (build_mjml('  <mj-image src="a.png />'), "mjml: line 5, column 3: the tag is not complete"),
        (
            '{% extends "frame" %}\n{% block content %}\n<mj-x />{% endblock %}',
            "mjml: line 3, column 1: <mj-x>",
        ),
        (build_mjml('{% include "broken" %}'), "mjml: layout `broken`, line 2, column 1: <mj-x>"),
        ("<mjml>\n</mjml>", "mjml: line 1, column 1: <mjml> needs an <mj-body>"),
        ("<p>a</p>", "mjml: line 1, column 1: MJML must start"),
    ],
)
def test_error_has_line_in_its_own_source(source, expected):
    layouts = {
        "frame": {"mjml": build_mjml("{% block content %}{% endblock %}")},
        "broken": {"mjml": "\n<mj-x />\n"},
    }
    with pytest.raises(RenderError, match=re.escape(expected)):
        render_mjml(source, layouts=layouts)


def test_direction_and_hidden_class_follow_template():
    source = build_mjml('<mj-text css-class="pre">Preview</mj-text><mj-text>Body</mj-text>').replace(
        "<mjml>",
        '<mjml dir="{{ recipient.locale|direction }}">'
        "<mj-head><mj-style>.pre{display:none}</mj-style></mj-head>",
    )
    content = render_mjml(source, recipient={"locale": "ar"})
    assert content.text == "Body"
    assert re.search('<html[^>]* dir="rtl"', content.html)
