"""Parses the `<style>` elements of an email into rules, and classifies when each selector applies."""

import re
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

lazy import tinycss2  # type: ignore[import-untyped]

from tocsin_renderer.engine.errors import RenderError
from tocsin_renderer.engine.syntax import split_words

_MAX_NESTING_DEPTH = 20
_TOO_MANY_DIGITS = "a number in the CSS has too many digits"
_SURROGATE = re.compile("[\ud800-\udfff]")
_CONDITIONAL_AT_RULES = ("media", "supports", "container")
_REORDERING_AT_RULES = ("layer", "scope")
_STRUCTURAL_PSEUDO_CLASSES = split_words(
    "empty first-child first-of-type has is last-child last-of-type not nth-child nth-last-child "
    "nth-last-of-type nth-of-type only-child only-of-type root where"
)
_STATE_PSEUDO_CLASSES = split_words("active any-link checked focus hover lang link target visited")
_LEGACY_PSEUDO_ELEMENTS = split_words("after before first-letter first-line")
# Matches every element, and has the specificity of the pseudo-class that it replaces.
_ANY_STATE = ":not([data-never-set])"


@dataclass(eq=False, slots=True)
class Declaration:
    name: str
    value: str
    is_important: bool

    def serialize(self, is_important: bool = False) -> str:
        return f"{self.name}: {self.value}{' !important' if is_important else ''};"


@dataclass(eq=False, slots=True)
class Rule:
    prelude: str
    source: str
    declarations: list[Declaration]
    is_removable: bool = True
    """Whether inline styles can replace the rule completely."""
    is_promotable: bool = True
    """Whether `selectors` shows all that the rule affects, so that adding `!important` can be analyzed."""
    has_unknown_precedence: bool = False


class Selector(NamedTuple):
    pattern: str
    """Matches the elements that the original selector matches in at least one state."""
    rule: Rule
    is_conditional: bool
    """Whether the mail client, the screen or an element's state decides if the rule applies."""


@dataclass(eq=False)
class Stylesheet:
    """The rules of all the `<style>` elements of one document."""

    selectors: list[Selector] = field(default_factory=list)
    parts_by_element: list[list[str | Rule]] = field(default_factory=list)
    """The content of each `<style>` element, as rules and the CSS between them."""

    def add_element(self, css: str, is_conditional: bool) -> None:
        try:
            nodes = tinycss2.parse_stylesheet(css, skip_comments=True)
            self.parts_by_element.append(list(self._parse_rules(nodes, is_conditional, False, 0)))
        except RecursionError:
            raise RenderError(f"the CSS is nested more than {_MAX_NESTING_DEPTH} levels deep") from None
        except ValueError:
            raise RenderError(_TOO_MANY_DIGITS) from None

    def serialize_elements(self, removed: Container[Rule], promoted: Container[Declaration]) -> list[str]:
        """Return each element's CSS without the `removed` rules, and with `!important` on `promoted`."""

        def serialize_rule(rule: Rule) -> str:
            if not any(item in promoted for item in rule.declarations):
                return rule.source
            body = " ".join(
                item.serialize(item.is_important or item in promoted) for item in rule.declarations
            )
            return f"{rule.prelude}{{ {body} }}"

        return [
            "".join(
                part if isinstance(part, str) else serialize_rule(part) + "\n"
                for part in parts
                if part not in removed
            ).replace("</", "<\\/")
            for parts in self.parts_by_element
        ]

    def _parse_rules(
        self, nodes: Sequence[Any], is_conditional: bool, is_reordered: bool, depth: int
    ) -> Iterator[str | Rule]:
        if depth > _MAX_NESTING_DEPTH:
            raise RecursionError
        for node in nodes:
            if node.type == "qualified-rule":
                yield self._parse_rule(node, is_conditional, is_reordered)
            elif node.type != "at-rule":
                continue
            elif node.content and node.lower_at_keyword in (*_CONDITIONAL_AT_RULES, *_REORDERING_AT_RULES):
                yield f"@{node.at_keyword}{_serialize_nodes(node.prelude)}{{\n"
                yield from self._parse_rules(
                    tinycss2.parse_rule_list(node.content),
                    True,
                    is_reordered or node.lower_at_keyword in _REORDERING_AT_RULES,
                    depth + 1,
                )
                yield "}\n"
            else:
                yield _serialize_nodes([node]) + "\n"

    def _parse_rule(self, node: Any, is_conditional: bool, is_reordered: bool) -> Rule:
        contents = tinycss2.parse_blocks_contents(node.content, skip_comments=True, skip_whitespace=True)
        rule = Rule(_serialize_nodes(node.prelude), _serialize_nodes([node]), _select_declarations(contents))
        rule.has_unknown_precedence = is_reordered
        if len(rule.declarations) < len(contents):
            rule.is_removable = rule.is_promotable = False
            if nested := list(_iter_nested_declarations(contents)):
                nested_rule = Rule("", "", nested, is_promotable=False, has_unknown_precedence=True)
                self.selectors.append(Selector("*", nested_rule, True))
        patterns = [_convert_selector(tokens, rule) for tokens in _split_at_commas(node.prelude)]
        is_conditional |= rule.has_unknown_precedence
        rule.is_promotable &= not rule.has_unknown_precedence
        for pattern in filter(None, patterns):
            self.selectors.append(Selector(pattern, rule, is_conditional or _ANY_STATE in pattern))
            rule.is_removable &= not self.selectors[-1].is_conditional
        rule.is_removable &= not any(item.is_important for item in rule.declarations)
        return rule


def parse_declarations(css: str) -> list[Declaration]:
    """Return the declarations of a `style` attribute."""
    try:
        return _select_declarations(tinycss2.parse_blocks_contents(css))
    except ValueError:
        raise RenderError(_TOO_MANY_DIGITS) from None


def _serialize_nodes(nodes: Sequence[Any]) -> str:
    # CSS Syntax decodes an escaped surrogate to U+FFFD, but tinycss2 does not.
    return _SURROGATE.sub("\ufffd", tinycss2.serialize(nodes))


def _select_declarations(nodes: Sequence[Any]) -> list[Declaration]:
    return [
        Declaration(node.name, _serialize_nodes(node.value).strip(), node.important)
        for node in nodes
        if node.type == "declaration"
    ]


def _iter_nested_declarations(nodes: Sequence[Any]) -> Iterator[Declaration]:
    for node in nodes:
        if node.type in ("qualified-rule", "at-rule") and node.content:
            contents = tinycss2.parse_blocks_contents(node.content)
            yield from _select_declarations(contents)
            yield from _iter_nested_declarations(contents)


def _split_at_commas(tokens: Sequence[Any]) -> list[list[Any]]:
    groups: list[list[Any]] = [[]]
    for token in tokens:
        if token == ",":
            groups.append([])
        else:
            groups[-1].append(token)
    return groups


def _convert_selector(tokens: list[Any], rule: Rule) -> str | None:
    """Return the `Selector.pattern` for `tokens`, or None for a pseudo-element. Update `rule`'s flags."""
    converted: list[Any] = []
    remaining_tokens = iter(tokens)
    for token in remaining_tokens:
        if token != ":":
            converted.append(token)
            continue
        pseudo = next(remaining_tokens, token)
        source = _serialize_nodes([pseudo])
        name, *nested_names = re.findall(r":([\w-]*)", f":{source.lower()}")
        if pseudo == ":" or name in _LEGACY_PSEUDO_ELEMENTS:
            rule.is_removable = rule.is_promotable = False
            # A client ignores the whole rule if it does not know a vendor's pseudo-element.
            rule.has_unknown_precedence |= "::-" in rule.prelude
            return None
        if _STRUCTURAL_PSEUDO_CLASSES.issuperset([name, *nested_names]):
            converted += [token, pseudo]
        else:
            converted += tinycss2.parse_component_value_list(_ANY_STATE)
            rule.has_unknown_precedence |= name not in _STATE_PSEUDO_CLASSES
    return _serialize_nodes(converted).strip()
