from hypothesis import given
from hypothesis import strategies as st

from tocsin_admin.console.editors.merge import merge_documents


@given(st.lists(st.sampled_from(["keep", "replace", "delete", "insert"]), min_size=2, max_size=12), st.data())
def test_edits_to_different_steps_are_all_kept(operations, data):
    split_index = data.draw(st.integers(1, len(operations) - 1))

    def apply_operations(start, end):
        steps = []
        for index, operation in enumerate(operations):
            old, new = {"ref": f"old{index}"}, {"ref": f"new{index}"}
            results = {"keep": [old], "replace": [new], "delete": [], "insert": [new, old]}
            steps += results[operation if start <= index < end else "keep"]
        return {"steps": steps}

    first, second = apply_operations(0, split_index), apply_operations(split_index, len(operations))
    for local, remote in [(first, second), (second, first)]:
        assert merge_documents(apply_operations(0, 0), local, remote) == (
            apply_operations(0, len(operations)),
            [],
        )


def test_overlapping_edits_keep_the_local_value_and_are_reported():
    base = {"a": 1, "b": 1, "c": 1, "steps": [{"delay": "1h"}, {"channel": "sms"}]}
    local = {"a": True, "c": 1, "steps": [{"delay": "2h"}, {"channel": "sms"}]}
    remote = {"a": 2, "b": 2, "steps": [{"channel": "push"}, {"channel": "sms"}, {"channel": "email"}]}
    document, conflicts = merge_documents(base, local, remote)
    assert document == {"a": True, "steps": [{"delay": "2h"}, {"channel": "sms"}, {"channel": "email"}]}
    assert sorted(conflicts) == ["a", "b", "steps"]


def test_edits_to_different_lines_are_merged():
    documents = [{"html": text} for text in ("a\nb\nc", "A\nb\nc", "a\nb\nC")]
    assert merge_documents(*documents) == ({"html": "A\nb\nC"}, [])
