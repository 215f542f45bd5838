"""A sample's second tenant, which uses the features that were added in 0.2.0."""

from datetime import timedelta
from urllib.parse import urlsplit

from tests.support.stack import wait_until
from tocsin_events import ids
from tocsin_events.control import CreditReturned
from tocsin_events.losses import RecordsLost
from tocsin_events.opt_outs import ConsentChange, PreferencesSaved, SuppressionSaved
from tocsin_events.outcomes import UnreportedSteps
from tocsin_events.runs import SharedDataInUse
from tocsin_events.waits import AwaitedEventsInUse

_TRIAL_USERS = [f"trial{index}" for index in range(10)]
_LINK_TARGET = "https://shop.example.test/orders"
_WAIT = {"event": "paid", "key": "data.text", "event_key": "data.id", "timeout": "3h", "lookback": "3h"}
_PAYMENT_STEPS = [
    {"ref": "payment", "wait_for": _WAIT},
    {
        "branch": [
            {"if": "steps.payment.status == 'received'", "steps": [{"ref": "paid", "channel": "email"}]},
            {"steps": [{"ref": "overdue", "channel": "email"}]},
        ]
    },
]


async def _create_workflow_with_nested_steps(api, key, *steps):
    await api.create_workflow(key, "email", "sms")
    await api.put(f"/v1/workflows/{key}", {"steps": steps})


async def _publish_payment(api, invoice):
    event = {"specversion": "1.0", "source": "shop", "id": invoice, "type": "paid", "data": {"id": invoice}}
    await api.post("/v1/events", event)


async def _wait_for_runs(api, count, reason):
    async def has_runs():
        runs = (await api.get("/v1/runs?status=running"))["items"]
        return sum(run["reason"] == reason for run in runs) == count

    await wait_until(has_runs)


async def _create_waiting_runs(api):
    await _create_workflow_with_nested_steps(api, "invoice", *_PAYMENT_STEPS)
    for invoice in ("paid-before", "paid-after", "unpaid"):
        await api.trigger("invoice", data={"text": invoice})
    await _wait_for_runs(api, 3, "wait_for")
    await _publish_payment(api, "paid-before")
    await api.wait_for_messages(1, "sent", workflow="invoice")
    # This run finds the stored event with a lookup.
    await api.trigger("invoice", data={"text": "paid-before"})
    await api.wait_for_messages(2, "sent", workflow="invoice")

    # The email is held, and is skipped once `resume_feature_work` has turned off its channel.
    fallback = {"on": ["skipped"], "steps": [{"channel": "sms"}]}
    case = {"if": "recipient.attributes.plan == 'pro'", "steps": [{"channel": "email", "fallback": fallback}]}
    await _create_workflow_with_nested_steps(api, "fallback", {"branch": [case]})
    await api.put("/v1/pauses/fallback", {"workflow": "fallback"})
    await api.trigger("fallback")
    await api.wait_for_messages(1, "held", workflow="fallback")

    announcement = {"ref": "post", "channel": "slack", "to": "workspace"}
    await api.create_workflow(
        "announce", announcement, {"channel": "sms", "if": "steps.post.status == 'sent'"}
    )
    await api.put("/v1/workspaces/team", {"slack": "C012345"})
    await api.put("/v1/pauses/announce", {"workflow": "announce"})
    await api.trigger("announce", ["ana", "ben"], workspace="team")
    await api.wait_for_messages(1, "held", workflow="announce", channel="slack")

    # Data of this size is stored once, and the runs refer to it.
    await api.create_workflow("nudge", {"delay": "2h"}, "email")
    await api.put("/v1/segments/trials", {"filter": "recipient.attributes.plan == 'trial'"})
    await api.trigger("nudge", {"segment": "trials"}, data={"text": "shared", "padding": "x" * 4096})
    await _wait_for_runs(api, len(_TRIAL_USERS), "delay")
    # The runs are then rendered from the retired content.
    await api.delete("/v1/workflows/nudge")
    await api.delete("/v1/templates/nudge")

    await api.create_workflow("sale", "in_app")
    send_at = (api.stack.host.clock.now() + timedelta(hours=2)).isoformat()
    await api.put("/v1/campaigns/sale", {"workflow": "sale", "segment": "trials", "send_at": send_at})
    await api.post("/v1/campaigns/sale/start")


async def _create_recipient_state(api):
    await api.create_workflow("comment", "in_app")
    await api.put("/v1/templates/comment", {"channels": {"in_app": {"text": "New", "group_key": "task"}}})
    await api.put("/v1/recipients/ben/mutes/task:1", {})
    for count in (1, 2):
        await api.trigger("comment", subjects=["task:1"])
        await api.wait_for_messages(count, "sent", workflow="comment")

    await api.create_workflow("welcome", "email")
    await api.trigger("welcome", "newcomer")
    await api.wait_for_messages(1, "held", workflow="welcome")

    await api.post("/v1/suppressions", {"channel": "email", "address": "*@blocked.test"})
    await api.patch("/v1/recipients/ben/preferences", {"marketing": {"email": True}})
    await api.post("/v1/recipients/ben/devices", {"token": "ExponentPushToken[sample]", "provider": "expo"})
    await api.put("/v1/categories/comment", {"description": "Comments", "locales": {"de": {"title": "Neu"}}})
    await api.patch("/v1/settings", {"unknown_recipient_timeout": "2h"})
    direct_send = {"key": "notice", "to": ["ben"], "channels": ["sms"], "content": {"text": "Notice"}}
    await api.post("/v1/send", direct_send | {"idempotency_key": "notice"})
    await api.wait_for_messages(1, "sent", workflow="notice")


async def _create_history(api):
    """Create a clicked and resent message, and a failure. Return the path of the message's tracked link."""
    await api.create_workflow("order", "sms", keep_content=True, track_links=True)
    await api.trigger("order", data={"text": _LINK_TARGET})
    [message] = await api.wait_for_messages(1, "sent", workflow="order")
    link_path = urlsplit((await api.get(f"/v1/sandbox/{message['id']}"))["content"]["text"]).path
    await api.stack.http.get(link_path)
    await api.post(f"/v1/messages/{message['id']}/resend")
    await api.wait_for_messages(2, "sent", workflow="order")

    await api.create_workflow("broken", "sms")
    await api.put("/v1/templates/broken", {"channels": {"sms": {"text": "{{ data.text | number }}"}}})
    await api.trigger("broken", data={"text": "not a number"})
    await api.wait_for_messages(1, "failed", workflow="broken")
    return link_path


async def create_feature_state(api):
    """Create the tenant's state, and return the values that `resume_feature_work` needs."""
    member = {"tenant": api.tenant, "email": "ana@example.test", "role": "editor"}
    await api.stack.admin.put("/v1/members/ana", member)
    await api.create_recipient("ana", attributes={"plan": "pro"})
    await api.create_recipient("ben")
    for recipient in _TRIAL_USERS:
        await api.create_recipient(recipient, attributes={"plan": "trial"})
    await _create_waiting_runs(api)
    await _create_recipient_state(api)
    return {"key": api.key, "link_path": await _create_history(api)}


def build_unobserved_events(tenant, now):
    """Build the events that need Kafka or a periodic task, which `create_feature_state` cannot cause."""
    id, version = ids.generate_id(), ids.get_current_timestamp()
    run_id = ids.build_run_id(id, "ana")
    consent = ConsentChange(id=id, channel="email", granted=False, source="link", at=now, is_bulk=False)
    preferences = {"document": {"marketing": {"email": False}}, "version": version, "created_id": id}
    address = {"address_hash": bytes(32), "masked": "a***@example.test", "channel": "email"}
    entry = {"reason": "manual", "sender": "", "workspace": "", "created_at": now, "is_removed": False}
    offsets = {"topic": "tocsin.decisions.normal", "partition": 0, "first_offset": 1, "last_offset": 2}
    return [
        PreferencesSaved(tenant=tenant, recipient="ana", consents=[consent], **preferences),
        SuppressionSaved(tenant=tenant, id=id, changed_at=version, **address, **entry),
        RecordsLost(tenant="", id=id, service="policy", at=now, **offsets),
        UnreportedSteps(tenant=tenant, recipient="ana", run_id=run_id, reported_steps=[0]),
        AwaitedEventsInUse(tenant=tenant, workflow="invoice", version=2, oldest_run_id=run_id),
        SharedDataInUse(tenant=tenant, ids=[id]),
        CreditReturned(tenant=tenant, credit=id),
    ]


async def resume_feature_work(api, features):
    """Check the restored state, and do what the pending work waits for, except to advance the clock."""
    assert (await api.stack.http.get(features["link_path"])).headers["Location"] == _LINK_TARGET
    assert (await api.stack.admin.get("/v1/members/ana", tenant="shop"))["role"] == "editor"
    assert (await api.get("/v1/segments/trials"))["size"] == len(_TRIAL_USERS)
    assert len((await api.get("/v1/workflows/invoice/versions"))["items"]) == 2
    assert [item["provider"] for item in (await api.get("/v1/recipients/ben/devices"))["items"]] == ["expo"]
    [original, resent] = await api.wait_for_messages(2, "sent", address="+442079460123", workflow="order")
    assert resent["resend_of"] == original["id"]

    await api.trigger("comment", ["ana", "ben"], subjects=["task:1"])
    await api.wait_for_messages(1, "skipped", workflow="comment", reason="muted")
    await api.wait_for_messages(3, "sent", workflow="comment")
    assert [item["count"] for item in (await api.get("/v1/inbox/ana"))["items"]] == [3]

    await api.create_recipient("newcomer", email="newcomer@blocked.test")
    await api.wait_for_messages(1, "suppressed", workflow="welcome")
    await api.put("/v1/templates/broken", {"channels": {"sms": {"text": "{{ data.text }}"}}})
    assert (await api.post("/v1/failures/retry", {}))["count"] == 1
    await api.wait_for_messages(1, "sent", workflow="broken")

    await api.patch(
        "/v1/recipients/ana/preferences", {"workflows": {"fallback": {"channels": {"email": False}}}}
    )
    for pause in ("fallback", "announce"):
        await api.post(f"/v1/pauses/{pause}/resume")
    await api.wait_for_messages(1, "sent", workflow="fallback", channel="sms")
    await api.wait_for_messages(3, "sent", workflow="announce")
    await _publish_payment(api, "paid-after")
    await api.wait_for_messages(3, "sent", workflow="invoice")


async def verify_feature_work(api):
    """Check the results of the tenant's timers, a day later."""
    invoices = await api.wait_for_messages(4, "sent", workflow="invoice")
    assert [message["step"] for message in invoices] == ["paid", "paid", "overdue", "paid"]
    await api.wait_for_messages(len(_TRIAL_USERS), "sent", workflow="sale")
    for message in await api.wait_for_messages(len(_TRIAL_USERS), "sent", workflow="nudge"):
        assert (await api.get(f"/v1/sandbox/{message['id']}"))["content"]["subject"] == "shared"
