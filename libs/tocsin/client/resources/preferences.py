"""Preference documents, mutes and notification categories."""

from collections.abc import Sequence
from dataclasses import replace

from tocsin.client.base_resource import MERGE_PATCH, CrudResource, Fields
from tocsin.client.calls import ApiCall, PagedQuery, Tagged, build_path
from tocsin.client.transports import CallGroup, Transport, operation, paged
from tocsin.models.base import Channel
from tocsin.models.policy import Category, SavedCategory
from tocsin.models.preference_page import PreferencePage, PreferencePageChange
from tocsin.models.preferences import Mute, Preferences, PreferencesView


def _build_preferences_call(
    method: str, recipient: str | None, workspace: str | None, body: Preferences | Fields | None = None
) -> ApiCall[PreferencesView]:
    if recipient is not None:
        url_path, query = build_path("recipients", recipient, "preferences"), {"workspace": workspace}
    elif workspace is not None:
        url_path, query = build_path("workspaces", workspace, "preferences"), {}
    else:
        url_path, query = build_path("preferences"), {}
    content_type = MERGE_PATCH if method == "PATCH" else "application/json"
    return ApiCall(method, url_path, PreferencesView, body, query, content_type)


class PreferencesResource[Mode: Transport](CallGroup[Mode]):
    """Preferences, scoped by `recipient`, `workspace` or both. With neither, the scope is the tenant."""

    @operation
    def get(self, *, recipient: str | None = None, workspace: str | None = None) -> ApiCall[PreferencesView]:
        return _build_preferences_call("GET", recipient, workspace)

    @operation
    def get_with_etag(
        self, *, recipient: str | None = None, workspace: str | None = None
    ) -> ApiCall[Tagged[PreferencesView]]:
        return _build_preferences_call("GET", recipient, workspace).with_etag()

    @operation
    def put(
        self,
        body: Preferences | Fields,
        *,
        recipient: str | None = None,
        workspace: str | None = None,
        if_match: str | None = None,
    ) -> ApiCall[PreferencesView]:
        return replace(_build_preferences_call("PUT", recipient, workspace, body), if_match=if_match)

    @operation
    def update(
        self,
        change: Preferences | Fields,
        *,
        recipient: str | None = None,
        workspace: str | None = None,
        if_match: str | None = None,
    ) -> ApiCall[PreferencesView]:
        """Apply `change` as a JSON merge patch. A None value restores the inherited value."""
        return replace(_build_preferences_call("PATCH", recipient, workspace, change), if_match=if_match)

    @operation
    def delete(self, *, recipient: str | None = None, workspace: str | None = None) -> ApiCall[None]:
        call = _build_preferences_call("DELETE", recipient, workspace)
        return ApiCall(call.method, call.path, query=call.query)

    @operation
    def get_page(
        self,
        recipient: str,
        *,
        workspace: str | None = None,
        locale: str | None = None,
        include_channel: Sequence[Channel] | None = None,
    ) -> ApiCall[PreferencePage]:
        """Return the controls and translated texts of the preference page of `recipient`."""
        query = {"workspace": workspace, "locale": locale, "include_channel": include_channel}
        return ApiCall(
            "GET", build_path("recipients", recipient, "preference-page"), PreferencePage, None, query
        )

    @operation
    def update_page(
        self,
        recipient: str,
        change: PreferencePageChange | Fields,
        *,
        workspace: str | None = None,
        locale: str | None = None,
        include_channel: Sequence[Channel] | None = None,
    ) -> ApiCall[PreferencePage]:
        """Save the changed controls of the page. Raise Conflict if any change would have no effect."""
        query = {"workspace": workspace, "locale": locale, "include_channel": include_channel}
        url_path = build_path("recipients", recipient, "preference-page")
        return ApiCall("PATCH", url_path, PreferencePage, change, query)


class MutesResource[Mode: Transport](CallGroup[Mode]):
    @operation
    def put(self, recipient: str, subject: str) -> ApiCall[Mute]:
        """Skip the messages to `recipient` whose trigger has `subject`, including the pending ones."""
        return ApiCall("PUT", build_path("recipients", recipient, "mutes", subject), Mute)

    @paged
    def list(self, recipient: str, *, subject: str | None = None) -> PagedQuery[Mute]:
        return PagedQuery(build_path("recipients", recipient, "mutes"), Mute, {"subject": subject})

    @operation
    def delete(self, recipient: str, subject: str) -> ApiCall[None]:
        return ApiCall("DELETE", build_path("recipients", recipient, "mutes", subject))


class CategoriesResource[Mode: Transport](CrudResource[Mode, Category, SavedCategory]):
    _collection, _response_type = "categories", SavedCategory
