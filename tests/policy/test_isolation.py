"""No route in the OpenAPI document exposes or modifies the data of another tenant or recipient."""

import re
from itertools import product

import pytest

from tests.policy.support import ANA_PREFERENCES, create_token_api
from tocsin_events import ids
from tocsin_events.control import Erasure

MARKER = "c0nfidential"
"""A string that occurs in the data of `populated_tenant`, and in no request that tries to access it."""
# Bodies that refer to the resources of `populated_tenant`, for routes that take an id in the body.
BODIES = {
    "/v1/trigger": lambda params: {"workflow": "x", "to": ["ana"]},
    "/v1/cancel": lambda params: {"trigger_id": params["trigger_id"]},
    "/v1/explain": lambda params: {"workflow": "x", "to": "ana"},
    "/v1/audiences/{key}/members": lambda params: {"recipients": ["ana"]},
    "/v1/recipients": lambda params: {"recipients": [{"id": "ana", "name": "Other"}]},
    "/v1/recipients/{id}/devices": lambda params: {"token": "other"},
    "/v1/pauses": lambda params: {"trigger_id": params["trigger_id"]},
    "/v1/keys": lambda params: {"tenant": params["tenant"], "scopes": ["read"]},
    "/v1/tokens": lambda params: {"recipient": "ana"},
}


@pytest.fixture(scope="module")
async def populated_tenant(stack):
    """A tenant with one resource of each type, and the ids of those resources by parameter name."""
    api = await stack.create_tenant()
    await stack.admin.put(f"/v1/tenants/{api.tenant}", {"name": MARKER})
    key = await stack.admin.post("/v1/keys", {"tenant": api.tenant, "scopes": ["read"]})
    await api.create_workflow(
        "x", "in_app", "email", {"channel": "sms", "template": "none"}, description=MARKER
    )
    await api.create_workflow("later", {"delay": "300d"}, "email")
    await api.create_recipient(name=MARKER, workspace="x")
    await api.create_recipient("ben")
    await api.put(ANA_PREFERENCES, {"marketing": {"email": True}, "digest": "off"})
    await api.call("PUT", "/v1/recipients/ana/mutes/x")
    await api.put("/v1/segments/x", {"filter": f"recipient.name == '{MARKER}'"})
    await api.put("/v1/workspaces/x", {"name": MARKER})
    await api.put("/v1/workspaces/x/preferences", {"digest": "off"})
    await api.put("/v1/categories/x", {"title": MARKER})
    await api.put("/v1/pauses/x", {"channel": "slack", "note": MARKER})
    await api.put("/v1/layouts/x", {"html": MARKER})
    await api.put("/v1/branding", {"footer": MARKER})
    await api.put("/v1/providers/x", {"channel": "slack", "type": "disabled"})
    await api.put("/v1/status-webhooks/x", {"url": f"http://127.0.0.1:9/{MARKER}", "events": ["bounced"]})
    await api.post("/v1/audiences/x/members", {"recipients": ["ana"]})
    await api.put("/v1/campaigns/x", {"workflow": "x", "audience": "x", "data": {"text": MARKER}})
    device = await api.post("/v1/recipients/ana/devices", {"token": MARKER})
    suppression = await api.post("/v1/suppressions", {"channel": "email", "address": f"a@{MARKER}.test"})
    await api.trigger("x", data={"text": MARKER})
    in_app, email, failed = await api.wait_for_messages(3)
    delayed_trigger_id = await api.trigger("later")
    await api.wait_for_messages(1, "held")
    yield (
        api,
        {
            "id": [
                "ana",
                "x",
                api.tenant,
                key["id"],
                suppression["id"],
                email["run_id"],
                in_app["id"],
                failed["id"],
            ],
            "key": ["x"],
            "subject": ["x"],
            "recipient": ["ana"],
            "workspace": ["x"],
            "device": [device["id"]],
            "message_id": [email["id"]],
            "trigger_id": [delayed_trigger_id],
            "tenant": [api.tenant],
            "action": ["retry", "discard"],
            "token": ["forged"],
        },
    )
    await stack.emit(Erasure(tenant=api.tenant, erased_at=ids.get_current_timestamp()))


async def iter_requests(api, resource_ids):
    """Yield a request per operation, combination of path parameters and applicable query filter."""
    for route, operations in (await api.get("/openapi.json"))["paths"].items():
        placeholders = re.findall(r"{(\w+)}", route)
        for values, (method, operation) in product(
            product(*(resource_ids[placeholder] for placeholder in placeholders)), operations.items()
        ):
            path = route.format(**dict(zip(placeholders, values, strict=True)))
            body = BODIES.get(route, lambda _: {})({name: resource_ids[name][0] for name in resource_ids})
            filters = [
                parameter["name"]
                for parameter in operation.get("parameters", ())
                if parameter["in"] == "query"
            ]
            for query in [{}, *({name: resource_ids[name][0]} for name in filters if name in resource_ids)]:
                yield (
                    route,
                    method.upper(),
                    path,
                    {"params": query, "json": None if method == "get" else body},
                )


async def send_request(api, method, path, options):
    headers = {"Authorization": f"Bearer {api.key}"}
    async with api.stack.http.stream(method, path, headers=headers, **options) as response:
        if "event-stream" in response.headers.get("content-type", ""):
            return response.status_code, ""
        return response.status_code, (await response.aread()).decode()


async def snapshot_get_responses(api, resource_ids):
    return {
        (path, *options["params"]): await send_request(api, method, path, options)
        async for route, method, path, options in iter_requests(api, resource_ids)
        if method == "GET" and route not in ("/v1/clock", "/v1/stats")
    }


async def wait_for_pipeline(api):
    """Send a probe message and wait for it, so that earlier events have reached the ledger."""
    await api.create_workflow("probe", "console")
    await api.wait_for_messages(1, trigger_id=await api.trigger("probe", {"id": "probe"}))


async def test_tenant_cannot_access_another_tenants_data(stack, populated_tenant):
    api, resource_ids = populated_tenant
    before = await snapshot_get_responses(api, resource_ids)
    assert sum(MARKER in text for _, text in before.values()) > 15
    secrets = {text for (path, *_), (status, text) in before.items() if status == 200 and "secret" in text}
    secrets.remove(before["/v1/provider-types",][1])  # It only names secret fields, and is the same for all.
    other_tenant = await stack.create_tenant()
    async for _, method, path, options in iter_requests(api, resource_ids):
        status, text = await send_request(other_tenant, method, path, options)
        assert status < 500 and MARKER not in text and text not in secrets, (method, path, text)
        if method == "GET" and status == 200:
            assert resource_ids["message_id"][0] not in text and '"later"' not in text, (path, text)
    await wait_for_pipeline(other_tenant)
    assert await snapshot_get_responses(api, resource_ids) == before


async def test_recipient_token_cannot_access_another_recipients_data(populated_tenant):
    api, resource_ids = populated_tenant
    before = await snapshot_get_responses(api, resource_ids)
    ben = await create_token_api(api, "ben", workspace="other", manage_workspace=True)
    async for _, method, path, options in iter_requests(api, resource_ids):
        status, text = await send_request(ben, method, path, options)
        # A browser that opens an invalid link is redirected to a page that explains the error.
        is_page_link = method == "GET" and path.startswith(("/v1/unsubscribe/", "/l/"))
        expected_statuses = (302, 303) if is_page_link else (401, 403, 404)
        assert status in expected_statuses and MARKER not in text, (method, path, status, text)
    # Request another recipient's items through the inbox path that the token can access.
    for item, (method, action) in product(
        resource_ids["id"], [("POST", "/read"), ("POST", "/seen"), ("DELETE", "")]
    ):
        assert not (await ben.request(method, f"/v1/inbox/ben/{item}{action}")).is_success
    await ben.delete(f"/v1/recipients/ben/devices/{resource_ids['device'][0]}", status=404)
    assert await snapshot_get_responses(api, resource_ids) == before
