"""Routes for the suppression list."""

from contextlib import suppress
from functools import partial
from typing import Annotated

from fastapi import Query
from sqlmodel import col, select

from tocsin.models.base import Channel, Key, Page
from tocsin.models.channels import CHANNEL_SPECS
from tocsin.models.policy import SavedSuppression, Suppression
from tocsin_policy.recipients.profiles import create_address_normalizer
from tocsin_policy.restrictions import suppressions
from tocsin_policy.restrictions.suppression_patterns import list_patterns, parse_pattern
from tocsin_policy.tables import SuppressionRow
from tocsin_runtime.http.auth import ReadCaller, SupportCaller
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.problems import build_field_error, build_not_found_error
from tocsin_runtime.http.routing import create_service_router
from tocsin_runtime.runtime import Runtime

router = create_service_router("policy", "Suppressions")

_PHONE_CHANNELS = [
    name for name, spec in CHANNEL_SPECS.items() if spec.address and spec.address.format == "phone"
]


async def _get_row(runtime: Runtime, tenant: str, id: str) -> SuppressionRow:
    query = select(SuppressionRow).where(SuppressionRow.tenant == tenant, SuppressionRow.id == id)
    if not (row := await runtime.db.fetch_first(query)):
        raise build_not_found_error("suppression", id)
    return row


@router.post("/suppressions")
async def add_suppression(caller: SupportCaller, body: Suppression) -> SavedSuppression:
    async with caller.runtime.transaction() as tx:
        normalizer = await create_address_normalizer(caller.runtime, tx, caller.tenant)
        try:
            body.address = parse_pattern(normalizer, body.channel, body.address)
        except ValueError as error:
            raise build_field_error("address", str(error)) from None
        if body.sender:
            if body.channel not in _PHONE_CHANNELS:
                raise build_field_error(
                    "sender", f"only {' and '.join(_PHONE_CHANNELS)} have sending numbers"
                )
            with suppress(ValueError):  # `sender` can also be a short code or an alphanumeric id.
                body.sender = normalizer.normalize_phone(body.sender)
        return suppressions.build_response(caller.runtime, await suppressions.add_entry(tx, caller, body))


@router.get("/suppressions")
async def list_suppressions(
    caller: ReadCaller,
    pagination: Pagination,
    channel: Channel | None = None,
    address: Annotated[
        str | None,
        Query(max_length=4096, description="A complete address, or `*@domain`. Selects matching entries."),
    ] = None,
) -> Page[SavedSuppression]:
    runtime, query = caller.runtime, select(SuppressionRow).where(SuppressionRow.tenant == caller.tenant)
    if channel:
        query = query.where(SuppressionRow.channel == channel)
    if address:
        normalizer, patterns = (
            await create_address_normalizer(runtime, runtime.db, caller.tenant),
            [address.strip()],
        )
        for address_channel in "email", "sms":
            with suppress(ValueError):
                patterns += list_patterns(
                    address_channel, normalizer.normalize_for_channel(address_channel, address)
                )
        hashes = [suppressions.hash_address(runtime, caller.tenant, pattern) for pattern in patterns]
        query = query.where(col(SuppressionRow.address_hash).in_(hashes))
    return await pagination.fetch_page(
        runtime.db, query, SuppressionRow.id, partial(suppressions.build_response, runtime), newest_first=True
    )


@router.get("/suppressions/{id}")
async def get_suppression(caller: ReadCaller, id: Key) -> SavedSuppression:
    return suppressions.build_response(caller.runtime, await _get_row(caller.runtime, caller.tenant, id))


@router.delete("/suppressions/{id}", status_code=204)
async def lift_suppression(caller: SupportCaller, id: Key) -> None:
    row = await _get_row(caller.runtime, caller.tenant, id)
    async with caller.runtime.transaction() as tx:
        await suppressions.remove_entry(tx, caller, row)
