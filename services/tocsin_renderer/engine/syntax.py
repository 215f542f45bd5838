"""Static analysis of Jinja tags, and placeholders that replace the tags while the text is processed."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from tocsin.utils.jinja_tokenizer import JinjaTag, Segment, scan_source

# Unicode noncharacters, which are reserved for internal use by applications.
PLACEHOLDER_START, PLACEHOLDER_END = "\ufdd0", "\ufdd1"
OUTPUT_PLACEHOLDER = f"{PLACEHOLDER_START}p[0-9]+{PLACEHOLDER_END}"
STATEMENT_PLACEHOLDER = f"{PLACEHOLDER_START}s[0-9]+{PLACEHOLDER_END}"
ANY_PLACEHOLDER = re.compile(f"{PLACEHOLDER_START}[ps]([0-9]+){PLACEHOLDER_END}")


def split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def scan_template(source: str) -> list[Segment]:
    """Split `source` into text and tags.

    Placeholder delimiters are removed from the text, so that the text cannot be parsed as a placeholder.
    """
    return scan_source(source, removed_characters=PLACEHOLDER_START + PLACEHOLDER_END)


def collect_accessed_keys(tags: Iterable[JinjaTag]) -> dict[str, set[str]]:
    """Return the accessed keys of every variable that `tags` use only in the form `name.key`.

    A variable is omitted if any key is also an attribute of `dict`, such as `items`.
    """
    keys_by_name: dict[str, set[str]] = {}
    excluded_names = set()
    for tag in tags:
        tokens = [*tag.tokens, "", ""]
        for name, dot, key in zip(tokens, tokens[1:], tokens[2:], strict=False):
            if dot == "." and key.isidentifier() and not hasattr(dict, key):
                keys_by_name.setdefault(name, set()).add(key)
            else:
                excluded_names.add(name)
    return {name: keys for name, keys in keys_by_name.items() if name not in excluded_names}


def is_single_expression(source: str) -> bool:
    """Return whether `source` is exactly one `{{ }}` tag."""
    segments = scan_template(source) if source.startswith("{{") and source.endswith("}}") else []
    return len(segments) == 1 and isinstance(segments[0], JinjaTag)


@dataclass(frozen=True, slots=True)
class FilteredOutputTag(JinjaTag):
    """An output tag whose value passes through `filter_name`, after the check for missing variables."""

    filter_name: str = ""


class TagPlaceholders:
    """Replaces Jinja tags with placeholders that HTML tools leave unchanged, and restores them."""

    def __init__(self) -> None:
        self.tags: list[JinjaTag] = []

    def replace_tags(self, segments: Iterable[Segment]) -> str:
        return "".join(
            segment if isinstance(segment, str) else self._add_placeholder(segment) for segment in segments
        )

    def restore_tags(self, text: str) -> list[Segment]:
        parts = enumerate(ANY_PLACEHOLDER.split(text))
        return [self.tags[int(part)] if index % 2 else part for index, part in parts if part]

    def wrap_in_filter(self, text: str, filter_name: str) -> str:
        """Return `text` inside a `{% filter %}` block, which applies `filter_name` to its rendered output."""
        return self.replace_tags([JinjaTag(f"filter {filter_name}"), text, JinjaTag("endfilter")])

    def add_output_filter(self, placeholder: str, filter_name: str) -> str:
        """Return a placeholder for the output tag at `placeholder`, with `filter_name` applied to its value.

        The filter receives the unescaped value. It renders faster than a `{% filter %}` block.
        """
        tag = self.tags[int(placeholder[2:-1])]
        return self._add_placeholder(FilteredOutputTag(tag.code, True, tag.offset, tag.source, filter_name))

    def _add_placeholder(self, tag: JinjaTag) -> str:
        self.tags.append(tag)
        return f"{PLACEHOLDER_START}{'p' if tag.is_output else 's'}{len(self.tags) - 1}{PLACEHOLDER_END}"
