"""Keyset pagination over a unique sort column."""

import base64
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from fastapi import Depends, Query
from sqlmodel import SQLModel, col
from sqlmodel.sql.expression import SelectOfScalar

from tocsin.models.base import Page
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.http.problems import build_field_error


class PageRequest:
    def __init__(self, limit: int, after: str | None) -> None:
        self.limit = limit
        self.after = after
        """The sort key of the last item on the previous page."""

    def build_page[R, T](
        self, rows: Sequence[R], key: Callable[[R], str], serialize: Callable[[R], T]
    ) -> Page[T]:
        """Build a page from up to `limit + 1` rows. The extra row indicates that a next page exists."""
        last_key = key(rows[self.limit - 1]) if len(rows) > self.limit else None
        cursor = last_key and base64.urlsafe_b64encode(last_key.encode()).decode().rstrip("=")
        return Page(items=[serialize(row) for row in rows[: self.limit]], next=cursor)

    async def fetch_page[M: SQLModel, T](
        self,
        db: Queries,
        statement: SelectOfScalar[M],
        sort_column: Any,
        serialize: Callable[[M], T],
        *,
        newest_first: bool = False,
    ) -> Page[T]:
        column = col(sort_column)
        if self.after is not None:
            statement = statement.where(column < self.after if newest_first else column > self.after)
        rows = await db.fetch_all(
            statement.order_by(column.desc() if newest_first else column).limit(self.limit + 1)
        )
        return self.build_page(rows, lambda row: getattr(row, sort_column.key), serialize)


async def _parse_page_request(
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
    cursor: Annotated[
        str | None, Query(max_length=2000, description="The `next` value of the previous page.")
    ] = None,
) -> PageRequest:
    try:
        after = base64.urlsafe_b64decode(cursor + "==").decode() if cursor else None
    except ValueError:
        after = ""
    if after is not None and (not after or "\0" in after):
        raise build_field_error("cursor", "not a cursor; pass the `next` value of the previous page")
    return PageRequest(limit, after)


Pagination = Annotated[PageRequest, Depends(_parse_page_request)]
