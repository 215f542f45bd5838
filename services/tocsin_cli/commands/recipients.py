"""`tocsin import recipients`, `tocsin export recipients` and `tocsin export audit`."""

import io
import json
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Annotated, BinaryIO, TextIO
lazy import tempfile

import typer
lazy from pydantic import TypeAdapter, ValidationError
lazy from rich.console import Console
lazy from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

from tocsin_cli.csv_io.numbers import DecimalSeparator
from tocsin_cli.csv_io.timestamps import DateOrder
from tocsin_cli.terminal import (
    escape_control_characters,
    exit_with_error,
    format_count,
    open_client,
    parse_timestamp_option,
    print_line,
)
lazy from tocsin import Client
lazy from tocsin.models.audit import CSV_COLUMNS
lazy from tocsin.models.base import KEY_PATTERN, PATTERN_HINTS, TimeZone
lazy from tocsin_cli.csv_io.cells import CellFormats
lazy from tocsin_cli.csv_io.importer import import_rows
lazy from tocsin_cli.csv_io.reader import CsvFileError, CsvReader, RejectedRow, open_as_text, validate_row
lazy from tocsin_cli.csv_io.writer import create_row_writer, write_recipients

import_app = typer.Typer(help="Read CSV files.", no_args_is_help=True)
export_app = typer.Typer(help="Write CSV files.", no_args_is_help=True)

OutputOption = Annotated[
    Path | None, typer.Option("--output", "-o", help="The output file. Default: standard output.")
]


@import_app.command("recipients")
def import_recipients(
    file: Annotated[typer.FileBinaryRead, typer.Argument(help="A CSV file, or - for standard input.")],
    audience: Annotated[
        str | None, typer.Option(metavar="KEY", help="Also add the recipients to this audience.")
    ] = None,
    id_column: Annotated[str | None, typer.Option(help="The column that contains the recipient id.")] = None,
    encoding: Annotated[str | None, typer.Option(help="Such as cp1252 or utf-16. Default: UTF-8.")] = None,
    date_order: Annotated[
        DateOrder | None, typer.Option(help="How to read a date such as 03/04/2026.")
    ] = None,
    decimal_separator: Annotated[
        DecimalSeparator | None, typer.Option(help="How to read a number such as 1,200.")
    ] = None,
    time_zone: Annotated[
        str | None,
        typer.Option(help="For a time without an offset. Default: the tenant's, or UTC in a dry run."),
    ] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Print each row as JSON without importing it.")
    ] = False,
) -> None:
    """Create or update recipients. Invalid rows are reported and valid rows are imported."""
    if audience is not None and not (re.fullmatch(KEY_PATTERN, audience) and len(audience) <= 100):
        exit_with_error(f"--audience: {PATTERN_HINTS[KEY_PATTERN]}, at most 100 characters")
    try:
        time_zone = (
            TypeAdapter(TimeZone).validate_python(time_zone) if time_zone else "UTC" if dry_run else None
        )
    except ValidationError:
        exit_with_error("--time-zone: write an IANA time zone, such as Europe/Berlin")
    formats = CellFormats(date_order, decimal_separator, cache(lambda: time_zone or _fetch_time_zone()))
    file_name = getattr(file, "name", "<stdin>")
    try:
        # Keep a reference to the text wrapper, because it closes `file` when it is garbage collected.
        text = open_as_text(file, encoding)
        csv_reader = CsvReader(text, id_column, formats)
        print_line(
            f"Columns: {', '.join(column.path for column in csv_reader.column_mapping.columns)}", err=True
        )
        if dry_run:
            rejected_count = _print_rows(csv_reader, file_name)
        else:
            with open_client() as client:
                rejected_count = _import_file(client, csv_reader, file, file_name, audience)
    except CsvFileError as error:
        exit_with_error(f"{file_name}{f':{error.line}' if error.line else ''}: {error}")
    if rejected_count:
        exit_with_error(
            f"{format_count(rejected_count, 'row')} rejected. Fix the errors and rerun the import; "
            "repeating it is safe."
        )


def _fetch_time_zone() -> str:
    with open_client() as client:
        return client.settings.get().time_zone


def _print_rows(csv_reader: CsvReader, file_name: str) -> int:
    rejected_count = 0
    for row in map(validate_row, csv_reader.iter_rows()):
        if isinstance(row, RejectedRow):
            rejected_count += 1
            print_line(f"{file_name}:{row.line}: {row.error_message}", err=True)
        else:
            typer.echo(json.dumps(row.recipient, sort_keys=True))
    print_line("Nothing was sent. Addresses and phone numbers are checked only by a real import.", err=True)
    return rejected_count


def _import_file(
    client: Client, csv_reader: CsvReader, file: BinaryIO, file_name: str, audience: str | None
) -> int:
    imported_count = rejected_count = line = 0
    try:
        with _open_progress_bar(file) as update_progress:
            for batch in import_rows(client, csv_reader.iter_rows(), audience):
                imported_count += len(batch.rows)
                rejected_count += len(batch.rejected_rows)
                line = batch.last_line
                update_progress(
                    imported_count,
                    [
                        escape_control_characters(f"{file_name}:{row.line}: {row.error_message}")
                        for row in batch.rejected_rows
                    ],
                )
    except BaseException:
        if line:
            print_line(
                f"Stopped after line {line:,}, with {format_count(imported_count, 'row')} imported.", err=True
            )
        raise
    audience_suffix = f" into the audience {audience}" if audience else ""
    print_line(f"Imported {format_count(imported_count, 'row')}{audience_suffix}.")
    return rejected_count


@contextmanager
def _open_progress_bar(file: BinaryIO) -> Iterator[Callable[[int, list[str]], None]]:
    """Yield a function that updates the progress bar and prints lines above it."""
    console = Console(stderr=True)
    size = None
    if file.seekable():
        position, size = file.tell(), file.seek(0, io.SEEK_END)
        file.seek(position)
    columns = (BarColumn(), TaskProgressColumn(), "{task.fields[rows]:,} rows", TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=size, rows=0)

        def update_progress(rows: int, lines: list[str]) -> None:
            bar.update(task, completed=file.tell() if size else 0, rows=rows)
            if lines:
                console.out("\n".join(lines), highlight=False)

        yield update_progress


@export_app.command("recipients")
def export_recipients(
    output: OutputOption = None,
    audience: Annotated[str | None, typer.Option(metavar="KEY", help="Only this audience's members.")] = None,
) -> None:
    """Export recipients, with their consent and attributes, in the format of `tocsin import`."""
    with open_client() as client, open_csv_output(output) as file:
        members = None if audience is None else {member.id for member in client.audiences.members(audience)}
        recipients = (
            recipient for recipient in client.recipients.list() if members is None or recipient.id in members
        )
        exported_count = write_recipients(
            (recipient.model_dump(mode="json") for recipient in recipients), file
        )
    print_line(f"Exported {format_count(exported_count, 'recipient')}.", err=True)


@export_app.command("audit")
def export_audit_log(
    output: OutputOption = None,
    resource: Annotated[str | None, typer.Option(help="Such as templates or recipients/ana.")] = None,
    actor: Annotated[str | None, typer.Option(help="Such as member:ana@acme.example or key:ID.")] = None,
    since: Annotated[str | None, typer.Option(help="Earliest time, such as 2026-10-28T20:00:00Z.")] = None,
    until: Annotated[str | None, typer.Option(help="Latest time, exclusive.")] = None,
) -> None:
    """Export the audit log, newest first, with one row for each changed field."""
    since_at, until_at = parse_timestamp_option("--since", since), parse_timestamp_option("--until", until)
    change_count = 0
    with open_client() as client, open_csv_output(output) as file:
        write_row = create_row_writer(file)
        write_row(CSV_COLUMNS)
        for entry in client.audit.list(resource=resource, actor=actor, since=since_at, until=until_at):
            change_count += 1
            for row in entry.list_csv_rows():
                write_row(row)
    print_line(f"Exported {format_count(change_count, 'change')}.", err=True)


@contextmanager
def open_csv_output(path: Path | None) -> Iterator[TextIO]:
    """Yield standard output, or a file with mode 600 that atomically replaces `path` on success."""
    if path is None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8", newline="")
        yield sys.stdout
        return
    try:
        if path.exists() and not path.is_file():
            exit_with_error(f"{path} is not a file; omit --output to write to standard output")
        with tempfile.TemporaryDirectory(dir=path.resolve().parent, prefix=".tocsin-") as directory:
            temporary_file = Path(directory, "draft.csv")
            temporary_file.touch(0o600)
            # Without a byte order mark, Excel decodes the file with the local code page.
            with temporary_file.open("w", encoding="utf-8-sig", newline="") as file:
                yield file
            temporary_file.replace(path.resolve())
    except OSError as error:
        exit_with_error(f"cannot write {path}: {error.strerror}")
