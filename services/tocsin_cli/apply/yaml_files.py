"""Parsing of YAML 1.2, including JSON, into JSON values with the line number of each field."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import yaml
lazy from ruamel.yaml import YAML
lazy from ruamel.yaml import events as ruamel_events
lazy from ruamel.yaml.error import MarkedYAMLError
lazy from ruamel.yaml.reader import ReaderError

from tocsin_cli.apply.documents import DefinitionDocument, UnreadableSourceError
from tocsin_runtime.definitions.yaml_format import TYPED_SCALAR

SUFFIXES = (".yaml", ".yml")
MAX_BYTES = 10 * 1024 * 1024
MAX_VALUES = 100_000
MAX_DEPTH = 64

_CORE_TAG_PREFIX = "tag:yaml.org,2002:"
_QUOTING_HINT = "put text that starts with {{ or {% in quotes"
_LIMIT_MESSAGE = f"a definition is limited to {MAX_VALUES:,} values, nested {MAX_DEPTH} deep"
_DIGIT_STRING = re.compile(r"[+0][0-9_]+|[0-9]+_[0-9_]*")
"""Values such as 007 and +4420 stay strings, to preserve their digits. Numeric fields still parse them."""
_FREE_FORM_FIELDS = ("data_schema.", "data.", "sample.", "channels.", "locales.", "style.", "settings.")


def _build_read_error(path: object, error: OSError) -> UnreadableSourceError:
    return UnreadableSourceError(path, f"cannot read it: {error.strerror}")


def find_yaml_files(directory: Path) -> list[Path]:
    """Return the YAML files under `directory`, recursively, except hidden ones and `node_modules`."""

    def raise_error(error: OSError) -> None:  # Otherwise --prune would delete the directory's definitions.
        raise _build_read_error(error.filename, error)

    paths: list[Path] = []
    for parent, directory_names, file_names in directory.walk(on_error=raise_error):
        directory_names[:] = [name for name in directory_names if name[0] != "." and name != "node_modules"]
        paths += [parent / name for name in file_names if name[0] != "." and name.lower().endswith(SUFFIXES)]
    return sorted(paths, key=lambda path: path.parts)


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            source = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise _build_read_error(path, error) from None
    if len(source) > MAX_BYTES:
        raise UnreadableSourceError(path, "a file is limited to 10 MiB; split it")
    try:
        return source.decode(json.detect_encoding(source))  # YAML and JSON have the same encodings.
    except UnicodeDecodeError as error:
        line = source[: error.start].count(b"\n") + 1
        raise UnreadableSourceError(path, "this is not UTF-8; save the file as UTF-8", line) from None


def read_yaml_file(path: Path) -> list[DefinitionDocument]:
    text = _read_text(path)
    # libyaml is many times faster than ruamel.yaml, but has the syntax of YAML 1.1. It rejects valid input
    # such as the anchor `&order.shipped`, or JSON's escape of an emoji.
    try:
        return _EventReader(str(path), iter(yaml.CBaseLoader(text).get_event, None), yaml).read_documents()
    except yaml.YAMLError as error:
        libyaml_error = error
    try:
        return _EventReader(str(path), _iter_ruamel_events(path, text), ruamel_events).read_documents()
    except MarkedYAMLError as error:
        raise _build_syntax_error(path, text, error) from None
    except AssertionError, ValueError:  # Raised without a line, for an unknown version or code point.
        raise _build_syntax_error(path, text, libyaml_error) from None
    except ReaderError as error:
        line = text[: error.position].count("\n") + 1
        raise UnreadableSourceError(
            path, f"remove the control character U+{error.character:04X}", line
        ) from None


def _iter_ruamel_events(path: Path, text: str) -> Iterator[Any]:
    for event in YAML(typ="safe", pure=True).parse(text):
        if type(event) is ruamel_events.ScalarEvent:
            try:  # JSON escapes an emoji as a surrogate pair, which the parser does not join.
                event.value = event.value.encode("utf-16", "surrogatepass").decode("utf-16")
            except UnicodeError:
                line = event.start_mark.line + 1
                raise UnreadableSourceError(path, "text cannot contain a lone surrogate", line) from None
        yield event


def _build_syntax_error(path: Path, text: str, error: MarkedYAMLError) -> UnreadableSourceError:
    lines = text.splitlines()
    line = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    message = f"not valid YAML: {error.problem}"
    if error.context and error.context_mark and error.context_mark.line != line:
        message += f" ({error.context} from line {error.context_mark.line + 1})"
    if re.match(r"[ -]*\t", lines[line]):
        message += "; use spaces, not tabs"
    elif "\xa0" in "".join(lines[max(line - 1, 0) : line + 1]):
        message += "; replace the no-break space, here or on the line above, with a regular space"
    elif re.search(r"""^[^"']*: +\{[{%]""", lines[line]):
        message += f"; {_QUOTING_HINT}"
    elif re.search(r"""[^"']\$\{""", lines[line]):
        message += '; inside braces, put "${NAME}" in quotes'
    elif "mapping values" in message:
        message += "; check the indentation, and put text that contains ': ' in quotes"
    elif "alias" in str(error.context) or "anchor" in str(error.context):
        message += "; put text that starts with * or & in quotes"
    elif lines[line].lstrip().startswith("```"):
        message += "; remove the Markdown code fence"
    elif "cannot start any token" in message:
        message += "; put text that starts with @, ` or % in quotes"
    return UnreadableSourceError(path, message, line + 1)


def _parse_typed_scalar(type_name: str, text: str) -> Any:
    """Raise ValueError if `text` is not a JSON value of the YAML type `type_name`."""
    if type_name == "null":
        return None
    if type_name == "bool":
        return json.loads(text.lower())
    if type_name not in ("int", "float") or _DIGIT_STRING.fullmatch(text):
        return text
    digits = text.replace("_", "")
    if type_name == "int":
        return int(digits, 10 if digits.lstrip("+-").isdecimal() else 0)
    if not math.isfinite(number := float(digits)):
        raise ValueError(text)
    return number


class _AnchoredValue(NamedTuple):
    value: Any
    value_count: int
    depth: int


class _EventReader:
    """Builds values from a parser's events, so that a limit ends the parsing of an oversized input."""

    def __init__(self, origin: str, events: Iterator[Any], event_types: ModuleType) -> None:
        self._origin, self._types = origin, event_types
        self._events, self._get_event = events, events.__next__
        self._anchors: dict[str, _AnchoredValue | None] = {}
        """None for an anchor whose value has not ended."""
        self._lines: dict[str, int] = {}
        self._value_count = self._max_depth = 0

    def read_documents(self) -> list[DefinitionDocument]:
        return [document for document in self._iter_documents() if document.content is not None]

    def _iter_documents(self) -> Iterator[DefinitionDocument]:
        for event in self._events:
            if type(event) is not self._types.DocumentStartEvent:
                continue
            if type(root := self._get_event()) is not self._types.SequenceStartEvent:
                yield self._read_document(root)
                continue
            # A top-level list contains several definitions, like documents separated by `---`.
            while type(item := self._get_event()) is not self._types.SequenceEndEvent:
                yield self._read_document(item)

    def _read_document(self, event: Any) -> DefinitionDocument:
        self._lines, self._value_count = {"": event.start_mark.line + 1}, 0
        return DefinitionDocument(self._origin, self._read_value(event, "", 0), self._lines)

    def _build_error(self, event: Any, path: str, message: str) -> UnreadableSourceError:
        return UnreadableSourceError(self._origin, message, event.start_mark.line + 1, path)

    def _read_value(self, event: Any, path: str, depth: int) -> Any:
        if event.anchor:
            return self._read_anchored_value(event, path, depth)
        self._count_values(event, path, 1, depth)
        if event.tag and not event.tag.startswith(_CORE_TAG_PREFIX):
            raise self._build_error(
                event, path, f"unknown tag {event.tag}; put text that starts with ! in quotes"
            )
        if type(event) is self._types.ScalarEvent:
            return self._read_scalar(event, path)
        if type(event) is self._types.MappingStartEvent:
            return self._read_mapping(path, depth)
        items: list[Any] = []
        while type(item := self._get_event()) is not self._types.SequenceEndEvent:
            self._lines[item_path := f"{path}.{len(items)}"] = item.start_mark.line + 1
            items.append(self._read_value(item, item_path, depth + 1))
        return items

    def _count_values(self, event: Any, path: str, value_count: int, depth: int) -> None:
        self._value_count += value_count
        if depth > self._max_depth:
            self._max_depth = depth
        if self._value_count > MAX_VALUES or depth > MAX_DEPTH:
            raise self._build_error(event, path.partition(".")[0], _LIMIT_MESSAGE)

    def _read_anchored_value(self, event: Any, path: str, depth: int) -> Any:
        """An alias counts as its whole value, because aliases can expand exponentially or recursively."""
        name = event.anchor
        if type(event) is self._types.AliasEvent:
            if name not in self._anchors:
                raise self._build_error(
                    event, path, f"there is no anchor &{name}; put text that starts with * in quotes"
                )
            anchored = self._anchors[name] or _AnchoredValue(None, MAX_VALUES, MAX_DEPTH)
            self._count_values(event, path, anchored.value_count, depth + anchored.depth)
            return anchored.value
        outer_count, outer_depth = self._value_count, self._max_depth
        self._anchors[name], event.anchor, self._max_depth = None, None, depth
        value = self._read_value(event, path, depth)
        self._anchors[name] = _AnchoredValue(value, self._value_count - outer_count, self._max_depth - depth)
        self._max_depth = max(self._max_depth, outer_depth)
        return value

    def _read_mapping(self, path: str, depth: int) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        prefix = f"{path}." if depth else ""
        while type(key := self._get_event()) is not self._types.MappingEndEvent:
            name = key.value if type(key) is self._types.ScalarEvent else None
            if key.anchor:
                value = self._read_anchored_value(key, path, depth + 1)
                name = name or value
            if not isinstance(name, str):
                raise self._build_error(key, path, _QUOTING_HINT)
            field_path = prefix + name
            if name == "<<" and not getattr(key, "style", None):
                sources = self._read_value(self._get_event(), field_path, depth + 1)
                for source in sources if isinstance(sources, list) else [sources]:
                    if not isinstance(source, dict):
                        raise self._build_error(key, path, "<< requires mappings")
                    merged = source | merged
            elif name in fields:
                hint = "put --- between definitions" if field_path == "kind" else "remove the duplicate"
                message = f"duplicate of the key on line {self._lines[field_path]}; {hint}"
                raise self._build_error(key, field_path, message)
            else:
                self._lines[field_path] = key.start_mark.line + 1
                fields[name] = self._read_value(self._get_event(), field_path, depth + 1)
        return merged | fields if merged else fields

    def _read_scalar(self, event: Any, path: str) -> Any:
        text = event.value
        if "\0" in text:
            raise self._build_error(event, path, "text cannot contain a NUL character")
        # YAML parses an empty `if` as null, which would make the step unconditional.
        if not text and path.endswith(".if") and not path.startswith(_FREE_FORM_FIELDS):
            raise self._build_error(event, path, "the condition is empty; write one, or remove `if`")
        if event.tag:
            type_name = event.tag.removeprefix(_CORE_TAG_PREFIX)
        elif not event.style and (match := TYPED_SCALAR.fullmatch(text)):
            type_name = match.lastgroup
        else:
            return text
        try:
            return _parse_typed_scalar(type_name, text)
        except ValueError:
            raise self._build_error(event, path, "not a valid JSON value; put it in quotes") from None
