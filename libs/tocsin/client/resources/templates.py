"""Templates, layouts and branding."""

from tocsin.client.base_resource import Fields
from tocsin.client.calls import ApiCall, PagedQuery, build_path
from tocsin.client.transports import CallGroup, Transport, operation, paged
from tocsin.client.versioned_resource import VersionedResource
from tocsin.models.templates import (
    Branding,
    Layout,
    Preview,
    PreviewRequest,
    SavedBranding,
    SavedLayout,
    SavedTemplate,
    Template,
)


class TemplatesResource[Mode: Transport](VersionedResource[Mode, Template, SavedTemplate]):
    _collection, _response_type = "templates", SavedTemplate

    @paged
    def built_in(self) -> PagedQuery[SavedTemplate]:
        return PagedQuery(build_path("templates"), SavedTemplate, {"built_in": True})

    @operation
    def preview(self, key: str, request: PreviewRequest | Fields | None = None) -> ApiCall[Preview]:
        """Render the template without sending a message."""
        return ApiCall("POST", build_path("templates", key, "preview"), Preview, request or {})


class LayoutsResource[Mode: Transport](VersionedResource[Mode, Layout, SavedLayout]):
    _collection, _response_type = "layouts", SavedLayout


class BrandingResource[Mode: Transport](CallGroup[Mode]):
    """The branding of the tenant or, if `workspace` is passed, of that workspace."""

    @operation
    def put(self, body: Branding | Fields, *, workspace: str | None = None) -> ApiCall[SavedBranding]:
        return ApiCall("PUT", build_path("branding"), SavedBranding, body, {"workspace": workspace})

    @operation
    def get(self, *, workspace: str | None = None) -> ApiCall[SavedBranding]:
        return ApiCall("GET", build_path("branding"), SavedBranding, query={"workspace": workspace})

    @operation
    def delete(self, *, workspace: str | None = None) -> ApiCall[None]:
        return ApiCall("DELETE", build_path("branding"), query={"workspace": workspace})

    @paged
    def list(self) -> PagedQuery[SavedBranding]:
        """List the branding of each workspace that has its own saved branding."""
        return PagedQuery(build_path("branding", "workspaces"), SavedBranding)
