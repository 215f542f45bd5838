"""Installs the npm projects that tests use."""

import hashlib
import os
import shutil
import subprocess

import pytest

from tocsin_local.cache import get_cache_directory


def install_npm_project(project_directory):
    """Copy a project to the cache directory, and return the copy. It is installed once for each lock file."""
    if not shutil.which("npm"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("these tests require Node.js")
    checksum = hashlib.sha256((project_directory / "package-lock.json").read_bytes()).hexdigest()[:12]
    install_directory = get_cache_directory() / f"{project_directory.name}-{checksum}"
    shutil.copytree(project_directory, install_directory, dirs_exist_ok=True)
    if not (install_directory / "node_modules/.package-lock.json").exists():
        subprocess.run(["npm", "ci", "--ignore-scripts", "--no-audit"], cwd=install_directory, check=True)
    return install_directory
