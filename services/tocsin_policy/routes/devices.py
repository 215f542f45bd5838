"""Routes for a recipient's push tokens and Web Push subscriptions."""

from sqlmodel import select

from tocsin.models.base import Id, Key, Page
from tocsin.models.recipients import Device, SavedDevice, Subscription
from tocsin_events import ids
from tocsin_policy.recipients.devices import compute_device_id
from tocsin_policy.recipients.profiles import create_address_normalizer
from tocsin_policy.routes.recipients import require_profile
from tocsin_policy.tables import DeviceRow
from tocsin_runtime.http.auth import (
    ReadProfilesOrRecipientCaller,
    WriteProfilesOrRecipientCaller,
)
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.problems import build_field_error, build_not_found_error
from tocsin_runtime.http.routing import create_service_router

router = create_service_router("policy", "Devices")

_MAX_DEVICES_PER_RECIPIENT = 100


def _build_response(row: DeviceRow) -> SavedDevice:
    if row.channel == "push":
        return SavedDevice(id=row.id, channel="push", token=row.address, provider=row.provider, name=row.name)
    subscription = Subscription.from_stored_json(row.address)
    return SavedDevice(id=row.id, channel="web_push", subscription=subscription, name=row.name)


@router.post("/recipients/{id}/devices", response_model_exclude_none=True)
async def add_device(caller: WriteProfilesOrRecipientCaller, id: Id, body: Device) -> SavedDevice:
    """Register a device. The request is idempotent, and removes the device from any other recipient."""
    caller.authorize_recipient(id)
    runtime, tenant, address = caller.runtime, caller.tenant, body.token or ""
    if body.subscription:
        try:
            (await create_address_normalizer(runtime, runtime.db, tenant)).normalize_url(
                body.subscription.endpoint
            )
        except ValueError as error:
            raise build_field_error("subscription.endpoint", str(error)) from None
        address = body.subscription.model_dump_json(include={"endpoint", "keys"})
    row = DeviceRow(
        tenant=tenant,
        id=compute_device_id(runtime, tenant, address),
        recipient=id,
        channel="web_push" if body.subscription else "push",
        address=address,
        provider=body.provider,
        name=body.name,
        created_id=ids.generate_id(),
    )
    async with runtime.transaction() as tx:
        await require_profile(tx, tenant, id, block_erasure=True)
        await tx.upsert(row)
        sql = "SELECT count(*) FROM devices WHERE tenant = $1 AND recipient = $2"
        if await tx.fetchval(sql, tenant, id) > _MAX_DEVICES_PER_RECIPIENT:
            raise build_field_error(
                "body", f"a recipient has at most {_MAX_DEVICES_PER_RECIPIENT} devices; delete one first"
            )
    return _build_response(row)


@router.get("/recipients/{id}/devices")
async def list_devices(
    caller: ReadProfilesOrRecipientCaller, id: Id, pagination: Pagination
) -> Page[SavedDevice]:
    caller.authorize_recipient(id)
    query = select(DeviceRow).where(DeviceRow.tenant == caller.tenant, DeviceRow.recipient == id)
    return await pagination.fetch_page(caller.runtime.db, query, DeviceRow.created_id, _build_response)


@router.delete("/recipients/{id}/devices/{device}", status_code=204)
async def delete_device(caller: WriteProfilesOrRecipientCaller, id: Id, device: Key) -> None:
    caller.authorize_recipient(id)
    sql = "DELETE FROM devices WHERE tenant = $1 AND recipient = $2 AND id = $3"
    if not await caller.runtime.db.execute(sql, caller.tenant, id, device):
        raise build_not_found_error("device", device)
