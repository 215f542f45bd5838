"""A smoke test scenario in which one event produces an email, a signed webhook and an inbox item."""

import asyncio
from contextlib import asynccontextmanager

from standardwebhooks import Webhook

from tests.support.processes import wait_until_sync
from tests.support.sinks import HttpSink, SmtpServer, build_smtp_provider

DEAL = {"owner": "ida", "title": "Acme renewal"}
TEXT = "Won: {{ data.title }}"
CHANNELS = {
    "email": {"subject": TEXT, "text": TEXT},
    "webhook": {"json": {"text": TEXT}},
    "in_app": {"title": "A deal", "text": TEXT},
}


@asynccontextmanager
async def assert_delivered_on_all_channels(api):
    """Create the `deal-won` workflow. On exit, check the deliveries and their ledger status."""
    async with HttpSink() as sink, SmtpServer() as smtp_server:
        workflow = {
            "events": [{"type": "deal.won", "to": "data.owner"}],
            "steps": [{"channel": channel} for channel in CHANNELS],
        }
        for path, body in {
            "recipients/ida": {"email": "ida@example.test", "webhook": sink.url},
            "providers/mail": build_smtp_provider(smtp_server, categories=["deal-won"]),
            "templates/deal-won": {"channels": CHANNELS},
            "workflows/deal-won": workflow,
        }.items():
            api.put(f"/v1/{path}", json=body).raise_for_status()

        yield

        def is_sent_on_all_channels():
            messages = api.get("/v1/messages?workflow=deal-won&status=sent").json()["items"]
            return sorted(message["channel"] for message in messages) == sorted(CHANNELS)

        await asyncio.to_thread(wait_until_sync, is_sent_on_all_channels)

    [received], [request], [item] = (
        smtp_server.received,
        sink.received,
        api.get("/v1/inbox/ida").json()["items"],
    )
    payload = Webhook(api.get("/v1/endpoints/ida").json()["secret"]).verify(
        request.body, dict(request.headers)
    )
    assert received.to == ["ida@example.test"]
    assert [received.message["Subject"], payload["data"]["text"], item["text"]] == ["Won: Acme renewal"] * 3
