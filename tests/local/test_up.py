import json
import signal
import socket
import stat
import subprocess

import pytest

from tests.local.smoke_scenario import DEAL, assert_delivered_on_all_channels
from tests.support.processes import UpProcess, is_running, run_tocsin_up, wait_until_sync
from tocsin_cli.up.credentials import write_credentials
from tocsin_local.ports import HOST, is_port_free
from tocsin_runtime.settings import Settings


@pytest.fixture(scope="module")
def up(tmp_path_factory):
    """Run `tocsin up --demo`. Tests may restart it, but must leave it running."""
    with run_tocsin_up(tmp_path_factory.mktemp("up"), "--demo") as up:
        # Read credentials.json immediately, because scripts expect it to exist once /readyz returns 200.
        up.first_credentials = up.credentials
        wait_until_sync(lambda: "/v1/inbox/ana" in up.output)
        up.first_output = up.output
        up.command.remove("--demo")
        yield up


def list_inbox_texts(up):
    with up.create_client() as api:
        return [item["text"] for item in api.get("/v1/inbox/ana").json().get("items", [])]


def test_credentials_file_is_private_and_exists_when_ready(up):
    assert set(up.first_credentials) == {"url", "admin_key", "api_key"}
    assert up.first_credentials["url"] == up.url
    for name in ("credentials.json", "secrets.json"):
        assert stat.S_IMODE((up.data_directory.path / name).stat().st_mode) == 0o600


def test_demo_prints_notification_and_working_curl_command(up):
    assert '"Order A-1001 is on its way." is in her inbox' in up.first_output
    assert '"Order A-1001 is on its way" is in the sandbox' in up.first_output

    command = up.first_output.split("second terminal:")[1].split("\n\n")[0]
    response = subprocess.check_output(command, shell=True, env=up.env | {"no_proxy": HOST})

    assert json.loads(response)["duplicate"] is False
    wait_until_sync(lambda: "Order A-1002 is on its way." in list_inbox_texts(up))


async def test_trigger_is_delivered_on_all_channels(up):
    with up.create_client() as api:
        async with assert_delivered_on_all_channels(api):
            response = api.post("/v1/trigger", json={"workflow": "deal-won", "to": ["ida"], "data": DEAL})
            assert response.status_code == 202


def test_second_instance_on_same_data_directory_is_rejected(up):
    second = subprocess.run(up.command, env=up.env, capture_output=True, text=True)

    assert second.returncode == 1
    assert f"already running from {up.data_directory.path} (process {up.process.pid})" in second.stderr
    assert is_running(up.pids["postgres"])


def test_port_in_use_is_reported(tmp_path):
    up = UpProcess(tmp_path)
    with socket.create_server((HOST, up.port)):
        up.spawn()
        assert up.process.wait(60) == 1
    assert f"{HOST}:{up.port}: address already in use" in up.output


def test_invalid_setting_is_reported_and_processes_are_stopped(tmp_path):
    up = UpProcess(tmp_path, env={"TOCSIN_ENV": "prod"})
    up.spawn()

    assert up.process.wait(60) == 1
    assert "TOCSIN_ENV" in up.output
    assert "Traceback" not in up.output
    assert up.pids == {}


def test_defaults_do_not_override_settings_file(tmp_path):
    file = tmp_path / "tocsin.env"
    file.write_text("TOCSIN_SECRET_KEY=short\n")
    up = UpProcess(tmp_path, env={"TOCSIN_SETTINGS_FILE": str(file)})
    up.spawn()

    assert up.process.wait(60) == 1
    assert "set TOCSIN_SECRET_KEY to at least 32" in up.output


def test_delivery_resumes_after_postgresql_is_killed(up):
    up.kill("postgres")

    trigger = {"workflow": "order-shipped", "to": ["ana"], "data": {"order": "B-1"}, "idempotency_key": "k"}
    with up.create_client() as api:
        wait_until_sync(lambda: api.post("/v1/trigger", json=trigger).status_code == 202)
    wait_until_sync(lambda: "Order B-1 is on its way." in list_inbox_texts(up))


def test_signal_during_startup_stops_all_processes(tmp_path):
    up = UpProcess(tmp_path)
    up.spawn()
    postgres = wait_until_sync(lambda: up.pids.get("postgres"))

    assert up.stop() == 0
    assert not is_running(postgres)


def test_sigint_stops_processes_and_restart_preserves_keys_and_data(up):
    postgres = up.pids["postgres"]

    assert up.stop(signal.SIGINT) == 0

    assert "Traceback" not in up.output
    assert not is_running(postgres)
    assert is_port_free(up.port)
    up.start()
    assert up.credentials == up.first_credentials
    assert "Order A-1001 is on its way." in list_inbox_texts(up)


def test_restart_after_sigkill_stops_orphans(up):
    orphan = up.pids["postgres"]
    up.stop(signal.SIGKILL)

    up.start()

    assert not is_running(orphan)
    assert "Order A-1001 is on its way." in list_inbox_texts(up)


def test_startup_replaces_revoked_key_and_tolerates_deleted_tenant(up):
    settings = Settings(port=up.port, secret_key=up.data_directory.get_secret("secret_key"))
    with up.create_client("admin_key") as admin:
        [key] = admin.get("/v1/keys").json()["items"]
        admin.delete(f"/v1/keys/{key['id']}").raise_for_status()
        write_credentials(up.data_directory, settings)
        assert up.credentials["api_key"] != up.first_credentials["api_key"]

        admin.delete("/v1/tenants/default").raise_for_status()
        write_credentials(up.data_directory, settings)
        assert set(up.credentials) == {"url", "admin_key"}
