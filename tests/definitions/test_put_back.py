"""Putting back the body of a GET, and keeping stored secrets."""

import pytest

from tocsin.models.base import KEEP
from tocsin_sender.accounts.cache import ProviderCache
from tocsin_sender.tables import ProviderRow

SMTP = {"host": "127.0.0.1", "from": "hi@example.test", "username": "acme", "password": "hunter2"}
PROVIDER = {"channel": "email", "type": "smtp", "settings": SMTP}
DEFINITIONS = {
    "settings": {"digest_day": "fri"},
    "workspaces/acme": {"name": "Acme"},
    "categories/deals": {"title": "Deals"},
    "layouts/footer": {"text": "Bye"},
    "templates/note": {"channels": {"sms": {"text": "Hi"}}},
    "branding": {"footer": "Ours"},
    "branding?workspace=acme": {"footer": "Acme"},
    "providers/mail": PROVIDER,
    "workflows/note": {"steps": [{"channel": "sms"}]},
    "preferences": {"digest": "daily"},
    "workspaces/acme/preferences": {"channels": {"sms": False}},
    "status-webhooks/crm": {"url": "http://127.0.0.1:9/"},
    "segments/all": {"filter": "true"},
    "campaigns/spring": {"workflow": "note", "segment": "all"},
}


async def read_secrets(api):
    runtime = api.stack.runtimes["sender"]
    row = await runtime.db.fetchrow("SELECT * FROM providers WHERE tenant = $1", api.tenant)
    return runtime.get_component(ProviderCache).decrypt_secrets(ProviderRow(**row))


async def test_body_of_every_get_can_be_put_back(api):
    for name, body in DEFINITIONS.items():
        await api.put(path := f"/v1/{name}", body)
        saved = await api.get(path)
        await api.put(path, saved)
        assert await api.get(path) == saved
        await api.put(path, saved | {"verison": 1}, status=400)
    assert await read_secrets(api) == {"password": "hunter2"}
    assert not (await api.put("/v1/templates/copy", await api.get("/v1/templates/welcome")))["built_in"]


async def test_workspace_branding_cannot_replace_the_tenants_by_mistake(api):
    saved = await api.put("/v1/branding", {"footer": "Acme"}, workspace="acme")
    assert "?workspace=" in (await api.put("/v1/branding", saved, status=400))["detail"]


async def test_secret_is_kept_only_on_request(api):
    await api.put("/v1/providers/mail", PROVIDER)
    settings = SMTP | {"password": KEEP, "from": "new@example.test", "tls": "starttls"}
    await api.put("/v1/providers/mail", PROVIDER | {"priority": 5, "settings": settings})
    assert await read_secrets(api) == {"password": "hunter2"}

    problem = await api.put("/v1/providers/other", PROVIDER | {"settings": settings}, status=400)
    assert "needs a stored secret" in problem["errors"]["settings.password"][0]
    problem = await api.put(
        "/v1/providers/mail", PROVIDER | {"settings": settings | {"username": KEEP}}, status=400
    )
    assert [*problem["errors"]] == ["settings.username"]
    await api.put("/v1/providers/mail", PROVIDER | {"settings": {"host": "127.0.0.1", "from": SMTP["from"]}})
    assert await read_secrets(api) == {}


PUSH = {
    "channel": "push",
    "type": "http_push",
    "settings": {"url": "http://127.0.0.1:9/", "api_key": "hunter2"},
}
RESEND = {
    "channel": "email",
    "type": "resend",
    "settings": {"from": SMTP["from"], "api_key": "hunter2", "base_url": "http://127.0.0.1:9"},
}


@pytest.mark.parametrize(
    ("provider", "secret_name", "change"),
    [
        (PROVIDER, "password", {"host": "127.0.0.2"}),
        (PROVIDER, "password", {"port": 10}),
        (PROVIDER, "password", {"tls": "none"}),
        (RESEND, "api_key", {"base_url": "http://127.0.0.1:10"}),
        (PUSH, "api_key", {"url": "http://127.0.0.1:10/"}),
    ],
)
async def test_kept_secret_cannot_be_redirected(api, provider, secret_name, change):
    saved = await api.put("/v1/providers/main", provider)
    explicit = provider | {"settings": provider["settings"] | change | {secret_name: KEEP}}
    for body in explicit, saved | {"settings": saved["settings"] | change}:
        problem = await api.put("/v1/providers/main", body, status=400)
        assert (
            f"changing settings.{next(iter(change))} requires"
            in problem["errors"][f"settings.{secret_name}"][0]
        )
    assert await api.get("/v1/providers/main") == saved
    await api.put("/v1/providers/main", provider | {"settings": provider["settings"] | change})


async def test_kept_secret_cannot_move_to_another_provider_type(api):
    saved = await api.put("/v1/providers/main", RESEND)
    assert (
        "changing type"
        in (await api.put("/v1/providers/main", saved | {"type": "sendgrid"}, status=400))["detail"]
    )


async def test_etag_does_not_confirm_a_secret_guessed_in_another_tenant(api):
    tenants = [api, await api.stack.create_tenant()]
    responses = [await tenant.request("PUT", "/v1/providers/mail", json=PROVIDER) for tenant in tenants]
    assert responses[0].headers["ETag"] != responses[1].headers["ETag"]
