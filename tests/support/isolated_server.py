"""Run Tocsin in a process that has no DNS and can connect only to its database.

Use it for input that names external hosts: fuzzed requests, and the manual's examples.
"""

import asyncio
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import urlsplit

import httpx

from tests.support.network_restriction import restrict_network
from tests.support.stack import TenantApi, create_migrated_database, wait_until
from tocsin_cli.server import runner
from tocsin_local.ports import HOST, find_free_port, is_http_ok
from tocsin_runtime.security.tokens import TokenSigner
from tocsin_runtime.settings import Settings


class IsolatedServer:
    def __init__(self, url, http, keys, log):
        self.url, self.http, self.keys, self.log = url, http, keys, log
        self.admin = TenantApi(self, "", keys.issue_admin_key())

    async def create_tenant(self, id):
        await self.admin.put(f"/v1/tenants/{id}", {"name": id})
        api_key = await self.admin.post("/v1/keys", {"tenant": id, "scopes": ["trigger", "read", "manage"]})
        return TenantApi(self, id, api_key["key"])


@asynccontextmanager
async def run_isolated_server(postgres, directory):
    port, key, log = find_free_port(), "0123456789abcdef" * 2, directory / "tocsin.log"
    url = f"http://{HOST}:{port}"
    settings = {
        "env": "development",
        "database_url": await create_migrated_database(postgres),
        "secret_key": key,
        "public_url": url,
        "port": str(port),
    }
    env = {f"TOCSIN_{name.upper()}": value for name, value in settings.items()}
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            cwd=Path(__file__).parents[2],
            env=env,
            stdout=output,
            stderr=output,
        )
    try:
        await wait_until(lambda: process.poll() is not None or is_http_ok(port, "/readyz"), 120)
        assert process.poll() is None, log.read_text()
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=30) as http:
            yield IsolatedServer(url, http, TokenSigner(Settings(secret_key=key)), log)
    finally:
        process.kill()
        process.wait()


async def _serve_with_restricted_network():
    settings = Settings()
    database = urlsplit(settings.database_url)
    restrict_network((database.hostname, database.port), (HOST, database.port))
    await runner.migrate_services(settings)
    await runner.serve_services(settings, runner.SERVICES)


if __name__ == "__main__":
    asyncio.SelectorEventLoop().run_until_complete(_serve_with_restricted_network())
