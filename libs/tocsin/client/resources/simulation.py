"""The read-only calls that `tocsin simulate` makes."""

from tocsin.client.base_resource import Fields
from tocsin.client.calls import ApiCall, build_path
from tocsin.client.transports import CallGroup, Transport, operation
from tocsin.models.simulation import PolicyData, PolicyDataQuery, SourcePreview, SourcePreviewQuery


class SimulationResource[Mode: Transport](CallGroup[Mode]):
    @operation
    def get_policy_data(self, query: PolicyDataQuery | Fields) -> ApiCall[PolicyData]:
        """Return what policy reads about the recipients, workspaces and addresses in `query`."""
        return ApiCall("POST", build_path("explain", "data"), PolicyData, query, idempotent=True)

    @operation
    def preview_source(self, key: str, query: SourcePreviewQuery | Fields) -> ApiCall[SourcePreview]:
        """Return one page of the events in a source's topic, without moving an offset."""
        return ApiCall("POST", build_path("sources", key, "preview"), SourcePreview, query, idempotent=True)
