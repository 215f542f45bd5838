"""Loading of definitions from YAML files and Python modules."""

import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import import_module
from itertools import filterfalse
from pathlib import Path
from pkgutil import walk_packages
from types import ModuleType
from typing import Any

from pydantic import ValidationError

from tocsin.definitions import DEFINITION_CLASSES, BaseDefinition
from tocsin.models.base import FieldErrors, Json, format_suggestion
from tocsin_cli.apply.documents import (
    DefinitionDocument,
    DefinitionIssue,
    InvalidDefinitionsError,
    UnreadableSourceError,
)
from tocsin_cli.apply.variables import VariableSubstitution, drop_placeholder_errors, find_kept_paths
from tocsin_cli.apply.yaml_files import find_yaml_files, read_yaml_file
lazy from tocsin_runtime.errors import format_field_errors, group_field_errors


@dataclass
class LoadedDefinition:
    definition: BaseDefinition
    document: DefinitionDocument
    unresolved: set[str] = field(default_factory=set)
    """The paths of the fields that contain `${KEEP}` or an unset variable."""

    @property
    def identity(self) -> tuple[str, str]:
        return self.definition.kind, self.definition.key

    def __str__(self) -> str:
        return f"{self.definition.kind} {self.definition.key}".strip()


def load_definitions(
    targets: Sequence[str | Path | BaseDefinition],
    environment: Mapping[str, str],
    exclude: Callable[[DefinitionDocument], bool] = lambda _: False,
    *,
    allow_unset: bool = False,
) -> list[LoadedDefinition]:
    """Load and parse the definitions in `targets`, skipping documents for which `exclude` is true.

    Collect all errors, then raise InvalidDefinitionsError if there are any. With `allow_unset`, an unset
    variable remains as a placeholder.
    """
    issues: list[DefinitionIssue] = []
    entries: dict[str, LoadedDefinition] = {}
    for document in filterfalse(exclude, _iter_documents(targets, issues)):
        if entry := _parse_definition(document, VariableSubstitution(environment, allow_unset), issues):
            first_document = entries.setdefault(str(entry), entry).document
            if first_document.location != document.location:
                issues.append(
                    document.build_issue("key", f"the {entry} is also defined at {first_document.location}")
                )
    if issues:
        raise InvalidDefinitionsError(issues)
    return list(entries.values())


def _iter_documents(
    targets: Sequence[str | Path | BaseDefinition], issues: list[DefinitionIssue]
) -> Iterator[DefinitionDocument]:
    for position, argument in enumerate(targets, 1):
        if isinstance(argument, BaseDefinition):
            yield DefinitionDocument(f"argument {position}", argument)
            continue
        target, documents, previous_issue_count = str(argument), [], len(issues)
        sources: Sequence[Path | str] = ()
        try:
            sources = _resolve_sources(target)
        except UnreadableSourceError as error:
            issues.append(error.issue)
        for source in sources:
            try:
                is_yaml = isinstance(source, Path) and source.suffix != ".py"
                documents += read_yaml_file(Path(source)) if is_yaml else _read_module(str(source))
            except UnreadableSourceError as error:
                issues.append(error.issue)
        if not documents and len(issues) == previous_issue_count:
            issues.append(DefinitionIssue(target, None, "", "no definitions found"))
        yield from documents


def _resolve_sources(target: str) -> Sequence[Path | str]:
    """Return the files or the module name for `target`.

    A directory is treated as a Python package only if it contains no YAML files.
    """
    if not target:  # This is usually an unset shell variable, and Path would read it as ".".
        raise UnreadableSourceError("", "a path cannot be empty")
    path = Path(target)
    if path.is_dir():
        return find_yaml_files(path) or list(path.glob("__init__.py"))
    return [target if not path.exists() and _is_module_name(target) else path]


def _is_module_name(target: str) -> bool:
    parts = target.split(".")
    return all(part.isidentifier() for part in parts) and parts[-1] not in ("yaml", "yml", "json", "py")


def _read_module(target: str) -> list[DefinitionDocument]:
    """Return the definitions in the variables and lists of a module, or of all modules in a package."""
    directory, name = Path.cwd(), target
    if target.endswith(".py"):
        directory, name = _resolve_module(Path(target).resolve())
    if str(directory) not in sys.path:
        sys.path.insert(0, str(directory))
    try:
        modules = [import_module(name)]
        submodules = walk_packages(getattr(modules[0], "__path__", []), f"{name}.")
        modules += [
            import_module(submodule.name)
            for submodule in submodules
            if not submodule.name.endswith(".__main__")
        ]
    except Exception as error:
        raise _build_import_error(target, name, directory, error) from None
    documents: dict[int, DefinitionDocument] = {}
    for module in modules:
        for variable, definition in _iter_module_definitions(module):
            documents.setdefault(
                id(definition), DefinitionDocument(f"{module.__name__}:{variable}", definition)
            )
    return list(documents.values())


def _resolve_module(file: Path) -> tuple[Path, str]:
    directory, names = file.parent, [] if file.stem == "__init__" else [file.stem]
    while (directory / "__init__.py").exists():
        directory, names = directory.parent, [directory.name, *names]
    return directory, ".".join(names)


def _iter_module_definitions(module: ModuleType) -> Iterator[tuple[str, BaseDefinition]]:
    for name, value in vars(module).items():
        if isinstance(value, BaseDefinition):
            yield name, value
        elif isinstance(value, list | tuple):
            yield from (
                (f"{name}[{index}]", item)
                for index, item in enumerate(value)
                if isinstance(item, BaseDefinition)
            )


def _build_import_error(target: str, name: str, directory: Path, error: Exception) -> UnreadableSourceError:
    if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
        return UnreadableSourceError(target, "there is no such file, directory or module")
    if isinstance(error, SyntaxError):
        return UnreadableSourceError(error.filename, f"SyntaxError: {error.msg}", error.lineno)
    message = f"{type(error).__name__}: {error}"
    if isinstance(error, ValidationError):
        message = format_field_errors(group_field_errors(error.errors()))
    frames = traceback.extract_tb(error.__traceback__)
    last_frame = next((frame for frame in reversed(frames) if frame.name == "<module>"), frames[-1])
    return UnreadableSourceError(
        last_frame.filename.removeprefix(f"{directory}/"), message, last_frame.lineno
    )


def _parse_definition(
    document: DefinitionDocument, variables: VariableSubstitution, issues: list[DefinitionIssue]
) -> LoadedDefinition | None:
    content = document.content
    if isinstance(content, BaseDefinition):
        return LoadedDefinition(content, document, find_kept_paths(content))
    if not isinstance(content, dict):
        issues.append(document.build_issue("", "a definition must be a mapping with `kind` and `key`"))
        return None
    kind = content.get("kind")
    if not isinstance(kind, str) or kind not in DEFINITION_CLASSES:
        hint = format_suggestion(str(kind).lower(), DEFINITION_CLASSES) if kind else ""
        issues.append(document.build_issue("kind", f"expected one of {', '.join(DEFINITION_CLASSES)}{hint}"))
        return None
    content = variables.substitute_document(content)
    if variables.errors:
        issues += document.build_issues(variables.errors)
        return None
    result = _validate_content(content)
    if isinstance(result, dict) and variables.allow_unset:
        # A placeholder is not a valid value for a field such as a URL, so omit the section that has it.
        sections = {path.partition(".")[0] for path in result}
        result = drop_placeholder_errors(result, variables.unresolved) or _validate_content(
            {name: value for name, value in content.items() if name not in sections}
        )
    if isinstance(result, dict):
        issues += document.build_issues(result)
        return None
    return LoadedDefinition(result, document, variables.unresolved)


def _validate_content(content: Json) -> BaseDefinition | FieldErrors:
    try:
        return DEFINITION_CLASSES[content["kind"]].model_validate(content)
    except ValidationError as error:
        return group_field_errors(map(_reword_for_yaml, error.errors()))


def _reword_for_yaml(error: Mapping[str, Any]) -> Mapping[str, Any]:
    if error["type"] == "missing":
        return {**error, "msg": "this field is required"}
    if error["type"] == "string_type" and isinstance(error["input"], int | float | list):
        return {**error, "msg": "expected a string; put it in quotes"}
    if error["type"] == "model_type":
        return {**error, "msg": "expected a mapping; check the indentation"}
    return error
