import asyncio
import json
import secrets
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from tests.support.stack import run_stack, wait_until
from tocsin_events.control import Erasure
from tocsin_runtime.security.tokens import TokenSigner
from tocsin_runtime.settings import Settings
from tocsin_runtime.validation.merge_patch import apply_merge_patch

VECTORS = Path(__file__).parents[3] / "shared/reference/specs/vector-rfc7396-merge-patch.json"


async def create_tenant_with_key(stack, scopes=("trigger", "read", "manage")):
    tenant = f"t{secrets.token_hex(4)}"
    await stack.admin.put(f"/v1/tenants/{tenant}", {"name": "Acme"})
    key = await stack.admin.post("/v1/keys", {"tenant": tenant, "scopes": scopes})
    api = stack.admin.with_key(key["key"])
    api.tenant = tenant
    return api, key


async def test_new_key_works_immediately_and_is_not_listed_with_its_secret(stack):
    api, key = await create_tenant_with_key(stack, ["read"])
    await api.get("/v1/settings")
    await api.patch("/v1/settings", {}, status=403)
    await api.get("/v1/keys", status=403)
    [listed_key] = (await stack.admin.get("/v1/keys", tenant=api.tenant))["items"]
    assert listed_key == {name: value for name, value in key.items() if name != "key"}


async def test_key_creation_rejects_unknown_tenant(stack):
    problem = await stack.admin.post("/v1/keys", {"tenant": "nobody", "scopes": ["read"]}, status=400)
    assert "PUT /v1/tenants" in problem["errors"]["tenant"][0]


async def test_revoked_key_and_its_tokens_are_rejected_by_every_service(stack):
    api, key = await create_tenant_with_key(stack)
    token = (await api.post("/v1/tokens", {"recipient": "ana"}))["token"]
    await stack.admin.delete(f"/v1/keys/{key['id']}")
    await api.get("/v1/settings", status=401)
    for runtime in stack.runtimes.values():
        assert await runtime.definitions.is_revoked(runtime.db, stack.keys.verify(token))
    await stack.admin.get(f"/v1/keys/{key['id']}", status=404)


async def test_tenant_deletion_revokes_keys_erases_data_and_reserves_id(stack):
    api, _ = await create_tenant_with_key(stack)
    await api.patch("/v1/settings", {"time_zone": "Asia/Kolkata"})
    await stack.admin.delete(f"/v1/tenants/{api.tenant}")
    await api.get("/v1/settings", status=401)
    [erasure] = await api.wait_for_events(Erasure)
    assert erasure.recipient is None
    db = stack.runtimes["admin"].db

    async def is_erased():
        return not await db.fetch("SELECT FROM settings WHERE tenant = $1", api.tenant)

    await wait_until(is_erased)
    assert (await stack.admin.get("/v1/keys", tenant=api.tenant))["items"] == []
    await stack.admin.get(f"/v1/tenants/{api.tenant}", status=404)
    await stack.admin.put(f"/v1/tenants/{api.tenant}", {}, status=409)


async def test_application_key_saves_profiles_and_creates_working_tokens(stack):
    api, key = await create_tenant_with_key(stack, ["tokens", "recipients"])
    assert key["scopes"] == ["tokens", "recipients"]
    await api.create_recipient()
    browser = api.with_key((await api.post("/v1/tokens", {"recipient": "ana"}))["token"])
    await browser.patch("/v1/recipients/ana/preferences", {"channels": {"sms": False}})
    assert (await api.get("/v1/recipients/ana/preferences"))["data"] == {"channels": {"sms": False}}


async def test_support_key_retries_failures_but_cannot_discard_them(stack):
    api, _ = await create_tenant_with_key(stack, ["support"])
    assert (await api.post("/v1/failures/retry", {}))["count"] == 0
    for path in ("/v1/failures/discard", "/v1/failures/any/discard"):
        assert "scope manage" in (await api.post(path, {}, status=403))["detail"]


def test_key_and_token_signed_by_version_0_1_0_are_valid():
    signer = TokenSigner(Settings(secret_key="0123456789abcdef" * 2))
    key = signer.verify("tocsin_WyJrMSIsImFjbWUiLFsibWFuYWdlIl1dKYNytvnuOg0nLgVVvL15aR0w")
    assert (key.tenant, key.scopes, key.actor, key.is_tenant_admin) == ("acme", ("manage",), "key:k1", False)
    token = "tocsin_WyJrMSIsImFjbWUiLFtdLCJhbmEiLG51bGwsZmFsc2UsNDEwMjQ0NDgwMF0i3e-Upcpe4z5Xr6eYOj_skt4"
    assert signer.verify(token).actor == "recipient:ana"


async def test_token_lifetime_is_limited_and_token_cannot_create_tokens(api):
    response = await api.post("/v1/tokens", {"recipient": "ana", "workspace": "acme"})
    assert datetime.fromisoformat(response["expires_at"]) - datetime.now(UTC) < timedelta(minutes=61)
    await api.with_key(response["token"]).post("/v1/tokens", {"recipient": "ana"}, status=403)
    await api.post("/v1/tokens", {"recipient": "ana", "expires_after": "2d"}, status=400)
    await api.post("/v1/tokens", {"recipient": "ana", "manage_workspace": True}, status=400)


async def test_concurrent_settings_patches_all_apply_and_replicate(api):
    changes = {"time_zone": "Asia/Kolkata", "digest_day": "fri", "phone_region": "IN", "retention": "7d"}
    await asyncio.gather(*(api.patch("/v1/settings", {name: value}) for name, value in changes.items()))
    assert (await api.get("/v1/settings")).items() >= changes.items()
    await api.patch("/v1/settings", {"digest_day": None})
    for runtime in api.stack.runtimes.values():
        copy = await runtime.definitions.get_settings(runtime.db, api.tenant)
        assert (copy.time_zone, copy.digest_day) == ("Asia/Kolkata", "mon")


@pytest.mark.parametrize("patch", [{"time_zone": "Mars/Base"}, {"timezone": None}, {"origins": ["*"]}])
async def test_invalid_settings_error_names_the_field(api, patch):
    problem = await api.patch("/v1/settings", patch, status=400)
    assert next(iter(problem["errors"])).startswith(next(iter(patch)))


async def test_clock_cannot_move_back_while_work_is_scheduled(api, monkeypatch):
    async def has_scheduled_work():
        return True

    admin, clock = api.stack.admin, api.stack.host.clock
    monkeypatch.setattr(clock, "scheduled_work_checks", [])
    await admin.put("/v1/clock", {"now": "2026-10-28T20:00:00Z"})
    assert (await admin.get("/v1/clock"))["now"].startswith("2026-10-28T20:00")
    clock.scheduled_work_checks.append(has_scheduled_work)
    await admin.put("/v1/clock", {"now": "2026-10-27T20:00:00Z"}, status=409)
    await admin.put("/v1/clock", {"now": "2026-10-29T20:00:00Z"})
    await api.put("/v1/clock", {"now": "2026-10-30T20:00:00Z"}, status=403)


@pytest.mark.parametrize(
    ("env", "expected_text"), [("production", "development"), ("development", "--cluster")]
)
async def test_clock_cannot_be_set_in_production_or_cluster(postgres, env, expected_text):
    async with run_stack(postgres, names=["admin"], env=env) as stack:
        problem = await stack.admin.put("/v1/clock", {"now": "2030-01-01T00:00:00Z"}, status=403)
    assert expected_text in problem["detail"]


@pytest.mark.skipif(not VECTORS.exists(), reason="the examples of RFC 7396 are not on this machine")
def test_merge_patch_matches_rfc_7396_examples():
    for case in json.loads(VECTORS.read_text())["cases"]:
        assert apply_merge_patch(case["original"], case["patch"]) == case["result"]
