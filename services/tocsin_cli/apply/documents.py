"""Definition documents with the line number of each field, and the errors reported for them."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class DefinitionIssue:
    """An error or warning, with its location in a definition file."""

    origin: str
    line: int | None
    field: str
    message: str

    def __str__(self) -> str:
        location = f"{self.origin}:{self.line}" if self.line else self.origin
        return ": ".join(part for part in (location, self.field, self.message) if part)


class InvalidDefinitionsError(Exception):
    def __init__(self, issues: list[DefinitionIssue]) -> None:
        super().__init__("\n".join(map(str, issues)))
        self.issues = issues


class UnreadableSourceError(Exception):
    def __init__(self, origin: object, message: str, line: int | None = None, field: str = "") -> None:
        self.issue = DefinitionIssue(str(origin), line, field, message)


@dataclass
class DefinitionDocument:
    origin: str
    """A file path, or a module name and a variable name."""
    content: Any = None
    lines: dict[str, int] = field(default_factory=dict)
    """The line number of each field by dotted path. The empty path is the document itself."""

    @property
    def location(self) -> str:
        return f"{self.origin}:{self.lines['']}" if self.lines else self.origin

    def build_issue(self, path: str, message: str) -> DefinitionIssue:
        """Build an issue for the field `path`. If the field is missing, use its nearest ancestor's line."""
        nearest = path = "" if path == "body" else path
        while nearest and nearest not in self.lines:
            nearest = nearest.rpartition(".")[0]
        return DefinitionIssue(self.origin, self.lines.get(nearest), path, message)

    def build_issues(self, errors: dict[str, list[str]]) -> list[DefinitionIssue]:
        return [self.build_issue(path, message) for path, messages in errors.items() for message in messages]
