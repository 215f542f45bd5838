"""Helpers that emit in-app deliveries and read an inbox's event stream."""

import json
import time
from contextlib import asynccontextmanager

from tests.support.stack import wait_until
from tocsin.models.content import Content
from tocsin_events.messages import Delivery
from tocsin_events.outcomes import Outcome


def build_delivery(api, title="Hello", recipient="ana", age=0, **envelope):
    return Delivery(
        envelope=api.build_envelope("in_app", recipient, **envelope),
        sequence=2,
        approved_at=time.time() - age,
        to=[],
        content=Content(title=title, text="Text", url="/deals/7"),
    )


async def deliver_items(api, *titles, **options):
    """Emit a delivery for each of `titles`, wait until all are stored, and return their ids."""
    deliveries = [build_delivery(api, title, **options) for title in titles]
    await api.stack.emit(*deliveries)
    ids = [delivery.envelope.id for delivery in deliveries]
    await wait_until(
        lambda: (
            {*ids}
            <= {
                outcome.envelope.id
                for outcome in api.list_published_events(Outcome)
                if outcome.status == "sent"
            }
        )
    )
    return ids


async def list_titles(api, recipient="ana", **filters):
    return [item["title"] for item in (await api.get(f"/v1/inbox/{recipient}", **filters))["items"]]


async def create_recipient_client(api, recipient="ana", **fields):
    return api.with_key((await api.post("/v1/tokens", {"recipient": recipient, **fields}))["token"])


class EventStreamReader:
    def __init__(self, response):
        self.lines = response.aiter_lines()
        self.last_id = None

    async def read_event(self, event_type):
        """Return the data of the next event of `event_type`, or None if the stream ends first."""
        fields = {}
        async for line in self.lines:
            name, _, value = line.partition(": ")
            fields[name] = value
            if not line and "event" in fields:
                self.last_id = fields["id"]
                if fields["event"] == event_type:
                    return json.loads(fields["data"])
                fields = {}
        return None

    async def read_titles(self, count):
        return [(await self.read_event("item"))["title"] for _ in range(count)]


@asynccontextmanager
async def open_stream(api, last_id=None, replica=None):
    headers = {"Authorization": f"Bearer {api.key}"} | ({"Last-Event-ID": last_id} if last_id else {})
    async with (replica or api.stack).http.stream("GET", "/v1/inbox/ana/stream", headers=headers) as response:
        assert response.status_code == 200
        yield EventStreamReader(response)
