import pytest
from standardwebhooks import Webhook

from tests.scheduler.support import count_rows, wait_for_contents, wait_for_rows, wait_for_runs
from tests.support.sinks import DISCONNECT, HANG, HttpSink, ScriptedResponse
from tests.support.stack import wait_until
from tocsin_scheduler.steps.fetch_worker import MAX_REQUESTS_PER_QUEUE, RETRY_SECONDS


@pytest.fixture
async def producer(api):
    await api.create_recipient()
    async with HttpSink() as sink:
        sink.default_response = ScriptedResponse(200, '"Fetched"')
        await api.create_workflow(
            "w", {"fetch": {"url": sink.url + "/deals/{{ data.id }}", "as": "text"}}, "sms", "email"
        )
        yield sink


async def trigger_workflow(api, id="7"):
    return await api.trigger("w", data={"id": id})


async def test_request_is_signed_and_response_is_added_to_data(api, producer):
    previous = (await api.get("/v1/fetch-secret"))["secret"]
    current = (await api.post("/v1/fetch-secret/rotate"))["secret"]
    trigger_id = await trigger_workflow(api, "a b?")
    assert (await wait_for_contents(api, 2))[0]["text"] == "Fetched"
    [request] = producer.received
    assert request.path == "/deals/a b?"
    assert previous != current
    for secret in previous, current:
        body = Webhook(secret).verify(request.body, dict(request.headers))
        assert (body["trigger_id"], body["recipient"], body["data"]) == (trigger_id, "ana", {"id": "a b?"})
    assert await count_rows(api, "fetches") == 0


async def test_fetch_as_recipient_overrides_addresses_for_one_run(api, producer):
    producer.default_response = ScriptedResponse(200, {"email": "ana@elsewhere.test", "password_hash": "x"})
    await api.create_workflow(
        "w", {"fetch": {"url": producer.url, "as": "recipient", "method": "GET"}}, "email"
    )
    await trigger_workflow(api)
    await wait_for_contents(api, 1)
    assert (await api.list_sandbox_items())[0]["to"] == ["ana@elsewhere.test"]
    assert (await api.get("/v1/recipients/ana"))["email"] == "ana@example.test"
    producer.default_response = ScriptedResponse(200, {"email": "nonsense"})
    await trigger_workflow(api)
    assert "not an email address" in (await api.wait_for_messages(1, "failed"))[0]["reason"]


async def test_retries_use_same_webhook_id(api, producer):
    producer.queue_responses(503, DISCONNECT)
    await trigger_workflow(api)
    await wait_for_runs(api, 1, reason="fetch: HTTP 503")

    def advance_and_check_requests():
        api.stack.advance_clock("1s")
        return len(producer.received) == 3

    await wait_until(advance_and_check_requests)
    await api.wait_for_messages(2, "sent")
    assert len({request.headers["webhook-id"] for request in producer.received}) == 1


async def test_run_fails_after_last_retry(api, producer):
    producer.default_response = 500
    await trigger_workflow(api)

    async def advance_and_list_failures():
        api.stack.advance_clock("2h")
        return (await api.get("/v1/failures"))["items"]

    await wait_until(advance_and_list_failures)
    assert len(producer.received) == len(RETRY_SECONDS) + 1


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (404, "HTTP 404"),
        (ScriptedResponse(302, headers={"Location": "/elsewhere"}), "HTTP 302"),
        (ScriptedResponse(200, "<html>"), "not valid JSON"),
        (ScriptedResponse(200, '"\\u0000"'), "NUL"),
        (ScriptedResponse(200, "[" * 40 + "]" * 40), "32 deep"),
        (ScriptedResponse(200, ["x" * 300_000]), "256 KiB"),
    ],
)
async def test_failed_run_reports_cause_and_can_be_retried(api, producer, response, cause):
    producer.queue_responses(response)
    await trigger_workflow(api)
    [failed] = await api.wait_for_messages(1, "failed")
    assert cause in failed["reason"]
    await wait_for_runs(api, 1, "failed")
    await api.post(f"/v1/messages/{failed['id']}/retry")
    await api.wait_for_messages(2, "sent")
    await wait_for_runs(api, 1, "completed")


async def test_url_placeholder_rejects_path_traversal(api, producer):
    await trigger_workflow(api, "..")
    assert "cannot be used in a URL" in (await api.wait_for_messages(1, "failed"))[0]["reason"]
    assert producer.received == []


async def test_hanging_fetch_does_not_block_other_steps_and_can_be_cancelled(api, producer):
    await api.create_workflow("quick", {"fetch": {"url": producer.url + "/quick", "as": "text"}}, "sms")
    producer.queue_responses(*[HANG] * MAX_REQUESTS_PER_QUEUE)
    slow = {"workflow": "w", "to": ["ana"], "data": {"id": 1}, "cancellation_key": "slow"}
    await api.post("/v1/trigger/batch", {"triggers": [slow] * (MAX_REQUESTS_PER_QUEUE + 6)})
    await producer.wait_for_requests(MAX_REQUESTS_PER_QUEUE)
    await api.trigger("quick")
    await api.wait_for_messages(1, "sent")
    assert len(producer.received) == MAX_REQUESTS_PER_QUEUE + 1
    await api.post("/v1/cancel", {"workflow": "w", "cancellation_key": "slow"})
    await api.wait_for_messages(2 * (MAX_REQUESTS_PER_QUEUE + 6), "cancelled")
    await wait_for_rows(api, "fetches", 0)


async def test_retried_run_merged_into_batch_finalizes_its_messages(api, producer):
    await api.create_workflow(
        "w", {"fetch": {"url": producer.url, "as": "text"}}, {"batch": {"window": "1h"}}, "sms"
    )
    await trigger_workflow(api)
    await wait_for_runs(api, 1, reason="batch")
    producer.queue_responses(404)
    await trigger_workflow(api)
    await api.post(f"/v1/messages/{(await api.wait_for_messages(1, 'failed'))[0]['id']}/retry")
    await wait_for_runs(api, 2, reason="batch")
    api.stack.advance_clock("1h")
    assert [message["status"] for message in await api.wait_for_messages(2)] == ["sent", "skipped"]
