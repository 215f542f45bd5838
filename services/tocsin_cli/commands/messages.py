"""`tocsin messages`, `tocsin resend` and `tocsin recipients`."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Annotated, Any

import typer

from tocsin_cli.commands.recipients import OutputOption, open_csv_output
from tocsin_cli.terminal import (
    escape_control_characters,
    exit_with_error,
    open_client,
    parse_timestamp_option,
    print_line,
)
lazy from tocsin import Client
lazy from tocsin.errors import Unavailable, Unreachable
lazy from tocsin.models.messages import Message
lazy from tocsin_cli.csv_io.writer import create_row_writer

DEFAULT_LIMIT = 20
FOLLOW_LIMIT = 600
POLL_INTERVAL_SECONDS = 1.0

_COLORS = dict.fromkeys(("sent", "delivered"), "green") | dict.fromkeys(("failed", "bounced"), "red")
_OptionalText = str | None


def list_messages(
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep running and print each status change.")
    ] = False,
    trigger: Annotated[_OptionalText, typer.Option(metavar="ID", help="Filter by trigger id.")] = None,
    recipient: Annotated[_OptionalText, typer.Option("--recipient", "--to", metavar="ID")] = None,
    address: Annotated[
        _OptionalText, typer.Option(help="Filter by a complete email address or phone number.")
    ] = None,
    workflow: Annotated[_OptionalText, typer.Option(metavar="KEY")] = None,
    workspace: Annotated[_OptionalText, typer.Option(metavar="ID")] = None,
    channel: Annotated[_OptionalText, typer.Option(help="Filter by channel, such as email.")] = None,
    status: Annotated[_OptionalText, typer.Option(help="Filter by status, such as failed.")] = None,
    since: Annotated[
        _OptionalText, typer.Option(help="Earliest trigger time, such as 2026-10-28T20:00:00Z.")
    ] = None,
    until: Annotated[_OptionalText, typer.Option(help="Latest trigger time, exclusive.")] = None,
    limit: Annotated[
        int | None, typer.Option(min=0, help=f"Default: {DEFAULT_LIMIT}; with --csv, all.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object per line.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Write CSV, newest first.")] = False,
    output: OutputOption = None,
) -> None:
    """Show the status of the most recent messages."""
    if as_csv and (follow or as_json):
        exit_with_error("--csv cannot be combined with --follow or --json")
    if output and not as_csv:
        exit_with_error("--output needs --csv")
    filters: dict[str, Any] = {
        "trigger_id": trigger,
        "recipient": recipient,
        "address": address,
        "workflow": workflow,
        "workspace": workspace,
        "channel": channel,
        "status": status,
        "since": parse_timestamp_option("--since", since),
        "until": parse_timestamp_option("--until", until),
    }
    with open_client() as client:
        if as_csv:
            _write_csv(islice(client.messages.list(**filters), limit), output)
            return
        limit = DEFAULT_LIMIT if limit is None else limit
        newest = list(islice(client.messages.list(**filters), max(limit, FOLLOW_LIMIT) if follow else limit))
        if not newest:
            print_line("No message yet." if follow else "No message matches.", err=True)
        table = _MessageTable(as_json)
        table.print_rows(newest[:limit][::-1])
        if follow:
            with suppress(KeyboardInterrupt):
                for changed in poll_changes(client, filters, newest[:FOLLOW_LIMIT]):
                    table.print_rows(changed)
                    time.sleep(POLL_INTERVAL_SECONDS)


def resend_message(
    message_id: Annotated[str, typer.Argument(metavar="ID", help="A message id from `messages --json`.")],
    idempotency_key: Annotated[
        _OptionalText, typer.Option(help="Repeating the command with the same key sends nothing more.")
    ] = None,
) -> None:
    """Send a message's stored content again, and print the new message's id."""
    with open_client() as client:
        print_line(client.messages.resend(message_id, idempotency_key=idempotency_key).id)


def list_recipients(
    text: Annotated[_OptionalText, typer.Argument(help="An id, name, email address or phone number.")] = None,
    workspace: Annotated[_OptionalText, typer.Option(metavar="ID")] = None,
    limit: Annotated[int, typer.Option(min=1)] = DEFAULT_LIMIT,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object per line.")] = False,
) -> None:
    """Find recipients."""
    with open_client() as client:
        recipients = [*islice(client.recipients.list(q=text, workspace=workspace), limit + 1)]
    for recipient in recipients[:limit]:
        if as_json:
            typer.echo(recipient.model_dump_json(ensure_ascii=True, exclude_none=True))
        else:
            print_line(
                "  ".join(filter(None, (recipient.id, recipient.name, recipient.email, recipient.phone)))
            )
    if not recipients:
        print_line("No recipient matches.", err=True)
    elif len(recipients) > limit:
        print_line("More recipients match; raise --limit.", err=True)


def poll_changes(
    client: Client, filters: dict[str, Any], initial_messages: list[Message]
) -> Iterator[list[Message]]:
    """Yield the new or changed messages of each poll. Keep polling after transient errors."""
    states = {message.id: _get_state(message) for message in initial_messages}
    while True:
        try:
            newest = list(islice(client.messages.list(**filters), FOLLOW_LIMIT))
        except (Unavailable, Unreachable) as error:
            print_line(f"{error}; retrying", "yellow", err=True)
            yield []
            continue
        changed = [message for message in reversed(newest) if states.get(message.id) != _get_state(message)]
        if len(newest) == FOLLOW_LIMIT and not any(message.id in states for message in newest):
            print_line(
                f"More than {FOLLOW_LIMIT} new messages; some are omitted. Add a filter.", "yellow", err=True
            )
        states = {message.id: _get_state(message) for message in newest}
        yield changed


def _get_state(message: Message) -> object:
    return message.status, message.reason, message.release_at, message.read_at, len(message.attempts)


class _MessageTable:
    """A streaming table whose columns grow to fit the longest value printed so far."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._widths = [0, 0, 0]

    def print_rows(self, messages: list[Message]) -> None:
        rows = [
            [
                escape_control_characters(name)
                for name in (message.workflow, message.recipient, message.channel)
            ]
            for message in messages
        ]
        for row in rows:
            self._widths = [
                max(width, min(len(name), 40)) for width, name in zip(self._widths, row, strict=True)
            ]
        for message, row in zip(messages, rows, strict=True):
            if self._as_json:
                typer.echo(message.model_dump_json(ensure_ascii=True))
                continue
            names = [name.ljust(width) for name, width in zip(row, self._widths, strict=True)]
            status = typer.style(f"{message.status:<10}", _COLORS.get(message.status, "yellow"))
            updated_at = f"{message.updated_at.astimezone():%Y-%m-%d %H:%M:%S}"
            typer.echo(
                "  ".join(
                    [updated_at, *names, status, escape_control_characters(_format_details(message))]
                ).rstrip()
            )


def _get_last_error(message: Message) -> str | None:
    return message.attempts[-1].error if message.attempts else None


def _format_details(message: Message) -> str:
    release_at = message.release_at if message.status in ("held", "retrying") else None
    parts = (
        message.reason,
        _get_last_error(message),
        release_at and f"until {release_at.astimezone():%Y-%m-%d %H:%M:%S}",
        message.address and f"to {message.address}",
        message.provider and f"via {message.provider}",
        message.read_at and "read",
    )
    return "; ".join(dict.fromkeys(part for part in parts if part))


def _write_csv(messages: Iterable[Message], output: OutputOption) -> None:
    # These columns are last, so that the others keep their positions.
    last_fields = ["address", "resend_of"]
    fields = [name for name in Message.model_fields if name not in ("attempts", "warnings", *last_fields)]
    with open_csv_output(output) as file:
        write_row = create_row_writer(file)
        write_row([*fields, "attempts", "last_error", "warnings", *last_fields])
        for message in messages:
            values = message.model_dump(mode="json")
            write_row(
                [
                    *map(values.get, fields),
                    len(message.attempts),
                    _get_last_error(message),
                    "; ".join(message.warnings),
                    *map(values.get, last_fields),
                ]
            )
