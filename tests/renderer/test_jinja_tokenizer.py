"""Differential tests of the Jinja tokenizer against minijinja."""

from hypothesis import given
from hypothesis import strategies as st
from minijinja import Environment

from tocsin.utils.jinja_tokenizer import TOKEN, JinjaTag, scan_source, split_path

ENVIRONMENT = Environment(keep_trailing_newline=True)
DATA = {"x": 3, "é": 4, "map": {"a b": [5, {"c": 6}], "}}": 7}}
PATHS = ["x", "é", "map['a b'][0]", 'map["a b"][1].c', "map['}}']"]

NUMBERS = st.sampled_from([*PATHS, "1", "1_000", "1e+2", "2.5E-1", "2**2", "2*2"])
STRINGS = st.sampled_from(["'}}'", '"%}"', r"'\''", r'"\\"', "'{{ x }}'", "'#}'", "' ( '", "'a\nb'"])
EXPRESSIONS = st.recursive(
    NUMBERS | STRINGS,
    lambda inner: st.builds(
        str.format,
        st.sampled_from(["({})~({})", "[{},{}][1]", "{{'a':{{'b':{}}}}}.a.b or {}", "({})|default({})"]),
        inner,
        inner,
    ),
    max_leaves=6,
)
WHITESPACE_CONTROL = st.sampled_from(["", "-", "+"])
TEXT = st.sampled_from(["a", " ", "\n", "{ ", "}}", "%}", "#}", "'", '"'])
TAGS = st.builds(
    str.format,
    st.sampled_from(
        [
            "{{{{{0} {2} {1}}}}}",
            "{{%{0} if {2} {1}%}} y {{%{1} endif {0}%}}",
            "{{#{0} it's {{{{ {1}#}}",
            "{{%{0} raw {1}%}} {{{{ ' {{%{1} endraw {0}%}}",
        ]
    ),
    WHITESPACE_CONTROL,
    WHITESPACE_CONTROL,
    EXPRESSIONS,
)


def format_segment(segment: str | JinjaTag) -> str:
    """Return source for `segment` that has no comments, raw blocks or whitespace control."""
    if isinstance(segment, str):
        return segment.replace("{", "{{ '{' }}")
    return f"{{{{ {segment.code} }}}}" if segment.is_output else f"{{% {segment.code} %}}"


@given(st.lists(TEXT | TAGS, max_size=8).map("".join))
def test_scanned_segments_render_like_original_source(source):
    rebuilt = "".join(map(format_segment, scan_source(source)))
    assert ENVIRONMENT.render_str(rebuilt, **DATA) == ENVIRONMENT.render_str(source, **DATA)


@given(EXPRESSIONS)
def test_whitespace_between_tokens_does_not_change_value(expression):
    spaced = " ".join(TOKEN.findall(expression))
    assert ENVIRONMENT.eval_expr(spaced, **DATA) == ENVIRONMENT.eval_expr(expression, **DATA)


@given(st.sampled_from(PATHS))
def test_split_path_selects_same_value_as_minijinja(path):
    value = DATA
    for key in split_path(path):
        value = value[key]
    assert value == ENVIRONMENT.eval_expr(path, **DATA)
