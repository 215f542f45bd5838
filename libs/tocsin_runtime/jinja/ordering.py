"""Ordering comparisons that never order a string against a number.

minijinja sorts every string after every number, so `"5.00" > 100` is true. Decimals arrive as strings, so a
condition on an amount would silently match every event. minijinja has no hook for its operators, so each
comparison is rewritten as a filter.
"""

import operator
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from functools import partial
from typing import Any

from minijinja import Environment

from tocsin.utils.jinja_tokenizer import TOKEN

_ORDERINGS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
_TEST_NAMES = {"<": ("lt", "lessthan"), "<=": ("le",), ">": ("gt", "greaterthan"), ">=": ("ge",)}
_TOKEN = re.compile(rf"([<>=!]=|not\s+in\b|{TOKEN.pattern[1:-1]})", re.DOTALL)
_COMPARISONS = {*_ORDERINGS, "==", "!=", "in", "not in"}
_SEPARATORS = {"and", "or", "not", "if", "elif", "else", "do", "recursive", ",", ":", "="}
"""The tokens that bind less tightly than a comparison."""
_DECIMAL = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")
_ENVIRONMENT = Environment(debug=False)


class OrderingError(ValueError):
    pass


def _compare_values(symbol: str, left: Any, right: Any) -> bool:
    if compare := _ORDERINGS.get(symbol):
        if left is None or right is None:  # minijinja sorts missing and null values before all others.
            return False
        is_string = isinstance(left, str), isinstance(right, str)
        is_number = isinstance(left, int | float), isinstance(right, int | float)
        if any(is_string) and any(is_number):
            raise OrderingError(f"{symbol} cannot order a string against a number; convert it with `|float`")
        if all(is_string) and _DECIMAL.fullmatch(left) and _DECIMAL.fullmatch(right):
            return bool(compare(Decimal(left), Decimal(right)))
        if all(is_string) or all(is_number):
            return bool(compare(left, right))
    return bool(_ENVIRONMENT.eval_expr(f"left {symbol} right", left=left, right=right))


def _compare_chain(chain: list[Any]) -> bool:
    """Evaluate `chain`, whose operands and operators alternate: `[1, "<", 2, "<", 3]`."""
    symbols = chain[1::2]
    if not all(isinstance(symbol, str) and symbol in _COMPARISONS for symbol in symbols):
        raise OrderingError("not a comparison")
    return all(map(_compare_values, symbols, chain[::2], chain[2::2], strict=False))


ORDERING_FILTERS: dict[str, Callable[..., Any]] = {"_compare": _compare_chain}
ORDERING_TESTS: dict[str, Callable[..., bool]] = {
    name: partial(_compare_values, symbol)
    for symbol, names in _TEST_NAMES.items()
    for name in (symbol, *names)
}
"""Replacements for the built-in tests that `is`, `select` and `selectattr` use."""


@dataclass
class _Comparison:
    """The comparison that is being read at one level of brackets. Indexes refer to the split code."""

    start_index: int
    operator_indexes: list[int] = field(default_factory=list)

    def rewrite(self, parts: list[str], end_index: int) -> None:
        """Rewrite the tokens from `start_index` up to `end_index`, if they contain an ordering."""
        if any(parts[index] in _ORDERINGS for index in self.operator_indexes):
            for index in self.operator_indexes:
                parts[index] = f', "{" ".join(parts[index].split())}", '
            parts[self.start_index - 1] += "["
            parts[end_index - 1] = f"]|_compare {parts[end_index - 1]}"


def guard_orderings(code: str) -> str:
    """Rewrite each `<`, `<=`, `>` and `>=` in an expression or statement to use ORDERING_FILTERS."""
    if "<" not in code and ">" not in code:
        return code
    parts = _TOKEN.split(code)  # Tokens have the odd indexes, and whitespace the even ones.
    levels, previous = [_Comparison(1)], ""
    for index in range(1, len(parts), 2):
        token = " ".join(parts[index].split())
        # After these, a word names an attribute, a filter or a test.
        is_name = previous in (".", "|", "is")
        if token in ("(", "[", "{"):
            levels.append(_Comparison(index + 2))
        elif token in (")", "]", "}") and len(levels) > 1:
            levels.pop().rewrite(parts, index)
        elif token in _COMPARISONS and not is_name:
            levels[-1].operator_indexes.append(index)
        elif token in _SEPARATORS and not is_name:
            levels[-1].rewrite(parts, index)
            levels[-1] = _Comparison(index + 2)
        previous = "is" if (previous, token) == ("is", "not") else token
    levels[0].rewrite(parts, len(parts))
    return "".join(parts)
