"""The data directory, which holds the state that `tocsin up` persists between runs."""

import fcntl
import json
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tocsin_local.errors import LocalError
from tocsin_local.ports import find_free_port, is_port_free


class DataDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path.resolve()

    def get_log_path(self, name: str) -> Path:
        return self.path / "logs" / f"{name}.log"

    def read_json(self, name: str) -> dict[str, Any]:
        """Return the JSON object in the file `name`, or an empty dict if the file does not exist."""
        path = self.path / name
        try:
            return dict(json.loads(path.read_bytes()))
        except FileNotFoundError:
            return {}
        except (ValueError, TypeError) as error:
            raise LocalError(f"{path} does not hold a JSON object: {error}") from error

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        """Replace the file `name` atomically, with mode 600, so that it is never partially written."""
        with tempfile.NamedTemporaryFile(
            "w", dir=self.path, prefix=f".{name}.", delete=False
        ) as temporary_file:
            temporary_file.write(json.dumps(content, indent=2) + "\n")
            temporary_file.flush()
            os.fsync(temporary_file.fileno())
        Path(temporary_file.name).replace(self.path / name)

    def get_secret(self, name: str) -> str:
        """Return the secret `name`, generating and storing it on first use."""
        stored_secrets = self.read_json("secrets.json")
        if name not in stored_secrets:
            stored_secrets[name] = secrets.token_hex(32)
            self.write_json("secrets.json", stored_secrets)
        return str(stored_secrets[name])

    def allocate_port(self, name: str) -> int:
        """Return a free port for the process `name`, preferring the port that it used last time."""
        ports = self.read_json("ports.json")
        if name not in ports or not is_port_free(ports[name]):
            ports[name] = find_free_port(reserved=ports.values())
            self.write_json("ports.json", ports)
        return int(ports[name])


@contextmanager
def lock_data_directory(path: Path) -> Iterator[DataDirectory]:
    """Create the data directory at `path` if necessary, and hold an exclusive lock on it in the block."""
    directory = DataDirectory(path)
    try:
        if not directory.path.exists():
            directory.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Make Git ignore the directory, because it contains keys and is usually inside a working tree.
            (directory.path / ".gitignore").write_text("*\n")
        (directory.path / "logs").mkdir(mode=0o700, exist_ok=True)
        lock = (directory.path / "lock").open("a+")
    except OSError as error:
        raise LocalError(f"Cannot use {directory.path} as the data directory: {error.strerror}.") from error
    with lock:
        try:
            # The kernel releases the lock when this process exits. Children do not inherit it.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            raise LocalError(
                f"Tocsin is already running from {directory.path} (process {lock.read()}). "
                "Stop that process, or choose another directory with --data-dir."
            ) from None
        lock.truncate(0)
        print(os.getpid(), end="", file=lock, flush=True)
        yield directory
