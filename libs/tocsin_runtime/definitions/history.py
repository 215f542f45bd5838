"""Reading the version history of a workflow, a template or a layout."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import Query

from tocsin.diff import dump_fields, list_changes
from tocsin.models.base import Json, Model, Page
from tocsin.models.versions import MAX_VERSION, DefinitionVersion, VersionDiff
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.http.pagination import PageRequest
from tocsin_runtime.http.problems import HttpProblemError, build_field_error, build_not_found_error

VersionQuery = Annotated[int | None, Query(ge=1, le=MAX_VERSION, description="Default: the current version.")]
FromQuery = Annotated[
    int | None,
    Query(alias="from", ge=0, le=MAX_VERSION, description="Default: the version before `to`. 0 is empty."),
]
ToQuery = Annotated[int | None, Query(ge=1, le=MAX_VERSION, description="Default: the latest version.")]


@dataclass(frozen=True)
class VersionHistory[M: Model]:
    db: Queries
    tenant: str
    kind: str
    key: str
    source: str
    """An SQL FROM item with the columns tenant, kind, name, version, body, created_at, actor, restored_from.

    `body` is null for a deletion.
    """
    parse_body: Callable[[Any], M]

    async def _fetch_rows(self, columns: str, max_version: int, limit: int) -> list[Any]:
        sql = f"""SELECT version, {columns} FROM {self.source}
                  WHERE (tenant, kind, name) = ($1, $2, $3) AND version <= $4
                  ORDER BY version DESC LIMIT $5"""
        return await self.db.fetch(sql, self.tenant, self.kind, self.key, max_version, limit)

    async def list_versions(
        self, page_request: PageRequest, is_built_in: bool = False
    ) -> Page[DefinitionVersion]:
        cursor = page_request.after or str(MAX_VERSION)
        if not (cursor.isascii() and cursor.isdecimal() and len(cursor) <= len(str(MAX_VERSION))):
            raise build_field_error("cursor", "not a cursor; pass the `next` value of the previous page")
        columns = "created_at, actor, restored_from, body IS NULL AS deleted"
        rows = await self._fetch_rows(columns, int(cursor) - 1, page_request.limit + 1)
        if not (rows or page_request.after or is_built_in):
            raise build_not_found_error(self.kind, self.key)
        return page_request.build_page(
            rows, lambda row: str(row["version"]), lambda row: DefinitionVersion(**row)
        )

    async def _fetch_body(self, version: int) -> Any:
        for row in await self._fetch_rows("body", version, 1):
            if row["version"] == version:
                return row["body"]
        raise build_not_found_error(f"version {version} of the {self.kind}", self.key)

    async def load_version(self, version: int) -> M:
        if (body := await self._fetch_body(version)) is None:
            raise HttpProblemError(
                404, f"version {version} of the {self.kind} {self.key!r} is its deletion; choose another"
            )
        return self.parse_body(body)

    async def _find_version(self, max_version: int) -> int:
        """Return the highest stored version up to `max_version`, or 0."""
        rows = await self._fetch_rows("NULL", max_version, 1)
        return rows[0]["version"] if rows else 0

    async def _load_fields(self, version: int) -> Json:
        body = version and await self._fetch_body(version)
        return dump_fields(self.parse_body(body)) if body else {}

    async def compare_versions(self, from_version: int | None, to_version: int | None) -> VersionDiff:
        if not (to_version := to_version or await self._find_version(MAX_VERSION)):
            raise build_not_found_error(f"saved version of the {self.kind}", self.key)
        if from_version is None:
            from_version = await self._find_version(to_version - 1)
        before, after = await self._load_fields(from_version), await self._load_fields(to_version)
        # Matching the lines of large templates would block the event loop.
        changes = await asyncio.to_thread(list_changes, before, after)
        return VersionDiff(from_=from_version, to=to_version, changes=changes)
