import stat
from contextlib import asynccontextmanager
from urllib.parse import urlsplit

import asyncpg
import pytest

from tocsin_local import postgres
from tocsin_local.errors import ProgramUnavailableError
from tocsin_local.supervisor import run_supervisor


@asynccontextmanager
async def connect_to_local_postgres(directory):
    with run_supervisor(directory) as supervisor:
        url = postgres.start_postgres(supervisor)
        supervisor.wait_until_ready()
        connection = await asyncpg.connect(url)
        yield url, connection
        await connection.close()


async def test_data_survives_restart_and_parent_directory_stays_private(tmp_path):
    parent_directory = tmp_path / "my home"
    parent_directory.mkdir(mode=0o700)
    async with connect_to_local_postgres(parent_directory / "data") as (_, database):
        await database.execute("CREATE TABLE note AS SELECT 'Grüße 🔔' AS text")
    # Simulate a reboot: the PID in the lock file now belongs to another process.
    (parent_directory / "data/postgres/data/postmaster.pid").write_text("1\n")

    async with connect_to_local_postgres(parent_directory / "data") as (url, database):
        assert await database.fetchval("SELECT text FROM note") == "Grüße 🔔"
        assert [await database.fetchval(f"SHOW {name}") for name in ("fsync", "synchronous_commit")] == [
            "on"
        ] * 2
        with pytest.raises(asyncpg.InvalidPasswordError):
            await asyncpg.connect(url.replace(urlsplit(url).password, "wrong"))
    assert stat.S_IMODE(parent_directory.stat().st_mode) == 0o700


def test_data_directory_requires_original_major_version(tmp_path, monkeypatch):
    def fail_download(package, version):
        raise ProgramUnavailableError(f"{package} {version}")

    monkeypatch.setattr(postgres, "install_conda_package", fail_download)
    (tmp_path / "postgres/data").mkdir(parents=True)
    (tmp_path / "postgres/data/PG_VERSION").write_text("99\n")

    with (
        run_supervisor(tmp_path) as supervisor,
        pytest.raises(ProgramUnavailableError, match="postgresql 99"),
    ):
        postgres.start_postgres(supervisor)
