"""The base class of resources that support put, get, delete and list."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from tocsin.client.calls import ApiCall, PagedQuery, Tagged, build_path
from tocsin.client.transports import CallGroup, Transport, operation, paged
from tocsin.definitions import BaseDefinition

Fields = Mapping[str, Any]
"""A request body given as a plain mapping instead of a model."""

MERGE_PATCH = "application/merge-patch+json"


class CrudResource[Mode: Transport, Body, Saved](CallGroup[Mode]):
    _collection: ClassVar[str]
    _response_type: type[Saved]
    _needs_admin_key: ClassVar[bool] = False

    @operation
    def put(
        self,
        key: str,
        body: Body | Fields,
        *,
        if_match: str | None = None,
        if_none_match: Literal["*"] | None = None,
    ) -> ApiCall[Saved]:
        """Create the resource `key`, or replace all of its fields.

        Raise PreconditionFailed if its ETag is no longer `if_match`, or if it exists despite `if_none_match`.
        """
        fields = body.to_request_body() if isinstance(body, BaseDefinition) else body
        return ApiCall(
            "PUT",
            build_path(self._collection, key),
            self._response_type,
            fields,
            admin=self._needs_admin_key,
            if_match=if_match,
            if_none_match=if_none_match,
            idempotent=if_none_match is None,  # A retry would fail on the resource that it created.
        )

    @operation
    def get(self, key: str) -> ApiCall[Saved]:
        return ApiCall(
            "GET", build_path(self._collection, key), self._response_type, admin=self._needs_admin_key
        )

    @operation
    def get_with_etag(self, key: str) -> ApiCall[Tagged[Saved]]:
        path = build_path(self._collection, key)
        return ApiCall("GET", path, self._response_type, admin=self._needs_admin_key).with_etag()

    @operation
    def delete(self, key: str, *, if_match: str | None = None) -> ApiCall[None]:
        path = build_path(self._collection, key)
        # A retry with `if_match` would fail on the resource that it deleted.
        return ApiCall(
            "DELETE", path, admin=self._needs_admin_key, if_match=if_match, idempotent=if_match is None
        )

    @paged
    def list(self) -> PagedQuery[Saved]:
        return PagedQuery(build_path(self._collection), self._response_type, admin=self._needs_admin_key)
