"""The baseline system: baseline/pipeline.py on gunicorn, Celery, Redis and the same PostgreSQL as Tocsin."""

import os
import shutil
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import asyncpg

from benchmarks.harness.sink import SinkProcess
from benchmarks.harness.workloads import RECIPIENT_COUNT, BenchmarkTrigger
from tocsin_local.cache import install_conda_package
from tocsin_local.ports import HOST, is_listening
from tocsin_local.postgres import start_postgres
from tocsin_local.supervisor import Program, Supervisor, Tier

PIPELINE_DIRECTORY = Path(__file__).parents[1] / "baseline"
PYTHON = Path(__file__).parents[2] / ".venv/baseline/bin/python"

# The worker's concurrency and prefetch multiplier are tuned for two CPU cores.
WORKER = "-m celery -A pipeline.tasks worker -P prefork -c 3 --prefetch-multiplier 16 -l WARNING"
WORKER_QUIET = "--without-gossip --without-mingle --without-heartbeat"
API = "-m gunicorn --threads 4 --keep-alive 75 pipeline:api"

SCHEMA = f"""
CREATE TABLE recipient (id text PRIMARY KEY, name text NOT NULL, enabled boolean NOT NULL);
INSERT INTO recipient SELECT 'u' || i, 'User ' || i, true FROM generate_series(0, {RECIPIENT_COUNT - 1}) i;
CREATE TABLE notification (
    id text PRIMARY KEY, recipient text NOT NULL, payload jsonb NOT NULL,
    status text NOT NULL, updated_at timestamptz NOT NULL DEFAULT now());
ANALYZE recipient;
"""


@dataclass
class CelerySystem:
    supervisor: Supervisor
    http: aiohttp.ClientSession
    database: asyncpg.Pool[asyncpg.Record]

    async def submit_triggers(self, triggers: Sequence[BenchmarkTrigger]) -> None:
        body = [
            {"id": trigger.reference, "to": trigger.recipient, "data": trigger.data} for trigger in triggers
        ]
        async with self.http.post("/trigger", json=body) as response:
            await response.read()

    async def count_recorded(self) -> int:
        return int(await self.database.fetchval("SELECT count(*) FROM notification WHERE status = 'sent'"))

    def get_pids(self) -> dict[str, int]:
        return self.supervisor.data_directory.read_json("pids.json")


@asynccontextmanager
async def run_celery_system(supervisor: Supervisor, sink: SinkProcess) -> AsyncIterator[CelerySystem]:
    database_url, port = start_postgres(supervisor), supervisor.data_directory.allocate_port("api")
    environment = os.environ | {
        "DATABASE_URL": database_url,
        "REDIS_URL": _start_redis(supervisor),
        "SINK_URL": f"{sink.url}/deliver",
    }
    supervisor.wait_until_ready()
    options = {"cwd": PIPELINE_DIRECTORY, "env": environment}
    worker = [str(PYTHON), *WORKER.split(), *WORKER_QUIET.split()]
    api = [str(PYTHON), *API.split(), "--bind", f"{HOST}:{port}"]
    # The worker has no port for a readiness check, so it counts as ready immediately. The warm-up burst
    # finishes only after the worker has started.
    supervisor.start(Program("worker", worker, lambda: True, options=options))
    supervisor.start(
        Program("api", api, lambda: is_listening(port), stop_signal=signal.SIGINT, options=options)
    )
    supervisor.wait_until_ready()
    async with (
        asyncpg.create_pool(database_url, min_size=1) as database,
        aiohttp.ClientSession(f"http://{HOST}:{port}", raise_for_status=True) as http,
    ):
        await database.execute(SCHEMA)
        yield CelerySystem(supervisor, http, database)


def _start_redis(supervisor: Supervisor) -> str:
    redis = shutil.which("redis-server") or install_conda_package("redis-server", "8") / "bin/redis-server"
    port = supervisor.data_directory.allocate_port("redis")
    command = [redis, "--bind", HOST, "--port", str(port), "--appendonly", "yes", "--save", ""]
    options = {"cwd": supervisor.data_directory.path}
    supervisor.start(Program("redis", command, lambda: is_listening(port), Tier.STORAGE, options=options))
    return f"redis://{HOST}:{port}/0"
