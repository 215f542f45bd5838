"""Generates Jinja source in which a missing variable is an error and null prints as an empty string.

minijinja's strict undefined modes are unsuitable. They reject `{% if a.b == 1 %}` and `a.b|default(1)` if `a`
is missing. They also do not name the missing variable, pass it to Python filters as null, and print
`null|upper` as NONE.
"""

import json
import re
from collections.abc import Iterable

from tocsin.utils.jinja_tokenizer import KEYWORDS, NAME, PATH, STRING, JinjaTag, Segment
from tocsin_renderer.engine.syntax import FilteredOutputTag, split_words
from tocsin_runtime.jinja.ordering import guard_orderings

_FILTER_CALL = rf"""\s*+\|\s*+{NAME}(?:\((?:{STRING}|[^()"']){{0,200}}+\))?"""
_OPERAND = re.compile(
    rf"""{STRING}
    | (?:\||\bis(?:\s++not)?) \s*+ (?P<filter_or_test>{NAME})  # Consumed so that it cannot match as a path.
    | (?P<concat_before>~\s*+)? (?<![\w.]) (?P<path>{PATH}) (?!\s*[(\[])
      (?: (?P<filters_before_default>(?:{_FILTER_CALL}){{1,5}}?) (?=\s*+\|\s*+(?:default|d)\b)
        | (?=\s*+(?:\|\s*+(?P<filter>\w+)|(?P<concat_after>~))|) )""",
    re.DOTALL | re.VERBOSE,
)
_FACTOR = re.compile(
    rf"""{STRING}
    | (?:\||\bis(?:\s++not)?) \s*+ {NAME}
    | (?P<times_before>\*\s*+)? (?<![\w.]) (?P<path>{PATH})
      (?= (?:\s*+\|\s*+(?:default|d)\b(?:\([^()]{{0,200}}+\))?)?+ \s*+ (?P<next>[^\w\s]?) )""",
    re.DOTALL | re.VERBOSE,
)
_NUMBER_FILTER = re.compile(rf"{STRING}|(\|\s*+(?:abs|round)\b)", re.DOTALL)
_TEXT_FILTERS = split_words(
    "capitalize format indent lower replace safe string striptags title trim truncate upper urlencode "
    "wordwrap split lines"
)
_DEFAULT_FILTER = re.compile(r"\|\s*(?:default|d)\b")
_SOURCE_MAP_COMMENT = re.compile(r'\{#("[^#]*")#\}')
_OPENING_BRACE = re.compile(r"\{(?=[{%#]|\Z)")


def generate_checked_source(segments: Iterable[Segment], keep_missing: bool) -> str:
    """Join `segments` into Jinja source that checks for missing variables.

    If `keep_missing` is true, a tag with a missing variable outputs its original text instead of failing.
    """
    return "".join(
        _OPENING_BRACE.sub("{% raw %}{{% endraw %}", segment)
        if isinstance(segment, str)
        else _format_source_map_comment(segment) + _generate_checked_tag(segment, keep_missing)
        for segment in segments
    )


def find_original_code(generated_source: str, byte_offset: int) -> str | None:
    """Return the original code of the tag at `byte_offset` in the result of `generate_checked_source`."""
    comments = _SOURCE_MAP_COMMENT.findall(generated_source.encode()[:byte_offset].decode(errors="ignore"))
    return json.loads(comments[-1]) if comments else None


def _format_source_map_comment(tag: JinjaTag) -> str:
    return "{#" + _quote_string(tag.code[:200]).replace("#", "\\u0023") + "#}"


def _generate_checked_tag(tag: JinjaTag, keep_missing: bool) -> str:
    required_paths: list[str] = []

    def generate_fallback(name: str, original: str = tag.source) -> str:
        """Return the expression to evaluate if `name` is undefined."""
        return _quote_string(original) if keep_missing else f"__missing({_quote_string(name[:200])})"

    def rewrite_operand(match: re.Match[str]) -> str:
        path, filter_name, concat_before = match["path"], match["filter"], match["concat_before"] or ""
        if match["filter_or_test"] == "join":
            return f'|reject("none"){match[0]}'
        if filters := match["filters_before_default"]:
            if _DEFAULT_FILTER.search(filters):
                return match[0]
            return f"{concat_before}({path}{filters} if {path} is defined and {path} is not none else none)"
        if not path or path in KEYWORDS or filter_name in ("default", "d"):
            return match[0]
        if not (filter_name or concat_before or match["concat_after"]):
            return match[0]
        value = path
        if tag.keyword not in ("if", "elif"):
            required_paths.append(path)
            value = f"{path} if {path} is defined else {generate_fallback(path, '{{ ' + path + ' }}')}"
        if not filter_name or filter_name in _TEXT_FILTERS:
            value = f'"" if {path} is none else {value}'
        return f"{concat_before}({value})"

    captures_body = tag.keyword == "filter" or (tag.keyword == "set" and tag.opens_block)
    code = tag.code
    if not captures_body:
        code = guard_orderings(_guard_numbers(_OPERAND.sub(rewrite_operand, code)))
    if not tag.is_output:
        return f"{{% {code} %}}"
    top_level_tokens = _select_top_level_tokens(tag.tokens)
    if top_level_tokens.count("if") > top_level_tokens.count("else"):
        code += " else none"
    output = f"{{% set __value = {code} %}}" + _generate_output(
        tag, f"__value if __value is defined else {generate_fallback(tag.code)}"
    )
    if keep_missing and required_paths and not {"if", "or", "and"} & {*top_level_tokens}:
        condition = " and ".join(f"{path} is defined" for path in required_paths)
        fallback = _generate_output(tag, generate_fallback(""))
        return f"{{% if {condition} %}}{output}{{% else %}}{fallback}{{% endif %}}"
    return output


def _generate_output(tag: JinjaTag, expression: str) -> str:
    if isinstance(tag, FilteredOutputTag):
        expression = f"({expression})|{tag.filter_name}"
    return f"{{{{ {expression} }}}}"


def _guard_numbers(code: str) -> str:
    """Rewrite `code` so that `*` rejects a decimal string, and `round` and `abs` keep a float's type."""

    def rewrite_factor(match: re.Match[str]) -> str:
        path, times_before = match["path"], match["times_before"] or ""
        is_factor = match["next"] == "*" or (times_before and match["next"] not in ("|", "(", "["))
        if not is_factor or path in KEYWORDS:
            return match[0]
        return f"{times_before}({path}|__factor if {path} is string else {path})"

    # minijinja passes 4.0 to a Python filter as the integer 4, which would then print differently.
    code = _NUMBER_FILTER.sub(lambda match: f"|string{match[0]}" if match[1] else match[0], code)
    return _FACTOR.sub(rewrite_factor, code) if "*" in code else code


def _select_top_level_tokens(tokens: list[str]) -> list[str]:
    depth = 0
    return [token for token in tokens if not (depth := depth + (token in "([{") - (token in ")]}"))]


def _quote_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
