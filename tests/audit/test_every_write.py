"""Every route that changes something is audited and honours If-Match, or is exempt for a stated reason."""

import secrets
from typing import Any, NamedTuple

from tests.admin.member_sessions import add_member, build_member_api
from tests.audit.support import get_changes, wait_for_entries
from tests.ledger.test_failures import build_dead_letter
from tests.operator.stored_data import find_tables_containing
from tests.support.stack import wait_until
from tocsin_cli.server.runner import SERVICES, load_services
from tocsin_runtime.security.tokens import UnsubscribeClaims

EXEMPT_ROUTES = {
    "it sends or cancels messages, which the history records": [
        "POST /v1/trigger",
        "POST /v1/trigger/batch",
        "POST /v1/send",
        "POST /v1/events",
        "POST /v1/cancel",
    ],
    "it stores nothing": [
        "POST /v1/tokens",
        "POST /v1/explain",
        "POST /v1/explain/data",
        "POST /v1/templates/{key}/preview",
        "POST /v1/providers/{key}/test",
        "POST /v1/providers/{key}/diff",
        "POST /v1/sources/{key}/diff",
        "POST /v1/sources/{key}/preview",
    ],
    "it copies the application's own data about people, which the ledger must not hold": [
        "PUT /v1/recipients/{id}",
        "PATCH /v1/recipients/{id}",
        "POST /v1/recipients/{id}/devices",
        "DELETE /v1/recipients/{id}/devices/{device}",
        "POST /v1/audiences/{key}/members",
        "DELETE /v1/audiences/{key}/members",
        "DELETE /v1/audiences/{key}",
    ],
    "it changes the state of a message, not a definition or a choice": [
        "POST /v1/messages/{id}/read",
        "POST /v1/inbox/{recipient}/read-all",
        "POST /v1/inbox/{recipient}/seen-all",
        "POST /v1/inbox/{recipient}/{id}/read",
        "POST /v1/inbox/{recipient}/{id}/unread",
        "POST /v1/inbox/{recipient}/{id}/seen",
        "DELETE /v1/inbox/{recipient}/{id}",
    ],
    "policy records the resulting suppression, as test_audit_log.py checks": [
        "POST /v1/callbacks/{tenant}/{key}"
    ],
    "it exists only in development, and belongs to no tenant": ["PUT /v1/clock"],
}
SECRET = "xv-hidden"
"""Every secret and address below contains this text, or is PHONE."""
PHONE = "+442079460555"


class Write(NamedTuple):
    route: str
    body: Any
    action: str
    resource: str | None = None
    """Default: the path without `/v1/`."""
    values: dict[str, str] = {}  # noqa: RUF012
    """The path parameters that differ from the defaults."""


def build_template(text):
    return {"channels": {"email": {"subject": "Hi", "text": f"{text} https://app.example.test/?k={SECRET}"}}}


def build_workflow(delay):
    fetch = {"url": f"https://crm.example.test/{{{{ recipient.id }}}}?token={SECRET}", "as": "account"}
    return {"steps": [{"delay": delay}, {"fetch": fetch}, {"channel": "email"}]}


def build_provider(password):
    login = {"username": f"{SECRET}@example.test", "password": f"{SECRET}-{password}"}
    settings = {"host": "127.0.0.1", "from": f"Acme <{SECRET}@example.test>", **login}
    return {"channel": "email", "type": "smtp", "settings": settings}


def list_preference_writes(path):
    return [
        Write(f"PUT {path}", {"channels": {"sms": False}}, "update"),
        Write(f"PATCH {path}", {"channels": {"push": False}}, "update"),
        Write(f"DELETE {path}", None, "update"),
    ]


CAMPAIGN = {"workflow": "known", "audience": "known", "cron": "0 9 1 1 *", "data": {"text": SECRET}}
WRITES = [
    Write("PUT /v1/tenants/{id}", {"name": "Acme"}, "create", values={"id": "{tenant}"}),
    Write("POST /v1/keys", {"tenant": "{tenant}", "scopes": ["read"]}, "create", "keys/{created}"),
    Write("DELETE /v1/keys/{id}", None, "delete", values={"id": "{created}"}),
    Write(
        "PUT /v1/members/{key}",
        {"tenant": "{tenant}", "email": f"{SECRET}@example.test", "role": "viewer"},
        "create",
    ),
    Write("DELETE /v1/members/{key}", None, "delete"),
    Write("PUT /v1/settings", {"delivery_allowlist": [SECRET, PHONE]}, "update"),
    Write("PATCH /v1/settings", {"delivery_allowlist": None}, "update"),
    Write("PUT /v1/workspaces/{id}", {"email": f"{SECRET}@example.test", "slack": f"#{SECRET}"}, "create"),
    Write("PUT /v1/categories/{key}", {"title": "Known"}, "create"),
    Write("PUT /v1/branding", {"footer": "Acme"}, "create"),
    Write("PUT /v1/layouts/{key}", {"html": "<p>{% block content %}{% endblock %}</p>"}, "create"),
    Write("PUT /v1/layouts/{key}", {"html": "<b>{% block content %}{% endblock %}</b>"}, "update"),
    Write("POST /v1/layouts/{key}/rollback", {"version": 1}, "rollback", "layouts/known"),
    Write("PUT /v1/templates/{key}", build_template(PHONE), "create"),
    Write("PUT /v1/templates/{key}", build_template(f"{SECRET}@example.test"), "update"),
    Write("POST /v1/templates/{key}/rollback", {"version": 1}, "rollback", "templates/known"),
    Write("PUT /v1/workflows/{key}", build_workflow("1h"), "create"),
    Write("PUT /v1/workflows/{key}", build_workflow("2h"), "update"),
    Write("POST /v1/workflows/{key}/rollback", {"version": 1}, "rollback", "workflows/known"),
    Write("PUT /v1/providers/{key}", build_provider("old"), "create"),
    Write("PUT /v1/providers/{key}", build_provider("new"), "update"),
    Write(
        "PUT /v1/status-webhooks/{key}",
        {"url": f"https://example.test/{SECRET}", "events": ["read"]},
        "create",
    ),
    Write("PUT /v1/centrifugo", {"url": "https://example.test", "api_key": SECRET}, "create"),
    Write("PUT /v1/segments/{key}", {"filter": f"recipient.email == '{SECRET}@example.test'"}, "create"),
    Write("PUT /v1/campaigns/{key}", CAMPAIGN, "create"),
    *(
        Write(f"POST /v1/campaigns/{{key}}/{action}", None, action, "campaigns/known")
        for action in ("start", "pause", "resume", "cancel")
    ),
    Write("PUT /v1/pauses/{key}", {}, "create"),
    Write("POST /v1/pauses/{key}/resume", None, "resume", "pauses/known"),
    Write("PUT /v1/pauses/{key}", {"channel": "sms"}, "create"),
    Write("POST /v1/pauses/{key}/discard", None, "discard", "pauses/known"),
    Write("POST /v1/pauses", {"channel": "sms"}, "create", "pauses/{created}"),
    Write("DELETE /v1/pauses/{key}", None, "resume", values={"key": "{created}"}),
    Write("POST /v1/suppressions", {"channel": "sms", "address": PHONE}, "create", "suppressions/{created}"),
    Write("DELETE /v1/suppressions/{id}", None, "delete", values={"id": "{created}"}),
    *list_preference_writes("/v1/preferences"),
    *list_preference_writes("/v1/workspaces/{id}/preferences"),
    *list_preference_writes("/v1/recipients/{id}/preferences"),
    Write(
        "POST /v1/recipients",
        {"recipients": [{"id": "known", "marketing": {"email": True}}]},
        "update",
        "recipients/known/preferences",
    ),
    Write("POST /v1/unsubscribe/{token}", None, "unsubscribe", "recipients/known/preferences"),
    Write(
        "PATCH /v1/recipients/{id}/preference-page",
        {"time_zone": "Asia/Tokyo"},
        "update",
        "recipients/known/preferences",
    ),
    Write("PUT /v1/recipients/{id}/mutes/{subject}", None, "create"),
    Write("DELETE /v1/recipients/{id}/mutes/{subject}", None, "delete"),
    Write("POST /v1/endpoints/{recipient}/rotate", None, "rotate", "endpoints/known"),
    Write("POST /v1/fetch-secret/rotate", None, "rotate", "fetch-secret"),
    *(
        Write(f"DELETE /v1/{collection}/{{key}}", None, "delete")
        for collection in (
            "campaigns",
            "segments",
            "status-webhooks",
            "providers",
            "workflows",
            "templates",
            "layouts",
            "categories",
        )
    ),
    Write("DELETE /v1/centrifugo", None, "delete"),
    Write("DELETE /v1/branding", None, "delete"),
    Write("DELETE /v1/workspaces/{id}", None, "delete"),
    Write("DELETE /v1/recipients/{id}", None, "erase", "recipients", {"id": "other"}),
]
SEPARATELY_TESTED_ROUTES = {
    "PUT /v1/sources/{key}",
    "DELETE /v1/sources/{key}",
    "DELETE /v1/tenants/{id}",
    "POST /v1/failures/{action}",
    "POST /v1/failures/{id}/{action}",
    "POST /v1/failures/{id}/fail-messages",
    "POST /v1/messages/{id}/retry",
    "POST /v1/messages/{id}/resend",
}
ROUTES = {
    f"{method} {route.path}": route
    for service in load_services(SERVICES)
    for router in service.routers
    for route in router.routes
    for method in route.methods
    if route.path.startswith("/v1/")
}


def has_preconditions(route):
    return "preconditions" in ROUTES[route].endpoint.__annotations__


def test_every_write_route_is_audited_or_exempt():
    write_routes = {route for route in ROUTES if not route.startswith(("GET", "HEAD"))}
    exempt_routes = {route for routes in EXEMPT_ROUTES.values() for route in routes}
    assert write_routes == {write.route for write in WRITES} | SEPARATELY_TESTED_ROUTES | exempt_routes


def test_every_readable_resource_accepts_if_match():
    # The preference page is derived from several documents, and its PATCH names only the changed choices.
    exempt_paths = {"/v1/clock", "/v1/recipients/{id}/preference-page"}
    replaced_paths = {route.split()[1] for route in ROUTES if route.startswith(("PUT", "PATCH"))}
    assert [
        route
        for path in replaced_paths - exempt_paths
        for route in (f"PUT {path}", f"PATCH {path}", f"DELETE {path}")
        if f"GET {path}" in ROUTES and route in ROUTES and not has_preconditions(route)
    ] == []


async def test_each_write_is_recorded_once_without_secrets_and_checks_if_match(api):
    for recipient in "known", "other":
        await api.create_recipient(recipient)
    await api.post("/v1/audiences/known/members", {"recipients": ["known"]})
    token = api.stack.keys.issue_link_token(UnsubscribeClaims(api.tenant, "known", category="known"))
    defaults = dict.fromkeys(["key", "id", "subject", "recipient"], "known") | {"token": token}
    variables, expected_entries = {"tenant": api.tenant}, []

    for write in WRITES:
        method, template = write.route.split()
        path = template.format(
            **defaults | {name: text.format(**variables) for name, text in write.values.items()}
        )
        body = write.body and write.body | ({"tenant": api.tenant} if "tenant" in write.body else {})
        is_admin = path.startswith(("/v1/tenants", "/v1/keys", "/v1/members"))
        client = api.stack.admin if is_admin else api
        query = {"tenant": api.tenant} if path.startswith("/v1/members") else None
        options = {"json": body, "params": None if body else query}
        headers = {}
        if method != "POST" and f"GET {template}" in ROUTES and has_preconditions(write.route):
            stale = await client.request(method, path, {"If-Match": '"stale"'}, **options)
            assert stale.status_code == 412, (write.route, stale.text)
            if (current := await client.request("GET", path, params=query)).is_success:
                headers = {"If-Match": current.headers["ETag"]}

        response = await client.request(method, path, headers, **options)
        assert response.is_success, (write.route, response.text)
        if method in ("PUT", "PATCH"):
            # The repeated request changes nothing, so it succeeds with the old ETag and adds no entry.
            assert (await client.request(method, path, headers, **options)).is_success, write.route
            if has_preconditions(write.route):
                etag = (await client.request("GET", path, params=query)).headers["ETag"]
                assert response.headers["ETag"] == etag != headers.get("If-Match"), write.route
        if "{created}" in (write.resource or ""):
            variables["created"] = response.json().get("id") or response.json()["key"]
        actor = "admin" if is_admin else "recipient:known" if token in path else f"key:{api.tenant}"
        resource = write.resource.format(**variables) if write.resource else path.removeprefix("/v1/")
        expected_entries.append((actor, write.action, resource))

    entries = await wait_for_entries(api, len(expected_entries))
    assert [(entry["actor"], entry["action"], entry["resource"]) for entry in entries] == expected_entries
    _, password_change, _ = [entry for entry in entries if entry["resource"] == "providers/known"]
    assert get_changes(password_change) == {"settings.password": ("***", "***")}
    assert "ledger.audit_entries" not in await find_tables_containing(api.stack, SECRET, PHONE[1:])


async def test_source_changes_are_recorded_without_the_operators_connection(api, kafka):
    key = f"orders-{secrets.token_hex(4)}"
    path, admin = f"/v1/sources/{key}", api.stack.admin
    registry = {"url": "http://127.0.0.1:1", "username": "tocsin", "password": "old"}
    source = {"tenant": api.tenant, "kafka": {"bootstrap_servers": kafka}, "schema_registry": registry}
    etag = (await admin.request("PUT", path, json=source)).headers["ETag"]
    assert (await admin.request("GET", path)).headers["ETag"] == etag
    await admin.put(path, source)
    await admin.put(path, source | {"schema_registry": registry | {"password": "new"}})
    assert (await admin.request("PUT", path, {"If-Match": etag}, json=source)).status_code == 412
    assert (await admin.request("DELETE", path, {"If-Match": etag})).status_code == 412
    await admin.delete(path)

    entries = await wait_for_entries(api, 3, resource=f"sources/{key}", actor="admin")
    assert [entry["action"] for entry in entries] == ["create", "update", "delete"]
    assert get_changes(entries[1]) == {"schema_registry.password": ("***", "***")}
    assert "127.0.0.1" not in str(entries)


async def test_tenant_deletion_moves_from_its_log_to_the_deployments(api):
    admin, resource = api.stack.admin, f"tenants/{api.tenant}"
    await admin.put(f"/v1/{resource}", {"name": "Acme"})
    await wait_for_entries(api, 1)
    await admin.delete(f"/v1/{resource}")
    [entry] = await wait_for_entries(admin, 1, resource=resource)
    assert (entry["actor"], entry["action"]) == ("admin", "delete")

    async def is_log_deleted():
        sql = "SELECT count(*) FROM audit_entries WHERE tenant = $1"
        return not await api.stack.runtimes["ledger"].db.fetchval(sql, api.tenant)

    await wait_until(is_log_deleted)


async def test_retries_discards_and_resends_are_recorded_until_erasure(api):
    identity = await add_member(api, "lee", "support")
    await api.create_recipient()
    await api.create_workflow("note", "email", keep_content=True)
    await api.put("/v1/templates/note", {"channels": {"email": {"subject": "{{ 1 // 0 }}", "text": "Hi"}}})
    for _ in range(4):
        await api.trigger("note")
    retried, discarded, *_ = [message["id"] for message in await api.wait_for_messages(4, "failed")]
    await api.create_workflow("note", "email", keep_content=True)
    await (await build_member_api(api, identity)).post(f"/v1/messages/{retried}/retry")
    await api.wait_for_messages(1, "sent")
    await api.post(f"/v1/messages/{retried}/resend")
    await api.post(f"/v1/failures/{discarded}/discard")
    await api.post("/v1/failures/discard", {"workflow": "note"})

    timeline = (await api.get(f"/v1/messages/{retried}"))["timeline"]
    assert [item["actor"] for item in timeline if item["event"] == "retry"] == [f"member:{identity.email}"]
    assert (await api.get("/v1/failures/audit"))["items"][-1]["actor"] == f"member:{identity.email}"
    entries = await wait_for_entries(api, 3, resource="recipients/ana")
    entries += await wait_for_entries(api, 1, resource="failures")
    assert [(entry["action"], entry["resource"]) for entry in entries] == [
        ("retry", f"recipients/ana/failures/{retried}"),
        ("resend", f"recipients/ana/messages/{retried}"),
        ("discard", f"recipients/ana/failures/{discarded}"),
        ("discard", "failures"),
    ]

    await api.delete("/v1/recipients/ana")

    async def is_erased():
        log = str(await api.get("/v1/audit", limit=1000))
        return retried not in log and discarded not in log

    await wait_until(is_erased)


async def test_admin_keys_action_on_a_tenants_failure_is_in_that_tenants_log(api):
    await api.stack.emit(record := build_dead_letter(api))

    async def discard_record():
        return (await api.stack.admin.request("POST", f"/v1/failures/{record.id}/discard")).is_success

    await wait_until(discard_record)
    [entry] = await wait_for_entries(api, 1, actor="admin")
    assert (entry["action"], entry["resource"]) == ("discard", f"failures/{record.id}")
