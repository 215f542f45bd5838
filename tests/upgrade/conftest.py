"""The previous release, from this repository's history.

RELEASE_DIRECTORY can name an existing checkout of it that is installed in its `.venv`.
"""

import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.deploy.tools import ROOT

RELEASE_COMMIT = "796f0dc"  # 0.1.0


class Release(NamedTuple):
    checkout: Path

    @property
    def executable(self):
        return str(self.checkout / ".venv/bin/python")


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    if existing_checkout := os.environ.get("RELEASE_DIRECTORY"):
        return Release(Path(existing_checkout).resolve())
    release = Release(tmp_path_factory.mktemp("release"))
    archive = subprocess.check_output(["git", "archive", RELEASE_COMMIT], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=release.checkout, check=True)
    for command in (
        [sys.executable, "-m", "venv", ".venv"],
        [release.executable, "-m", "pip", "install", "--quiet", "-c", "constraints.txt", "."],
    ):
        subprocess.run(command, cwd=release.checkout, check=True)
    return release
