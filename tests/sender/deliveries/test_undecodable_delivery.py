"""A delivery whose stored payload cannot be decoded."""

from tests.support.sinks import HttpSink


async def test_undecodable_payload_fails_message(api):
    async with HttpSink() as sink:
        sink.queue_responses(503)
        await api.create_recipient(webhook=sink.url)
        await api.create_workflow("note", "webhook")
        await api.trigger("note")
        [message] = await api.wait_for_messages(1, "retrying")
        statement = "UPDATE deliveries SET delivery = $2 WHERE id = $1"
        await api.stack.runtimes["sender"].db.execute(statement, message["id"], b"\xff\x00\xfe")
        api.stack.advance_clock("2m")
        [failed] = await api.wait_for_messages(1, "failed")
    assert (failed["id"], failed["workflow"]) == (message["id"], "note")
    assert [failure["id"] for failure in (await api.get("/v1/failures"))["items"]] == [message["id"]]
