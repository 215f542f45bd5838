import os
import signal
import subprocess
from dataclasses import asdict

import psutil
import pytest

from tests.support.processes import is_running, wait_until_sync
from tocsin_local.cache import ensure_cached
from tocsin_local.data_directory import lock_data_directory
from tocsin_local.errors import LocalError
from tocsin_local.supervisor import ProcessRecord, Program, Tier, run_supervisor


def build_shell_program(name, text, directory, tier=Tier.SERVICE):
    """Build a program that runs the shell code `text`, creates a readiness file and then sleeps."""
    return Program(
        name,
        ["sh", "-c", f"{text}\ntouch {name}.ready; sleep 600 & wait"],
        is_ready=(directory / f"{name}.ready").exists,
        tier=tier,
        options={"cwd": directory},
    )


def test_killed_program_restarts_and_its_workers_are_killed(tmp_path):
    with run_supervisor(tmp_path) as supervisor:
        supervisor.start(build_shell_program("server", "", tmp_path))
        supervisor.wait_until_ready()
        first_pid = supervisor.data_directory.read_json("pids.json")["server"]
        [worker] = wait_until_sync(
            lambda: [p for p in psutil.Process(first_pid).children() if p.name() == "sleep"]
        )

        os.kill(first_pid, signal.SIGKILL)

        wait_until_sync(lambda: supervisor.data_directory.read_json("pids.json")["server"] != first_pid)
        second_pid = supervisor.data_directory.read_json("pids.json")["server"]
        assert is_running(second_pid)
        wait_until_sync(lambda: not is_running(worker.pid))
    assert not is_running(second_pid)
    assert supervisor.data_directory.read_json("pids.json") == {}


def test_tiers_stop_in_order(tmp_path):
    with run_supervisor(tmp_path) as supervisor:
        for tier in (Tier.PROXY, Tier.SERVICE, Tier.STORAGE):
            trap_command = f"trap 'sleep 0.{tier.value}; echo {tier.name} >> order; exit' TERM"
            supervisor.start(build_shell_program(tier.name, trap_command, tmp_path, tier))
        supervisor.wait_until_ready()

    assert (tmp_path / "order").read_text().split() == ["SERVICE", "PROXY", "STORAGE"]


def test_program_ignoring_stop_signal_is_killed(tmp_path, monkeypatch):
    monkeypatch.setattr("tocsin_local.supervisor.STOP_TIMEOUT_SECONDS", 0.2)
    with run_supervisor(tmp_path) as supervisor:
        supervisor.start(build_shell_program("ignores-sigterm", "trap '' TERM", tmp_path))
        supervisor.wait_until_ready()
        pid = supervisor.data_directory.read_json("pids.json")["ignores-sigterm"]

    assert not is_running(pid)


def test_startup_failure_includes_log_tail(tmp_path):
    with run_supervisor(tmp_path) as supervisor:
        supervisor.start(build_shell_program("broken", "echo no such setting; exit 3", tmp_path))

        with pytest.raises(LocalError, match=r"(?s)broken exited with status 3.*no such setting"):
            supervisor.wait_until_ready()


@pytest.mark.parametrize(("age", "survives"), [(0, False), (60, True)], ids=["orphan", "reused pid"])
def test_orphan_is_stopped_only_if_creation_time_matches(tmp_path, age, survives):
    with subprocess.Popen(["sleep", "600"], start_new_session=True) as process:
        created = psutil.Process(process.pid).create_time() - age
        with lock_data_directory(tmp_path) as directory:
            record = ProcessRecord(process.pid, created, Tier.SERVICE, signal.SIGTERM)
            directory.write_json("processes.json", {"policy": asdict(record)})

        with run_supervisor(tmp_path):
            survived = process.poll() is None
        process.kill()

    assert survived == survives


def test_data_directory_lock_is_exclusive(tmp_path):
    with run_supervisor(tmp_path), pytest.raises(LocalError, match=f"already running.*process {os.getpid()}"):
        run_supervisor(tmp_path).__enter__()


def test_only_incomplete_download_is_repeated(tmp_path, monkeypatch):
    monkeypatch.setenv("TOCSIN_CACHE_DIR", str(tmp_path))

    def interrupt_download(directory):
        (directory / "partial").touch()
        raise InterruptedError

    with pytest.raises(InterruptedError):
        ensure_cached("tool", interrupt_download)
    ensure_cached("tool", lambda directory: (directory / "complete").touch())

    assert [path.name for path in ensure_cached("tool", interrupt_download).glob("[!.]*")] == ["complete"]
