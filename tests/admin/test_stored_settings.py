import pytest


@pytest.mark.parametrize("stored", [{"retention": "6m"}, {"retention": "0s"}, {"future_setting": 1}])
async def test_patch_succeeds_over_settings_stored_by_another_version(api, stored):
    await api.patch("/v1/settings", {"digest_day": "fri"})
    await api.stack.runtimes["admin"].db.execute(
        "UPDATE settings SET overrides = overrides || $2 WHERE tenant = $1", api.tenant, stored
    )
    settings = await api.patch("/v1/settings", {"time_zone": "Europe/Lisbon"})
    assert (settings["digest_day"], settings["retention"]) == ("fri", "30d")
    await api.patch("/v1/settings", {"retention": "6m"}, status=400)
