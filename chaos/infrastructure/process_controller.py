"""Starts the processes under test and sends them signals."""

import asyncio
import signal
import threading
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import psutil

from chaos.polling import poll_until
from tocsin_local.data_directory import DataDirectory, lock_data_directory
from tocsin_local.supervisor import START_TIMEOUT_SECONDS, Program, Supervisor


class ProcessController(Supervisor):
    """A supervisor that can hold a program stopped, and records every unexpected exit."""

    def __init__(self, data_directory: DataDirectory) -> None:
        super().__init__(data_directory, lambda text: None)
        self.crashes: list[str] = []
        self.freezes: list[tuple[str, float, float]] = []
        """For each freeze: the program's name, the Unix time of the SIGSTOP and that of the SIGCONT."""
        self._restart_locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)
        self._expected_exits: set[str] = set()

    def _run_once(self, program: Program) -> str:
        with self._restart_locks[program.name]:
            pass
        exit_reason = super()._run_once(program)
        if program.name not in self._expected_exits and not self._stopping.is_set():
            self.crashes.append(f"{program.name} {exit_reason}")
        return exit_reason

    def get_process(self, name: str) -> psutil.Process:
        return psutil.Process(self._processes[name].pid)

    def list_process_tree(self, name: str) -> list[psutil.Process]:
        """Return the process `name` and its descendants.

        PostgreSQL's workers leave its process group, so a signal to the group would miss them.
        """
        return [self.get_process(name), *self.get_process(name).children(recursive=True)]

    @asynccontextmanager
    async def hold_stopped(
        self, name: str, signal_number: signal.Signals, *, parent_only: bool = False
    ) -> AsyncIterator[None]:
        """Stop `name` for the duration of the block, then wait until it has restarted and is ready.

        Its child processes also get the signal, unless `parent_only` is set.
        """
        old_process = self._processes[name]
        self._expected_exits.add(name)
        with self._restart_locks[name]:
            _send_signal(
                [self.get_process(name)] if parent_only else self.list_process_tree(name), signal_number
            )
            if not await poll_until(60, lambda: asyncio.to_thread(lambda: not old_process.is_alive())):
                raise TimeoutError(f"{name} did not exit on {signal_number.name}")
            yield

        def has_restarted() -> bool:
            return self._processes[name] != old_process and self._programs[name].is_ready()

        if not await poll_until(START_TIMEOUT_SECONDS, lambda: asyncio.to_thread(has_restarted)):
            raise self._build_start_error(name, "did not restart")
        self._expected_exits.discard(name)

    @contextmanager
    def freeze_process(self, name: str) -> Iterator[None]:
        processes, frozen_at = self.list_process_tree(name), time.time()
        _send_signal(processes, signal.SIGSTOP)
        try:
            yield
        finally:
            _send_signal(processes, signal.SIGCONT)
            self.freezes.append((name, frozen_at, time.time()))


def _send_signal(processes: list[psutil.Process], signal_number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


@asynccontextmanager
async def run_process_controller(path: Path) -> AsyncIterator[ProcessController]:
    with lock_data_directory(path) as data_directory:
        controller = ProcessController(data_directory)
        try:
            yield controller
        finally:
            # Stop in a thread, because draining services still need the proxies that this event loop serves.
            await asyncio.to_thread(controller.stop)
