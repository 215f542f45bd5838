"""The upgrade of a data directory in which the previous release left pending work."""

import asyncio
import json
import re
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from tests.docs.test_examples import parse_code_blocks
from tests.support.processes import UpProcess
from tests.support.stack import TenantApi
from tests.upgrade.mock_providers import serve_mock_providers
from tests.upgrade.scenario import CAMPAIGN_SIZE, UpgradeScenario
from tests.upgrade.unconsumed_records import UNCONSUMED_REFERENCES, prepare_cluster_shutdown

pytestmark = pytest.mark.timeout(900)


def install_plugin_example(release, directory):
    """Install the provider plug-in from the release's manual, as the type `pager`."""
    blocks = parse_code_blocks(release.checkout / "docs/providers.md")
    [source] = [block.text for block in blocks if "class Pager(" in block.text]
    metadata_directory = directory / "acme_pager-1.0.dist-info"
    metadata_directory.mkdir(parents=True)
    (directory / "acme_pager.py").write_text(source)
    (metadata_directory / "METADATA").write_text("Name: acme-pager\nVersion: 1.0\n")
    (metadata_directory / "entry_points.txt").write_text("[tocsin.providers]\npager = acme_pager:Pager\n")


async def leave_pending_work(up, scenario, is_cluster):
    await scenario.create_tenant()
    await scenario.create_credentials_and_restrictions()
    await scenario.create_pending_work()
    if is_cluster:
        async with prepare_cluster_shutdown(up, scenario) as shutdown:
            await scenario.start_timers()
            await shutdown.stop_services()
    else:
        await scenario.start_timers()
        assert (await scenario.api.get("/v1/campaigns/sale"))["status"] == "running"
    assert await asyncio.to_thread(up.stop) == 0
    scenario.assert_work_is_pending(*UNCONSUMED_REFERENCES if is_cluster else ())


def read_with_released_client(release, up, api_key):
    credentials = {"TOCSIN_API_KEY": api_key, "TOCSIN_ADMIN_KEY": up.credentials["admin_key"]}
    command = [release.executable, "-P", Path(__file__).with_name("released_client.py")]
    return json.loads(subprocess.check_output(command, env=up.env | credentials | {"TOCSIN_URL": up.url}))


def list_logged_errors(up):
    logs = [up.output, *(path.read_text() for path in up.data_directory.path.glob("logs/*.log"))]
    return re.findall(r'^(?:.*"level": ?"(?:error|critical)".*|Traceback .*)$', "\n".join(logs), re.MULTILINE)


@pytest.mark.parametrize("arguments", [[], ["--cluster"]], ids=["standalone", "cluster"])
async def test_pending_work_is_delivered_once_after_upgrade(release, tmp_path, arguments):
    install_plugin_example(release, tmp_path / "plugins")
    up = UpProcess(tmp_path, *arguments, env={"PYTHONPATH": str(tmp_path / "plugins")})
    is_cluster = "--cluster" in arguments
    async with (
        serve_mock_providers() as providers,
        httpx.AsyncClient(base_url=up.url, trust_env=False, timeout=30) as http,
    ):
        with closing(up):
            up.command[0] = release.executable
            await asyncio.to_thread(up.start)
            released_credentials = up.credentials
            admin = TenantApi(SimpleNamespace(http=http), "", released_credentials["admin_key"])
            scenario = UpgradeScenario(admin, providers)
            await leave_pending_work(up, scenario, is_cluster)

            # `tocsin up` migrates the tables and creates the new topics.
            up.command[0] = sys.executable
            await asyncio.to_thread(up.start)
            assert released_credentials.items() <= up.credentials.items()
            await scenario.verify_credentials_and_restrictions()
            await scenario.release_pending_work()
            if not is_cluster:
                await admin.put("/v1/clock", {"now": (datetime.now(UTC) + timedelta(minutes=3)).isoformat()})
            await scenario.wait_until_finished()
            await scenario.verify_history()

            item_counts = await asyncio.to_thread(read_with_released_client, release, up, scenario.api.key)
            assert item_counts["messages"] > CAMPAIGN_SIZE
            assert item_counts["inbox"] == scenario.expected_inbox_texts.total()
            assert await asyncio.to_thread(up.stop) == 0
        scenario.verify_calls()
    assert list_logged_errors(up) == []
