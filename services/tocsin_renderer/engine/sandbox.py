"""Decides what must run in the sandbox, a worker process with CPU and memory limits, and applies the limits.

minijinja's fuel (its instruction limit) bounds loops and string sizes, but not a list that contains itself or
is nested a billion times: printing such a list overflows the stack or never returns. Most templates cannot
build such a value. `is_safe_in_process` identifies those templates by their tokens, and they run in the
service process.
"""

import math
import signal
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tocsin.utils.jinja_tokenizer import KEYWORDS, JinjaTag
from tocsin_renderer.engine.errors import RenderError
from tocsin_renderer.engine.filters import FILTERS
from tocsin_renderer.engine.syntax import split_words

TIME_SLICE_SECONDS = 0.2
"""The time after which no work starts: for a batch or a call on the event loop, and for a worker's turn."""
MAX_CPU_SECONDS = 0.5
"""The limit for one `require_sandbox` block."""
MAX_RESULT_CPU_SECONDS = 10
"""The limit for all the blocks of one message, preview or validation."""
MAX_MEMORY_BYTES = 1024**3

_SAFE_FILTERS = split_words(
    "capitalize count e escape first float int join last length lower replace safe string title trim upper "
    "urlencode"
).union(FILTERS) - {"max", "min", "sum"}  # These iterate in Python, which consumes no fuel.
_UNSAFE_TOKENS = split_words("cycler debug dict joiner kwargs namespace varargs { * **")


class ResourceLimitError(RenderError):
    """A source exceeded the CPU or memory limit of a worker process."""


class SandboxRequiredError(Exception):
    """The caller must repeat its whole operation in the worker pool. It is not a failure of the template."""


@dataclass
class WorkerCall:
    """The call that a worker process is running."""

    blocked_checksums: frozenset[int]
    report_checksum: Callable[[int], None] | None
    cpu_deadline: float = 0.0

    def reset_deadline(self) -> None:
        self.cpu_deadline = time.process_time() + MAX_RESULT_CPU_SECONDS


current_call: WorkerCall | None = None
"""None in the service process."""


_blocking_deadline = math.inf


def call_with_deadline[T, *Ts](function: Callable[[*Ts], T], *args: *Ts) -> T:
    """Call `function` in the service process, where it may start fields for only TIME_SLICE_SECONDS."""
    global _blocking_deadline
    _blocking_deadline = time.monotonic() + TIME_SLICE_SECONDS
    try:
        return function(*args)
    finally:
        _blocking_deadline = math.inf


def check_blocking_deadline() -> None:
    """Call it before each field: fuel bounds one field, but a template can have thousands."""
    if time.monotonic() > _blocking_deadline:
        raise SandboxRequiredError


def is_in_sandbox() -> bool:
    return current_call is not None


@contextmanager
def require_sandbox(source: str) -> Iterator[None]:
    """Run the block, which processes `source`, under the CPU limit. Blocks must not be nested.

    In the service process, raise SandboxRequiredError. In a worker that exceeds a limit, the kernel kills the
    process. The pool then repeats the call with `source` blocked, so that this raises ResourceLimitError.
    """
    if current_call is None:
        raise SandboxRequiredError
    checksum = zlib.crc32(source.encode(errors="replace"))
    if checksum in current_call.blocked_checksums or time.process_time() > current_call.cpu_deadline:
        raise ResourceLimitError("the template needs too much time or memory; simplify it")
    if current_call.report_checksum:
        current_call.report_checksum(checksum)
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def is_safe_in_process(tags: Sequence[JinjaTag]) -> bool:
    """Return whether `tags` cannot build a list or a map, and cannot overflow the recursive parser."""
    return sum(tag.keyword == "elif" for tag in tags) <= 100 and all(map(_is_safe_tag, tags))


def _is_safe_tag(tag: JinjaTag) -> bool:
    tokens = ["", "", *tag.tokens, ""]
    if len(tokens) > 200:
        return False
    is_call_stack: list[bool] = []  # For each open bracket, whether it starts an argument list.
    windows = zip(tokens, tokens[1:], tokens[2:], tokens[3:], strict=False)
    for second_previous, previous, token, next_token in windows:
        follows_value = previous in (")", "]") or (previous.isidentifier() and previous not in KEYWORDS)
        is_filter = previous == "|" or (previous == tag.keyword == "filter" and not token.startswith("__"))
        if token in "([":
            # Reject method calls and list literals.
            is_allowed = second_previous != "." if token == "(" else follows_value
            is_call_stack.append(token == "(" and follows_value)
        elif token in ")]":
            is_allowed, is_call_stack = True, is_call_stack[:-1]
        elif token == ",":
            is_allowed = is_call_stack[-1:] == [True]
        elif token == "+":
            is_allowed = next_token.isdecimal()
        else:
            is_allowed = token in _SAFE_FILTERS if is_filter else token not in _UNSAFE_TOKENS
        if not is_allowed:
            return False
    return True
