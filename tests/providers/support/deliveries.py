from datetime import UTC, datetime

from tocsin.models.content import Content
from tocsin_events.envelope import Envelope
from tocsin_events.messages import Delivery

MESSAGE_ID = "0019f3c2a81b7e4d90c1a2f6b3-5be01c77a2d94f10-02"
TEXT = "O'Neil & Co won Zoë's deal"


def build_delivery(channel, *, envelope=None, name=None, unsubscribe_url=None, **content):
    fields = {
        "id": MESSAGE_ID,
        "tenant": "acme",
        "recipient": "ana",
        "workflow": "deal-won",
        "version": 1,
        "category": "deals",
        "step": "tell",
        "channel": channel,
        "lane": "normal",
        "accepted_at": datetime(2026, 10, 28, 20, tzinfo=UTC),
    }
    return Delivery(
        envelope=Envelope(**fields | (envelope or {})),
        sequence=2,
        approved_at=1_793_217_600.0,
        to=[],
        name=name,
        unsubscribe_url=unsubscribe_url,
        content=Content(**{"subject": "Deal won", "text": TEXT, "payload": {"note": TEXT}} | content),
    )
