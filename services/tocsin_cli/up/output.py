"""Terminal output of `tocsin up`."""

from pathlib import Path

from rich.console import Console

# Disable wrapping and markup: printed commands must be copyable, and paths may contain brackets.
console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
_error_console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True, stderr=True)


def print_progress(text: str) -> None:
    console.print(text, style="dim")


def print_error(text: str) -> None:
    _error_console.print(text, style="red")


def to_relative_path(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
