"""Tenants, API keys, members, recipient tokens, tenant settings and the test clock."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from tocsin.client.base_resource import MERGE_PATCH, CrudResource, Fields
from tocsin.client.calls import ApiCall, PagedQuery, Tagged, build_path, drop_none
from tocsin.client.transports import CallGroup, Transport, operation, paged
from tocsin.models.admin import (
    FULL_ACCESS_SCOPES,
    ApiKey,
    ClockTime,
    Member,
    NewKey,
    SavedMember,
    SavedTenant,
    Scope,
    Tenant,
    Token,
)
from tocsin.models.settings import TenantSettings


class TenantsResource[Mode: Transport](CrudResource[Mode, Tenant, SavedTenant]):
    _collection, _response_type, _needs_admin_key = "tenants", SavedTenant, True


class KeysResource[Mode: Transport](CallGroup[Mode]):
    @operation
    def create(
        self, tenant: str, scopes: Sequence[Scope] = FULL_ACCESS_SCOPES, *, name: str | None = None
    ) -> ApiCall[NewKey]:
        body = drop_none(tenant=tenant, scopes=scopes, name=name)
        return ApiCall("POST", build_path("keys"), NewKey, body, admin=True, idempotent=False)

    @operation
    def get(self, id: str) -> ApiCall[ApiKey]:
        return ApiCall("GET", build_path("keys", id), ApiKey, admin=True)

    @paged
    def list(self, tenant: str | None = None) -> PagedQuery[ApiKey]:
        return PagedQuery(build_path("keys"), ApiKey, {"tenant": tenant}, admin=True)

    @operation
    def revoke(self, id: str) -> ApiCall[None]:
        return ApiCall("DELETE", build_path("keys", id), admin=True)


class MembersResource[Mode: Transport](CallGroup[Mode]):
    """The people and groups that may sign in to the console. `tenant` is optional if there is only one."""

    @operation
    def put(self, key: str, body: Member | Fields) -> ApiCall[SavedMember]:
        return ApiCall("PUT", build_path("members", key), SavedMember, body, admin=True)

    @operation
    def get(self, key: str, tenant: str | None = None) -> ApiCall[SavedMember]:
        return ApiCall("GET", build_path("members", key), SavedMember, query={"tenant": tenant}, admin=True)

    @paged
    def list(self, tenant: str | None = None) -> PagedQuery[SavedMember]:
        return PagedQuery(build_path("members"), SavedMember, {"tenant": tenant}, admin=True)

    @operation
    def delete(self, key: str, tenant: str | None = None) -> ApiCall[None]:
        return ApiCall("DELETE", build_path("members", key), query={"tenant": tenant}, admin=True)


class TokensResource[Mode: Transport](CallGroup[Mode]):
    @operation
    def create(
        self,
        recipient: str,
        *,
        workspace: str | None = None,
        manage_workspace: bool = False,
        expires_after: timedelta | str | None = None,
    ) -> ApiCall[Token]:
        """Create a short-lived token for the browser or app of `recipient`."""
        more = drop_none(workspace=workspace, manage_workspace=manage_workspace, expires_after=expires_after)
        return ApiCall("POST", build_path("tokens"), Token, {"recipient": recipient, **more})


class SettingsResource[Mode: Transport](CallGroup[Mode]):
    @operation
    def get(self) -> ApiCall[TenantSettings]:
        return ApiCall("GET", build_path("settings"), TenantSettings)

    @operation
    def get_with_etag(self) -> ApiCall[Tagged[TenantSettings]]:
        return ApiCall("GET", build_path("settings"), TenantSettings).with_etag()

    @operation
    def put(self, body: TenantSettings | Fields, *, if_match: str | None = None) -> ApiCall[TenantSettings]:
        """Replace all settings. A field that `body` does not set gets its default."""
        return ApiCall("PUT", build_path("settings"), TenantSettings, body, if_match=if_match)

    @operation
    def update(
        self, change: TenantSettings | Fields, *, if_match: str | None = None
    ) -> ApiCall[TenantSettings]:
        """Update the fields that are set in `change`. A None value restores the default."""
        return ApiCall(
            "PATCH",
            build_path("settings"),
            TenantSettings,
            change,
            content_type=MERGE_PATCH,
            if_match=if_match,
        )


class ClockResource[Mode: Transport](CallGroup[Mode]):
    """The test clock, available only in development."""

    @operation
    def get(self) -> ApiCall[ClockTime]:
        return ApiCall("GET", build_path("clock"), ClockTime, admin=True)

    @operation
    def set(self, now: datetime | str, *, run_timers: bool = False) -> ApiCall[ClockTime]:
        """Set the clock to `now`, and release the work that becomes due. The clock keeps running.

        With `run_timers`, the clock stops at each timer on the way, so a run passes consecutive delays.
        """
        body = {"now": now, "run_timers": run_timers}
        return ApiCall("PUT", build_path("clock"), ClockTime, body, admin=True)
