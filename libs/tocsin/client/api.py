"""The synchronous and asynchronous clients."""

from collections.abc import Mapping
from typing import Any, Self

from tocsin.client.calls import ApiCall
from tocsin.client.credentials import find_credentials
from tocsin.client.resources.audit import AuditResource
from tocsin.client.resources.campaigns import AudiencesResource, CampaignsResource, SegmentsResource
from tocsin.client.resources.failures import FailuresResource
from tocsin.client.resources.inbox import CentrifugoResource, InboxResource
from tocsin.client.resources.messages import (
    MessagesResource,
    RunsResource,
    StatusWebhooksResource,
)
from tocsin.client.resources.pauses import PausesResource
from tocsin.client.resources.preferences import CategoriesResource, MutesResource, PreferencesResource
from tocsin.client.resources.providers import ProvidersResource, SandboxResource
from tocsin.client.resources.recipients import (
    DevicesResource,
    RecipientsResource,
    SuppressionsResource,
    WorkspacesResource,
)
from tocsin.client.resources.signing_secrets import EndpointsResource, FetchSecretResource
from tocsin.client.resources.simulation import SimulationResource
from tocsin.client.resources.templates import BrandingResource, LayoutsResource, TemplatesResource
from tocsin.client.resources.tenants import (
    ClockResource,
    KeysResource,
    MembersResource,
    SettingsResource,
    TenantsResource,
    TokensResource,
)
from tocsin.client.resources.workflows import SourcesResource, WorkflowsResource
from tocsin.client.transports import AsyncTransport, SyncTransport, Transport, operation
from tocsin.client.triggers import TriggerCalls


class BaseClient[Mode: Transport](TriggerCalls[Mode]):
    def __init__(self, transport: Mode) -> None:
        self._transport = transport
        self.credentials = transport.credentials
        self.workflows: WorkflowsResource[Mode] = WorkflowsResource(transport)
        self.sources: SourcesResource[Mode] = SourcesResource(transport)
        self.categories: CategoriesResource[Mode] = CategoriesResource(transport)
        self.campaigns: CampaignsResource[Mode] = CampaignsResource(transport)
        self.pauses: PausesResource[Mode] = PausesResource(transport)
        self.suppressions: SuppressionsResource[Mode] = SuppressionsResource(transport)
        self.templates: TemplatesResource[Mode] = TemplatesResource(transport)
        self.layouts: LayoutsResource[Mode] = LayoutsResource(transport)
        self.branding: BrandingResource[Mode] = BrandingResource(transport)
        self.recipients: RecipientsResource[Mode] = RecipientsResource(transport)
        self.mutes: MutesResource[Mode] = MutesResource(transport)
        self.devices: DevicesResource[Mode] = DevicesResource(transport)
        self.workspaces: WorkspacesResource[Mode] = WorkspacesResource(transport)
        self.preferences: PreferencesResource[Mode] = PreferencesResource(transport)
        self.audiences: AudiencesResource[Mode] = AudiencesResource(transport)
        self.segments: SegmentsResource[Mode] = SegmentsResource(transport)
        self.providers: ProvidersResource[Mode] = ProvidersResource(transport)
        self.endpoints: EndpointsResource[Mode] = EndpointsResource(transport)
        self.fetch_secret: FetchSecretResource[Mode] = FetchSecretResource(transport)
        self.sandbox: SandboxResource[Mode] = SandboxResource(transport)
        self.messages: MessagesResource[Mode] = MessagesResource(transport)
        self.runs: RunsResource[Mode] = RunsResource(transport)
        self.failures: FailuresResource[Mode] = FailuresResource(transport)
        self.status_webhooks: StatusWebhooksResource[Mode] = StatusWebhooksResource(transport)
        self.inbox: InboxResource[Mode] = InboxResource(transport)
        self.centrifugo: CentrifugoResource[Mode] = CentrifugoResource(transport)
        self.simulation: SimulationResource[Mode] = SimulationResource(transport)
        self.members: MembersResource[Mode] = MembersResource(transport)
        self.audit: AuditResource[Mode] = AuditResource(transport)
        self.tenants: TenantsResource[Mode] = TenantsResource(transport)
        self.keys: KeysResource[Mode] = KeysResource(transport)
        self.tokens: TokensResource[Mode] = TokensResource(transport)
        self.settings: SettingsResource[Mode] = SettingsResource(transport)
        self.clock: ClockResource[Mode] = ClockResource(transport)

    @operation
    def request(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        query: Mapping[str, Any] | None = None,
        admin: bool = False,
    ) -> ApiCall[Any]:
        """Send a request to any route and return the decoded JSON response."""
        if not path.startswith("/"):
            raise ValueError("path must start with a slash, such as /v1/settings")
        response_type: Any = Any
        method = method.upper()
        return ApiCall(
            method, path, response_type, body, query or {}, admin=admin, idempotent=method != "POST"
        )


class Client(BaseClient[SyncTransport]):
    """The synchronous client. It is thread-safe.

    Omitted arguments are read from TOCSIN_URL, TOCSIN_API_KEY and TOCSIN_ADMIN_KEY, then from
    .tocsin/credentials.json.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        admin_key: str | None = None,
        timeout: float = 35,
        retries: int = 4,
    ) -> None:
        super().__init__(SyncTransport(find_credentials(url, api_key, admin_key), timeout, retries))

    def close(self) -> None:
        self._transport.http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(BaseClient[AsyncTransport]):
    """The asynchronous client. It has the same methods as `Client`, as coroutines."""

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        admin_key: str | None = None,
        timeout: float = 35,
        retries: int = 4,
    ) -> None:
        super().__init__(AsyncTransport(find_credentials(url, api_key, admin_key), timeout, retries))

    async def close(self) -> None:
        await self._transport.http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
