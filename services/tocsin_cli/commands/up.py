"""`tocsin up`."""

from pathlib import Path
from typing import Annotated

import typer

lazy from tocsin_cli.up.launch import launch_local_server
lazy from tocsin_cli.up.output import print_error
lazy from tocsin_local.errors import LocalError

_DEFAULT_DATA_DIRECTORY = Path(".tocsin")


def run_local_server(
    cluster: Annotated[
        bool, typer.Option("--cluster", help="Run one process per service, with Kafka and a reverse proxy.")
    ] = False,
    port: Annotated[int, typer.Option(min=1, max=65535, help="The port on 127.0.0.1 to listen on.")] = 8700,
    data_dir: Annotated[
        Path, typer.Option(help="The directory for the database, keys and logs.")
    ] = _DEFAULT_DATA_DIRECTORY,
    demo: Annotated[
        bool, typer.Option("--demo", help="Apply the examples and send a first notification.")
    ] = False,
) -> None:
    """Run Tocsin and a local PostgreSQL server until Ctrl-C."""
    try:
        launch_local_server(cluster=cluster, port=port, data_dir=data_dir, demo=demo)
    except LocalError as error:
        print_error(f"tocsin: {error}")
        raise typer.Exit(1) from None
