from tests.scheduler.support import summarize_outcomes, wait_for_runs
from tests.support.sinks import HttpSink, ScriptedResponse
from tests.support.stack import wait_until


async def test_fetch_supplies_address_of_unknown_recipient(api):
    async with HttpSink() as producer:
        producer.default_response = ScriptedResponse(200, {"email": "new@example.test"})
        await api.create_workflow("w", {"fetch": {"url": producer.url, "as": "recipient"}}, "email")
        await api.trigger("w", "new")
        assert summarize_outcomes(await api.wait_for_messages(1)) == [("email", "sent", None)]
    assert not (await api.get("/v1/recipients/new")).get("email")


async def test_each_retry_updates_release_at(api):
    async with HttpSink() as producer:
        producer.default_response = 503
        await api.create_workflow("w", {"fetch": {"url": producer.url, "as": "deal"}}, "email")
        trigger_id = await api.trigger("w")
        [first] = await wait_for_runs(api, 1, reason="fetch: HTTP 503")

        async def is_rescheduled():
            api.stack.advance_clock("1s")
            return (await wait_for_runs(api, 1))[0]["release_at"] > first["release_at"]

        await wait_until(is_rescheduled)
        await api.post("/v1/cancel", {"trigger_id": trigger_id})
        await api.wait_for_messages(1, "cancelled")
