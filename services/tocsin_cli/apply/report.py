"""The output of `tocsin apply` and `tocsin diff`, as text and as JSON."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, get_args

import typer

from tocsin.models.versions import FieldChange
from tocsin_cli.apply.documents import DefinitionIssue
from tocsin_cli.apply.plan import Action, PlannedChange
from tocsin_cli.terminal import print_line

_MAX_VALUE_LENGTH = 60
_MAX_PRINTED_ISSUES = 100
_COLORS = {"create": "green", "update": "yellow", "delete": "red"}
_SECRET_CHANGES = {"added": "will be set", "changed": "will be changed", "removed": "will be removed"}


def _truncate_text(text: str, start: int) -> str:
    end = start + _MAX_VALUE_LENGTH
    return f"{'…' if start else ''}{text[start:end]}{'…' if text[end:] else ''}"


def iter_difference_lines(change: FieldChange, truncate: bool) -> Iterator[str]:
    if change.secret:
        yield f"{change.path}: secret, {_SECRET_CHANGES[change.action]}"
    elif change.patch:
        yield f"{change.path}:"
        yield from (f"  {line}" for line in change.patch.split("\n"))
    else:
        before = "(none)" if change.action == "added" else json.dumps(change.before, ensure_ascii=False)
        after = "(none)" if change.action == "removed" else json.dumps(change.after, ensure_ascii=False)
        if truncate:  # Start the excerpts shortly before the first difference.
            pairs = enumerate(zip(before, after, strict=False))
            first_difference = next((index for index, (old, new) in pairs if old != new), 0)
            start = first_difference - 15 if first_difference > _MAX_VALUE_LENGTH - 15 else 0
            before, after = _truncate_text(before, start), _truncate_text(after, start)
        yield f"{change.path}: {before} -> {after}"


def print_issues(issues: Sequence[DefinitionIssue], is_warning: bool = False) -> None:
    for issue in issues[:_MAX_PRINTED_ISSUES]:
        print_line(f"warning: {issue}" if is_warning else issue, "yellow" if is_warning else None, err=True)


@dataclass
class ApplyReport:
    """Prints the changes as they are added or, if `as_json` is true, one JSON object at the end."""

    as_json: bool
    is_preview: bool
    changes: list[PlannedChange] = field(default_factory=list)
    warnings: list[DefinitionIssue] = field(default_factory=list)
    errors: list[DefinitionIssue] = field(default_factory=list)

    @property
    def changed_count(self) -> int:
        return sum(change.action != "unchanged" for change in self.changes)

    def add_change(self, change: PlannedChange) -> None:
        self.changes.append(change)
        if self.as_json:
            return
        action = change.action if self.is_preview else f"{change.action.removesuffix('d')}d"
        print_line(f"{action:<9} {change.entry}", _COLORS.get(change.action))
        for difference in change.differences if self.is_preview else ():
            for line in iter_difference_lines(difference, truncate=True):
                print_line(f"            {line}")

    def print_summary(self, prune: bool) -> None:
        counts = Counter(change.action for change in self.changes)
        if self.as_json:
            typer.echo(json.dumps(self._build_json(counts), indent=2))
        elif not self.errors:
            parts = [
                f"{counts[action]} to {action}" if self.is_preview else f"{counts[action]} {action}d"
                for action in get_args(Action)[: 3 if prune else 2]
            ]
            print_line(f"{', '.join(parts)}, {counts['unchanged']} unchanged.")

    def _build_json(self, counts: Counter[Action]) -> dict[str, Any]:
        return {
            "applied": not (self.is_preview or self.errors),
            "counts": {action: counts[action] for action in get_args(Action)},
            "changes": [
                {
                    "action": change.action,
                    "kind": change.entry.definition.kind,
                    "key": change.entry.definition.key,
                    "differences": [difference.model_dump(mode="json") for difference in change.differences],
                }
                for change in self.changes
                if change.action != "unchanged"
            ],
            "warnings": [asdict(issue) for issue in self.warnings],
            "errors": [asdict(issue) for issue in self.errors],
        }
