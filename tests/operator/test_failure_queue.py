"""End-to-end tests of the failure queue, with all services running."""

import pytest

from tests.support.stack import wait_until

TEMPORARY_FAILURE = "452 4.2.2 Mailbox full"


@pytest.fixture(autouse=True)
async def default_workflow(api):
    await api.create_recipient()
    await api.create_workflow("note", "email")


async def wait_for_attempts(api, id, count):
    async def get_finished_message():
        message = await api.get(f"/v1/messages/{id}")
        return len(message["attempts"]) >= count and message["status"] in ("sent", "failed") and message

    return await wait_until(get_finished_message)


async def test_each_retry_of_exhausted_message_grants_one_attempt(api, smtp_server):
    smtp_server.queue_responses("RCPT", TEMPORARY_FAILURE, TEMPORARY_FAILURE, TEMPORARY_FAILURE)
    await api.trigger("note")
    await api.wait_for_messages(1, "retrying")
    api.stack.advance_clock("2h")
    [failed] = await api.wait_for_messages(1, "failed")
    for attempts, status in (3, "failed"), (4, "sent"):
        await api.post(f"/v1/messages/{failed['id']}/retry")
        message = await wait_for_attempts(api, failed["id"], attempts)
        assert (len(message["attempts"]), message["status"]) == (attempts, status)
    assert len(smtp_server.received) == 1
    assert [item["action"] for item in (await api.get("/v1/failures/audit"))["items"]] == ["retry"] * 2
    assert await api.get("/v1/failures/count") == {"count": 0}


async def test_retry_respects_later_opt_out(api, smtp_server):
    smtp_server.queue_responses("RCPT", "550 5.7.1 Relaying denied")
    await api.trigger("note")
    [failed] = await api.wait_for_messages(1, "failed")
    await api.patch("/v1/recipients/ana/preferences", {"channels": {"email": False}})
    await api.post(f"/v1/messages/{failed['id']}/retry")
    [skipped] = await api.wait_for_messages(1, "skipped")
    assert (skipped["id"], skipped["reason"], smtp_server.received) == (failed["id"], "preference", [])


async def test_bulk_retry_of_render_errors_uses_fixed_template(api, smtp_server):
    await api.put("/v1/templates/note", {"channels": {"email": {"subject": "{{ 1 // 0 }}", "text": "Hi"}}})
    await api.create_recipient("ben")
    await api.trigger("note", ["ana", "ben"])
    await api.wait_for_messages(2, "failed")
    await api.patch("/v1/recipients/ben/preferences", {"channels": {"email": False}})
    await api.put("/v1/templates/note", {"channels": {"email": {"subject": "Fixed", "text": "Hi"}}})
    assert await api.post("/v1/failures/retry", {"service": "renderer"}) == {"count": 2, "more": False}
    await api.wait_for_messages(1, "sent")
    await api.wait_for_messages(1, "skipped")
    assert [item.message["Subject"] for item in smtp_server.received] == ["Fixed"]


async def test_detailed_list_includes_timeline_per_message(api, smtp_server):
    smtp_server.queue_responses("RCPT", *["550 5.7.1 No"] * 2)
    await api.create_recipient("ben")
    await api.trigger("note", ["ana", "ben"])
    retried, unretried = await api.wait_for_messages(2, "failed")
    await api.post(f"/v1/messages/{retried['id']}/retry")
    await api.wait_for_messages(1, "sent")
    details_by_id = {item["id"]: item for item in (await api.get("/v1/messages", detail=True))["items"]}
    assert details_by_id == {
        id: await api.get(f"/v1/messages/{id}") for id in (retried["id"], unretried["id"])
    }
    for message, retries, retryable in (retried, 1, False), (unretried, 0, True):
        detail = details_by_id[message["id"]]
        events = [entry["event"] for entry in detail["timeline"]]
        assert (events.count("retry"), detail["retryable"]) == (retries, retryable)
    assert "timeline" not in unretried
