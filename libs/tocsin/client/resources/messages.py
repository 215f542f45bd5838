"""Message and run history, and status webhooks."""

from collections.abc import Sequence
from datetime import datetime
from typing import TypedDict, Unpack
from uuid import uuid4

from tocsin.client.base_resource import CrudResource
from tocsin.client.calls import ApiCall, PagedQuery, build_path
from tocsin.client.transports import CallGroup, Transport, operation, paged
from tocsin.models.base import Channel
from tocsin.models.messages import (
    Bucket,
    Message,
    MessageDetail,
    Resolved,
    Run,
    SavedStatusWebhook,
    Stats,
    StatsDimension,
    StatusGroup,
    StatusWebhook,
)
from tocsin.models.statuses import RunStatus, Status


class CommonFilters(TypedDict, total=False):
    trigger_id: str | None
    recipient: str | None
    workflow: str | None
    workspace: str | None
    since: datetime | None
    until: datetime | None


class MessageFilters(CommonFilters, total=False):
    run_id: str | None
    idempotency_key: str | None
    category: str | None
    channel: Channel | None
    provider: str | None
    address: str | None
    status: Status | None
    status_group: StatusGroup | None
    reason: str | None


class MessagesResource[Mode: Transport](CallGroup[Mode]):
    @paged
    def list(self, **filters: Unpack[MessageFilters]) -> PagedQuery[Message]:
        """List matching messages, newest first."""
        return PagedQuery(build_path("messages"), Message, filters)

    @operation
    def get(self, id: str) -> ApiCall[MessageDetail]:
        return ApiCall("GET", build_path("messages", id), MessageDetail)

    @operation
    def read(self, id: str) -> ApiCall[Message]:
        """Mark the message as read by its recipient."""
        return ApiCall("POST", build_path("messages", id, "read"), Message)

    @operation
    def stats(
        self,
        *,
        bucket: Bucket | None = None,
        group_by: StatsDimension | Sequence[StatsDimension] = (),
        **filters: Unpack[MessageFilters],
    ) -> ApiCall[Stats]:
        """Count matching messages. `group_by` adds `groups`, which also count opens, clicks and reads."""
        dimensions = group_by if isinstance(group_by, str) else ",".join(group_by)
        query = {"bucket": bucket, "group_by": dimensions or None, **filters}
        return ApiCall("GET", build_path("stats"), Stats, query=query)

    @operation
    def retry(self, id: str) -> ApiCall[Resolved]:
        """Retry the message `id`, which must be in the failure queue."""
        return ApiCall("POST", build_path("messages", id, "retry"), Resolved, idempotent=False)

    @operation
    def resend(self, id: str, *, idempotency_key: str | None = None) -> ApiCall[Message]:
        """Send the stored content of the message `id` as a new message, and return that message.

        Each call is a separate resend, unless it has the `idempotency_key` of an earlier one.
        """
        key = idempotency_key or uuid4().hex
        path = build_path("messages", id, "resend")
        return ApiCall("POST", path, Message, {"idempotency_key": key}, idempotency_key=key)


class RunsResource[Mode: Transport](CallGroup[Mode]):
    @paged
    def list(
        self,
        *,
        status: RunStatus | None = None,
        idempotency_key: str | None = None,
        **filters: Unpack[CommonFilters],
    ) -> PagedQuery[Run]:
        """List matching runs, newest first."""
        return PagedQuery(
            build_path("runs"), Run, {"status": status, "idempotency_key": idempotency_key, **filters}
        )

    @operation
    def get(self, id: str) -> ApiCall[Run]:
        return ApiCall("GET", build_path("runs", id), Run)


class StatusWebhooksResource[Mode: Transport](CrudResource[Mode, StatusWebhook, SavedStatusWebhook]):
    _collection, _response_type = "status-webhooks", SavedStatusWebhook
