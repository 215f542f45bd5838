"""A defect in a plug-in provider fails one attempt and has no other effect."""

import pytest

from tests.sender.faulty_plugins import DEFECTIVE, SECRET
from tocsin_sender.providers import load_provider_types


@pytest.fixture(autouse=True)
def install_plugins(tmp_path, monkeypatch):
    names = [*DEFECTIVE, "CloseRaises", "CloseHangs", "Missing"]
    entries = "".join(f"{name.lower()} = tests.sender.faulty_plugins:{name}\n" for name in names)
    (distribution := tmp_path / "faulty-1.dist-info").mkdir()
    (distribution / "METADATA").write_text("Name: faulty\nVersion: 1\n")
    (distribution / "entry_points.txt").write_text(f"[tocsin.providers]\n{entries}")
    monkeypatch.syspath_prepend(tmp_path)
    load_provider_types.cache_clear()
    yield
    load_provider_types.cache_clear()


def define_plugin(name):
    return {"channel": "sms", "type": name.lower(), "retry": {"attempts": 1}, "settings": {"timeout": "1s"}}


@pytest.mark.parametrize("name", DEFECTIVE)
async def test_plugin_defect_is_recorded_as_failed_attempt(tenant, name):
    await tenant.put("/v1/providers/plugin", define_plugin(name))
    message_id = await tenant.send("sms", extra={"opted_out_of": ["+15005550006"]})
    await tenant.wait_for_status(await tenant.send("console"), "sent")
    await tenant.wait_for_status(message_id, "failed", attempts=1)
    [attempt] = tenant.list_attempts(message_id)
    assert name in attempt.error and SECRET not in attempt.error
    assert await tenant.count_rows() == 0


@pytest.mark.parametrize("name", ["CloseRaises", "CloseHangs"])
async def test_defect_in_close_does_not_affect_next_message(tenant, name):
    await tenant.put("/v1/providers/plugin", define_plugin(name))
    await tenant.wait_for_status(await tenant.send("sms"), "sent")
    await tenant.delete("/v1/providers/plugin")
    assert (await tenant.wait_for_status(await tenant.send("sms"), "sent")).provider == "sandbox"


async def test_saving_unimportable_plugin_returns_400(tenant):
    problem = await tenant.put("/v1/providers/plugin", define_plugin("Missing"), status=400)
    assert "AttributeError" in str(problem)
