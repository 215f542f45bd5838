"""Helpers that run Node.js programs against a test tenant."""

import asyncio
import os
import subprocess

from scripts.generate.typescript import PACKAGE_DIRECTORY

TSC = PACKAGE_DIRECTORY / "node_modules/.bin/tsc"


def build_environment(api):
    return os.environ | {"TOCSIN_URL": api.stack.settings.public_url, "TOCSIN_API_KEY": api.key}


async def run_command(*command, **options):
    """Return the standard output of `command`, which must succeed. The services keep running meanwhile."""
    result = await asyncio.to_thread(subprocess.run, command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
