"""The YAML 1.2 types of unquoted scalars, and the formatting of definitions as YAML."""

import re
import sys

import yaml

from tocsin.models.base import Json

TYPED_SCALAR = re.compile(
    r"""(?P<null>~|null|Null|NULL|)
    |(?P<bool>true|True|TRUE|false|False|FALSE)
    |(?P<int>[-+]?(?:0b[01_]+|0o[0-7_]+|0x[0-9a-fA-F_]+|[0-9][0-9_]*))
    |(?P<float>[-+]?(?:[0-9][0-9_]*(?:\.[0-9_]*)?(?:[eE][-+]?[0-9]+)?|\.[0-9_]+(?:[eE][-+][0-9]+)?
                      |\.(?:inf|Inf|INF))|\.(?:nan|NaN|NAN))
    |(?P<merge><<)""",
    re.VERBOSE,
)
"""Matches an unquoted scalar that is not a string. The name of the matching group is its type."""

# YAML 1.1 parsers treat these as line breaks unless they are escaped.
_AMBIGUOUS_LINE_BREAK = re.compile("[\x85\u2028\u2029]")


class _DefinitionDumper(yaml.SafeDumper):  # type: ignore[misc]
    def ignore_aliases(self, data: object) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        """Indent the items of a list, as the manual does."""
        super().increase_indent(flow, False)

    def represent_text(self, text: str) -> yaml.ScalarNode:
        needs_quotes = TYPED_SCALAR.fullmatch(text) or _AMBIGUOUS_LINE_BREAK.search(text)
        style = '"' if needs_quotes else "|" if "\n" in text else None
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_DefinitionDumper.add_representer(str, _DefinitionDumper.represent_text)


def format_yaml(document: Json) -> str:
    """Format `document` with its keys in order, and with multi-line text as literal blocks."""
    text: str = yaml.dump(
        document, Dumper=_DefinitionDumper, sort_keys=False, allow_unicode=True, width=sys.maxsize
    )
    return text
