"""Verifies the link in a recipient page's URL, and loads what every such page needs."""

import time
from dataclasses import dataclass, replace
from typing import Annotated, Any

from fastapi import Depends, Query, Request, Response

from tocsin.models.base import Channel
from tocsin.models.channels import ADDRESS_FIELDS
from tocsin_admin.api_client import ApiClientFactory, InternalApiClient, build_path
from tocsin_admin.recipient_pages.branding import PageBranding, load_branding
from tocsin_admin.recipient_pages.errors import InvalidLinkError, list_browser_locales
from tocsin_admin.recipient_pages.preference_form import PreferenceForm
from tocsin_runtime.http.auth import AnonymousCaller
from tocsin_runtime.security.tokens import Credential, UnsubscribeClaims
from tocsin_runtime.translations import Translation, select_translation


@dataclass(frozen=True)
class _LinkContext:
    link: UnsubscribeClaims
    form: PreferenceForm
    """It uses the recipient's token, so that a bug cannot expose other recipients."""
    tenant_api: InternalApiClient
    branding: PageBranding
    translation: Translation

    async def fetch_email_categories(self) -> dict[str, Any]:
        """Return the page's categories by key, including the hidden ones, whose emails have links too."""
        page = await replace(self.form, api=self.tenant_api, include_channels=["email"]).fetch_page()
        return {category["category"]: category for category in page["categories"]}

    def render_page(self, template: str, context: dict[str, Any], status: int = 200) -> Response:
        return self.branding.render_page(template, context | {"translation": self.translation}, status)


async def _load_link_context(
    caller: AnonymousCaller,
    request: Request,
    token: str,
    include_channel: Annotated[list[Channel] | None, Query()] = None,
) -> _LinkContext:
    runtime = caller.runtime
    link = runtime.keys.verify_link(token)
    if not link or await runtime.definitions.is_revoked(
        runtime.db, issuer := Credential("link", link.tenant)
    ):
        raise InvalidLinkError
    overrides = (await runtime.definitions.get_settings(runtime.db, link.tenant)).page_texts
    locales = list_browser_locales(request)
    request.state.translation = select_translation(locales, overrides)  # For the error page.
    client_factory = runtime.get_component(ApiClientFactory)
    tenant_api = client_factory.create_client(
        request, runtime.keys.issue_api_key(issuer.id, link.tenant, ["read"])
    )
    if not (profile := await tenant_api.find(build_path("recipients", link.recipient))):
        raise InvalidLinkError
    if profile.get("locale"):
        locales.insert(0, profile["locale"])
        request.state.translation = select_translation(locales, overrides)
    recipient_token = runtime.keys.issue_recipient_token(
        issuer, link.recipient, link.workspace, False, int(time.time()) + 60
    )
    # Without a stored address, the link's email went to an address that its trigger supplied.
    default_channels: list[Channel] = [] if any(map(profile.get, ADDRESS_FIELDS)) else ["email"]
    form = PreferenceForm(
        client_factory.create_client(request, recipient_token),
        link.recipient,
        link.workspace,
        locales,
        include_channels=sorted({*default_channels, *(include_channel or ())}),
    )
    name = await runtime.db.fetchval("SELECT name FROM tenants WHERE id = $1", link.tenant) or link.tenant
    branding = await load_branding(tenant_api, name, link.workspace)
    return _LinkContext(link, form, tenant_api, branding, request.state.translation)


LinkContext = Annotated[_LinkContext, Depends(_load_link_context)]
