"""Routes that read and save a recipient's preference page."""

from dataclasses import dataclass
from typing import Annotated, Self

from fastapi import Depends, Query, Request

from tocsin.models.base import Channel, Id, Locale
from tocsin.models.preference_page import PreferencePage, PreferencePageChange
from tocsin_policy.preference_page.builder import PageBuilder
from tocsin_policy.preference_page.changes import apply_change, find_conflict
from tocsin_policy.preference_page.forecast import ForecastQuery
from tocsin_policy.preferences import consent, store
from tocsin_policy.preferences.schema import PreferenceSchema
from tocsin_policy.preferences.store import PreferenceEdit, PreferenceScope
from tocsin_policy.routes.preferences import require_workspace_access
from tocsin_policy.routes.recipients import require_profile
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.http.auth import Caller, ReadProfilesOrRecipientCaller, WritePreferencesOrRecipientCaller
from tocsin_runtime.http.problems import HttpProblemError
from tocsin_runtime.http.routing import create_service_router
from tocsin_runtime.translations import parse_accept_language, select_translation

router = create_service_router("policy", "Preferences")

_LINK_KEY_ID = "link"
"""The issuer of the recipient tokens that the page behind an email's link uses."""


@dataclass(frozen=True)
class _PageQuery:
    workspace: Annotated[Id | None, Query(description="Default: the token's, else the recipient's.")] = None
    locale: Annotated[
        list[Locale] | None,
        Query(max_length=20, description="Locales to try before the recipient's and `Accept-Language`."),
    ] = None
    include_channel: Annotated[
        list[Channel] | None,
        Query(
            max_length=20, description="Channels to show as reachable, because triggers supply the address."
        ),
    ] = None


@dataclass(frozen=True)
class _PageRequest:
    """A request for a page that `caller` has been authorized to access."""

    caller: Caller
    query: ForecastQuery
    explicit_locales: list[str]
    browser_locales: list[str]

    @classmethod
    async def authorize(cls, caller: Caller, request: Request, id: str, query: _PageQuery) -> Self:
        caller.authorize_recipient(id)
        if query.workspace:
            await require_workspace_access(caller, query.workspace)
        token_workspace = caller.credential.workspace
        schema = await PreferenceSchema.load(caller.runtime, caller.tenant, id, token_workspace)
        return cls(
            caller,
            ForecastQuery(
                caller.tenant, id, query.workspace or token_workspace, schema, query.include_channel or []
            ),
            query.locale or [],
            parse_accept_language(request.headers.get("accept-language", "")),
        )

    async def load_builder(self, tx: Transaction) -> PageBuilder:
        forecast = await self.query.load(tx)
        own_locale = forecast.recipient.profile.get("locale")
        locales = [*self.explicit_locales, *([own_locale] if own_locale else []), *self.browser_locales]
        overrides = (await tx.runtime.definitions.get_settings(tx, self.caller.tenant)).page_texts
        return PageBuilder(
            forecast,
            self.query.schema,
            select_translation(locales, overrides),
            locales,
            include_hidden=self.caller.credential.recipient is None,
        )

    async def save(self, tx: Transaction, change: PreferencePageChange) -> None:
        tenant, recipient, credential = self.caller.tenant, self.query.recipient, self.caller.credential
        profile = await require_profile(tx, tenant, recipient, block_erasure=True)
        source = "api" if credential.recipient is None else "recipient"
        withdrawn = [channel for channel, is_granted in change.marketing.items() if not is_granted]
        # A token that is confined to a workspace cannot change the others. A link can, as its one-click
        # unsubscribe does.
        if withdrawn and (not credential.workspace or credential.id == _LINK_KEY_ID):
            mode = consent.WorkspaceWithdrawal.DENY_GRANT
            await consent.withdraw_consent(tx, self.caller, recipient, withdrawn, source, mode)
        scope = PreferenceScope(recipient, self.query.workspace or profile.get("workspace", ""))
        before = (await store.lock_documents(tx, tenant, [scope]))[scope]
        after = apply_change(before, change, self.query.schema)
        await store.save_documents(tx, self.caller, [PreferenceEdit(scope, before, after, source, tx.now)])


@router.get("/recipients/{id}/preference-page")
async def get_preference_page(
    caller: ReadProfilesOrRecipientCaller,
    request: Request,
    id: Id,
    query: Annotated[_PageQuery, Depends()],
) -> PreferencePage:
    """Return the controls and translated texts of a page that shows what the recipient will be sent."""
    page_request = await _PageRequest.authorize(caller, request, id, query)
    async with caller.runtime.transaction() as tx:
        return (await page_request.load_builder(tx)).build_page()


@router.patch("/recipients/{id}/preference-page")
async def patch_preference_page(
    caller: WritePreferencesOrRecipientCaller,
    request: Request,
    id: Id,
    query: Annotated[_PageQuery, Depends()],
    body: PreferencePageChange,
) -> PreferencePage:
    """Save the changed controls, and return the new page.

    If any change would have no effect, nothing is saved. The status is then 409, and `detail` is a translated
    sentence for the recipient.
    """
    page_request = await _PageRequest.authorize(caller, request, id, query)
    async with caller.runtime.transaction() as tx:
        await page_request.save(tx, body)
        builder = await page_request.load_builder(tx)
        page = builder.build_page()
        if conflict := find_conflict(body, page, builder.forecast, builder.translation):
            raise HttpProblemError(409, conflict)
    return page
