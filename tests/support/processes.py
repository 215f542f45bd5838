"""Run `tocsin up`, with or without --cluster, as a subprocess."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import psutil

from tests.support.infrastructure import skip_without_kafka
from tocsin_local.data_directory import DataDirectory
from tocsin_local.kafka import find_kafka
from tocsin_local.ports import find_free_port, is_http_ok
from tocsin_local.proxy import find_nginx
from tocsin_local.supervisor import run_supervisor


def wait_until_sync(condition, timeout=60):
    """Poll `condition`, and return its first truthy value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"condition not met within {timeout} seconds"
        time.sleep(0.05)
    return value


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class UpProcess:
    """A data directory and a port, on which `tocsin up` can be started repeatedly."""

    def __init__(self, path, *arguments, env=None):
        self.data_directory = DataDirectory(path / "data")
        self.port = find_free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.command = [sys.executable, "-m", "tocsin_cli", "up", *arguments]
        self.command += [f"--port={self.port}", f"--data-dir={self.data_directory.path}"]
        inherited = {name: value for name, value in os.environ.items() if not _is_setting(name)}
        self.env = inherited | (env or {})
        self.process = None
        self._output = path / "up.log"

    @property
    def credentials(self):
        return self.data_directory.read_json("credentials.json")

    @property
    def pids(self):
        return self.data_directory.read_json("pids.json")

    @property
    def output(self):
        return self._output.read_text()

    def create_client(self, key="api_key"):
        headers = {"Authorization": f"Bearer {self.credentials[key]}"}
        return httpx.Client(base_url=self.url, headers=headers, trust_env=False, timeout=30)

    def spawn(self):
        with self._output.open("w") as output:
            self.process = subprocess.Popen(self.command, env=self.env, stdout=output, stderr=output)

    def start(self):
        self.spawn()
        self.wait_until_ready()

    def wait_until_ready(self):
        wait_until_sync(lambda: self.process.poll() is not None or is_http_ok(self.port, "/readyz"), 120)
        assert self.process.poll() is None, self.output

    def stop(self, signal_number=signal.SIGTERM):
        """Send `signal_number`, and return the exit status."""
        self.process.send_signal(signal_number)
        return self.process.wait(90)

    def kill(self, name):
        """Send SIGKILL to the child process `name`, and wait until `up` has restarted it."""
        pid = self.pids[name]
        os.kill(pid, signal.SIGKILL)
        wait_until_sync(lambda: self.pids[name] != pid)

    def close(self):
        if self.process and self.process.poll() is None:
            try:
                self.stop()
            except subprocess.TimeoutExpired:
                self.stop(signal.SIGKILL)
        # Locking the data directory stops any processes that a killed `up` left running.
        with run_supervisor(self.data_directory.path):
            pass


@contextmanager
def run_tocsin_up(path, *arguments, env=None):
    """Start `tocsin up ARGUMENTS`, with its data directory and output under `path`."""
    if "--cluster" in arguments:
        with skip_without_kafka():
            find_kafka()
            find_nginx()
    up = UpProcess(path, *arguments, env=env)
    try:
        up.start()
        yield up
    finally:
        up.close()


def _is_setting(name):
    return name.startswith("TOCSIN_") and name != "TOCSIN_CACHE_DIR"
