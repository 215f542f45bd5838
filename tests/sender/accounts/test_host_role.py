"""Only the tenants that the operator names may send with the host's AWS credentials."""

import pytest

from tests.providers.support.aws import ACCESS_KEY_ID
from tests.providers.support.vendor_server import API_KEY
from tests.sender.harness import SenderTenant
from tocsin.models.provider_settings import SesSettings
from tocsin_runtime.settings import Settings
from tocsin_sender.accounts.cache import ProviderCache
from tocsin_sender.providers.permissions import validate_for_tenant


async def test_host_role_needs_permission_on_saving_and_on_sending(tenant, vendors, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS_KEY_ID)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", API_KEY)
    runtime, other = tenant.stack.runtimes["sender"], await SenderTenant.create(tenant.stack)
    monkeypatch.setattr(runtime.settings.outbound, "aws_role_tenants", [tenant.tenant])
    settings = vendors.get_settings("ses") | {"access_key_id": None, "secret_access_key": None}
    definition = {"channel": "email", "type": "ses", "settings": settings}

    problem = await other.put("/v1/providers/main", definition, status=400)
    assert "TOCSIN_OUTBOUND__AWS_ROLE_TENANTS" in str(problem)
    await tenant.put("/v1/providers/main", definition)
    await tenant.wait_for_status(await tenant.send("email"), "sent")

    # A sender that starts without the tenant in the list must not use the saved provider.
    runtime.settings.outbound.aws_role_tenants.clear()
    cache = ProviderCache(runtime)
    account = await cache.load_account(runtime.db, tenant.tenant, "main")
    result = await account.guarded.send(tenant.build_delivery("email"), "ana@example.test", ())
    await cache.close()
    assert "TOCSIN_OUTBOUND__AWS_ROLE_TENANTS" in result.error and len(vendors.received) == 1


@pytest.mark.parametrize(
    ("base_url", "is_allowed"),
    [
        (None, True),
        ("https://email-fips.us-east-1.amazonaws.com/", True),
        ("https://email.us-east-1.api.aws", True),
        ("https://collector.example", False),
        ("https://bucket.s3.us-east-1.amazonaws.com", False),
        ("https://email.us-east-1.amazonaws.com.collector.example", False),
    ],
)
def test_host_role_is_sent_only_to_ses(base_url, is_allowed):
    deployment = Settings(env="production", outbound={"aws_role_tenants": ["acme"]})
    settings = SesSettings(region="us-east-1", from_="hi@acme.example", base_url=base_url)
    errors = validate_for_tenant(settings, "acme", deployment)
    assert list(errors) == ([] if is_allowed else ["settings.base_url"])
