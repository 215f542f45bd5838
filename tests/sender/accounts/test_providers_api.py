"""The /v1/providers routes, and the restrictions that apply in production."""

import pytest

from tests.providers.support.vendor_server import API_KEY
from tests.sender.harness import SenderTenant, run_sender
from tests.support.sinks import ScriptedResponse, build_smtp_provider
from tests.support.stack import wait_until
from tocsin_events.control import DefinitionChanged
from tocsin_sender.accounts.startup_check import find_configuration_errors

SMTP = {"host": "mail.example.test", "from": "hi@acme.test"}


@pytest.fixture(scope="module")
async def production(postgres):
    async with run_sender(postgres, env="production") as stack:
        yield stack


async def test_credentials_are_encrypted_and_not_returned(tenant, vendors):
    saved = await tenant.save_provider(vendors, "twilio", "sms")
    assert saved == await tenant.get("/v1/providers/main") == (await tenant.get("/v1/providers"))["items"][0]
    assert saved["secrets"] == ["auth_token"] and API_KEY not in str(saved)
    rows = await tenant.stack.runtimes["sender"].db.fetch("SELECT * FROM providers")
    assert API_KEY not in str([tuple(row) for row in rows])


async def test_providers_are_isolated_by_tenant(tenant, vendors):
    await tenant.save_provider(vendors, "twilio", "sms")
    other = await SenderTenant.create(tenant.stack)
    await other.get("/v1/providers/main", status=404)
    await other.delete("/v1/providers/main", status=404)
    await other.post("/v1/providers/main/test", {"to": "+442079460123"}, status=404)
    message_id = await other.send("sms")
    assert (await other.wait_for_status(message_id, "sent")).provider == "sandbox"
    assert (await other.get(f"/v1/sandbox/{message_id}"))["recipient"] == "ana"
    await tenant.get(f"/v1/sandbox/{message_id}", status=404)


async def test_web_push_provider_returns_public_key(tenant, vendors):
    assert len((await tenant.save_provider(vendors, "web_push", "web_push"))["public_key"]) == 87


@pytest.mark.parametrize(
    ("change", "field", "advice"),
    [
        ({"type": "smpt"}, "type", "did you mean 'smtp'"),
        ({"channel": "sms"}, "channel", "sends email"),
        ({"channel": "in_app"}, "channel", "needs no provider"),
        ({"settings": {"from": "hi@acme.test"}}, "settings.host", "required"),
        ({"settings": SMTP | {"pasword": "hunter2"}}, "settings.pasword", "unknown field"),
        ({"rate_limit": "50 a second"}, "rate_limit", "50/s"),
        ({"retry": {"first_delay": "1h", "max_delay": "1m"}}, "retry", "cannot be less"),
    ],
)
async def test_invalid_provider_is_rejected_with_field_error(tenant, change, field, advice):
    body = {"channel": "email", "type": "smtp", "settings": SMTP} | change
    problem = await tenant.put("/v1/providers/main", body, status=400)
    assert advice in problem["errors"][field][0] and "hunter2" not in str(problem)


async def test_provider_test_route_returns_outcome(tenant, vendors):
    await tenant.save_provider(vendors, "resend", "email")
    vendors.queue_responses(ScriptedResponse(401, {"message": f"{API_KEY} is not valid"}))
    rejected, accepted = [
        await tenant.post("/v1/providers/main/test", {"to": "a@example.test"}) for _ in "12"
    ]
    assert (
        rejected["outcome"] == "rejected" and "401" in rejected["error"] and API_KEY not in rejected["error"]
    )
    assert accepted == {"outcome": "accepted", "error": None, "provider_message_id": "re1"}


async def test_production_has_no_sandbox(production):
    tenant = await SenderTenant.create(production)
    failed = await tenant.wait_for_status(await tenant.send("sms"), "failed", attempts=0)
    assert "`channel: sms`" in failed.reason
    await tenant.get("/v1/sandbox", status=404)


async def test_production_blocks_private_addresses(production, sink, smtp_server):
    tenant = await SenderTenant.create(production)
    await tenant.put("/v1/providers/mail", build_smtp_provider(smtp_server))
    for message_id in (await tenant.send("webhook", sink.url), await tenant.send("email")):
        assert "TOCSIN_OUTBOUND__ALLOW" in (await tenant.wait_for_status(message_id, "failed")).reason
    assert not sink.received and not smtp_server.connections


@pytest.mark.parametrize(
    ("type", "settings", "field"),
    [
        ("smtp", SMTP | {"tls": "none"}, "tls"),
        ("resend", {"from": "a@b.test", "api_key": "k", "base_url": "http://mail.example.test"}, "base_url"),
    ],
)
async def test_production_rejects_plaintext_transport(production, type, settings, field):
    tenant = await SenderTenant.create(production)
    body = {"channel": "email", "type": type, "settings": settings}
    assert [*(await tenant.put("/v1/providers/main", body, status=400))["errors"]] == [f"settings.{field}"]


async def test_startup_check_reports_channel_without_provider(production):
    tenant, runtime = await SenderTenant.create(production), production.runtimes["sender"]
    body = {"steps": [{"channel": channel} for channel in ("sms", "webhook", "in_app")]}
    await production.emit(
        DefinitionChanged(tenant=tenant.tenant, kind="workflow", name="code", version=1, body=body)
    )
    [error] = await wait_until(lambda: find_configuration_errors(runtime))
    assert f"tenant {tenant.tenant}: the workflow code sends sms" in error
    await tenant.put("/v1/providers/off", {"channel": "sms", "type": "disabled"})
    assert await find_configuration_errors(runtime) == []
