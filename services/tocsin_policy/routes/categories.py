"""Routes for categories, which have a title and can be required, capped or hidden."""

from typing import Annotated

from sqlmodel import select

from tocsin.models.base import Key, Page
from tocsin.models.policy import Category, SavedCategory
from tocsin_policy.category_replication import publish_category
from tocsin_policy.invalidation import emit_policy_changes
from tocsin_policy.tables import CategoryRow
from tocsin_runtime.audit.recording import record_change
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.definitions.read_only import ignore_read_only_fields
from tocsin_runtime.http.auth import ManageCaller, ReadCaller
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.preconditions import Etag, Preconditions
from tocsin_runtime.http.problems import build_not_found_error
from tocsin_runtime.http.routing import create_service_router

router = create_service_router("policy", "Categories")

_SELECT_BODY = "SELECT body FROM categories WHERE tenant = $1 AND name = $2"


async def _fetch_category(db: Queries, tenant: str, key: str) -> Category | None:
    body = await db.fetchval(_SELECT_BODY, tenant, key)
    return None if body is None else Category.from_stored(body)


@router.put("/categories/{key}")
async def put_category(
    caller: ManageCaller,
    key: Key,
    body: Annotated[Category, ignore_read_only_fields(Category, SavedCategory)],
    preconditions: Preconditions,
) -> SavedCategory:
    tenant = caller.tenant
    async with caller.runtime.transaction(wait_for_publish=True) as tx:
        await tx.acquire_locks(f"category/{tenant}/{key}")
        before = await _fetch_category(tx, tenant, key)
        preconditions.check(before, body)
        await tx.upsert(CategoryRow(tenant=tenant, name=key, body=body.model_dump(mode="json")))
        record_change(tx, caller, f"categories/{key}", before, body)
        if body.required != bool(before and before.required):
            await publish_category(tx, tenant, key, is_required=body.required)
            # Required messages cannot be digested, so the held emails must be evaluated again.
            if body.required:
                await emit_policy_changes(tx, [(tenant, {"channel": "email"})])
    return SavedCategory(key=key, **dict(body))


@router.get("/categories/{key}")
async def get_category(caller: ReadCaller, key: Key, etag: Etag) -> SavedCategory:
    if not (category := await _fetch_category(caller.runtime.db, caller.tenant, key)):
        raise build_not_found_error("category", key)
    etag.set(category)
    return SavedCategory(key=key, **dict(category))


@router.get("/categories")
async def list_categories(caller: ReadCaller, pagination: Pagination) -> Page[SavedCategory]:
    query = select(CategoryRow).where(CategoryRow.tenant == caller.tenant)
    return await pagination.fetch_page(
        caller.runtime.db,
        query,
        CategoryRow.name,
        lambda row: SavedCategory.from_stored({**row.body, "key": row.name}),
    )


@router.delete("/categories/{key}", status_code=204)
async def delete_category(caller: ManageCaller, key: Key, preconditions: Preconditions) -> None:
    tenant = caller.tenant
    async with caller.runtime.transaction(wait_for_publish=True) as tx:
        await tx.acquire_locks(f"category/{tenant}/{key}")
        if not (before := await _fetch_category(tx, tenant, key)):
            raise build_not_found_error("category", key)
        preconditions.check(before, None)
        await tx.execute("DELETE FROM categories WHERE tenant = $1 AND name = $2", tenant, key)
        record_change(tx, caller, f"categories/{key}", before, None)
        if before.required:
            await publish_category(tx, tenant, key, is_required=False)
