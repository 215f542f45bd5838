"""Locale matching, text direction, and the filters that read dates and JSON."""

import pytest
from babel import Locale, numbers

from tests.renderer.builders import (
    build_request,
    build_template_set,
    render_email,
    render_message,
    render_text,
)
from tocsin_renderer.engine.errors import RenderError
from tocsin_runtime.definitions.expressions import ExpressionError, evaluate_expression, validate_expression


@pytest.mark.parametrize(
    ("locale", "translations", "default_locale", "expected"),
    [
        ("zh-TW", "zh zh-Hant", "en", "zh-Hant"),
        ("zh-HK", "zh-CN zh-TW", "en", "zh-TW"),
        ("zh-SG", "zh zh-Hant", "en", "zh"),
        ("zh-TW", "zh", "en", "default"),
        ("pt", "pt-BR pt-PT", "en", "pt-BR"),
        ("pt-AO", "pt-BR pt-PT", "en", "pt-PT"),
        ("es-MX", "es es-419", "en", "es-419"),
        ("nb-NO", "no sv", "en", "no"),
        ("iw", "he", "en", "he"),
        ("uk", "ru", "en", "default"),
        ("en-AU", "en-GB", "en", "en-GB"),
        ("en-US", "en-GB", "en", "default"),
        ("en-US", "en-GB", "de", "en-GB"),
        ("de-DE", "de-CH", "de", "default"),
        ("de-1a", "de xx-1a", "en", "de"),
    ],
)
def test_closest_translation_is_used(locale, translations, default_locale, expected):
    template = {
        "channels": {"sms": {"text": "default"}},
        "locales": {tag: {"sms": {"text": tag}} for tag in translations.split()},
        "default_locale": default_locale,
    }
    request = build_request("sms", recipient={"locale": locale})
    assert render_message(request, build_template_set({"note": template}))[0].text == expected


@pytest.mark.parametrize(
    ("locale", "heading", "expected"),
    [("he", "Acme", "rtl"), ("fa-IR", "Acme", "rtl"), ("en", "שלום", "ltr"), (None, "שלום", "rtl")],
)
async def test_default_layout_direction_follows_locale(email_page, locale, heading, expected):
    source = '{% extends "default" %}{% block content %}<h1>{{ heading }}</h1>{% endblock %}'
    await email_page.set_content(
        render_email(source, {"heading": heading}, recipient={"locale": locale}).html
    )
    assert await email_page.evaluate("getComputedStyle(document.querySelector('h1')).direction") == expected


async def test_arabic_date_keeps_its_order_in_english_text(email_page):
    source = "<meta charset=utf-8><p>Your visit is on {{ at|date('long') }} at 9.</p>"
    content = render_email(source, {"at": "2027-03-04"}, recipient={"locale": "ar"})
    await email_page.set_content(content.html)
    day, month, year = await email_page.evaluate(
        """() => ["4", "مارس", "2027"].map((part) => {
            const node = document.querySelector("p").firstChild, range = document.createRange();
            range.setStart(node, node.data.indexOf(part));
            range.setEnd(node, node.data.indexOf(part) + part.length);
            return range.getBoundingClientRect().left;
        })"""
    )
    assert day > month > year
    assert content.text == "Your visit is on \u20684 مارس 2027\u2069 at 9."


def test_output_without_right_to_left_characters_is_not_isolated():
    source = "{{ at|date('y-MM-dd') }} {{ at|ics_time }}"
    assert render_text(source, {"at": "2027-03-04"}, recipient={"locale": "ar"}) == "2027-03-04 20270304"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ('"1804120800"|date', "Mar 4, 2027"),
        ('"1804120800.5"|date', "Mar 4, 2027"),
        ('"big" if "5.00"|float > 100 or absent > 1 else "small"', "small"),
        ('"20270304"|date', "Mar 4, 2027"),
        ('20850|from_epoch("days")|date', "Feb 1, 2027"),
        ('0|from_epoch("days")|date', "Jan 1, 1970"),
        ('"1804120800123"|from_epoch("ms")|datetime', "Mar 4, 2027, 12:40 AM"),
        ('"2026-12-31"|date("d MMM YYYY \'Y\'")', "31 Dec 2026 Y"),
        ("""('{"a": [{"b": "<i>"}]}'|from_json).a[0].b""", "<i>"),
        ('"12345678901234567890.12"|currency("USD")', "$12,345,678,901,234,567,890.12"),
    ],
)
def test_template_reads_value(code, expected):
    assert render_text(f"{{{{ {code} }}}}") == expected


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("20850|date", "from_epoch"),
        ('"20850"|date', "from_epoch"),
        ("20270304|date", "from_epoch"),
        ("1804120800000|datetime", "from_epoch"),
        ('"1804120800000"|date', "from_epoch"),
        ('"2027-03-04+02:00"|time', "needs a date"),
        ('"1804120800000"|to_epoch("s")', "needs a date"),
        ('"2027-03-04+02:00"|to_epoch("s")', "needs a date"),
        ("true|date", "needs a date"),
        ('"2027-03-04"|date("yyyy-MM-DD")', "day of the year"),
        ('"2027-03-04T09:30"|datetime("dd/mm/yyyy")', "the minute"),
        ('"1,200"|number', "needs a number"),
        ('"big" if "5.00" > 100', r"convert it with `\|float`"),
        ("1|from_epoch", "needs the unit"),
        ('1804120800000|from_epoch("s")', "check the unit"),
        ('"{"|from_json', "contains JSON"),
    ],
)
def test_template_rejects_value_that_could_be_misread(code, reason):
    with pytest.raises(RenderError, match=reason):
        render_text(f"{{{{ {code} }}}}")


def test_parsed_json_is_escaped_and_can_be_iterated():
    source = "{% for line in lines|from_json %}<p>{{ line.name }}</p>{% endfor %}"
    for lines in ('[{"name": "<b>"}]', [{"name": "<b>"}]):
        assert render_email(source, {"lines": lines}).html == "<p>&lt;b&gt;</p>"


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ('data.day|from_epoch("days")', "2027-02-01"),
        ('data.micros|from_epoch("us")', "2027-03-04T00:40:00.000001Z"),
        ('data.absent|from_epoch("s")', None),
        ("(data.payload|from_json).ids", [1, 2]),
    ],
)
def test_expression_converts_value(expression, expected):
    validate_expression(expression, {"data"})
    data = {"day": 20850, "micros": 1804120800000001, "payload": '{"ids": [1, 2]}'}
    assert evaluate_expression(expression, {"data": data}) == expected


def test_expression_error_names_filter_and_omits_value():
    with pytest.raises(ExpressionError, match=r"the filter `from_json` needs a string that contains JSON$"):
        evaluate_expression("data.payload|from_json", {"data": {"payload": "secret"}})


@pytest.mark.parametrize(
    ("locale", "style", "expected"),
    [
        (None, {}, ["Notification preferences", "Unsubscribe"]),
        ("fi", {}, ["Notification preferences", "Unsubscribe"]),
        ("de-AT", {}, ["Benachrichtigungseinstellungen", "Abbestellen"]),
        ("de", {"preferences_label": "Optionen", "unsubscribe_label": "Stopp"}, ["Optionen", "Stopp"]),
    ],
)
def test_footer_links_are_in_language_of_recipient(locale, style, expected):
    email = {"subject": "Hi", "html": '{% extends "default" %}'}
    template_set = build_template_set(
        {"note": {"channels": {"email": email}}}, brandings={"": {"style": style}}
    )
    urls = {"preferences_url": "https://acme.test/p", "unsubscribe_url": "https://acme.test/u"}
    content, _ = render_message(build_request("email", recipient={"locale": locale}, **urls), template_set)
    assert content.text == f"{expected[0]} (https://acme.test/p) | {expected[1]} (https://acme.test/u)"


@pytest.mark.parametrize("locale", ["en", "de-CH", "fr", "nl", "ja", "he", "hi"])
def test_currency_equals_result_of_babel(locale):
    for code in ("EUR", "JPY", "KWD", "XXX", "ZZZ"):
        for amount in (1234567.25, -8):
            data = {"amount": amount, "code": code}
            text = render_text("{{ amount|currency(code) }}", data, recipient={"locale": locale})
            expected = numbers.format_currency(amount, code, locale=Locale.parse(locale, sep="-"))
            assert text.strip("\N{FIRST STRONG ISOLATE}\N{POP DIRECTIONAL ISOLATE}") == expected
