"""CPU time and memory of named processes, including their child processes."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

import psutil


def get_cpu_seconds(pids: Mapping[str, int]) -> dict[str, float]:
    totals = dict.fromkeys(pids, 0.0)
    for name, process in _iter_process_trees(pids):
        with suppress(psutil.NoSuchProcess):
            times = process.cpu_times()
            totals[name] += times.user + times.system + times.children_user + times.children_system
    return totals


def get_memory_megabytes(pids: Mapping[str, int]) -> dict[str, float]:
    """Return the memory of each process tree in `pids`, in megabytes.

    The measure is PSS, which divides shared pages among processes, or USS if PSS is unavailable.
    """
    totals = dict.fromkeys(pids, 0.0)
    for name, process in _iter_process_trees(pids):
        with suppress(psutil.NoSuchProcess):
            memory = process.memory_full_info()
            totals[name] += getattr(memory, "pss", memory.uss) / 1e6
    return totals


def _iter_process_trees(pids: Mapping[str, int]) -> Iterator[tuple[str, psutil.Process]]:
    """Yield (name, process) for each process in `pids` and each of its descendants.

    A descendant gets the name of its nearest ancestor in `pids`.
    """
    for name, pid in pids.items():
        tree = [psutil.Process(pid)]
        for process in tree:
            yield name, process
            with suppress(psutil.NoSuchProcess):
                tree += [child for child in process.children() if child.pid not in pids.values()]
