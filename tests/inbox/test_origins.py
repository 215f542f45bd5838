from tests.inbox.support import create_recipient_client, deliver_items, list_titles

ALLOWED = {"Origin": "https://app.example.test"}
OTHER = {"Origin": "https://other.example.test"}
CORS_HEADER = "access-control-allow-origin"


async def test_token_is_accepted_only_from_allowed_origins(api):
    await api.patch("/v1/settings", {"origins": ["https://App.example.test:443"]})
    await deliver_items(api, "Hello")
    ana = await create_recipient_client(api)
    rejected = await ana.request("POST", "/v1/inbox/ana/read-all", OTHER)
    assert (rejected.status_code, await list_titles(api, unread=True)) == (403, ["Hello"])
    assert "origins" in rejected.json()["detail"]
    allowed = await ana.request("POST", "/v1/inbox/ana/read-all", ALLOWED)
    assert (allowed.status_code, allowed.headers[CORS_HEADER]) == (200, ALLOWED["Origin"])
    other_tenant = await create_recipient_client(await api.stack.create_tenant())
    assert (await other_tenant.request("GET", "/v1/inbox/ana", ALLOWED)).status_code == 403


async def test_cors_header_is_set_for_invalid_token_but_not_for_api_key(api):
    await api.patch("/v1/settings", {"origins": [ALLOWED["Origin"]]})
    expired = await api.with_key("tocsin_old").request("GET", "/v1/inbox/ana", ALLOWED)
    assert (expired.status_code, CORS_HEADER in expired.headers) == (401, True)
    assert CORS_HEADER not in (await api.request("GET", "/v1/inbox/ana", ALLOWED)).headers


async def test_preflight_succeeds_only_for_routes_that_accept_tokens(api):
    preflight_headers = ALLOWED | {"Access-Control-Request-Method": "GET"}
    assert (
        CORS_HEADER
        in (await api.stack.http.options("/v1/inbox/ana/stream", headers=preflight_headers)).headers
    )
    assert (
        CORS_HEADER not in (await api.stack.http.options("/v1/settings", headers=preflight_headers)).headers
    )
