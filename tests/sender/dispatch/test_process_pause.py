"""A sender process that is suspended after it claims a delivery and before it calls the provider."""

from tests.support.sinks import HttpSink
from tocsin_runtime.approval import APPROVAL_TTL_SECONDS
from tocsin_sender.dispatch.executor import AttemptExecutor


async def test_claim_with_expired_approval_is_requeued(api, monkeypatch):
    start, claims = AttemptExecutor.start, []

    def start_after_pause(executor, attempts):
        for attempt in attempts:
            if attempt.job.envelope.tenant == api.tenant:
                attempt.valid_until -= 0 if claims else APPROVAL_TTL_SECONDS
                claims.append(attempt)
        start(executor, attempts)

    monkeypatch.setattr(AttemptExecutor, "start", start_after_pause)
    async with HttpSink() as sink:
        await api.create_recipient("ana", webhook=sink.url)
        await api.create_workflow("note", "webhook")
        await api.trigger("note")
        [message] = await api.wait_for_messages(1, "sent")

    assert not claims[0].results
    assert claims[-1].results
    assert len(sink.received) == len(message["attempts"]) == 1
