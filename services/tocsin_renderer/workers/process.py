"""One worker process, and its protocol: a pickled call on stdin, and pickled frames on stdout."""

import atexit
import pickle
import resource
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from tocsin_renderer.engine import sandbox

_RESULTS_PER_FRAME = 32
"""Pickling untraced results together encodes their classes and field names only once."""


class WorkerExitedError(Exception):
    def __init__(self, checksum: int | None) -> None:
        super().__init__("a worker process exited during a call")
        self.checksum = checksum
        """Identifies the source of the last `require_sandbox` block. None if its result was not traced."""


class WorkerProcess:
    """A subprocess that starts on the first call, and restarts if it exits."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[bytes] | None = None
        atexit.register(self.stop)

    def stream_results[T](
        self, generate: Callable[[], Iterable[T]], blocked_checksums: frozenset[int], traces_all: bool
    ) -> Iterator[T]:
        """Run `generate` in the subprocess, and yield its results. This blocks, and must be exhausted.

        A traced result reports the checksum of each source, and is written at once. That costs several pipe
        writes, so only the first result is traced unless `traces_all` is true.
        """
        request = pickle.dumps((generate, blocked_checksums, traces_all))
        if self.process is None or self.process.poll() is not None:
            self.stop()
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve_calls; serve_calls()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ignore Ctrl-C: the service needs the subprocess while it drains.
            )
        stdin, stdout, checksum = self.process.stdin, self.process.stdout, None
        assert stdin and stdout
        try:
            stdin.write(request)
            stdin.flush()
            while (frame := pickle.load(stdout))[0] in ("checksum", "results"):
                checksum = frame[1] if frame[0] == "checksum" else None
                if frame[0] == "results":
                    yield from frame[1]
        except EOFError, BrokenPipeError, pickle.UnpicklingError:
            self.stop()
            raise WorkerExitedError(checksum) from None
        except BaseException:
            self.stop()  # Otherwise the next call would read this call's remaining frames.
            raise
        if frame[0] == "error":
            raise frame[1]

    def stop(self) -> None:
        process, self.process = self.process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()


def _write_frame(*frame: Any) -> None:
    sys.stdout.buffer.write(pickle.dumps(frame))
    sys.stdout.buffer.flush()


def serve_calls() -> None:
    """Run the subprocess's main loop. It exits when stdin closes, so it never outlives the service."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ValueError):  # macOS does not support RLIMIT_AS.
        resource.setrlimit(resource.RLIMIT_AS, (sandbox.MAX_MEMORY_BYTES, sandbox.MAX_MEMORY_BYTES))
    while True:
        try:
            generate, blocked_checksums, traces_all = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        call = sandbox.current_call = sandbox.WorkerCall(blocked_checksums, partial(_write_frame, "checksum"))
        call.reset_deadline()
        try:
            results = []
            for result in generate():
                results.append(result)
                if call.report_checksum or len(results) == _RESULTS_PER_FRAME:
                    _write_frame("results", results)
                    results = []
                call.reset_deadline()
                if not traces_all:
                    call.report_checksum = None
            _write_frame("results", results)
        except Exception as error:
            _write_frame("error", error)
        else:
            _write_frame("end", None)
