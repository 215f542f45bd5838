"""Generate the migration that updates a service's schema to match its declared tables.

python -m scripts.new_migration SERVICE|runtime "Description"
"""

import asyncio
import subprocess
import sys
from functools import partial

from alembic import command

from tests.support.infrastructure import run_postgres
from tocsin_cli.server.runner import load_services
from tocsin_runtime.migrations import alembic, list_histories, migrate_schemas
from tocsin_runtime.settings import Settings


async def write_migration(url: str, name: str, message: str) -> None:
    [service] = load_services(["admin" if name == "runtime" else name])
    history = list_histories(service)[0 if name == "runtime" else 1]
    history.directory.mkdir(parents=True, exist_ok=True)
    await migrate_schemas(Settings(database_url=url), [service])
    revision_id = f"{int(history.head or 0) + 1:04}"
    create_revision = partial(command.revision, message=message, autogenerate=True, rev_id=revision_id)
    await alembic.run_alembic(url, service.name, history, create_revision)
    for action in (["check", "--fix"], ["format"]):
        subprocess.run([sys.executable, "-m", "ruff", *action, "-q", history.directory], check=False)


if __name__ == "__main__":
    with run_postgres() as database_url:
        asyncio.run(write_migration(database_url, *sys.argv[1:3]))
