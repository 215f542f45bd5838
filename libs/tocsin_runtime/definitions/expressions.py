"""Evaluation of workflow conditions and keys: Jinja expressions with an instruction limit (fuel)."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import batched
from typing import Any

from minijinja import Environment, TemplateError
from pydantic_core import PydanticSerializationError, from_json, to_json

from tocsin.utils.jinja_tokenizer import TOKEN
from tocsin_runtime.jinja.conversions import SHARED_FILTERS, ConversionError
from tocsin_runtime.jinja.ordering import ORDERING_FILTERS, ORDERING_TESTS, OrderingError, guard_orderings

_OPERAND_TERMINATORS = {*"+-*/%~<>=!,:)]}", "**", "and", "or", "if", "else", "in", "not", "is", ""}
_ALLOWED_METHODS = (
    "get",
    "keys",
    "values",
    "items",
    "lower",
    "upper",
    "strip",
    "split",
    "startswith",
    "endswith",
)
_OPERAND_FILTER = "|_factor "
_CONDITION_BATCH_SIZE = 100


class ExpressionError(ValueError):
    pass


def _require_number(value: object) -> object:
    if not isinstance(value, int | float):
        raise ExpressionError("* multiplies only numbers")
    return value


def _apply_conversion(name: str, *arguments: Any, **options: Any) -> Any:
    try:
        return SHARED_FILTERS[name](*arguments, **options)
    except ConversionError as error:
        raise ExpressionError(f"the filter `{name}` {error}") from None


# With `chainable`, a condition on a missing field is false at any depth instead of raising.
_ENVIRONMENT = Environment(
    debug=False,
    fuel=20_000,
    undefined_behavior="chainable",
    filters={"_factor": _require_number, **ORDERING_FILTERS},
    tests=ORDERING_TESTS,
)
for _name in SHARED_FILTERS:
    _ENVIRONMENT.add_filter(_name, partial(_apply_conversion, _name))
_ENVIRONMENT.remove_filter("tojson")  # Its `indent` argument allocates memory without consuming fuel.


@lru_cache(4096)
def _add_memory_guards(expression: str) -> str:
    """Return `expression` rewritten so that it cannot allocate unbounded memory without consuming fuel.

    Raise ExpressionError for a method outside _ALLOWED_METHODS. Multiplying a list or string also allocates,
    but operand types are known only at run time, so each operand of `*` gets a type-checking filter.
    """
    parts = TOKEN.split(expression)
    tokens = ["", "", *parts[1::2], ""]
    guarded, in_product = [], [False]
    for whitespace, second_previous, previous, token in zip(
        parts[::2], tokens, tokens[1:], tokens[2:], strict=False
    ):
        if token == "(" and (
            previous in (")", "]") or (second_previous == "." and previous not in _ALLOWED_METHODS)
        ):
            raise ExpressionError(f"use a filter here; the only methods are {', '.join(_ALLOWED_METHODS)}")
        is_operator = token in _OPERAND_TERMINATORS and previous not in ("*", ".")
        if is_operator and (in_product[-1] or token == "*"):
            guarded.append(_OPERAND_FILTER)
            in_product[-1] = token == "*"
        if token in ("(", "[", "{"):
            in_product.append(False)
        elif token in (")", "]", "}") and len(in_product) > 1:
            in_product.pop()
        guarded += [whitespace, token]
    return guard_orderings("".join(guarded))


def _replace_slices(expression: str) -> str:
    """Return `expression` with each slice as a subscript, because minijinja omits sliced variables."""
    parts, brackets = TOKEN.split(expression), [""]
    tokens = ["", *parts[1::2], ""]
    for index, token in enumerate(tokens[1:-1]):
        if token in ("(", "[", "{"):
            brackets.append(token)
        elif token in (")", "]", "}") and len(brackets) > 1:
            brackets.pop()
        elif token == ":" and brackets[-1] == "[":
            start, stop = "0" * (tokens[index] in ("[", ":")), "0" * (tokens[index + 2] == "]")
            parts[2 * index + 1] = f"{start} or {stop}"
    return "".join(parts)


@lru_cache(4096)
def list_variables(expression: str) -> frozenset[str]:
    """Return the dotted names that `expression` reads. Raise ExpressionError if its syntax is invalid."""
    try:
        source = f"{{{{ ({_replace_slices(expression)}) }}}}"
        return frozenset(_ENVIRONMENT.undeclared_variables_in_str(source, nested=True))
    except TemplateError as error:
        hint = "; write it without {{ }}" if "{{" in expression else ""
        raise ExpressionError(f"not an expression: {error.detail or error.kind}{hint}") from None


def validate_expression(expression: str, known_names: set[str]) -> None:
    """Raise ExpressionError if `expression` is invalid or reads a variable outside `known_names`.

    This runs when a definition is saved. Without it, a misspelled variable name would silently evaluate to
    false.
    """
    roots = {name.split(".")[0] for name in list_variables(expression)} - {"range", "dict", "namespace"}
    if unknown_names := sorted(roots - known_names):
        raise ExpressionError(
            f"{unknown_names[0]!r} is not known here; "
            f"start with one of {', '.join(sorted(known_names))}, or quote it"
        )
    guarded = _add_memory_guards(expression)
    try:
        _ENVIRONMENT.eval_expr(guarded)
    except ExpressionError:
        pass  # The expression multiplies a field, which is undefined during validation.
    except OrderingError as error:
        raise ExpressionError(str(error)) from None
    except TemplateError as error:
        if error.kind in ("SyntaxError", "UnknownFilter", "UnknownTest"):
            raise ExpressionError(f"not an expression: {error.detail or error.kind}") from None


@lru_cache(4096)
def _parse_field_path(expression: str) -> tuple[str, ...] | None:
    parts = tuple(expression.strip().split("."))
    return parts if list_variables(expression) == {".".join(parts)} else None


@lru_cache(4096)
def _list_data_fields(expression: str) -> frozenset[str] | None:
    """Return the fields that `expression` reads as `data.FIELD`, or None if it uses `data` in another way."""
    tokens = [*TOKEN.split(expression)[1::2], "", "", ""]
    uses = [tokens[index + 1 : index + 4] for index, token in enumerate(tokens) if token == "data"]
    if all(
        dot == "." and name.isascii() and name.isidentifier() and after != "(" for dot, name, after in uses
    ):
        return frozenset(name for _, name, _ in uses)
    return None


def evaluate_expression(expression: str, context: Mapping[str, Any]) -> Any:
    """Return the value of `expression` in `context` as JSON-compatible data, or None if it is undefined."""
    if path := _parse_field_path(expression):  # Fast path: most expressions are a plain field lookup.
        value: Any = context
        for part in path:
            value = value.get(part) if isinstance(value, Mapping) else None
        return value
    roots = {name.split(".")[0] for name in list_variables(expression)}
    # Large data is shared by many runs, so omit its unread fields from the copy that each evaluation makes.
    if type(data := context.get("data")) is dict and (fields := _list_data_fields(expression)):
        context = {**context, "data": {name: data[name] for name in fields if name in data}}
    # Round-trip through JSON, so that the expression cannot access Python objects.
    plain_context = from_json(to_json({name: context[name] for name in roots if name in context}))
    try:
        return from_json(
            to_json(
                _ENVIRONMENT.eval_expr(_add_memory_guards(expression), **plain_context), inf_nan_mode="null"
            )
        )
    except (ExpressionError, OrderingError) as error:
        raise ExpressionError(f"`{expression}` failed: {error}") from None
    except (TemplateError, PydanticSerializationError, LookupError, TypeError, ValueError) as error:
        cause = (error.detail or error.kind) if isinstance(error, TemplateError) else type(error).__name__
        raise ExpressionError(f"`{expression}` failed: {cause}") from None


def evaluate_condition_for_each(
    expression: str, name: str, values: Sequence[Any], context: Mapping[str, Any]
) -> Iterator[bool | ExpressionError]:
    """Yield the truth of `expression`, or its error, with each of `values` as the variable `name`.

    `values` and `context` must be JSON data. Parsing costs more than evaluating, so one template evaluates a
    batch of values, with the fuel of a single evaluation. If it fails, they are evaluated separately.
    """
    condition = _add_memory_guards(expression)
    template = f"{{% for {name} in _values %}}{{{{ 1 if ({condition}) else 0 }}}}{{% endfor %}}"
    for batch in batched(values, _CONDITION_BATCH_SIZE, strict=False):
        try:
            digits = _ENVIRONMENT.render_str(template, _values=list(batch), **context)
        except TemplateError, LookupError, TypeError, ValueError:
            for value in batch:
                try:
                    yield bool(evaluate_expression(expression, {**context, name: value}))
                except ExpressionError as error:
                    yield error
        else:
            yield from (digit == "1" for digit in digits)
