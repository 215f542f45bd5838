"""Workflows, and the Kafka sources whose events trigger them."""

from tocsin.client.base_resource import CrudResource, Fields
from tocsin.client.calls import ApiCall, PagedQuery, build_path
from tocsin.client.transports import Transport, operation, paged
from tocsin.client.versioned_resource import VersionedResource
from tocsin.definitions import BaseDefinition
from tocsin.models.sources import SavedSource, Source
from tocsin.models.versions import Diff
from tocsin.models.workflows import SavedWorkflow, Workflow


class WorkflowsResource[Mode: Transport](VersionedResource[Mode, Workflow, SavedWorkflow]):
    _collection, _response_type = "workflows", SavedWorkflow


class SourcesResource[Mode: Transport](CrudResource[Mode, Source, SavedSource]):
    _collection, _response_type, _needs_admin_key = "sources", SavedSource, True

    @paged
    def list(self, *, tenant: str | None = None) -> PagedQuery[SavedSource]:
        """List the sources of all tenants, or of `tenant`, each with its status."""
        return PagedQuery(build_path("sources"), SavedSource, {"tenant": tenant}, admin=True)

    @operation
    def diff(self, key: str, body: Source | Fields) -> ApiCall[Diff]:
        """Return what saving `body` would change, including which secrets."""
        fields = body.to_request_body() if isinstance(body, BaseDefinition) else body
        return ApiCall("POST", build_path("sources", key, "diff"), Diff, fields, admin=True)
