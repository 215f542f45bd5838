"""The failure queue."""

from typing import Unpack

from tocsin.client.calls import ApiCall, PagedQuery, build_path, drop_none
from tocsin.client.resources.messages import CommonFilters
from tocsin.client.transports import CallGroup, Transport, operation, paged
from tocsin.models.base import Channel
from tocsin.models.messages import AuditEntry, FailedMessages, Failure, FailureCount, FailureKind, Resolved


class FailureFilters(CommonFilters, total=False):
    kind: FailureKind | None
    internal: bool | None
    retryable: bool | None
    service: str | None
    channel: Channel | None
    error: str | None


def _build_action_call(*segments: str, filters: FailureFilters | None = None) -> ApiCall[Resolved]:
    body = None if filters is None else drop_none(**filters)
    return ApiCall("POST", build_path("failures", *segments), Resolved, body, idempotent=False)


class FailuresResource[Mode: Transport](CallGroup[Mode]):
    @paged
    def list(self, **filters: Unpack[FailureFilters]) -> PagedQuery[Failure]:
        """List matching failures, newest first."""
        return PagedQuery(build_path("failures"), Failure, filters)

    @operation
    def count(self, **filters: Unpack[FailureFilters]) -> ApiCall[FailureCount]:
        return ApiCall("GET", build_path("failures", "count"), FailureCount, query=filters)

    @operation
    def get(self, id: str) -> ApiCall[Failure]:
        return ApiCall("GET", build_path("failures", id), Failure)

    @operation
    def retry(self, id: str) -> ApiCall[Resolved]:
        return _build_action_call(id, "retry")

    @operation
    def discard(self, id: str) -> ApiCall[Resolved]:
        return _build_action_call(id, "discard")

    @operation
    def fail_messages(self, id: str) -> ApiCall[FailedMessages]:
        """Fail the pending messages affected by the failure `id`, a loss of records from an internal topic.

        Requires the admin key. Repeat the call while `more` is true in the result.
        """
        return ApiCall(
            "POST", build_path("failures", id, "fail-messages"), FailedMessages, idempotent=False, admin=True
        )

    @operation
    def retry_all(self, **filters: Unpack[FailureFilters]) -> ApiCall[Resolved]:
        """Retry matching failures. Repeat the call while `more` is true in the result."""
        return _build_action_call("retry", filters=filters)

    @operation
    def discard_all(self, **filters: Unpack[FailureFilters]) -> ApiCall[Resolved]:
        """Discard matching failures. Repeat the call while `more` is true in the result."""
        return _build_action_call("discard", filters=filters)

    @paged
    def audit(self) -> PagedQuery[AuditEntry]:
        """List the audit log of retries and discards, newest first."""
        return PagedQuery(build_path("failures", "audit"), AuditEntry)
