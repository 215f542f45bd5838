"""End-to-end tests from trigger to provider and receipt, with all services running."""

from datetime import timedelta

from tests.providers.support.callbacks import build_sendgrid_callback, build_twilio_callback
from tests.providers.support.vendor_server import TWILIO_NUMBER
from tests.sender.deliveries.test_receipts import BOUNCE, post_callback
from tests.sender.deliveries.test_sending import UNREGISTERED
from tests.support.sinks import build_smtp_provider
from tests.support.stack import wait_until


async def save_provider(api, vendors, type, channel):
    body = {"channel": channel, "type": type, "settings": vendors.get_settings(type)}
    return await api.put("/v1/providers/main", body)


async def trigger_and_wait_for_messages(api, **fields):
    [message] = await api.wait_for_messages(1, trigger_id=await api.trigger("note", **fields))
    return message


async def wait_for_suppression_count(api, count):
    async def has_expected_count():
        return len((await api.get("/v1/suppressions"))["items"]) == count

    await wait_until(has_expected_count)


async def test_only_failed_email_is_retried_among_three_channels(api, smtp_server):
    text = "O'Neil & Co <ops>"
    await api.put("/v1/providers/mail", build_smtp_provider(smtp_server, retry={"first_delay": "10ms"}))
    await api.create_workflow("note", "sms", "in_app", "email")
    await api.create_recipient()
    smtp_server.queue_responses("RCPT", "451 4.3.0 Try later")
    await api.trigger("note", data={"text": text})
    outcomes = {
        message["channel"]: [attempt["outcome"] for attempt in message["attempts"]]
        for message in await api.wait_for_messages(3, "sent")
    }
    assert (outcomes["email"], outcomes["sms"]) == (["retry", "accepted"], ["accepted"])
    assert [item["content"]["text"] for item in await api.list_sandbox_items()] == [text]
    assert [item["text"] for item in (await api.get("/v1/inbox/ana"))["items"]] == [text]
    assert [email.message["Subject"] for email in smtp_server.received] == [text]


async def test_email_date_is_end_of_delay_after_operator_retry(api, smtp_server):
    await api.put("/v1/providers/mail", build_smtp_provider(smtp_server))
    await api.create_workflow("note", {"delay": "1d"}, "email")
    await api.create_recipient()
    smtp_server.queue_responses("RCPT", "554 5.7.1 No")
    await api.trigger("note")
    await api.wait_for_messages(1, "held")
    api.stack.advance_clock("1d")
    [message] = await api.wait_for_messages(1, "failed")
    await api.post(f"/v1/messages/{message['id']}/retry")
    await api.wait_for_messages(1, "sent")
    assert abs(smtp_server.received[0].message["Date"].datetime - api.stack.host.clock.now()) < timedelta(
        hours=1
    )


async def test_hard_bounce_suppresses_next_email(api, vendors):
    url = (await save_provider(api, vendors, "sendgrid", "email"))["callback_url"]
    await api.create_workflow("note", "email")
    await api.create_recipient()
    await post_callback(
        api, build_sendgrid_callback((await trigger_and_wait_for_messages(api))["id"], BOUNCE, url=url)
    )
    await api.wait_for_messages(1, "bounced")
    await wait_for_suppression_count(api, 1)
    assert ((await trigger_and_wait_for_messages(api))["status"], len(vendors.received)) == ("suppressed", 1)


async def test_stop_keyword_adds_suppression_and_start_removes_it(api, vendors):
    url = (await save_provider(api, vendors, "twilio", "sms"))["callback_url"]
    await api.create_workflow("note", "sms")
    await api.create_recipient()
    for number, (keyword, count, status) in enumerate([("STOP", 1, "suppressed"), ("START", 0, "sent")]):
        form = {
            "MessageSid": f"SM{number:032}",
            "From": "+442079460123",
            "To": TWILIO_NUMBER,
            "Body": keyword,
        }
        await post_callback(api, build_twilio_callback(url, **form))
        await wait_for_suppression_count(api, count)
        assert (await trigger_and_wait_for_messages(api))["status"] == status
    assert len(vendors.received) == 1


async def test_webhook_endpoint_is_suppressed_after_410(api, sink):
    await api.create_workflow("note", "webhook")
    await api.create_recipient(webhook=sink.url)
    sink.queue_responses(410)
    assert (await trigger_and_wait_for_messages(api))["status"] == "failed"
    await wait_for_suppression_count(api, 1)
    assert ((await trigger_and_wait_for_messages(api))["status"], len(sink.received)) == ("suppressed", 1)


async def test_unregistered_device_is_removed_after_one_attempt(api, vendors):
    async def is_retired():
        return len((await api.get("/v1/recipients/ana/devices"))["items"]) == 1

    await save_provider(api, vendors, "fcm", "push")
    await api.create_workflow("note", "push")
    await api.create_recipient()
    for token in ("phone", "tablet"):
        await api.post("/v1/recipients/ana/devices", {"token": token})
    vendors.queue_responses(UNREGISTERED)
    assert (await trigger_and_wait_for_messages(api))["status"] == "sent"
    await wait_until(is_retired)
    assert (await trigger_and_wait_for_messages(api))["status"] == "sent"
    dead, *others = [request.data["message"]["token"] for request in vendors.received]
    assert len(others) == 2 and dead not in others
