"""Recipients, their devices and workspaces, and suppressed addresses."""

from collections.abc import Iterable

from tocsin.client.base_resource import MERGE_PATCH, CrudResource, Fields
from tocsin.client.calls import ApiCall, PagedQuery, build_path
from tocsin.client.transports import CallGroup, Transport, operation, paged
from tocsin.models.base import Channel, Json
from tocsin.models.policy import SavedSuppression, Suppression
from tocsin.models.preferences import Chosen, Consent
from tocsin.models.recipients import (
    Device,
    ListedRecipient,
    Profile,
    Recipient,
    RecipientChange,
    SavedDevice,
    SavedWorkspace,
    Upserted,
    Workspace,
)


class RecipientsResource[Mode: Transport](CrudResource[Mode, Profile, Recipient]):
    """Recipients. `delete` erases the recipient's data from every service."""

    _collection, _response_type = "recipients", Recipient

    @paged
    def list(
        self,
        *,
        email: str | None = None,
        phone: str | None = None,
        q: str | None = None,
        workspace: str | None = None,
    ) -> PagedQuery[ListedRecipient]:
        """List matching recipients with their marketing consent. `q` searches ids, names and addresses."""
        filters = {"email": email, "phone": phone, "q": q, "workspace": workspace}
        return PagedQuery(build_path("recipients"), ListedRecipient, filters)

    @operation
    def update(self, id: str, change: Profile | Fields) -> ApiCall[Recipient]:
        """Update the fields that are set in `change`. A None value clears the field."""
        return ApiCall("PATCH", build_path("recipients", id), Recipient, change, content_type=MERGE_PATCH)

    @operation
    def upsert(self, recipients: Iterable[RecipientChange | Recipient | Fields]) -> ApiCall[Upserted]:
        """Create or update up to 1,000 recipients atomically."""
        return ApiCall("POST", build_path("recipients"), Upserted, {"recipients": [*recipients]})

    @paged
    def consents(self, id: str) -> PagedQuery[Consent]:
        return PagedQuery(build_path("recipients", id, "consents"), Consent)

    @paged
    def choices(self, id: str) -> PagedQuery[Chosen]:
        """List the recipient's preference documents: the global one, and one per workspace."""
        return PagedQuery(build_path("recipients", id, "choices"), Chosen)

    @operation
    def export(self, id: str) -> ApiCall[Json]:
        """Return all data stored about the recipient."""
        return ApiCall("GET", build_path("exports", id), Json)


class DevicesResource[Mode: Transport](CallGroup[Mode]):
    @operation
    def add(self, recipient: str, device: Device | Fields) -> ApiCall[SavedDevice]:
        return ApiCall("POST", build_path("recipients", recipient, "devices"), SavedDevice, device)

    @paged
    def list(self, recipient: str) -> PagedQuery[SavedDevice]:
        return PagedQuery(build_path("recipients", recipient, "devices"), SavedDevice)

    @operation
    def delete(self, recipient: str, id: str) -> ApiCall[None]:
        return ApiCall("DELETE", build_path("recipients", recipient, "devices", id))


class WorkspacesResource[Mode: Transport](CrudResource[Mode, Workspace, SavedWorkspace]):
    _collection, _response_type = "workspaces", SavedWorkspace


class SuppressionsResource[Mode: Transport](CallGroup[Mode]):
    @operation
    def add(self, suppression: Suppression | Fields) -> ApiCall[SavedSuppression]:
        return ApiCall("POST", build_path("suppressions"), SavedSuppression, suppression)

    @operation
    def get(self, id: str) -> ApiCall[SavedSuppression]:
        return ApiCall("GET", build_path("suppressions", id), SavedSuppression)

    @paged
    def list(
        self, *, channel: Channel | None = None, address: str | None = None
    ) -> PagedQuery[SavedSuppression]:
        return PagedQuery(
            build_path("suppressions"), SavedSuppression, {"channel": channel, "address": address}
        )

    @operation
    def delete(self, id: str) -> ApiCall[None]:
        return ApiCall("DELETE", build_path("suppressions", id))
