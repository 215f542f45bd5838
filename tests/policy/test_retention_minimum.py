"""A retention below one hour is rejected, and one that version 0.1.0 stored is ignored."""

from datetime import timedelta

import pytest

from tests.support.stack import wait_until
from tocsin_events import ids
from tocsin_events.control import DefinitionChanged
from tocsin_policy.tables import WorkspaceRow
from tocsin_runtime.privacy.retention import fetch_retention_periods


@pytest.mark.parametrize(("method", "path"), [("PATCH", "/v1/settings"), ("PUT", "/v1/workspaces/acme")])
async def test_retention_below_one_hour_is_rejected(api, method, path):
    for retention in ("6m", "0d", "59m59s"):
        problem = await api.call(method, path, {"retention": retention}, status=400)
        [message] = problem["errors"]["retention"]
        assert "`m` means minutes" in message
        assert "0 does not mean unlimited" in message
    assert (await api.call(method, path, {"retention": "60m"}))["retention"] == "1h"


async def test_stored_retention_below_one_hour_is_read_as_unset(api):
    bodies = {
        ("workspace", "group"): {"retention": "50d"},
        ("workspace", "team"): {"retention": "0s", "parent": "group"},
        ("settings", ""): {"retention": "6m", "digest_day": "fri"},
    }
    for (kind, name), body in bodies.items():
        await api.stack.emit(
            DefinitionChanged(
                tenant=api.tenant, kind=kind, name=name, version=ids.get_current_timestamp(), body=body
            )
        )
    runtime = api.stack.runtimes["policy"]

    async def has_settings():
        return (await runtime.definitions.get_settings(runtime.db, api.tenant)).digest_day == "fri"

    await wait_until(has_settings)
    async with runtime.transaction() as tx:
        await tx.upsert(WorkspaceRow(tenant=api.tenant, id="team", parent="group", body={"retention": "0s"}))
        actual = await fetch_retention_periods(tx, [(api.tenant, None), (api.tenant, "team")])
    assert actual == {(api.tenant, None): timedelta(days=30), (api.tenant, "team"): timedelta(days=50)}
    assert (await api.get("/v1/workspaces/team")).get("retention") is None
