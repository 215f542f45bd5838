import asyncio
import random
from datetime import timedelta

import pytest

from tests.inbox.support import build_delivery, create_recipient_client, deliver_items, list_titles
from tests.support.stack import wait_until
from tocsin_events import ids
from tocsin_events.control import DefinitionChanged, Erasure
from tocsin_events.messages import Hold, PolicyRecheckRequest, RecheckAllowed, RecheckDenied, RecheckHeld
from tocsin_events.outcomes import MessageRead, Outcome

INBOX = "/v1/inbox/ana"


async def test_duplicate_deliveries_create_one_item(api):
    event = build_delivery(api, "Deal won")
    await api.stack.emit(event, event)
    await api.stack.emit(event)
    await deliver_items(api, "Next")
    page = await api.get(INBOX)
    assert (page["unread"], page["unseen"], page["next"]) == (2, 2, None)
    expected = {"id": event.envelope.id, "title": "Deal won", "url": "/deals/7", "read_at": None}
    assert page["items"][1].items() >= expected.items()
    assert [(outcome.status, outcome.sequence) for outcome in api.list_published_events(Outcome)] == [
        ("sent", 3)
    ] * 2


async def test_seen_read_unread_and_delete_update_counts(api):
    first, second, third = await deliver_items(api, "1", "2", "3")
    for method, path, counts in [
        ("POST", f"{first}/seen", (3, 2)),
        ("POST", f"{second}/read", (2, 1)),
        ("POST", f"{second}/read", (2, 1)),
        ("POST", f"{second}/unread", (3, 1)),
        ("DELETE", third, (2, 0)),
        ("POST", "read-all", (0, 0)),
    ]:
        await api.call(method, f"{INBOX}/{path}")
        assert tuple((await api.get(f"{INBOX}/counts")).values()) == counts, path
    assert await list_titles(api, unread=True) == []
    assert sorted(read.message_id for read in await api.wait_for_events(MessageRead, 3)) == [
        first,
        second,
        second,
    ]


async def test_counts_are_exact_under_concurrent_changes(api):
    rng = random.Random(7)
    item_ids = await deliver_items(api, *"abcdefghij") + await deliver_items(api, *"klmno", workspace="acme")

    async def perform_random_action():
        match rng.choice(["seen", "read", "unread", "delete", "read-all", "seen-all", "new", "new"]):
            case "new":
                await deliver_items(
                    api, "new", lane=rng.choice(["urgent", "bulk"]), workspace=rng.choice([None, "b"])
                )
                return
            case "delete":
                response = await api.request("DELETE", f"{INBOX}/{rng.choice(item_ids)}")
            case "read-all" | "seen-all" as all:
                response = await api.request("POST", f"{INBOX}/{all}")
            case mark:
                response = await api.request("POST", f"{INBOX}/{rng.choice(item_ids)}/{mark}")
        assert response.status_code in (200, 204, 404)

    for _ in range(4):
        await asyncio.gather(*(perform_random_action() for _ in range(25)))
        page = await api.get(INBOX, limit=1000)
        assert page["unread"] == sum(item["read_at"] is None for item in page["items"])
        assert page["unseen"] == sum(item["seen_at"] is None for item in page["items"])


async def test_pagination_returns_each_item_once_while_items_arrive(api):
    for number in range(7):
        await deliver_items(api, str(number), workspace=[None, "acme", "beta"][number % 3])
    page = await api.get(INBOX, limit=3)
    items = page["items"]
    while page["next"]:
        await deliver_items(api, "late")
        page = await api.get(INBOX, limit=3, cursor=page["next"])
        items += page["items"]
    assert [item["title"] for item in items] == list("6543210")
    await api.get(INBOX, cursor="YWJj", status=400)


async def test_read_all_marks_more_than_one_batch(api):
    await deliver_items(api, *map(str, range(1100)))
    assert await api.post(f"{INBOX}/read-all") == {"unread": 0, "unseen": 0}
    assert len(await api.wait_for_events(MessageRead, 1100)) == 1100


async def test_workspace_token_lists_only_its_workspace_and_unscoped_items(api):
    await deliver_items(api, "personal")
    await deliver_items(api, "acme", workspace="acme")
    [other] = await deliver_items(api, "beta", workspace="beta")
    ana = await create_recipient_client(api, workspace="acme")
    assert await list_titles(ana) == await list_titles(api, workspace="acme") == ["acme", "personal"]
    await ana.get(INBOX, workspace="beta", status=403)
    await ana.post(f"{INBOX}/{other}/read", status=404)
    await ana.delete(f"{INBOX}/{other}", status=404)
    await ana.post(f"{INBOX}/read-all")
    assert await list_titles(api, unread=True) == ["beta"]


async def test_items_of_other_recipients_and_tenants_are_inaccessible(api):
    [item] = await deliver_items(api, "private")
    ben, other_tenant = await create_recipient_client(api, "ben"), await api.stack.create_tenant()
    await ben.get(INBOX, status=403)
    await ben.post(f"/v1/inbox/ben/{item}/read", status=404)
    await other_tenant.delete(f"{INBOX}/{item}", status=404)
    assert await list_titles(other_tenant) == []
    assert await list_titles(api, unread=True) == ["private"]


async def emit_response(api, request, action, status=None, reason=None, **overrides):
    """Emit policy's response to the recheck `request`. `action` is "allow", "hold" or "deny"."""
    fields = request.to_dict("envelope", "sequence", "requested_at", "delivery") | overrides
    fields["policy_revision"] = ids.get_current_timestamp()
    if action == "allow":
        response = RecheckAllowed(**fields)
    elif action == "hold":
        response = RecheckHeld(**fields, reason=reason)
    else:
        response = RecheckDenied(**fields, status=status, reason=reason)
    await api.stack.emit(response)


@pytest.fixture
async def recheck_request(api):
    await api.stack.emit(build_delivery(api, "Stale", age=60))
    [recheck_request] = await api.wait_for_events(PolicyRecheckRequest)
    assert await list_titles(api) == []
    return recheck_request


async def test_delivery_with_expired_approval_is_stored_only_after_fresh_approval(api, recheck_request):
    await emit_response(api, recheck_request, "allow", requested_at=recheck_request.requested_at - 60)
    _, second_request = await api.wait_for_events(PolicyRecheckRequest, 2)
    assert await list_titles(api) == []
    await emit_response(api, second_request, "allow")
    assert await wait_until(lambda: list_titles(api)) == ["Stale"]


@pytest.mark.parametrize(("action", "status"), [("allow", "sent"), ("hold", "held"), ("deny", "cancelled")])
async def test_only_first_recheck_response_per_sequence_is_applied(api, recheck_request, action, status):
    await emit_response(api, recheck_request, action, status="cancelled", reason="paused")
    await api.wait_for_events(Outcome)
    for late_event in ("allow", "hold", "deny"):
        await emit_response(api, recheck_request, late_event, status="skipped", reason="late")
    await api.stack.emit(build_delivery(api, "Last", age=60))
    await emit_response(
        api, (await api.wait_for_events(PolicyRecheckRequest, 2))[1], "deny", status="expired"
    )
    assert [outcome.status for outcome in await api.wait_for_events(Outcome, 2)] == [status, "expired"]
    assert await list_titles(api) == ["Stale"] * (action == "allow")
    assert len(api.list_published_events(Hold)) == (action == "hold")


async def test_held_delivery_is_rechecked_on_release(api, recheck_request):
    await emit_response(api, recheck_request, "hold", reason="paused")
    [hold] = await api.wait_for_events(Hold)
    await api.stack.emit(hold.delivery)
    await emit_response(api, (await api.wait_for_events(PolicyRecheckRequest, 2))[1], "allow")
    held, sent = await api.wait_for_events(Outcome, 2)
    assert (held.status, sent.status, held.sequence < sent.sequence) == ("held", "sent", True)


async def test_expired_delivery_is_reported_and_not_stored(api):
    await api.stack.emit(build_delivery(api, expires_at=api.stack.host.clock.now() - timedelta(seconds=1)))
    assert [outcome.status for outcome in await api.wait_for_events(Outcome)] == ["expired"]
    assert await list_titles(api) == []


async def test_erasure_deletes_all_rows_and_allows_new_items(api):
    await deliver_items(api, "old")
    await deliver_items(api, "his", recipient="ben")
    late_event = build_delivery(api, "accepted before")
    await api.stack.emit(Erasure(tenant=api.tenant, recipient="ana", erased_at=ids.get_current_timestamp()))

    async def has_only_other_recipient():
        sql = "SELECT recipient FROM {} WHERE tenant = $1"
        db, tables = api.stack.runtimes["inbox"].db, ("items", "item_counters", "inboxes")
        return {row[0] for table in tables for row in await db.fetch(sql.format(table), api.tenant)} == {
            "ben"
        }

    await wait_until(has_only_other_recipient)
    await api.stack.emit(late_event)
    await deliver_items(api, "new")
    assert await list_titles(api) == ["new"]


async def test_retention_deletes_items_per_workspace_and_updates_counts(api):
    definition = DefinitionChanged(
        tenant=api.tenant, kind="workspace", name="brief", version=1, body={"retention": "1d"}
    )
    await api.stack.emit(definition)
    await deliver_items(api, "brief", workspace="brief")
    await deliver_items(api, "usual")

    async def has_items(*expected):
        page = await api.get(INBOX)
        return ([item["title"] for item in page["items"]], page["unread"]) == ([*expected], len(expected))

    api.stack.advance_clock("2d")
    await wait_until(lambda: has_items("usual"))
    api.stack.advance_clock("29d")
    await wait_until(has_items)
