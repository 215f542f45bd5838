"""A local PostgreSQL server that stores its data in the data directory."""

import os
import pwd
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from tocsin_local.cache import install_conda_package
from tocsin_local.errors import LocalError
from tocsin_local.ports import HOST, is_listening
from tocsin_local.supervisor import Program, Supervisor, Tier

MIN_MAJOR_VERSION = 15
DOWNLOAD_MAJOR_VERSION = 18

# Debian, Red Hat and Homebrew install the server binaries outside PATH.
INSTALL_PATTERNS = ("usr/lib/postgresql/*/bin", "usr/pgsql-*/bin", "opt/homebrew/opt/postgresql@*/bin")

# fsync, synchronous_commit and full_page_writes keep their durable defaults.
SETTINGS = {
    "listen_addresses": HOST,
    "unix_socket_directories": "",
    "max_connections": "300",
    "shared_buffers": "256MB",
    "max_wal_size": "2GB",
    # Queue and outbox rows are deleted within seconds, so vacuum often.
    "autovacuum_naptime": "10s",
    # JIT compilation takes longer than any of Tocsin's queries.
    "jit": "off",
    "timezone": "UTC",
    "log_timezone": "UTC",
    "log_checkpoints": "off",
    # Error details include row values, which may contain addresses or message content.
    "log_error_verbosity": "terse",
}


def start_postgres(supervisor: Supervisor, settings: Mapping[str, str] = {}) -> str:
    """Start the server, initializing its database on first use, and return the superuser URL."""
    server_directory = supervisor.data_directory.path / "postgres"
    data = server_directory / "data"
    server_directory.mkdir(mode=0o700, exist_ok=True)
    password, port = (
        supervisor.data_directory.get_secret("postgres"),
        supervisor.data_directory.allocate_port("postgres"),
    )

    # Only the major version that created a data directory can read it.
    major = int((data / "PG_VERSION").read_text()) if data.exists() else None
    options = _prepare_process_options(server_directory)
    bin_directory = find_bin_directory(major, options)
    server_path = server_directory
    if "user" in options:
        # The unprivileged user may lack access to a parent directory such as /root. A path through an
        # inherited file descriptor needs no permission on the parent directories. The descriptor stays open
        # so that restarts can use it.
        descriptor = os.open(server_directory, os.O_RDONLY)
        options["pass_fds"] = [descriptor]
        server_path = Path(f"/proc/self/fd/{descriptor}")
    if major is None:
        _run_initdb(bin_directory, server_directory, server_path, password, options)

    flags = [f"--{name}={value}" for name, value in {**SETTINGS, **settings, "port": port}.items()]
    lock_file = data / "postmaster.pid"
    supervisor.start(
        Program(
            "postgres",
            [bin_directory / "postgres", "-D", server_path / "data", *flags],
            is_ready=lambda: is_listening(port) and _has_ready_status(lock_file),
            tier=Tier.STORAGE,
            stop_signal=signal.SIGINT,  # SIGTERM would wait for all clients to disconnect.
            before_start=lambda: _remove_stale_lock_file(lock_file),
            options=options,
        )
    )
    return f"postgresql://postgres:{password}@{HOST}:{port}/postgres"


def find_bin_directory(major: int | None, options: Mapping[str, Any]) -> Path:
    """Return the directory of the PostgreSQL binaries, downloading them if none suitable are installed.

    `major` is the required major version. If it is None, MIN_MAJOR_VERSION or later is suitable.
    """
    for directory in _iter_bin_directories():
        installed_major = _get_major_version(directory, options)
        if installed_major == major or (major is None and installed_major >= MIN_MAJOR_VERSION):
            return directory
    directory = install_conda_package("postgresql", str(major or DOWNLOAD_MAJOR_VERSION)) / "bin"
    if not _get_major_version(directory, options):
        raise LocalError(
            f"PostgreSQL cannot be run from {directory}. "
            "Set TOCSIN_CACHE_DIR to a directory from which every user can execute programs."
        )
    return directory


def _iter_bin_directories() -> Iterator[Path]:
    if initdb := shutil.which("initdb"):
        yield Path(initdb).resolve().parent
    for pattern in INSTALL_PATTERNS:
        yield from sorted(Path("/").glob(pattern), reverse=True)


def _get_major_version(directory: Path, options: Mapping[str, Any]) -> int:
    """Return the major version in `directory`, or 0 if the server's user cannot execute it."""
    try:
        output = subprocess.check_output([directory / "postgres", "--version"], text=True, **options)
    except OSError, subprocess.CalledProcessError:
        return 0
    return int(match[0]) if (match := re.search(r"\d+", output)) else 0


def _prepare_process_options(server_directory: Path) -> dict[str, Any]:
    """Return the `subprocess` options for the server.

    PostgreSQL does not run as root, so under root this transfers `server_directory` to an unprivileged user.
    """
    # Do not inherit the environment: it contains secrets, and PG* variables would affect the server.
    options: dict[str, Any] = {"cwd": "/", "env": {"PATH": os.defpath, "LC_ALL": "C"}}
    if os.geteuid() != 0:
        return options
    if server_directory.stat().st_uid == 0:
        try:
            account = pwd.getpwnam("postgres")
        except KeyError:
            account = pwd.getpwnam("nobody")
        # Change the owner recursively, because root may have copied the files or restored them from a backup.
        for path in [*server_directory.rglob("*"), server_directory]:
            os.lchown(path, account.pw_uid, account.pw_gid)
    owner = server_directory.stat()
    return options | {"user": owner.st_uid, "group": owner.st_gid, "extra_groups": []}


def _run_initdb(
    bin_directory: Path, server_directory: Path, server_path: Path, password: str, options: Mapping[str, Any]
) -> None:
    # Initialize in a staging directory, so that an interrupted first start can be repeated.
    staging_directory, password_file = server_directory / "draft", server_directory / "password"
    shutil.rmtree(staging_directory, ignore_errors=True)
    password_file.write_text(password)
    # The server's user must read the file. The parent directory's mode excludes other users.
    password_file.chmod(0o644)
    command = [
        str(bin_directory / "initdb"),
        f"--pgdata={server_path / staging_directory.name}",
        f"--pwfile={server_path / password_file.name}",
        "--username=postgres",
        "--auth=scram-sha-256",
        "--encoding=UTF8",
        "--locale=C",
    ]
    try:
        result = subprocess.run(command, capture_output=True, text=True, **options)
    finally:
        password_file.unlink()
    if result.returncode:
        raise LocalError(f"PostgreSQL could not create its database in {server_directory}:\n{result.stderr}")
    staging_directory.rename(server_directory / "data")


def _has_ready_status(lock_file: Path) -> bool:
    """Return whether the last line of `lock_file` has the status `ready`. pg_ctl uses the same check."""
    try:
        return lock_file.read_text().split()[-1:] == ["ready"]
    except FileNotFoundError:
        return False


def _remove_stale_lock_file(lock_file: Path) -> None:
    """Remove `lock_file` unless its PID is a live PostgreSQL process.

    PostgreSQL treats any process with that PID, even a zombie, as a running server.
    """
    with suppress(OSError, ValueError, psutil.Error):
        process = psutil.Process(int(lock_file.read_text().partition("\n")[0]))
        if process.name() == "postgres" and process.status() != psutil.STATUS_ZOMBIE:
            return
    lock_file.unlink(missing_ok=True)
