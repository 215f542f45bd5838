"""The entry point of the `tocsin` command. Command modules use lazy imports to keep startup fast."""

from typing import Annotated
lazy from importlib.metadata import version

import typer

from tocsin_cli.commands.definitions import (
    apply_definitions,
    export_definitions,
    print_schema,
    validate_definitions,
)
from tocsin_cli.commands.failures import failures_app
from tocsin_cli.commands.messages import list_messages, list_recipients, resend_message
from tocsin_cli.commands.recipients import export_app, import_app
from tocsin_cli.commands.server import (
    check_configuration,
    print_admin_key,
    print_topics,
    rewind_consumer_groups,
    run_migrations,
    serve_service,
)
from tocsin_cli.commands.simulate import simulate_events
from tocsin_cli.commands.sources import list_sources
from tocsin_cli.commands.triggers import explain_workflow, trigger_workflow
from tocsin_cli.commands.up import run_local_server
from tocsin_cli.commands.versions import list_versions, print_diff, rollback_definition

_SERVER_PANEL = "Server commands"
_DEFINITIONS_PANEL = "Definition commands"
_CLIENT_PANEL = "Client commands"

app = typer.Typer(
    help="Tocsin, a self-hosted notification platform.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        typer.echo(f"tocsin {version('tocsin')}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


app.command("up", rich_help_panel=_SERVER_PANEL)(run_local_server)
app.command("serve", rich_help_panel=_SERVER_PANEL)(serve_service)
app.command("migrate", rich_help_panel=_SERVER_PANEL)(run_migrations)
app.command("check", rich_help_panel=_SERVER_PANEL)(check_configuration)
app.command("topics", rich_help_panel=_SERVER_PANEL)(print_topics)
app.command("rewind", rich_help_panel=_SERVER_PANEL)(rewind_consumer_groups)
app.command("admin-key", rich_help_panel=_SERVER_PANEL)(print_admin_key)

app.command("validate", rich_help_panel=_DEFINITIONS_PANEL)(validate_definitions)
app.command("apply", rich_help_panel=_DEFINITIONS_PANEL)(apply_definitions)
app.command("versions", rich_help_panel=_DEFINITIONS_PANEL)(list_versions)
app.command("diff", rich_help_panel=_DEFINITIONS_PANEL)(print_diff)
app.command("rollback", rich_help_panel=_DEFINITIONS_PANEL)(rollback_definition)
app.command("schema", rich_help_panel=_DEFINITIONS_PANEL)(print_schema)
export_app.command("definitions")(export_definitions)

app.command("simulate", rich_help_panel=_CLIENT_PANEL)(simulate_events)
app.command("trigger", rich_help_panel=_CLIENT_PANEL)(trigger_workflow)
app.command("messages", rich_help_panel=_CLIENT_PANEL)(list_messages)
app.command("resend", rich_help_panel=_CLIENT_PANEL)(resend_message)
app.command("recipients", rich_help_panel=_CLIENT_PANEL)(list_recipients)
app.command("sources", rich_help_panel=_CLIENT_PANEL)(list_sources)
app.command("explain", rich_help_panel=_CLIENT_PANEL)(explain_workflow)
app.add_typer(failures_app, name="failures", rich_help_panel=_CLIENT_PANEL)
app.add_typer(import_app, name="import", rich_help_panel=_CLIENT_PANEL)
app.add_typer(
    export_app, name="export", help="Write recipients or definitions to files.", rich_help_panel=_CLIENT_PANEL
)
