"""Routes for status webhooks."""

from typing import Annotated

from sqlmodel import select

from tocsin.models.base import Json, Key, Page
from tocsin.models.messages import SavedStatusWebhook, StatusWebhook
from tocsin_events import ids
from tocsin_events.control import DefinitionChanged
from tocsin_ledger.tables import StatusWebhookRow
from tocsin_ledger.write.status_publisher import build_endpoint_id
from tocsin_runtime.audit.recording import record_change
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.definitions.read_only import ignore_read_only_fields
from tocsin_runtime.http.auth import ManageCaller
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.preconditions import Etag, Preconditions
from tocsin_runtime.http.problems import build_field_error, build_not_found_error
from tocsin_runtime.http.routing import create_service_router
from tocsin_runtime.validation.addresses import AddressNormalizer

router = create_service_router("ledger", "status webhooks")

MAX_WEBHOOKS = 10

_COUNT_OTHER_WEBHOOKS = "SELECT count(*) FROM status_webhooks WHERE tenant = $1 AND name <> $2"
_DELETE_WEBHOOK = "DELETE FROM status_webhooks WHERE tenant = $1 AND name = $2"

StatusWebhookBody = Annotated[StatusWebhook, ignore_read_only_fields(StatusWebhook, SavedStatusWebhook)]


async def _find_row(db: Queries, tenant: str, key: str) -> StatusWebhookRow | None:
    return await db.fetch_first(select(StatusWebhookRow).filter_by(tenant=tenant, name=key))


def _get_state(row: StatusWebhookRow | None) -> Json | None:
    """Return the fields in `row`. An invalid body counts as empty, so that it can be replaced or deleted."""
    return None if row is None else row.body if isinstance(row.body, dict) else {}


def _build_response(row: StatusWebhookRow) -> SavedStatusWebhook:
    return SavedStatusWebhook.from_stored(
        {**row.body, "key": row.name, "endpoint": build_endpoint_id(row.name)}
    )


def _try_build_response(row: StatusWebhookRow) -> SavedStatusWebhook | None:
    """Return the API model of `row`, or None if `row.body` is invalid, so that other webhooks stay listed."""
    try:
        return _build_response(row)
    except TypeError, ValueError:
        return None


def _publish_url(tx: Transaction, tenant: str, key: str, url: str | None) -> None:
    """Publish the webhook's `url`, which policy checks before each retry. It is None for a deleted webhook.

    The caller must hold the tenant's webhook lock, so that versions increase in commit order.
    """
    body = {"url": url} if url else None
    tx.emit(
        DefinitionChanged(
            tenant=tenant,
            kind="status_webhook",
            name=build_endpoint_id(key),
            version=ids.get_current_timestamp(),
            body=body,
        )
    )


@router.put("/status-webhooks/{key}")
async def put_status_webhook(
    caller: ManageCaller, key: Key, body: StatusWebhookBody, preconditions: Preconditions
) -> SavedStatusWebhook:
    try:
        body.url = AddressNormalizer(None, caller.runtime.settings.development).normalize_url(body.url)
    except ValueError as error:
        raise build_field_error("url", str(error)) from None
    row = StatusWebhookRow(tenant=caller.tenant, name=key, body=body.model_dump())
    async with caller.runtime.transaction(wait_for_publish=True) as tx:
        await tx.acquire_locks(f"status webhooks of {caller.tenant}")
        if await tx.fetchval(_COUNT_OTHER_WEBHOOKS, caller.tenant, key) >= MAX_WEBHOOKS:
            raise build_field_error(
                "key", f"a tenant has at most {MAX_WEBHOOKS} status webhooks; delete one first"
            )
        before = _get_state(await _find_row(tx, caller.tenant, key))
        preconditions.check(before, row.body)
        record_change(tx, caller, f"status-webhooks/{key}", before, row.body)
        await tx.upsert(row)
        _publish_url(tx, caller.tenant, key, body.url)
    return _build_response(row)


@router.get("/status-webhooks/{key}")
async def get_status_webhook(caller: ManageCaller, key: Key, etag: Etag) -> SavedStatusWebhook:
    """Return a status webhook. This requires the `manage` scope, because the URL may contain a secret."""
    if row := await _find_row(caller.runtime.db, caller.tenant, key):
        etag.set(_get_state(row))
        return _build_response(row)
    raise build_not_found_error("status webhook", key)


@router.get("/status-webhooks")
async def list_status_webhooks(caller: ManageCaller, pagination: Pagination) -> Page[SavedStatusWebhook]:
    statement = select(StatusWebhookRow).filter_by(tenant=caller.tenant)
    page = await pagination.fetch_page(
        caller.runtime.db, statement, StatusWebhookRow.name, _try_build_response
    )
    return Page(items=[webhook for webhook in page.items if webhook], next=page.next)


@router.delete("/status-webhooks/{key}", status_code=204)
async def delete_status_webhook(caller: ManageCaller, key: Key, preconditions: Preconditions) -> None:
    """Delete a status webhook, and cancel the deliveries to it that are waiting for a retry."""
    async with caller.runtime.transaction(wait_for_publish=True) as tx:
        await tx.acquire_locks(f"status webhooks of {caller.tenant}")
        if (before := _get_state(await _find_row(tx, caller.tenant, key))) is None:
            raise build_not_found_error("status webhook", key)
        preconditions.check(before, None)
        record_change(tx, caller, f"status-webhooks/{key}", before, None)
        await tx.execute(_DELETE_WEBHOOK, caller.tenant, key)
        _publish_url(tx, caller.tenant, key, None)
