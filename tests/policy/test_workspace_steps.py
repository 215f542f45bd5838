"""Steps with `to: workspace`."""

import asyncio

import pytest
from standardwebhooks import Webhook

from tests.ingestion.support import build_cloud_event
from tests.support.sinks import HttpSink
from tests.support.stack import run_stack, wait_until
from tocsin_events import ids
from tocsin_events.control import DefinitionChanged
from tocsin_events.messages import RenderRequest
from tocsin_events.runs import PolicyRequest
from tocsin_policy.handlers.decisions import handle_policy_requests
from tocsin_policy.workspaces import progress
from tocsin_policy.workspaces.messages import delete_expired_workspace_messages

ACME = "tocsin.workspace:acme"
SLACK_STEP = {"channel": "slack", "to": "workspace"}
WEBHOOK_STEP = {"channel": "webhook", "to": "workspace"}


async def create_workspace(api, id="acme", members=("ana", "ben"), **fields):
    await api.put(f"/v1/workspaces/{id}", {"name": id.title(), "slack": f"#{id}"} | fields)
    for member in members:
        await api.create_recipient(member, workspace=id, name=member.title(), slack=f"@{member}")


def summarize_messages(messages):
    return sorted((message["recipient"], message["status"], message["reason"]) for message in messages)


async def count_rows(api, table):
    sql = f"SELECT count(*) FROM {table} WHERE tenant = $1"
    return await api.stack.runtimes["policy"].db.fetchval(sql, api.tenant)


async def test_each_workspace_gets_one_message_per_trigger(api_on_each_bus):
    api = api_on_each_bus
    await create_workspace(api)
    await create_workspace(api, "globex", ["cy"])
    await api.create_workflow("note", "email", SLACK_STEP)
    for count in (5, 10):
        await api.trigger("note", ["ana", "ben", "cy"])
        await api.wait_for_messages(count, "sent")
    messages = await api.wait_for_messages(4, channel="slack")
    assert (
        sorted(message["recipient"] for message in messages) == [ACME] * 2 + ["tocsin.workspace:globex"] * 2
    )
    requests = api.list_published_events(RenderRequest)
    addresses = [request.to[0] for request in requests if request.envelope.channel == "slack"]
    assert sorted(addresses) == ["#acme", "#acme", "#globex", "#globex"]


async def test_concurrent_replicas_and_redeliveries_start_one_message(postgres):
    async with (
        run_stack(postgres, names=["ingestion", "policy"]) as stack,
        run_stack(None, names=["policy"], database_url=stack.settings.database_url) as replica,
    ):
        api = await stack.create_tenant()
        await create_workspace(api, members=["ana"])
        await api.put("/v1/workflows/note", {"steps": [SLACK_STEP]})
        await api.trigger("note")
        await api.wait_for_events(RenderRequest)
        [original] = [event for event in api.list_published_events(PolicyRequest) if not event.steps]
        trigger_id = ids.generate_id()

        async def handle_run(runtime, recipient):
            run = original.run.replace(
                id=ids.build_run_id(trigger_id, recipient), recipient=recipient, workspace="acme"
            )
            async with runtime.transaction() as tx:
                await handle_policy_requests(tx, [PolicyRequest(run=run)])
                return len(tx.records["normal"])

        runtimes = [stack.runtimes["policy"], replica.runtimes["policy"]]
        counts = await asyncio.gather(*(handle_run(runtime, id) for id in "abc" for runtime in runtimes))
        assert sorted(counts) == [0, 0, 0, 0, 0, 1]


async def test_template_and_preferences_are_those_of_the_workspace(api):
    await create_workspace(api, email="billing@acme.test", time_zone="Asia/Tokyo")
    await api.put("/v1/recipients/ana/preferences", {"channels": {"email": False}})
    await api.create_workflow("note", {"channel": "email", "to": "workspace"})
    html = '{% extends "default" %}{% block content %}Hi {{ recipient.name }}{% endblock %}'
    await api.put("/v1/templates/note", {"channels": {"email": {"subject": "Hi", "html": html}}})
    await api.trigger("note", {"id": "ana", "email": "inline@example.test", "attributes": {"age": 30}})
    assert summarize_messages(await api.wait_for_messages(1)) == [(ACME, "sent", None)]
    [request] = api.list_published_events(RenderRequest)
    assert request.recipient == {
        "id": ACME,
        "name": "Acme",
        "email": "billing@acme.test",
        "slack": "#acme",
        "workspace": "acme",
        "time_zone": "Asia/Tokyo",
    }
    assert request.to == ["billing@acme.test"]
    assert (request.unsubscribe_url, request.preferences_url) == (None, None)
    [item] = await api.list_sandbox_items()
    assert "Hi Acme" in str(item)
    assert "Notification preferences" not in str(item)

    await api.put("/v1/workspaces/acme/preferences", {"channels": {"email": False}})
    trigger_id = await api.trigger("note", "ben")
    messages = await api.wait_for_messages(1, trigger_id=trigger_id)
    assert summarize_messages(messages) == [(ACME, "skipped", "preference")]


async def test_condition_is_evaluated_in_each_run(api):
    await create_workspace(api)
    await api.create_workflow("note", SLACK_STEP | {"if": "recipient.id == 'ben'"})
    await api.trigger("note", ["ana", "ben"])
    expected = [("ana", "skipped", "condition"), (ACME, "sent", None)]
    assert summarize_messages(await api.wait_for_messages(2)) == expected


async def test_missing_workspace_or_address_is_reported(api):
    await api.create_recipient("ana", slack="@ana")
    await api.create_recipient("ben", slack="@ben", workspace="acme")
    await api.create_workflow("note", SLACK_STEP)
    await api.trigger("note", ["ana", "ben"])
    expected = [("ana", "skipped", "no_workspace"), (ACME, "skipped", "no_address")]
    assert summarize_messages(await api.wait_for_messages(2)) == expected


async def test_run_of_unknown_recipient_waits_for_their_workspace(api):
    await create_workspace(api, members=[])
    await api.create_workflow("note", SLACK_STEP)
    await api.trigger("note")
    await api.wait_for_messages(1, "held")
    await api.create_recipient("ana", workspace="acme")
    expected = [("ana", "skipped", "to_workspace"), (ACME, "sent", None)]
    assert summarize_messages(await api.wait_for_messages(2)) == expected


async def test_held_message_outlives_the_run_that_started_it(api):
    await create_workspace(api)
    await api.create_workflow("note", SLACK_STEP)
    await api.put("/v1/pauses/all", {})
    kept_id, cancelled_id = await api.trigger("note", "ana"), await api.trigger("note", "ben")
    await api.wait_for_messages(2, "held")
    await api.post("/v1/cancel", {"trigger_id": kept_id, "to": ["ana"]})
    await api.delete("/v1/recipients/ana")
    await api.post("/v1/cancel", {"trigger_id": cancelled_id})
    await api.wait_for_messages(1, "cancelled", trigger_id=cancelled_id)
    await api.put("/v1/workspaces/acme", {"slack": "#renamed"})
    await api.delete("/v1/pauses/all")
    await api.wait_for_messages(1, "sent", trigger_id=kept_id)
    assert [request.to for request in api.list_published_events(RenderRequest)] == [["#renamed"]]


async def test_cancelled_run_does_not_prevent_the_message(api):
    await create_workspace(api)
    await api.create_workflow("note", {"delay": "1h"}, SLACK_STEP)
    trigger_id = await api.trigger("note", ["ana", "ben"])
    await api.post("/v1/cancel", {"trigger_id": trigger_id, "to": ["ana"]})
    await wait_until(lambda: list_runs(api, status="cancelled"))
    api.stack.advance_clock("1h")
    await api.wait_for_messages(1, "sent", recipient=ACME)
    assert await list_runs(api, status="cancelled", recipient="ana")
    assert "held" not in [message["status"] for message in (await api.get("/v1/messages"))["items"]]


async def list_runs(api, **filters):
    return (await api.request("GET", "/v1/runs", params=filters)).json()["items"]


@pytest.mark.parametrize("is_deleted", [False, True])
async def test_retry_uses_the_current_address(api, is_deleted):
    async with HttpSink() as old_sink, HttpSink() as new_sink:
        old_sink.queue_responses(503)
        await create_workspace(api, webhook=old_sink.url)
        await api.create_workflow("note", WEBHOOK_STEP)
        await api.trigger("note", ["ana", "ben"])
        await api.wait_for_messages(1, "retrying")
        if is_deleted:
            await api.delete("/v1/workspaces/acme")
        else:
            await api.put("/v1/workspaces/acme", {"webhook": new_sink.url})
        api.stack.advance_clock("10m")
        expected = (ACME, "skipped", "no_address") if is_deleted else (ACME, "sent", None)
        assert summarize_messages(await api.wait_for_messages(1)) == [expected]
        assert (len(old_sink.received), len(new_sink.received)) == (1, int(not is_deleted))


async def test_webhook_is_signed_with_the_secret_of_the_workspace(api):
    async with HttpSink() as sink:
        await create_workspace(api, webhook=sink.url)
        await api.create_workflow("note", WEBHOOK_STEP)
        await api.trigger("note", data={"amount": 5})
        await sink.wait_for_requests(1)
    secret = (await api.get(f"/v1/endpoints/{ACME}"))["secret"]
    assert Webhook(secret).verify(sink.received[0].body, dict(sink.received[0].headers))["type"] == "note"
    assert secret != (await api.get("/v1/endpoints/ana"))["secret"]


async def test_every_run_reads_the_status_of_the_shared_message(api_on_each_bus, monkeypatch):
    api = api_on_each_bus
    monkeypatch.setattr(progress, "PAGE_SIZE", 2)
    async with HttpSink() as sink:
        sink.queue_responses(410)
        members = ["ana", "ben", "cy"]
        await create_workspace(api, members=members, webhook=sink.url)
        sms_step = {"channel": "sms", "if": "steps.webhook.status in ['failed', 'bounced']"}
        await api.create_workflow("note", WEBHOOK_STEP, sms_step)
        await api.trigger("note", [*members, "late"])
        await api.wait_for_messages(3, "sent", channel="sms")
        # This run reaches the step after the message has failed.
        await api.create_recipient("late", workspace="acme")
        await api.wait_for_messages(4, "sent", channel="sms")
        assert len(sink.received) == 1


async def test_fallback_of_the_shared_message_runs_once_for_each_target(api):
    async with HttpSink() as sink:
        sink.queue_responses(410)
        await create_workspace(api, webhook=sink.url)
        await api.create_workflow("note", "webhook", "slack", "sms")
        fallback = {"on": ["failed", "bounced"], "within": "1d", "steps": [SLACK_STEP, {"channel": "sms"}]}
        await api.put("/v1/workflows/note", {"steps": [WEBHOOK_STEP | {"fallback": fallback}]})
        await api.trigger("note", ["ana", "ben"])
        messages = await api.wait_for_messages(3, "sent")
    expected = [("slack", ACME), ("sms", "ana"), ("sms", "ben")]
    assert sorted((message["channel"], message["recipient"]) for message in messages) == expected


async def test_template_reads_the_awaited_event(api):
    await create_workspace(api)
    wait_for = {"event": "paid", "key": "data.id", "event_key": "data.id", "timeout": "1d"}
    await api.create_workflow("note", {"ref": "payment", "wait_for": wait_for}, SLACK_STEP)
    await api.put(
        "/v1/templates/note", {"channels": {"slack": {"text": "Paid {{ steps.payment.data.total }}"}}}
    )
    await api.trigger("note", ["ana", "ben"], data={"id": "i1"})
    await api.post("/v1/events", build_cloud_event("paid", {"id": "i1", "total": 42}))
    await api.wait_for_messages(1, "sent")
    [item] = await api.list_sandbox_items()
    assert "Paid 42" in str(item)


async def test_erasure_and_expiry_delete_the_rows(api):
    await create_workspace(api)
    await api.create_workflow("note", SLACK_STEP, {"delay": "1h"}, "sms")
    await api.trigger("note", ["ana", "ben"])
    await api.wait_for_messages(2, "held", channel="sms")
    assert await count_rows(api, "workspace_subscribers") == 2
    await api.delete("/v1/recipients/ana")
    assert await count_rows(api, "workspace_subscribers") == 1
    api.stack.advance_clock("402d")
    await api.wait_for_events(RenderRequest, 2)
    async with api.stack.runtimes["policy"].transaction() as tx:
        await delete_expired_workspace_messages(tx)

    async def is_deleted():
        return not await count_rows(api, "workspace_subscribers") + await count_rows(
            api, "workspace_messages"
        )

    await wait_until(is_deleted)


async def test_explain_evaluates_the_message_of_the_workspace(api):
    await create_workspace(api)
    await api.create_recipient("cy")
    await api.put("/v1/recipients/ana/preferences", {"channels": {"slack": False}})
    await api.create_workflow("note", SLACK_STEP, {"channel": "email", "to": "workspace"})

    async def explain_steps(recipient):
        steps = (await api.post("/v1/explain", {"workflow": "note", "to": recipient}))["steps"]
        return [(step["decision"], step["reason"]) for step in steps]

    assert await explain_steps("ana") == [("send", None), ("skip", "no_address")]
    assert await explain_steps("cy") == [("skip", "no_workspace")] * 2
    assert await count_rows(api, "workspace_messages") == 0


async def test_addresses_are_validated_and_not_replicated(api):
    problem = await api.put("/v1/workspaces/acme", {"email": "billing", "teams": "ftp://x"}, status=400)
    assert problem["errors"].keys() == {"email", "teams"}
    await api.put("/v1/workspaces/acme", {"name": "Acme", "email": " billing@ACME.test "})
    assert (await api.get("/v1/workspaces/acme"))["email"] == "billing@acme.test"
    assert [event.body for event in api.list_published_events(DefinitionChanged)] == [{"name": "Acme"}]
    workflow = {"steps": [{"channel": "sms", "to": "workspace"}]}
    assert "no address for sms" in str(await api.put("/v1/workflows/note", workflow, status=400))


async def test_recipient_prefix_is_reserved(api):
    await api.create_workflow("note", "email")
    for method, path, body in [
        ("PUT", f"/v1/recipients/{ACME}", {}),
        ("DELETE", f"/v1/recipients/{ACME}", None),
        ("POST", "/v1/recipients", {"recipients": [{"id": ACME}]}),
        ("POST", "/v1/audiences/all/members", {"recipients": [ACME]}),
        ("POST", "/v1/trigger", {"workflow": "note", "to": [ACME]}),
        ("POST", "/v1/trigger", {"workflow": "note", "to": [{"id": ACME, "email": "a@example.test"}]}),
    ]:
        assert "are reserved" in str(await api.call(method, path, body, status=400))
