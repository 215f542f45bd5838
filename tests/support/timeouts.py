"""A plugin that enforces each test's timeout on uvloop, and during the teardown after a failure.

pytest-timeout raises an error from its signal handler, which uvloop logs and ignores. It also cancels
the timeout at a test's first failure.
"""

import asyncio
import signal

import pytest
from pytest_timeout import is_debugging


@pytest.hookimpl(tryfirst=True)
def pytest_timeout_set_timer(item, settings):
    def handle_timeout(*_):
        if is_debugging():
            return
        # Stop the session, because the hung task is still on the event loop that later tests share.
        item.session.shouldfail = f"{item.nodeid} timed out"
        # uvloop propagates only SystemExit and KeyboardInterrupt. pytest reports it as a failure.
        raise SystemExit(
            "\n".join([f"Timed out after {settings.timeout:g} seconds.", *_format_task_stacks()])
        )

    signal.signal(signal.SIGALRM, handle_timeout)
    signal.setitimer(signal.ITIMER_REAL, settings.timeout, settings.timeout)
    return True


def pytest_runtest_logfinish():
    signal.setitimer(signal.ITIMER_REAL, 0)


def _format_task_stacks():
    """Return the distinct call stacks of the event loop's tasks."""
    try:
        tasks = asyncio.all_tasks()
    except RuntimeError:
        return []
    stacks = {tuple(entry.frame for entry in asyncio.capture_call_graph(task).call_stack) for task in tasks}
    return sorted({" > ".join(f"{f.f_code.co_qualname}:{f.f_lineno}" for f in s[::-1]) for s in stacks})
