"""The exception that compiling and rendering raise."""

from collections.abc import Iterator
from contextlib import contextmanager


class RenderError(Exception):
    """A template cannot be compiled or rendered.

    `reason` is stored in the ledger, so it may quote template source but must never contain message data.
    """

    def __init__(self, reason: str, field: str = "") -> None:
        super().__init__(reason, field)
        self.reason = reason
        self.field = field

    def __str__(self) -> str:
        return f"{self.field}: {self.reason}" if self.field else self.reason

    def with_field_prefix(self, prefix: str) -> RenderError:
        return RenderError(self.reason, f"{prefix}.{self.field}" if self.field else prefix)


@contextmanager
def prefix_error_field(prefix: str) -> Iterator[None]:
    """Prepend `prefix` to the field path of a RenderError that the block raises."""
    try:
        yield
    except RenderError as error:
        raise error.with_field_prefix(prefix) from None


def build_error_at(source: str, offset: int, reason: str) -> RenderError:
    """Return a RenderError with `reason`, prefixed by the line and column of `offset` in `source`."""
    line = source.count("\n", 0, offset) + 1
    column = offset - source.rfind("\n", 0, offset)
    return RenderError(f"line {line}, column {column}: {reason}")
