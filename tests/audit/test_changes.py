import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import SecretStr

from tocsin_events.structs import encode_json
from tocsin_runtime.audit.changes import MAX_CHANGES_BYTES, MAX_TEXT_LENGTH, list_changes
from tocsin_runtime.audit.redaction import redact_text


def get_changes(before, after):
    return [(change.path, change.before, change.after) for change in list_changes(before, after)[0]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Acme <hello@acme.example>", "Acme <h***@acme.example>"),
        ("jürgen.müller@bücher.example", "j***@bücher.example"),
        ("Call +44 20 7946 0123 or +15005550006.", "Call +44***23 or +15***06."),
        ('<a href="https://app.example/reset?token=abc">', '<a href="https://app.example/***">'),
        ("https://hooks.slack.com/services/T0/B0/abc", "https://hooks.slack.com/***"),
        ("smtp://user:p@ss@mail.example:25", "smtp://***@mail.example:25"),
        ("https://app.example#abc", "https://app.example/***"),
        ("https://crm.example/{{ data['a b'] }}?key=abc next", "https://crm.example/*** next"),
        ("https://app.example", "https://app.example"),
        ("@media print { } *@acme.example 1 +2 2026-10-28T20:00:00+02:00", None),
    ],
)
def test_addresses_and_url_secrets_are_masked(text, expected):
    assert redact_text(text) == (expected or text)


def test_secret_fields_show_that_they_changed_but_not_their_values():
    def build_state(value):
        return {
            "a": SecretStr(value),
            "api_key": value,
            "headers": {"X-A": value},
            "url": f"https://h/ {value}",
        }

    assert get_changes(build_state("old"), build_state("old")) == []
    assert get_changes(build_state("old"), build_state("new")) == [
        ("a", "***", "***"),
        ("api_key", "***", "***"),
        ("headers.X-A", "***", "***"),
        ("url", "h/***", "h/***"),
    ]


def test_inserted_step_does_not_list_the_later_steps():
    steps = [{"channel": "in_app"}, {"channel": "email"}, {"channel": "sms"}]
    after = {"steps": [steps[0], {"delay": "1h"}, *steps[1:]]}
    assert get_changes({"steps": steps}, after) == [("steps.1.delay", None, "1h")]


def test_creation_omits_empty_fields_but_keeps_false_and_zero():
    assert get_changes(None, {"a": [], "b": {}, "c": None, "d": False, "e": 0}) == [
        ("d", None, False),
        ("e", None, 0),
    ]
    assert get_changes({"a": None}, {"a": []}) == [("a", None, [])]


def test_long_text_is_an_excerpt_around_its_difference():
    url = f"https://app.example/{'secret' * 500}"
    [(_, before, after)] = get_changes(
        *({"html": f"{'a ' * 9000}{url} {word}{' z' * 9000}"} for word in ("old", "new"))
    )
    assert "https://app.example/*** old" in before
    assert "https://app.example/*** new" in after
    assert (after[0], after[-1], len(after) < 200) == ("…", "…", True)
    assert get_changes(None, {"html": "a" * 5000}) == [("html", None, "a" * MAX_TEXT_LENGTH + "…")]


def test_entry_size_is_limited_and_the_remainder_is_counted():
    changes, omitted_count = list_changes(None, {str(index): "x" * 5000 for index in range(1000)})
    assert len(changes) + omitted_count == 1000
    assert MAX_CHANGES_BYTES <= len(encode_json(changes)) < 2 * MAX_CHANGES_BYTES


VALUES = st.recursive(
    st.sampled_from(["a", "b", 2, False]),
    lambda values: st.lists(values, max_size=3) | st.dictionaries(st.sampled_from("xy"), values, max_size=2),
    max_leaves=6,
)


@given(VALUES, VALUES)
def test_states_differ_exactly_if_there_is_a_change(before, after):
    assert bool(get_changes({"a": before}, {"a": after})) == (before != after)
