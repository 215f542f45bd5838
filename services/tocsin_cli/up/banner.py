"""The banner that `tocsin up` prints when the server is ready."""

import threading
import time

from rich.text import Text

from tocsin_admin.console.sign_in_link import create_sign_in_link
from tocsin_cli.up.demo import run_demo
from tocsin_cli.up.output import console, to_relative_path
from tocsin_local.data_directory import DataDirectory
from tocsin_local.ports import HOST, is_http_ok
from tocsin_runtime.settings import Settings


def print_banner_when_ready(
    data_directory: DataDirectory, settings: Settings, started_at: float, demo: bool
) -> None:
    """Print the banner from a background thread, since the caller's thread may be serving the API."""
    threading.Thread(
        target=_wait_and_print_banner, args=[data_directory, settings, started_at, demo], daemon=True
    ).start()


def _wait_and_print_banner(
    data_directory: DataDirectory, settings: Settings, started_at: float, demo: bool
) -> None:
    while not is_http_ok(settings.port, "/readyz"):
        time.sleep(0.05)
    url, credentials = f"http://{HOST}:{settings.port}", data_directory.read_json("credentials.json")
    elapsed = f" ({time.monotonic() - started_at:.1f} s)"
    details = {
        # The sign-in link grants admin access. Except in a demo, omit it if the output may be a log file.
        "Console": create_sign_in_link(settings) if console.is_terminal or demo else None,
        "API": f"{url}/openapi.json",
        "Kafka": credentials.get("kafka"),
        "Keys": to_relative_path(data_directory.path / "credentials.json"),
        "Logs": to_relative_path(data_directory.path / "logs"),
        "Stop": "Ctrl-C",
    }
    console.print(Text.assemble("\n", ("Tocsin is ready", "bold green"), f" at {url}", (elapsed, "dim")))
    console.print("".join(f"  {name:<8} {value}\n" for name, value in details.items() if value))
    if demo and "api_key" in credentials:
        run_demo(url, credentials["api_key"], has_sandbox=settings.development)
