"""`tocsin simulate`."""

import gc
import json
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated
lazy import asyncio
lazy import sqlite3

import typer

from tocsin_cli.commands.definitions import exit_with_issues
from tocsin_cli.terminal import exit_with_error, open_client, print_line
lazy from tocsin import Client
lazy from tocsin.definitions import Source
lazy from tocsin.models.base import parse_duration, parse_timestamp
lazy from tocsin.models.simulation import RecordFormat
lazy from tocsin.models.sources import RecipientRule
lazy from tocsin_cli.apply.documents import InvalidDefinitionsError
lazy from tocsin_cli.apply.loader import LoadedDefinition, load_definitions
lazy from tocsin_cli.apply.pipeline import validate_files
lazy from tocsin_cli.simulation.definitions import DefinitionSet
lazy from tocsin_cli.simulation.event_log import EventLog, InvalidEventsError, ReportProgress, ScenarioName
lazy from tocsin_cli.simulation.report import Report
lazy from tocsin_cli.simulation.scenario import Scenario
lazy from tocsin_cli.simulation.server_data import ServerData
lazy from tocsin_cli.simulation.storage import open_temporary_database

_DEFAULT_PERIOD = "7d"
_PAGE_EVENTS = 500
_PAGE_BYTES = 4 * 1024 * 1024


def simulate_events(
    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH|MODULE...", help="The proposed definitions, as for `apply`.", show_default=False
        ),
    ],
    events_file: Annotated[
        str | None,
        typer.Option("--events", metavar="FILE", help="CloudEvents, one on each line; - is standard input."),
    ] = None,
    source: Annotated[
        str | None, typer.Option(metavar="TOPIC", help="The topic or the key of a saved source.")
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(help=f"With --source: a duration or a timestamp. Default: {_DEFAULT_PERIOD}."),
    ] = None,
    prune: Annotated[bool, typer.Option("--prune", help="Simulate `apply --prune`.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the counts as JSON.")] = False,
    show_events: Annotated[
        bool, typer.Option("--show-events", help="Print each error's sample event with its data.")
    ] = False,
) -> None:
    """Replay events against the saved definitions and against the files, and compare. Nothing is sent."""
    if bool(events_file) == bool(source):
        exit_with_error("pass either --events FILE or --source TOPIC")
    if since and not source:
        exit_with_error("--since applies only to --source")
    start_time = _parse_since(since or _DEFAULT_PERIOD)
    try:
        entries = load_definitions(paths, os.environ, allow_unset=True)
        with open_client() as client, closing(open_temporary_database()) as database:
            validate_files(entries, client)
            server, events = ServerData(client, database), EventLog(database)
            rules: dict[ScenarioName, Sequence[RecipientRule]] = {"current": (), "proposed": ()}
            if source:
                rules = _read_source(events, client, source, start_time, entries)
            else:
                _read_file(events, events_file or "", server.tenant.now)
            saved = DefinitionSet.fetch_saved(client)
            definitions = {"current": saved, "proposed": saved.apply_files(entries, prune=prune)}
            started_at = (events.get_time_range() or [server.tenant.now])[0]
            scenarios = {
                name: Scenario(database, server, definitions[name], rules[name], started_at) for name in rules
            }
            _replay_events(events, scenarios)
            report = Report(events, scenarios["current"].results, scenarios["proposed"].results, show_events)
            _print_report(report, as_json)
    except InvalidDefinitionsError as error:
        exit_with_issues(error)
    except sqlite3.OperationalError as error:
        exit_with_error(
            f"cannot use the temporary database ({error}); set TMPDIR to a directory with free space"
        )


def _parse_since(text: str) -> datetime:
    now = datetime.now(UTC)
    try:
        since = parse_timestamp(text) if ":" in text else now - parse_duration(text)
    except ValueError as error:
        exit_with_error(f"--since: {error}")
    if since > now:
        exit_with_error(f"--since: {text} is in the future")
    return max(since, datetime.fromtimestamp(0, UTC))


@contextmanager
def _show_progress(label: str) -> Iterator[ReportProgress]:
    """Show a count on standard error: updated in place in a terminal, and otherwise every few seconds."""
    is_terminal = sys.stderr.isatty()
    prefix, interval = ("\r", 0.1) if is_terminal else ("", 5.0)
    next_print_at = time.monotonic() + interval
    counts: tuple[int, int | None] = 0, None

    def print_counts(*, newline: bool) -> None:
        completed, total = counts
        text = f"{completed:,} of {total:,} ({completed / total:.0%})" if total else f"{completed:,}"
        typer.echo(f"{prefix}{label}: {text}", nl=newline, err=True)

    def report_progress(completed: int, total: int | None) -> None:
        nonlocal next_print_at, counts
        counts = completed, total
        if time.monotonic() >= next_print_at:
            next_print_at = time.monotonic() + interval
            print_counts(newline=not is_terminal)

    try:
        yield report_progress
    finally:
        print_counts(newline=True)


def _read_file(events: EventLog, path: str, now: datetime) -> None:
    try:
        with (
            nullcontext(typer.get_binary_stream("stdin")) if path == "-" else Path(path).open("rb") as file,
            _show_progress("Lines read") as report_progress,
        ):
            events.read_file(file, "stdin" if path == "-" else path, now, report_progress)
    except OSError as error:
        exit_with_error(f"--events: cannot read {path}: {error.strerror}")
    except InvalidEventsError as error:
        for message in error.messages:
            print_line(message, err=True)
        exit_with_error("--events needs one CloudEvent on each line; nothing was simulated")


def _read_source(
    events: EventLog, client: Client, key: str, since: datetime, entries: Sequence[LoadedDefinition]
) -> dict[ScenarioName, Sequence[RecipientRule]]:
    """Read the source's events, and return its recipient rules in each scenario."""
    if not key.strip(".") or "/" in key:
        exit_with_error(f"--source: {key!r} is not a topic name; for a file, use --events")
    proposed = {
        entry.definition.key: entry.definition for entry in entries if isinstance(entry.definition, Source)
    }
    formats = {
        name: RecordFormat(envelope=source.envelope, event=source.event) for name, source in proposed.items()
    }
    with _show_progress("Records read") as report_progress:
        saved = events.read_source(client, key, since, formats, report_progress)
    return {"current": saved.recipients, "proposed": (proposed.get(saved.key) or saved).recipients}


def _replay_events(events: EventLog, scenarios: dict[ScenarioName, Scenario]) -> None:
    completed, total = 0, events.count_events()
    with ExitStack() as stack:
        # Each page allocates many objects and no cycles, so frequent collections would only cost time.
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(100_000)
        runner = stack.enter_context(asyncio.Runner())
        report_progress = stack.enter_context(_show_progress("Events simulated"))
        for page in events.iter_pages(_PAGE_EVENTS, _PAGE_BYTES):
            for name, scenario in scenarios.items():
                runner.run(scenario.replay([event for event in page if event.scenario in (None, name)]))
            report_progress(completed := completed + len(page), total)
        for scenario in scenarios.values():
            scenario.finish()


def _print_report(report: Report, as_json: bool) -> None:
    if not as_json:
        typer.echo("\n\n".join(report.iter_sections()))
        return
    typer.echo(json.dumps(report.to_json()))
    if errors := "\n\n".join(report.iter_error_sections()):
        typer.echo(errors, err=True)
