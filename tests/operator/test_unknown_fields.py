"""During a rolling upgrade, a replica reads definitions and events that a newer version wrote."""

import json

from tests.support.sinks import SmtpServer, build_smtp_provider
from tests.support.stack import run_stack
from tocsin.models.content import Content
from tocsin_events.messages import Delivery

NEW_FIELD = """'{"added_later": true}'"""
ADD_NEW_FIELD = {
    "admin": [f"UPDATE settings SET overrides = overrides || {NEW_FIELD}"],
    "ingestion": [f"UPDATE campaigns SET body = body || {NEW_FIELD}"],
    "policy": [
        f"UPDATE {table} SET body = body || {NEW_FIELD}" for table in ("categories", "workspaces", "pauses")
    ],
    "renderer": [f"UPDATE definitions SET body = (body::jsonb || {NEW_FIELD})::text"],
    "sender": [
        f"UPDATE providers SET definition = jsonb_set("
        f"definition || {NEW_FIELD}, '{{settings,added_later}}', 'true')"
    ],
    "inbox": [f"UPDATE items SET content = content || {NEW_FIELD}"],
}
ADD_NEW_FIELD_TO_COPIES = [
    f"UPDATE copies SET body = body || {NEW_FIELD}",
    "UPDATE copies SET body = jsonb_set(body, '{steps,0,added_later}', 'true') WHERE kind = 'workflow'",
]


async def test_stored_definitions_with_unknown_fields_are_listed_and_used(postgres):
    async with SmtpServer() as mail_server:
        async with run_stack(postgres) as stack:
            api = await stack.create_tenant()
            await api.patch("/v1/settings", {"digest_time": "08:00"})
            await api.put("/v1/workspaces/acme", {"name": "Acme"})
            await api.put("/v1/categories/note", {"title": "Notes"})
            await api.put("/v1/pauses/sms", {"channel": "sms"})
            await api.put("/v1/layouts/frame", {"text": "Frame"})
            await api.put("/v1/branding", {"footer": "Acme"})
            await api.put("/v1/providers/smtp", build_smtp_provider(mail_server))
            await api.create_recipient(workspace="acme")
            await api.create_workflow("note", "in_app", "email")
            await api.post("/v1/audiences/everyone/members", {"recipients": ["ana"]})
            await api.put("/v1/campaigns/launch", {"workflow": "note", "audience": "everyone"})
            await api.trigger("note")
            await api.wait_for_messages(2, "sent")
            for name, runtime in stack.runtimes.items():
                for statement in [*ADD_NEW_FIELD.get(name, ()), *ADD_NEW_FIELD_TO_COPIES]:
                    await runtime.db.execute(statement)

        async with run_stack(postgres, database_url=stack.settings.database_url) as restarted:
            api.stack = restarted
            for path in (
                "workflows",
                "templates",
                "layouts",
                "providers",
                "categories",
                "workspaces",
                "pauses",
                "campaigns",
                "inbox/ana",
            ):
                assert (await api.get(f"/v1/{path}"))["items"], path
            assert (await api.get("/v1/branding"))["footer"] == "Acme"
            assert (await api.get("/v1/settings"))["digest_time"] == "08:00"
            await api.get("/v1/recipients/ana/preferences")
            await api.trigger("note")
            await api.wait_for_messages(4, "sent")
            await api.put("/v1/categories/note", {"added_later": True}, status=400)


async def test_content_in_an_event_may_have_unknown_fields(api):
    delivery = Delivery(
        envelope=api.build_envelope(), sequence=1, approved_at=0, to=[], content=Content(text="Hello")
    )
    document = json.loads(delivery.to_json())
    document["content"]["added_later"] = True
    assert Delivery.from_json(json.dumps(document).encode()) == delivery
