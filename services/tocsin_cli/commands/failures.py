"""`tocsin failures`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from typing import Annotated, Any

import typer

from tocsin_cli.terminal import exit_with_error, format_count, open_client, print_line
lazy from tocsin import Client
lazy from tocsin.client.credentials import find_credentials
lazy from tocsin.models.messages import Failure, Resolved

failures_app = typer.Typer(help="List, retry and discard failures.", no_args_is_help=True)

_IdArgument = Annotated[str | None, typer.Argument(metavar="[ID]", help="One failure, instead of --all.")]
_AdminOption = Annotated[
    bool, typer.Option("--admin", help="Use the admin key: the records and losses of every tenant.")
]
_AllOption = Annotated[bool, typer.Option("--all", help="Every failure that matches the filters.")]
_KindOption = Annotated[str | None, typer.Option(help="message, record or loss.")]
_ErrorOption = Annotated[str | None, typer.Option(metavar="TEXT", help="A substring of the error message.")]
_YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]

_DISCARD_EFFECTS = {
    "message": ("failed message", "can no longer be retried"),
    "record": ("unprocessed record", "deleted, so what they would have sent is never sent"),
    "loss": ("range", "lost source records, removed from the list"),
}


@contextmanager
def _open_client_with_key(admin: bool) -> Iterator[Client]:
    with open_client() as client:
        if not admin:
            yield client
            return
        credentials = find_credentials(None, None, None)
        with Client(credentials.url, credentials.admin_key or credentials.api_key) as admin_client:
            yield admin_client


def _describe_subject(failure: Failure) -> str:
    if failure.kind == "message":
        return f"{failure.workflow} to {failure.recipient} by {failure.channel}"
    if failure.table:
        return f"row of the table {failure.table} in {failure.service}"
    if failure.offset is None:
        return f"{failure.topic} in {failure.service}"
    offsets = f"offset {failure.offset}"
    if failure.kind == "loss":
        is_bounded = failure.last_offset is not None
        offsets = f"offsets {failure.offset} to {failure.last_offset}" if is_bounded else f"from {offsets}"
    return f"{failure.topic}, partition {failure.partition}, {offsets}"


@failures_app.command("list")
def list_failures(
    kind: _KindOption = None,
    error: _ErrorOption = None,
    admin: _AdminOption = False,
    limit: Annotated[int, typer.Option(min=1)] = 20,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object per line.")] = False,
) -> None:
    """Show the latest failures."""
    filters: dict[str, Any] = {"kind": kind, "error": error}
    with _open_client_with_key(admin) as client:
        failures = list(islice(client.failures.list(**filters), limit))
    if not failures:
        print_line("No failure matches.", err=True)
    for failure in failures:
        if as_json:
            typer.echo(failure.model_dump_json(ensure_ascii=True))
            continue
        tenant = f"{failure.tenant or '(internal)'}  " if admin else ""
        columns = f"{failure.at.astimezone():%Y-%m-%d %H:%M:%S}  {failure.id}  {failure.kind:<7}  {tenant}"
        print_line(f"{columns}{_describe_subject(failure)}: {failure.error}")


def _check_selection(id: str | None, select_all: bool, *filters: str | None) -> None:
    if bool(id) == select_all:
        exit_with_error("specify either a failure's ID or --all")
    if id and any(filters):
        exit_with_error("--kind and --error need --all")


def _call_until_done[R: Resolved](call: Callable[[], R]) -> list[R]:
    results = [call()]
    while results[-1].more:
        results.append(call())
    return results


def _get_snapshot_filters(client: Client, kind: str | None, error: str | None) -> dict[str, Any]:
    """Return the filters `kind` and `error`, plus an `until` just after the newest matching failure.

    `until` excludes failures that occur later, so a loop of bulk calls terminates. It comes from a server
    timestamp, so the client's clock does not affect it.
    """
    filters: dict[str, Any] = {"kind": kind, "error": error}
    latest = next(iter(client.failures.list(**filters)), None)
    return filters | {"until": latest.at + datetime.resolution if latest else datetime.fromtimestamp(0, UTC)}


@failures_app.command("retry")
def retry_failures(
    id: _IdArgument = None,
    select_all: _AllOption = False,
    kind: _KindOption = None,
    error: _ErrorOption = None,
    admin: _AdminOption = False,
) -> None:
    """Retry one failure, or all that match and have a stored payload."""
    _check_selection(id, select_all, kind, error)
    with _open_client_with_key(admin) as client:
        if id:
            results = [client.failures.retry(id)]
        else:
            filters = _get_snapshot_filters(client, kind, error)
            results = _call_until_done(partial(client.failures.retry_all, **filters))
    print_line(f"{sum(result.count for result in results):,} retried.")


def _confirm_discard(client: Client, filters: dict[str, Any]) -> None:
    for kind, (noun, effect) in _DISCARD_EFFECTS.items():
        # Bulk discard excludes losses on internal topics, so do not count them.
        narrowed: dict[str, Any] = filters | {"kind": kind, "internal": False if kind == "loss" else None}
        if filters["kind"] in (None, kind) and (match_count := client.failures.count(**narrowed).count):
            print_line(f"{format_count(match_count, noun)}: {effect}", err=True)
    typer.confirm("Discard them?", abort=True, err=True)


@failures_app.command("discard")
def discard_failures(
    id: _IdArgument = None,
    select_all: _AllOption = False,
    kind: _KindOption = None,
    error: _ErrorOption = None,
    admin: _AdminOption = False,
    yes: _YesOption = False,
) -> None:
    """Delete one failure and its stored payload, or all that match."""
    _check_selection(id, select_all, kind, error)
    with _open_client_with_key(admin) as client:
        if id:
            results = [client.failures.discard(id)]
        else:
            filters = _get_snapshot_filters(client, kind, error)
            if not yes:
                _confirm_discard(client, filters)
            results = _call_until_done(partial(client.failures.discard_all, **filters))
    print_line(f"{sum(result.count for result in results):,} discarded.")


@failures_app.command("fail-messages")
def fail_messages(
    id: Annotated[str, typer.Argument(help="The id of an internal topic's loss.")], yes: _YesOption = False
) -> None:
    """Fail the pending messages that an internal topic's lost records may have carried."""
    with _open_client_with_key(admin=True) as client:
        if not yes:
            print_line(_describe_subject(client.failures.get(id)), err=True)
            question = "Mark as failed, in every tenant, the pending messages that it may have carried?"
            typer.confirm(question, abort=True, err=True)
        results = _call_until_done(partial(client.failures.fail_messages, id))
    print_line(f"{sum(result.count for result in results):,} failed.")
    if deferred_count := sum(result.deferred_count for result in results):
        print_line(f"{deferred_count:,} held until later; each fails only if it is not released on time.")
