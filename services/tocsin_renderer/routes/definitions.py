"""Code shared by the template, layout and branding routes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated

from fastapi import Query
from pydantic import SerializerFunctionWrapHandler, model_serializer
from pydantic_core import from_json

from tocsin.models.base import Model, Page
from tocsin.models.versions import DefinitionVersion
from tocsin_renderer.definitions import store
from tocsin_renderer.tables import DefinitionRow
from tocsin_runtime.audit.recording import record_change
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.definitions.history import VersionHistory
from tocsin_runtime.http.auth import Caller
from tocsin_runtime.http.pagination import PageRequest
from tocsin_runtime.http.preconditions import EtagWriter, WriteConditions
from tocsin_runtime.http.problems import HttpProblemError, build_field_error, build_not_found_error

MAX_DEFINITION_BYTES = 1024 * 1024
BuiltIn = Annotated[bool, Query(description="List the built-in definitions instead of the saved ones.")]


def validate_size(body: Model) -> None:
    if len(serialize_definition(body).encode()) > MAX_DEFINITION_BYTES:
        raise build_field_error("body", "a template, a layout or branding is limited to 1 MiB", 413)


def serialize_definition(body: Model) -> str:
    return body.model_dump_json(exclude_defaults=True)


class Listing[S: Model](Page[S]):
    @model_serializer(mode="wrap")
    def _serialize_with_next(self, serialize: SerializerFunctionWrapHandler):  # type: ignore[no-untyped-def]
        """Include `next` even if it is null, although the route excludes null fields.

        There is no return annotation, because Pydantic would use it as the response schema.
        """
        return serialize(self) | {"next": self.next}


@dataclass(frozen=True)
class DefinitionRepository[M: Model, S: Model]:
    """A tenant's templates or layouts. A read falls back to the built-in definitions."""

    caller: Caller
    kind: store.DefinitionKind
    model: type[M]
    response_model: type[S]
    built_in: Mapping[str, M]

    def _build_response(self, key: str, version: int, definition: M) -> S:
        read_only_fields = {"key": key, "version": version, "built_in": not version}
        return self.response_model.model_validate(dict(definition) | read_only_fields)

    def get_history(self, key: str) -> VersionHistory[M]:
        caller = self.caller
        return VersionHistory(
            caller.runtime.db, caller.tenant, self.kind, key, "versions", self.model.from_stored_json
        )

    async def _load_saved(self, db: Queries, key: str) -> tuple[int, M | None]:
        row = await db.fetch_first(
            store.select_definitions(self.caller.tenant, self.kind).filter_by(name=key)
        )
        return (row.version, self.model.from_stored_json(row.body)) if row and row.body else (0, None)

    async def get_definition(self, key: str, version: int | None, etag: EtagWriter) -> S:
        definition: M | None
        if version:
            definition = await self.get_history(key).load_version(version)
        else:
            version, definition = await self._load_saved(self.caller.runtime.db, key)
        if not (definition := definition or self.built_in.get(key)):
            raise build_not_found_error(self.kind, key)
        etag.set(definition)
        return self._build_response(key, version, definition)

    async def list_definitions(self, page_request: PageRequest, built_in: bool) -> Page[S]:
        if built_in:
            keys = [key for key in sorted(self.built_in) if key > (page_request.after or "")]
            return page_request.build_page(
                keys, str, lambda key: self._build_response(key, 0, self.built_in[key])
            )
        return await page_request.fetch_page(
            self.caller.runtime.db,
            store.select_definitions(self.caller.tenant, self.kind),
            DefinitionRow.name,
            lambda row: self.response_model.from_stored(
                from_json(row.body or "") | {"key": row.name, "version": row.version}
            ),
        )

    async def list_versions(self, key: str, page_request: PageRequest) -> Page[DefinitionVersion]:
        return await self.get_history(key).list_versions(page_request, key in self.built_in)

    async def require_saved(self, key: str) -> None:
        if not await self.caller.runtime.db.fetch_first(
            store.select_definitions(self.caller.tenant, self.kind).filter_by(name=key)
        ):
            if key in self.built_in:
                raise HttpProblemError(409, f"{key!r} is built in: it can be replaced, but not deleted")
            raise build_not_found_error(self.kind, key)

    async def _write(
        self,
        tx: Transaction,
        key: str,
        body: M | None,
        conditions: WriteConditions,
        restored_from: int | None,
    ) -> int:
        _, before = await self._load_saved(tx, key)
        conditions.check(before or self.built_in.get(key), body)
        action = "rollback" if restored_from else None
        record_change(tx, self.caller, f"{self.kind}s/{key}", before, body, action=action)
        text = serialize_definition(body) if body else None
        return await store.save_definition(tx, self.caller, self.kind, key, text, restored_from)

    async def save_definition(
        self, tx: Transaction, key: str, body: M, conditions: WriteConditions, restored_from: int | None
    ) -> S:
        """Save `body`. The caller must hold the lock from `tx.acquire_locks(tenant)`."""
        return self._build_response(key, await self._write(tx, key, body, conditions, restored_from), body)

    async def delete_definition(self, tx: Transaction, key: str, conditions: WriteConditions) -> None:
        """Delete `key`. The caller must hold the lock from `tx.acquire_locks(tenant)`."""
        await self._write(tx, key, None, conditions, None)
