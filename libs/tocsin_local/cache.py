"""The cache of downloaded programs, shared by all data directories."""

import fcntl
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from tocsin_local.errors import ProgramUnavailableError


def get_cache_directory() -> Path:
    if configured_path := os.environ.get("TOCSIN_CACHE_DIR"):
        return Path(configured_path).resolve()
    if os.geteuid() == 0:
        # Under root, PostgreSQL runs as an unprivileged user, which cannot access root's home directory.
        return Path("/var/cache/tocsin")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tocsin"


def ensure_cached(name: str, populate: Callable[[Path], None]) -> Path:
    """Return the cache directory `name`, calling `populate` on it unless an earlier call completed."""
    directory = get_cache_directory() / name
    completion_marker = directory / ".complete"
    if completion_marker.exists():
        return directory
    try:
        if not directory.parent.exists():
            directory.parent.mkdir(parents=True, exist_ok=True)
            directory.parent.chmod(0o755)
        lock = (directory.parent / f"{name}.lock").open("w")
    except OSError as error:
        raise ProgramUnavailableError(
            f"Cannot store downloads in {directory.parent}: {error.strerror}. "
            "Set TOCSIN_CACHE_DIR to another directory."
        ) from error
    with lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not completion_marker.exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir()
            directory.chmod(0o755)
            populate(directory)
            completion_marker.touch()
    return directory


def install_conda_package(package: str, version: str) -> Path:
    """Install conda-forge's latest build of the major `version` if necessary, and return its prefix."""

    def install_package(prefix: Path) -> None:
        print(f"Downloading {package} {version} from conda-forge into {prefix} (once)", file=sys.stderr)
        # Use a subprocess so that the solver's memory and threads are released afterwards.
        command = [sys.executable, "-m", "tocsin_local.conda", f"{package} {version}.*", str(prefix)]
        if subprocess.run(command, umask=0o022).returncode:
            raise ProgramUnavailableError(
                f"Could not download {package} {version} from conda-forge. "
                "Check the network, or install it with this machine's package manager."
            )

    return ensure_cached(f"{package}-{version}", install_package)
