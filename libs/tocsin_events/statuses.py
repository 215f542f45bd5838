"""The public topic of status changes, for external consumers."""

from datetime import datetime
from typing import ClassVar, Literal

from tocsin.models.messages import StatusChange
from tocsin_events.base import TenantEvent


class StatusEvent(TenantEvent):
    """A CloudEvent in structured mode: a message has a new status, or was read."""

    event_type = "statuses"
    content_type: ClassVar[str | None] = "application/cloudevents+json"

    specversion: Literal["1.0"]
    id: str
    source: str
    type: str
    subject: str
    time: datetime
    datacontenttype: Literal["application/json"]
    traceparent: str | None = None
    data: StatusChange

    def get_topic_and_lane(self) -> tuple[str, str]:
        # The status events of all lanes share one topic. The outbox uses the bulk lane so that these events
        # do not delay control events, such as an operator's retry.
        return self.build_topic_name("", "bulk"), "bulk"

    def get_subject(self) -> tuple[str, str]:
        return self.tenant, self.data.recipient
