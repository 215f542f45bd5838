"""Providers, and the sandbox that replaces them in development."""

from tocsin.client.base_resource import CrudResource, Fields
from tocsin.client.calls import ApiCall, PagedQuery, build_path, drop_none
from tocsin.client.transports import CallGroup, Transport, operation, paged
from tocsin.definitions import BaseDefinition
from tocsin.models.base import Channel
from tocsin.models.provider_types import ProviderType
from tocsin.models.providers import Provider, SandboxItem, SavedProvider, TrialResult
from tocsin.models.versions import Diff


class ProvidersResource[Mode: Transport](CrudResource[Mode, Provider, SavedProvider]):
    _collection, _response_type = "providers", SavedProvider

    @paged
    def list_types(self) -> PagedQuery[ProviderType]:
        """List the installed provider types, with the JSON Schema of each one's settings."""
        return PagedQuery(build_path("provider-types"), ProviderType)

    @operation
    def diff(self, key: str, body: Provider | Fields) -> ApiCall[Diff]:
        """Validate `body`, and return what saving it would change, including which secrets."""
        fields = body.to_request_body() if isinstance(body, BaseDefinition) else body
        return ApiCall("POST", build_path("providers", key, "diff"), Diff, fields)

    @operation
    def test(self, key: str, to: str = "", *, recipient: str | None = None) -> ApiCall[TrialResult]:
        """Send a test message to the address `to`, using only the provider `key`."""
        body = drop_none(to=to, recipient=recipient)
        return ApiCall("POST", build_path("providers", key, "test"), TrialResult, body, idempotent=False)


class SandboxResource[Mode: Transport](CallGroup[Mode]):
    @operation
    def get(self, message_id: str) -> ApiCall[SandboxItem]:
        return ApiCall("GET", build_path("sandbox", message_id), SandboxItem)

    @paged
    def list(
        self, *, recipient: str | None = None, channel: Channel | None = None
    ) -> PagedQuery[SandboxItem]:
        """List the messages captured in development for channels without a provider, newest first."""
        return PagedQuery(build_path("sandbox"), SandboxItem, {"recipient": recipient, "channel": channel})
