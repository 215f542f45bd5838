"""The in-app inbox and its Centrifugo integration."""

from tocsin.client.base_resource import Fields
from tocsin.client.calls import ApiCall, PagedQuery, build_path
from tocsin.client.transports import CallGroup, Transport, operation, paged
from tocsin.models.inbox import Centrifugo, InboxCounts, InboxItem, SavedCentrifugo


class InboxResource[Mode: Transport](CallGroup[Mode]):
    @paged
    def list(
        self,
        recipient: str,
        *,
        unread: bool = False,
        workspace: str | None = None,
        category: str | None = None,
    ) -> PagedQuery[InboxItem]:
        """List the inbox items of `recipient`, newest first."""
        return PagedQuery(
            build_path("inbox", recipient),
            InboxItem,
            {"unread": unread, "workspace": workspace, "category": category},
        )

    @operation
    def counts(self, recipient: str, *, workspace: str | None = None) -> ApiCall[InboxCounts]:
        return ApiCall(
            "GET", build_path("inbox", recipient, "counts"), InboxCounts, query={"workspace": workspace}
        )

    @operation
    def read(self, recipient: str, id: str) -> ApiCall[InboxItem]:
        return ApiCall("POST", build_path("inbox", recipient, id, "read"), InboxItem)

    @operation
    def unread(self, recipient: str, id: str) -> ApiCall[InboxItem]:
        return ApiCall("POST", build_path("inbox", recipient, id, "unread"), InboxItem)

    @operation
    def seen(self, recipient: str, id: str) -> ApiCall[InboxItem]:
        return ApiCall("POST", build_path("inbox", recipient, id, "seen"), InboxItem)

    @operation
    def read_all(
        self, recipient: str, *, workspace: str | None = None, category: str | None = None
    ) -> ApiCall[InboxCounts]:
        return ApiCall(
            "POST",
            build_path("inbox", recipient, "read-all"),
            InboxCounts,
            query={"workspace": workspace, "category": category},
        )

    @operation
    def seen_all(
        self, recipient: str, *, workspace: str | None = None, category: str | None = None
    ) -> ApiCall[InboxCounts]:
        return ApiCall(
            "POST",
            build_path("inbox", recipient, "seen-all"),
            InboxCounts,
            query={"workspace": workspace, "category": category},
        )

    @operation
    def delete(self, recipient: str, id: str) -> ApiCall[None]:
        return ApiCall("DELETE", build_path("inbox", recipient, id))


class CentrifugoResource[Mode: Transport](CallGroup[Mode]):
    @operation
    def put(self, body: Centrifugo | Fields) -> ApiCall[SavedCentrifugo]:
        return ApiCall("PUT", build_path("centrifugo"), SavedCentrifugo, body)

    @operation
    def get(self) -> ApiCall[SavedCentrifugo]:
        return ApiCall("GET", build_path("centrifugo"), SavedCentrifugo)

    @operation
    def delete(self) -> ApiCall[None]:
        return ApiCall("DELETE", build_path("centrifugo"))
