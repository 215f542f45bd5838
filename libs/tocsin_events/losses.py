"""Records that Kafka deleted before a consumer read them."""

from datetime import datetime
from typing import Literal

from tocsin_events.base import TenantEvent


class RecordsLost(TenantEvent):
    """Notifies the ledger of one offset range of one partition that `service` never read.

    `tenant` is the source's tenant. It is empty for an internal topic, which all tenants share.
    """

    event_type = "losses"

    id: str
    """Derived from the consumer and the range, so a second detection of the range has the same id."""
    service: str
    topic: str
    partition: int
    partition_count: int | None = None
    """The topic's partition count when the loss was detected. None if the topic was recreated."""
    first_offset: int
    last_offset: int | None = None
    """Inclusive. None if the topic was recreated, because the last offset is then unknown."""
    cause: Literal["records_deleted", "topic_recreated"] = "records_deleted"
    earliest_time: datetime | None = None
    """A lower bound, in real time, on when the records were written. None if unknown."""
    latest_time: datetime | None = None
    """An upper bound, in real time, on when the records were written. None if unknown."""
    at: datetime

    def get_deduplication_key(self) -> str:
        return self.id
