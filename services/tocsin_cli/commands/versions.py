"""`tocsin versions`, `tocsin diff` and `tocsin rollback`."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal

import typer

from tocsin_cli.terminal import exit_with_error, open_client, print_line
lazy from tocsin.client.calls import build_path
lazy from tocsin.client.transports import SyncTransport
lazy from tocsin.client.versioned_resource import VersionedResource
lazy from tocsin_cli.apply.report import iter_difference_lines

KindArgument = Annotated[Literal["workflow", "template", "layout"], typer.Argument(show_default=False)]
KeyArgument = Annotated[str, typer.Argument(help="The definition's key.", show_default=False)]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@contextmanager
def _open_resource(kind: str, key: str) -> Iterator[VersionedResource[SyncTransport, Any, Any]]:
    try:
        build_path(key)
    except ValueError as error:
        exit_with_error(error)
    with open_client() as client:
        yield getattr(client, f"{kind}s")


def list_versions(kind: KindArgument, key: KeyArgument, as_json: JsonOption = False) -> None:
    """List the versions of a workflow, a template or a layout, newest first."""
    with _open_resource(kind, key) as resource:
        for item in resource.versions(key):
            if as_json:
                typer.echo(json.dumps(item.model_dump(mode="json")))
                continue
            saved_at = f"{item.created_at.astimezone():%Y-%m-%d %H:%M:%S}" if item.created_at else "-"
            note = f"rollback to {item.restored_from}" if item.restored_from else "deleted" * item.deleted
            print_line(f"{item.version:>4}  {saved_at:<19}  {item.actor or '-'}  {note}".rstrip())


def print_diff(
    kind: KindArgument,
    key: KeyArgument,
    from_version: Annotated[
        int | None, typer.Option("--from", help="Default: the version before --to.")
    ] = None,
    to_version: Annotated[int | None, typer.Option("--to", help="Default: the latest version.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Compare two versions of a workflow, a template or a layout."""
    with _open_resource(kind, key) as resource:
        diff = resource.diff(key, from_version, to_version)
    if as_json:
        typer.echo(json.dumps(diff.model_dump(mode="json"), indent=2))
        return
    print_line(f"{kind} {key}, version {diff.from_} -> {diff.to}{'' if diff.changes else ': no differences'}")
    for change in diff.changes:
        for line in iter_difference_lines(change, truncate=False):
            print_line(f"  {line}")


def rollback_definition(
    kind: KindArgument,
    key: KeyArgument,
    version: Annotated[int, typer.Argument(help="The version to restore.", show_default=False)],
) -> None:
    """Save an earlier version of a workflow, a template or a layout as a new version."""
    with _open_resource(kind, key) as resource:
        saved = resource.rollback(key, version)
    print_line(f"The {kind} {key} is at version {saved.version}, with the content of version {version}.")
