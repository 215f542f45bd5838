"""Sending, retries, expiry and erasure of deliveries."""

from datetime import timedelta

import pytest
from standardwebhooks import Webhook, WebhookVerificationError
from structlog.testing import capture_logs

from tests.sender.harness import CONTENT
from tests.support.sinks import DISCONNECT, ScriptedResponse, build_smtp_provider
from tests.support.stack import wait_until
from tocsin_events import ids
from tocsin_events.control import AddressReport, Erasure, FailureActionRequest
from tocsin_events.messages import PolicyRecheckRequest
from tocsin_sender.deliveries import sandbox

FCM_ERROR = "type.googleapis.com/google.firebase.fcm.v1.FcmError"
UNREGISTERED = ScriptedResponse(
    404, {"error": {"details": [{"@type": FCM_ERROR, "errorCode": "UNREGISTERED"}]}}
)


def is_signed_with(secret, request):
    try:
        return bool(Webhook(secret).verify(request.body, dict(request.headers)))
    except WebhookVerificationError:
        return False


async def request_retry(tenant, message_id):
    request = FailureActionRequest(
        tenant=tenant.tenant, id=message_id, service="sender", action="retry", request_id=ids.generate_id()
    )
    await tenant.stack.emit(request)


async def test_webhook_is_signed_with_recipient_secret(tenant, sink):
    message_id = await tenant.send("webhook", sink.url)
    sent = await tenant.wait_for_status(message_id, "sent")
    [request] = sink.received
    assert (sent.provider, sent.content, request.json["data"]) == ("webhook", None, {"deal": 7})
    assert is_signed_with((await tenant.get("/v1/endpoints/ana"))["secret"], request)
    assert not is_signed_with((await tenant.get("/v1/endpoints/ben"))["secret"], request)
    assert await tenant.count_rows() == 0


async def test_previous_secret_signs_until_overlap_ends(tenant, sink):
    old = (await tenant.get("/v1/endpoints/ana"))["secret"]
    new = (await tenant.post("/v1/endpoints/ana/rotate"))["secret"]
    await tenant.wait_for_status(await tenant.send("webhook", sink.url), "sent")
    tenant.stack.advance_clock("25h")
    await tenant.wait_for_status(await tenant.send("webhook", sink.url), "sent")
    assert [(is_signed_with(old, request), is_signed_with(new, request)) for request in sink.received] == [
        (1, 1),
        (0, 1),
    ]


async def test_rotation_without_overlap_revokes_previous_secrets(tenant, sink):
    await tenant.post("/v1/endpoints/ana/rotate")
    rotated = await tenant.post("/v1/endpoints/ana/rotate", {"overlap": "0s"})
    await tenant.wait_for_status(await tenant.send("webhook", sink.url), "sent")
    assert rotated["overlap_until"] is None and is_signed_with(rotated["secret"], sink.received[0])
    assert " " not in sink.received[0].headers["webhook-signature"]


async def test_webhook_410_emits_address_report(tenant, sink):
    sink.queue_responses(410)
    await tenant.wait_for_status(await tenant.send("webhook", sink.url), "failed", attempts=1)
    [report] = await tenant.wait_for_events(AddressReport)
    assert (report.channel, report.address, report.report_type) == ("webhook", sink.url, "bounce")


async def test_redelivered_event_is_sent_once(tenant, sink):
    delivery = tenant.build_delivery("webhook", sink.url)
    for _ in range(2):
        await tenant.stack.emit(delivery, delivery)
        await tenant.wait_for_status(delivery.envelope.id, "sent")
    await tenant.wait_for_status(await tenant.send("webhook", sink.url), "sent")
    assert len(sink.received) == 2


async def test_console_channel_logs_one_record(tenant):
    with capture_logs() as logs:
        message_id = await tenant.send("console")
        await tenant.wait_for_status(message_id, "sent")
    assert [record["message_id"] for record in logs if record["event"] == "transactional.notification"] == [
        message_id
    ]


async def test_channel_without_provider_uses_sandbox(tenant):
    message_id = await tenant.send("sms", keep_content=True)
    await tenant.send("email", recipient="ben")
    await tenant.wait_for_terminal_outcomes(2)
    [item] = await tenant.list_sandbox_items(recipient="ana", channel="sms")
    assert (item["message_id"], item["content"]["text"]) == (message_id, "We won.")
    assert tenant.list_outcomes(message_id)[-1].content == CONTENT


async def test_disabled_channel_is_skipped(tenant):
    await tenant.put("/v1/providers/off", {"channel": "sms", "type": "disabled"})
    assert (await tenant.wait_for_status(await tenant.send("sms"), "skipped")).reason == "provider_disabled"


async def test_only_failed_channel_is_retried(tenant, smtp_server):
    await tenant.put("/v1/providers/mail", build_smtp_provider(smtp_server))
    smtp_server.queue_responses("DATA", "451 4.3.0 Try later")
    sms, email = await tenant.send("sms"), await tenant.send("email")
    retrying = await tenant.wait_for_status(email, "retrying")
    assert 60 <= (retrying.release_at - retrying.at).total_seconds() <= 72
    await tenant.wait_for_status(sms, "sent")
    tenant.stack.advance_clock("73s")
    await tenant.wait_for_status(email, "sent")
    assert [attempt.outcome for attempt in tenant.list_attempts(email)] == ["retry", "accepted"]
    assert {recheck.envelope.id for recheck in tenant.list_published_events(PolicyRecheckRequest)} == {email}
    assert len(await tenant.list_sandbox_items()) == 1


async def test_permanent_error_fails_immediately_with_sanitized_text(tenant, smtp_server):
    await tenant.put("/v1/providers/mail", build_smtp_provider(smtp_server))
    smtp_server.queue_responses("DATA", "554 5.7.1 No\0 thanks")
    failed = await tenant.wait_for_status(await tenant.send("email"), "failed", attempts=1)
    assert "554" in failed.reason and "\0" not in failed.reason + failed.attempts[0].error
    assert failed.owner_service == "sender"


async def test_unknown_attempts_are_bounded_and_resend_identical_email(tenant, smtp_server, backup_server):
    await tenant.put(
        "/v1/providers/mail", build_smtp_provider(smtp_server, retry={"attempts": 3, "first_delay": "10ms"})
    )
    await tenant.put("/v1/providers/standby", build_smtp_provider(backup_server, priority=2))
    smtp_server.queue_responses("DATA", DISCONNECT, DISCONNECT, DISCONNECT)
    message_id = await tenant.send("email")
    await tenant.wait_for_status(message_id, "failed")
    assert [attempt.outcome for attempt in tenant.list_attempts(message_id)] == ["unknown"] * 3

    await tenant.put("/v1/providers/standby", build_smtp_provider(backup_server, priority=0))
    await request_retry(tenant, message_id)
    await tenant.wait_for_status(message_id, "sent", attempts=4)
    assert len({(email.message["Message-ID"], email.message["Date"]) for email in smtp_server.received}) == 1
    assert not backup_server.received


async def test_operator_retry_rechecks_policy_and_gets_one_attempt(tenant, smtp_server):
    await tenant.put("/v1/providers/mail", build_smtp_provider(smtp_server))
    smtp_server.queue_responses("DATA", "554 5.7.1 No", "452 4.2.2 Mailbox full")
    message_id = await tenant.send("email")
    await tenant.wait_for_status(message_id, "failed")
    await request_retry(tenant, message_id)
    await tenant.wait_for_status(message_id, "failed", attempts=2)
    assert tenant.list_published_events(PolicyRecheckRequest)


async def test_retry_after_is_respected(tenant, sink):
    sink.queue_responses(ScriptedResponse(429, headers={"Retry-After": "7200"}))
    retrying = await tenant.wait_for_status(await tenant.send("webhook", sink.url), "retrying")
    assert retrying.release_at - retrying.at == timedelta(hours=2)


async def test_message_expires_while_waiting_for_retry(tenant, sink):
    sink.queue_responses(503)
    expires_at = tenant.stack.host.clock.now() + timedelta(seconds=30)
    message_id = await tenant.send("webhook", sink.url, expires_at=expires_at)
    await tenant.wait_for_status(message_id, "retrying")
    tenant.stack.advance_clock("31s")
    await tenant.wait_for_status(message_id, "expired", attempts=1)


async def test_expired_message_is_not_sent(tenant, sink):
    message_id = await tenant.send("webhook", sink.url, expires_at=tenant.stack.host.clock.now())
    await tenant.wait_for_status(message_id, "expired", attempts=0)


@pytest.mark.parametrize(
    ("response", "retired"),
    [
        (UNREGISTERED, ["old"]),
        (
            ScriptedResponse(400, {"error": {"status": "INVALID_ARGUMENT", "message": "Message is too big"}}),
            [],
        ),
    ],
)
async def test_only_unregistered_device_is_reported(tenant, vendors, response, retired):
    await tenant.save_provider(vendors, "fcm", "push")
    vendors.queue_responses(response)
    await tenant.wait_for_status(await tenant.send("push", "old"), "failed", attempts=1)
    assert [report.address for report in tenant.list_published_events(AddressReport)] == retired


async def test_attempts_are_recorded_per_device(tenant, vendors):
    await tenant.save_provider(vendors, "fcm", "push", retry={"first_delay": "10ms"})
    vendors.queue_responses(UNREGISTERED, ScriptedResponse(503))
    message_id = await tenant.send("push", "phone", "tablet", "watch")
    await tenant.wait_for_status(message_id, "sent", attempts=4)
    dead, busy, _, retried = [request.data["message"]["token"] for request in vendors.received]
    assert retried == busy and len({attempt.device for attempt in tenant.list_attempts(message_id)}) == 3
    assert [
        (report.address, report.report_type) for report in tenant.list_published_events(AddressReport)
    ] == [(dead, "dead_device")]


async def test_message_is_sent_if_any_device_accepts(tenant, vendors):
    await tenant.save_provider(vendors, "http_push", "push", retry={"attempts": 2, "first_delay": "10ms"})
    vendors.queue_responses(ScriptedResponse(503), ScriptedResponse(200, {"id": "a"}), ScriptedResponse(503))
    await tenant.wait_for_status(await tenant.send("push", "phone", "tablet"), "sent", attempts=3)


async def test_erasure_deletes_all_recipient_rows(tenant, sink, vendors):
    await tenant.save_provider(vendors, "resend", "email")
    secret = (await tenant.get("/v1/endpoints/ana"))["secret"]
    sink.queue_responses(503)
    await tenant.wait_for_status(await tenant.send("webhook", sink.url), "retrying")
    await tenant.send("email")
    await tenant.send("sms")
    await tenant.wait_for_terminal_outcomes(2)

    async def count_recipient_rows():
        return [
            await tenant.count_rows(table)
            for table in ("deliveries", "endpoints", "pending_receipts", "sandbox")
        ]

    async def is_erased():
        return not any(await count_recipient_rows())

    assert await count_recipient_rows() == [1, 1, 1, 1]
    await tenant.stack.emit(
        Erasure(tenant=tenant.tenant, recipient="ana", erased_at=ids.get_current_timestamp())
    )
    await wait_until(is_erased)
    assert (await tenant.get("/v1/endpoints/ana"))["secret"] != secret


async def test_undecodable_row_is_dead_lettered_without_blocking_queue(tenant, sink):
    sink.queue_responses(503, 503)
    corrupt_id, valid_id = await tenant.send("webhook", sink.url), await tenant.send("webhook", sink.url)
    for message_id in (corrupt_id, valid_id):
        await tenant.wait_for_status(message_id, "retrying")
    await tenant.stack.runtimes["sender"].db.execute(
        "UPDATE deliveries SET delivery = '{' WHERE id = $1", corrupt_id
    )
    tenant.stack.advance_clock("2m")
    await tenant.wait_for_status(valid_id, "sent")
    assert (await tenant.wait_for_status(corrupt_id, "failed")).owner_service == "sender"
    assert await tenant.count_rows("dead_letters") == 1


async def test_recording_error_fails_only_affected_message(tenant, monkeypatch):
    async def store_sandbox_items(tx, jobs):
        if any(job.envelope.recipient == "ben" for job in jobs):
            raise ValueError("a bug")

    monkeypatch.setattr(sandbox, "store_sandbox_items", store_sandbox_items)
    await tenant.stack.emit(*[tenant.build_delivery("sms", recipient=name) for name in ("ana", "ben", "cy")])
    statuses = {
        outcome.envelope.recipient: outcome.status for outcome in await tenant.wait_for_terminal_outcomes(3)
    }
    assert statuses == {"ana": "sent", "ben": "failed", "cy": "sent"}
