import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tocsin.utils.nesting import exceeds_depth
from tocsin_runtime.validation.json_input import MAX_CONTAINERS, parse_json

JSON_VALUES = st.recursive(
    st.none() | st.text("[{", max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("ab"), inner),
)


def compute_depth(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(compute_depth, value.values() if isinstance(value, dict) else value), default=0)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(JSON_VALUES, st.integers(0, 4))
def test_depth_counts_containers_on_longest_path(value, limit):
    assert exceeds_depth(value, limit) == (compute_depth(value) > limit)


@pytest.mark.parametrize("text", ["", "[{", '"[', "\\", '\\"{', "{{ data }}" * 300_000], ids=len)
def test_container_limit_ignores_brackets_in_strings(text):
    largest_valid = [text, *[{}] * (MAX_CONTAINERS - 2), [text]]

    assert parse_json(json.dumps(largest_valid).encode()) == largest_valid
    with pytest.raises(ValueError, match="500,000 objects and lists"):
        parse_json(json.dumps([*largest_valid, []]).encode())
