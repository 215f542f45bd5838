"""Merges layouts and partials into a template, so that it compiles as one document."""

import re
from collections.abc import Callable, Iterator

from tocsin.utils.jinja_tokenizer import NAME, JinjaTag, Segment, select_tags
from tocsin_renderer.engine.errors import RenderError
from tocsin_renderer.engine.syntax import scan_template

MAX_MERGED_SIZE = 1024 * 1024
MAX_LAYOUT_DEPTH = 30
REFERENCE_KEYWORDS = ("extends", "include", "import", "from")

_REFERENCE = re.compile(r"""(?:extends|include|import|from)\s*["']([^"']*)["']\s*([\w\s,]*)""")
_BLOCK_CALL = re.compile(rf"(?:super|self\.({NAME}))\(\s*\)")

LayoutLoader = Callable[[str], str]
"""Returns the source of the layout with the given key, or raises LayoutNotFoundError."""
_BlockBodies = dict[str, list[list[Segment]]]
"""The bodies of each block by name, ordered from the template to the outermost layout."""


class LayoutNotFoundError(RenderError):
    """The layout does not exist, or has no source for the requested markup."""


def parse_reference(tag: JinjaTag) -> tuple[str, str]:
    """Return the layout key in `tag` and the options that follow it, such as `ignore missing`."""
    if match := _REFERENCE.fullmatch(tag.code):
        return match[1], match[2]
    raise RenderError(
        f'name the layout in quotes, as in {{% {tag.keyword} "default" %}}; use `if` to choose a layout'
    )


def _find_references(source: str) -> list[re.Match[str]]:
    tags = select_tags(scan_template(source))
    matches = (_REFERENCE.fullmatch(tag.code) for tag in tags if tag.keyword in REFERENCE_KEYWORDS)
    return [match for match in matches if match]


def list_referenced_layouts(source: str) -> set[str]:
    return {match[1] for match in _find_references(source)}


def list_required_layouts(source: str) -> set[str]:
    """Return the keys of the layouts that `source` references without `ignore missing`."""
    return {match[1] for match in _find_references(source) if "ignore missing" not in match[2]}


def merge_layouts(source: str, load_layout: LayoutLoader, block: str | None = None) -> list[Segment]:
    """Return the merged document, or only the block named `block` if the document defines it."""
    return list(_LayoutMerger(load_layout).expand_document(source, 0, block))


class _LayoutMerger:
    def __init__(self, load_layout: LayoutLoader) -> None:
        self.load_layout = load_layout
        self.total_size = 0

    def expand_document(self, source: str, depth: int, only_block: str | None = None) -> Iterator[Segment]:
        blocks: _BlockBodies = {}
        while True:
            segments = self._scan_source(source, depth := depth + 1)
            for index, segment in enumerate(segments):
                if isinstance(segment, JinjaTag) and segment.keyword == "block":
                    body = segments[index + 1 : _find_end_tag(segments, index)]
                    blocks.setdefault(segment.tokens[1], []).append(body)
            parent_key = _find_parent_key(segments)
            if not parent_key:
                break
            yield from self._expand_segments(_extract_definitions(segments), {}, [], depth)
            source = self.load_layout(parent_key)
        if only_block in blocks:
            yield from self._expand_segments(_extract_definitions(segments), {}, [], depth)
            yield from self._expand_block(blocks[only_block], blocks, depth)
        else:
            yield from self._expand_segments(segments, blocks, [], depth)

    def _scan_source(self, source: str, depth: int) -> list[Segment]:
        self._check_limits(len(source), depth)
        return scan_template(source)

    def _check_limits(self, added_size: int, depth: int) -> None:
        self.total_size += added_size
        if depth > MAX_LAYOUT_DEPTH:
            raise RenderError(
                f"layouts and blocks are nested more than {MAX_LAYOUT_DEPTH} levels deep; "
                "check for a layout that includes itself"
            )
        # Text is counted twice: once when it is scanned and once when it is expanded.
        if self.total_size > 2 * MAX_MERGED_SIZE:
            raise RenderError("the template, with its layouts and partials, exceeds the limit of 1 MiB")

    def _expand_block(
        self, bodies: list[list[Segment]], blocks: _BlockBodies, depth: int
    ) -> Iterator[Segment]:
        if not bodies:
            raise RenderError("`super()` or `self` refers to a block that no layout defines")
        return _wrap_in_scope(list(self._expand_segments(bodies[0], blocks, bodies[1:], depth + 1)))

    def _expand_segments(
        self, segments: list[Segment], blocks: _BlockBodies, parent_bodies: list[list[Segment]], depth: int
    ) -> Iterator[Segment]:
        index = 0
        while index < len(segments):
            segment = segments[index]
            self._check_limits(len(segment) if isinstance(segment, str) else len(segment.code) + 20, depth)
            if isinstance(segment, str):
                yield segment
            elif segment.keyword == "block":
                yield from self._expand_block(blocks.get(segment.tokens[1], []), blocks, depth)
                index = _find_end_tag(segments, index)
            elif segment.is_output and (call := _BLOCK_CALL.fullmatch(segment.code)):
                bodies = blocks.get(call[1], []) if call[1] else parent_bodies
                yield from self._expand_block(bodies, blocks, depth)
            elif segment.keyword == "include":
                yield from self._expand_include(*parse_reference(segment), depth)
            elif segment.keyword in ("import", "from"):
                yield from self._expand_import(*parse_reference(segment), depth)
            else:
                yield segment
            index += 1

    def _expand_include(self, key: str, options: str, depth: int) -> Iterator[Segment]:
        try:
            source = self.load_layout(key)
        except LayoutNotFoundError:
            if "missing" not in options:
                raise
        else:
            yield from _wrap_in_scope(list(self.expand_document(source.removesuffix("\n"), depth)))

    def _expand_import(self, key: str, names: str, depth: int) -> Iterator[Segment]:
        definitions = _extract_definitions(self._scan_source(self.load_layout(key), depth + 1))
        yield from self._expand_segments(definitions, {}, [], depth + 1)
        if names.startswith("as"):
            exports = {tag.tokens[1] for tag in select_tags(definitions) if tag.keyword in ("macro", "set")}
            members = ", ".join(f"{name}={name}" for name in sorted(exports))
            yield JinjaTag(f"set {names.split()[1]} = dict({members})")
        else:
            for name, alias in re.findall(rf"({NAME})\s+as\s+({NAME})", names):
                yield JinjaTag(f"set {alias} = {name}")


def _find_parent_key(segments: list[Segment]) -> str | None:
    """Return the key of the layout in the `extends` tag, if there is one."""
    depth = 0
    for tag in select_tags(segments):
        if tag.keyword == "extends":
            if depth:
                raise RenderError("`extends` cannot be nested in another tag; move it to the start")
            return parse_reference(tag)[0]
        depth += tag.opens_block - tag.closes_block
    return None


def _find_end_tag(segments: list[Segment], start: int) -> int:
    """Return the index of the tag that closes the tag at index `start`."""
    depth = 0
    for index in range(start, len(segments)):
        if isinstance(segment := segments[index], JinjaTag):
            depth += segment.opens_block - segment.closes_block
            if not depth:
                return index
    return len(segments)


def _extract_definitions(segments: list[Segment]) -> list[Segment]:
    """Return the statements outside `block` tags, such as `set` and `macro`, except those with output."""
    definitions: list[Segment] = []
    index = 0
    while index < len(segments):
        tag, end = segments[index], index
        if isinstance(tag, JinjaTag) and not tag.is_output and tag.keyword not in ("extends", "include"):
            if tag.keyword in ("block", "macro", "set", "call"):
                end = _find_end_tag(segments, index)
            if tag.keyword not in ("block", "call"):
                definitions += segments[index : end + 1]
        index = end + 1
    return definitions


def _wrap_in_scope(segments: list[Segment]) -> Iterator[Segment]:
    """Wrap `segments` in `{% with %}` if they define names, so that the names stay local."""
    if any(tag.keyword in ("set", "macro") for tag in select_tags(segments)):
        return iter([JinjaTag("with"), *segments, JinjaTag("endwith")])
    return iter(segments)
