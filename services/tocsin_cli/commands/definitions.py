"""`tocsin apply`, `tocsin validate`, `tocsin export definitions` and `tocsin schema`."""

import gc
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn
lazy from traceback import print_exc

import typer

from tocsin_cli.terminal import exit_with_error, format_count, open_client, print_line
lazy from tocsin import Client
lazy from tocsin.definitions import DEFINITION_CLASSES, Workflow
lazy from tocsin.errors import ApiError, Forbidden, TocsinError
lazy from tocsin.schema import format_definition_schema
lazy from tocsin_cli.apply.documents import DefinitionIssue, InvalidDefinitionsError
lazy from tocsin_cli.apply.export import find_exported_files, iter_files
lazy from tocsin_cli.apply.loader import load_definitions
lazy from tocsin_cli.apply.pipeline import prepare_plan, validate_files
lazy from tocsin_cli.apply.plan import PlannedChange, SaveError, save_changes
lazy from tocsin_cli.apply.report import ApplyReport, print_issues
lazy from tocsin_cli.apply.saved import SavedDefinitions
lazy from tocsin_cli.typescript.workflow_types import format_workflow_types

_GC_THRESHOLD = 1_000_000
_CHECK_ERROR_STATUS = 2
"""With --check, the status 1 means only that there are changes."""

SourcesArgument = Annotated[
    list[str],
    typer.Argument(
        metavar="PATH|MODULE...",
        help="YAML files or directories, or Python modules such as myapp.notifications.",
        show_default=False,
    ),
]


class _ApplyError(Exception):
    def __init__(self, message: str, issues: Sequence[DefinitionIssue] = ()) -> None:
        super().__init__(message)
        self.issues = issues


def exit_with_issues(error: InvalidDefinitionsError) -> NoReturn:
    print_issues(error.issues)
    exit_with_error(format_count(len(error.issues), "error"))


def validate_definitions(
    sources: SourcesArgument,
    strict: Annotated[bool, typer.Option("--strict", help="Also exit with 1 for a warning.")] = False,
) -> None:
    """Validate definitions, without a server and without secrets."""
    try:
        entries = load_definitions(sources, os.environ, allow_unset=True)
        warnings = validate_files(entries, None)
    except InvalidDefinitionsError as error:
        exit_with_issues(error)
    print_issues(warnings, is_warning=True)
    if strict and warnings:
        exit_with_error(format_count(len(warnings), "warning"))
    print_line(f"{format_count(len(entries), 'definition')} valid.")


def apply_definitions(
    sources: SourcesArgument,
    prune: Annotated[
        bool,
        typer.Option(
            "--prune", help="Delete saved definitions that the files lack, of the kinds in the files."
        ),
    ] = False,
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="Print the changes without saving. Exit with 1 if there are any, 2 on errors."
        ),
    ] = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print the changes without saving them.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")] = False,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="With --prune, do not ask for confirmation.")
    ] = False,
) -> None:
    """Validate definitions and, if all are valid, save those that changed."""
    report = ApplyReport(as_json, is_preview=check or dry_run)
    try:
        _run_apply(sources, prune, yes, report)
    except (_ApplyError, TocsinError) as error:
        issues = error.issues if isinstance(error, _ApplyError) else ()
        report.errors = list(issues) or [DefinitionIssue("", None, "", str(error))]
        report.print_summary(prune)
        print_issues(issues)
        print_line(f"tocsin: {error}", "red", err=True)
        raise typer.Exit(_CHECK_ERROR_STATUS if check else 1) from None
    except Exception, SystemExit:
        if not check:
            raise
        print_exc()
        raise typer.Exit(_CHECK_ERROR_STATUS) from None
    report.print_summary(prune)
    print_issues(report.warnings, is_warning=True)
    if check:
        raise typer.Exit(1 if report.changed_count else 0)
    if dry_run and report.warnings:
        exit_with_error(f"{format_count(len(report.warnings), 'step')} would have no content to send")


@contextmanager
def _reduce_garbage_collection() -> Iterator[None]:
    """Definitions stay in memory until the command ends, so frequent collections only cost time."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_GC_THRESHOLD)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@_reduce_garbage_collection()
def _run_apply(sources: list[str], prune: bool, is_confirmed: bool, report: ApplyReport) -> None:
    try:
        entries = load_definitions(sources, os.environ)
        with Client() as client:
            apply_plan = prepare_plan(entries, client, prune)
            report.warnings = apply_plan.missing_content
            if report.is_preview:
                for change in apply_plan.changes:
                    report.add_change(change)
                return
            if not is_confirmed:
                _confirm_deletions(apply_plan.changes)
            _save_changes(apply_plan.changes, client, report)
    except InvalidDefinitionsError as error:
        raise _ApplyError(
            f"{format_count(len(error.issues), 'error')}; nothing was changed", error.issues
        ) from None


def _confirm_deletions(changes: list[PlannedChange]) -> None:
    deletions = [change for change in changes if change.action == "delete"]
    if deletions and sys.stdin.isatty():
        for change in deletions:
            print_line(f"delete    {change.entry}", "red", err=True)
        if not typer.confirm(f"Delete {format_count(len(deletions), 'definition')}?", err=True):
            raise _ApplyError("nothing was changed")


def _save_changes(changes: list[PlannedChange], client: Client, report: ApplyReport) -> None:
    try:
        save_changes(changes, client, report.add_change)
    except SaveError as save_error:
        change, error = save_error.change, save_error.cause
        errors = error.errors if isinstance(error, ApiError) else {}
        saved = format_count(report.changed_count, "definition")
        raise _ApplyError(
            f"stopped at the {change.entry}, with {saved} saved before it",
            change.entry.document.build_issues(errors or {"": [str(error)]}),
        ) from None


def export_definitions(
    output_directory: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="DIRECTORY", file_okay=False, help="It is created if needed."),
    ],
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Replace an earlier export, deleting its files that are obsolete."),
    ] = False,
    sources_of: Annotated[
        str | None,
        typer.Option(metavar="TENANT", help="Also export this tenant's sources. Needs the admin key."),
    ] = None,
) -> None:
    """Write the tenant's definitions as YAML files, with ${KEEP} in place of each secret."""
    files: dict[Path, str] = {}
    previous_paths: list[Path] = []
    with open_client() as client:
        saved = SavedDefinitions(client)
        for kind in DEFINITION_CLASSES.keys() - (() if sources_of else ["source"]):
            try:
                files |= {output_directory / path: text for path, text in iter_files(saved, kind, sources_of)}
            except Forbidden as error:
                if kind != "status_webhook":
                    raise
                print_line(f"warning: status webhooks are not exported: {error}", "yellow", err=True)
            else:
                previous_paths += find_exported_files(output_directory, kind)
    if previous_paths and not overwrite:
        exit_with_error(f"{min(previous_paths)} exists; choose another directory, or pass --overwrite")
    try:
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, "utf-8", newline="\n")
        for path in {*previous_paths} - files.keys():
            path.unlink()
    except OSError as error:
        exit_with_error(f"cannot write {error.filename or output_directory}: {error.strerror}")
    print_line(f"Wrote {format_count(len(files), 'definition')} to {output_directory}.", err=True)


def print_schema(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[PATH|MODULE]...",
            help="With --typescript: read the workflows from these definitions instead of the server.",
            show_default=False,
        ),
    ] = None,
    typescript: Annotated[
        bool, typer.Option("--typescript", help="Print the TypeScript types of each workflow's data.")
    ] = False,
) -> None:
    """Print the JSON Schema of definition files, for editors."""
    if not typescript:
        if sources:
            exit_with_error("PATH and MODULE arguments need --typescript")
        typer.echo(format_definition_schema(), nl=False)
        return
    if sources:
        try:
            definitions = [
                entry.definition for entry in load_definitions(sources, os.environ, allow_unset=True)
            ]
        except InvalidDefinitionsError as error:
            exit_with_issues(error)
        schemas = {item.key: item.data_schema for item in definitions if isinstance(item, Workflow)}
    else:
        with open_client() as client:
            schemas = {workflow.key: workflow.data_schema for workflow in client.workflows.list()}
    typer.echo(format_workflow_types(schemas), nl=False)
