"""The base class of resources that have a version history."""

from tocsin.client.base_resource import CrudResource
from tocsin.client.calls import ApiCall, PagedQuery, build_path
from tocsin.client.transports import Transport, operation, paged
from tocsin.models.versions import DefinitionVersion, VersionDiff


class VersionedResource[Mode: Transport, Body, Saved](CrudResource[Mode, Body, Saved]):
    @operation
    def version(self, key: str, version: int) -> ApiCall[Saved]:
        """Return the definition `key` as it was saved in `version`."""
        path = build_path(self._collection, key)
        return ApiCall("GET", path, self._response_type, query={"version": version})

    @paged
    def versions(self, key: str) -> PagedQuery[DefinitionVersion]:
        """List the versions of the definition `key`, newest first."""
        return PagedQuery(build_path(self._collection, key, "versions"), DefinitionVersion)

    @operation
    def diff(
        self, key: str, from_version: int | None = None, to_version: int | None = None
    ) -> ApiCall[VersionDiff]:
        """Compare two versions: by default, the latest with the one before it."""
        path = build_path(self._collection, key, "diff")
        return ApiCall("GET", path, VersionDiff, query={"from": from_version, "to": to_version})

    @operation
    def rollback(self, key: str, version: int) -> ApiCall[Saved]:
        """Save the content of `version` as a new version."""
        path = build_path(self._collection, key, "rollback")
        return ApiCall("POST", path, self._response_type, {"version": version})
