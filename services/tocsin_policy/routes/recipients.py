"""Routes for recipient profiles."""

import re
from collections.abc import Callable
from typing import Annotated, Literal

from fastapi import Query
from pydantic import Field

from tocsin.models.base import FieldErrors, Id, Json, Page, RecipientId
from tocsin.models.recipients import ListedRecipient, Profile, Recipient, RecipientBatch, Upserted
from tocsin_events import ids
from tocsin_policy.invalidation import emit_policy_changes
from tocsin_policy.preferences import consent
from tocsin_policy.recipients import profiles, search
from tocsin_policy.recipients.awaited import update_awaited_recipients
from tocsin_policy.recipients.sync import start_erasure
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.http.auth import Caller, ReadProfilesCaller, WriteProfilesCaller
from tocsin_runtime.http.pagination import PageRequest, Pagination
from tocsin_runtime.http.preconditions import Etag, Preconditions, WriteConditions
from tocsin_runtime.http.problems import build_field_error, build_not_found_error, build_validation_error
from tocsin_runtime.http.routing import create_service_router

router = create_service_router("policy", "Recipients")

_PROFILE_FIELDS = set(Profile.model_fields)
_MAX_SEARCH_OFFSET = 10_000
_LOCK_PROFILE = "SELECT profile FROM recipients WHERE tenant = $1 AND recipient = $2 FOR UPDATE"
_SELECT_LISTED = """
SELECT id, profile, (
    SELECT document -> 'marketing' FROM preferences WHERE (tenant, recipient, workspace) = ($1, id, ''))
FROM unnest($2::text[]) WITH ORDINALITY AS requested (id, position), LATERAL (
    SELECT profile FROM recipients WHERE (tenant, recipient) = ($1, id) OFFSET 0) AS stored
ORDER BY position
"""

_SearchText = Annotated[str, Field(min_length=1, max_length=320)]


async def _normalize_profiles(caller: Caller, profiles_by_prefix: dict[str, Profile]) -> list[Json]:
    """Return the explicitly set fields of each profile, with normalized addresses.

    Each key of `profiles_by_prefix` is prepended to the field names in that profile's validation errors.
    """
    normalizer = await profiles.create_address_normalizer(caller.runtime, caller.runtime.db, caller.tenant)
    normalized: list[Json] = []
    errors: FieldErrors = {}
    for prefix, profile in profiles_by_prefix.items():
        set_fields = {name: getattr(profile, name) for name in profile.model_fields_set & _PROFILE_FIELDS}
        fields, profile_errors = normalizer.normalize_profile(set_fields)
        normalized.append(fields)
        errors |= {prefix + name: messages for name, messages in profile_errors.items()}
    if errors:
        raise build_validation_error(errors)
    return normalized


async def normalize_profile(caller: Caller, profile: Profile, prefix: str = "") -> Json:
    return (await _normalize_profiles(caller, {prefix: profile}))[0]


async def require_profile(db: Queries, tenant: str, id: str, *, block_erasure: bool = False) -> Json:
    """Return the stored profile of the recipient `id`, or raise a 404 error."""
    if (profile := await profiles.fetch_profile(db, tenant, id, block_erasure=block_erasure)) is None:
        raise build_not_found_error("recipient", id)
    return profile


def _build_response(id: str, profile: Json) -> Recipient:
    return Recipient.model_construct(id=id, **profile)


async def _lock_if_conditional(
    tx: Transaction, key: profiles.TenantKey, conditions: WriteConditions
) -> Json | None:
    """Lock and return the stored profile if the request has a precondition. Other requests need no query."""
    if conditions.if_match is None and conditions.if_none_match is None:
        return None
    await tx.acquire_locks("/".join(("recipients", *key)))  # FOR UPDATE does not lock a missing row.
    profile: Json | None = await tx.fetchval(_LOCK_PROFILE, *key)
    return profile


async def _update_profile(
    caller: Caller, id: str, body: Profile, action: Literal["upsert", "replace"], conditions: WriteConditions
) -> Recipient:
    key = caller.tenant, id
    update = profiles.ProfileUpdate(
        *key, action, await normalize_profile(caller, body), ids.get_current_timestamp(), ids.generate_id()
    )
    async with caller.runtime.transaction() as tx:
        previous = await _lock_if_conditional(tx, key, conditions)
        if action == "upsert":
            await require_profile(tx, *key)
        try:
            result = await profiles.store_updates(tx, [update])
        except profiles.AttributesTooLargeError as error:
            raise build_field_error("attributes", str(error)) from None
        conditions.check(previous, result.profiles[key])
        await update_awaited_recipients(tx, created=result.created)
        if result.timing_changed:
            await emit_policy_changes(tx, [(caller.tenant, {"recipient": id})])
    return _build_response(id, result.profiles[key])


@router.put("/recipients/{id}")
async def put_recipient(
    caller: WriteProfilesCaller, id: RecipientId, body: Profile, preconditions: Preconditions
) -> Recipient:
    """Create a recipient or replace their profile. Preferences and devices are not modified."""
    return await _update_profile(caller, id, body, "replace", preconditions)


@router.patch("/recipients/{id}")
async def patch_recipient(
    caller: WriteProfilesCaller, id: Id, body: Profile, preconditions: Preconditions
) -> Recipient:
    """Apply a merge patch (RFC 7396): `null` clears a field or an attribute."""
    return await _update_profile(caller, id, body, "upsert", preconditions)


@router.post("/recipients")
async def upsert_recipients(caller: WriteProfilesCaller, body: RecipientBatch) -> Upserted:
    """Create or update up to 1,000 recipients atomically. Fields that a row omits are not modified."""
    rows, tenant = body.recipients, caller.tenant
    changed_at, accepted_id = ids.get_current_timestamp(), ids.generate_id()
    normalized = await _normalize_profiles(
        caller, {f"recipients.{index}.": row for index, row in enumerate(rows)}
    )
    updates = [
        profiles.ProfileUpdate(tenant, row.id, "upsert", fields, changed_at, accepted_id)
        for row, fields in zip(rows, normalized, strict=True)
    ]
    async with caller.runtime.transaction() as tx:
        try:
            result = await profiles.store_updates(tx, updates)
        except profiles.AttributesTooLargeError as error:
            index = [row.id for row in rows].index(error.recipient)
            raise build_field_error(f"recipients.{index}.attributes", str(error)) from None
        await consent.apply_bulk_consent(tx, caller, rows)
        await update_awaited_recipients(tx, created=result.created)
        await emit_policy_changes(
            tx, [(tenant, {"recipient": recipient}) for _, recipient in result.timing_changed]
        )
    return Upserted(count=len(rows))


@router.get("/recipients/{id}")
async def get_recipient(caller: ReadProfilesCaller, id: Id, etag: Etag) -> Recipient:
    profile = await require_profile(caller.runtime.db, caller.tenant, id)
    etag.set(profile)
    return _build_response(id, profile)


def _normalize_filter(name: str, normalize: Callable[[str], str], value: str | None) -> str | None:
    try:
        return None if value is None else normalize(value)
    except ValueError as error:
        raise build_field_error(name, str(error)) from None


def _parse_search_offset(pagination: PageRequest) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", offset := pagination.after or "0"):
        raise build_field_error("cursor", "not a cursor; pass the `next` value of the previous page")
    if int(offset) >= _MAX_SEARCH_OFFSET:
        raise build_field_error("q", f"over {_MAX_SEARCH_OFFSET:,} recipients match; use a longer text")
    return int(offset)


@router.get("/recipients")
async def list_recipients(
    caller: ReadProfilesCaller,
    pagination: Pagination,
    email: Annotated[_SearchText | None, Query(description="A complete address, in any letter case.")] = None,
    phone: Annotated[
        _SearchText | None, Query(description="A complete number. A national one needs `phone_region`.")
    ] = None,
    q: Annotated[
        _SearchText | None,
        Query(description="The start of an id, an email address or a name's words, or a phone number's end."),
    ] = None,
    workspace: Id | None = None,
) -> Page[ListedRecipient]:
    """List the recipients that match every filter, by id, or with `q` the best matches first.

    Each item has the general marketing consent, and is a valid bulk upsert row.
    """
    db, tenant, limit = caller.runtime.db, caller.tenant, pagination.limit
    normalizer = await profiles.create_address_normalizer(caller.runtime, db, tenant)
    email = _normalize_filter("email", normalizer.normalize_email, email)
    # A query string decodes an unescaped `+` as a space.
    phone = phone and re.sub(r"^ (?=[1-9][0-9]+$)", "+", phone)
    phone = _normalize_filter("phone", normalizer.normalize_phone, phone)
    filters = search.RecipientFilter(tenant, email, phone, workspace)
    if q is None:
        matches = await search.find_ids_by_filter(db, filters, pagination.after or "", limit + 1)
        page = pagination.build_page(matches, str, str)
    else:
        offset = _parse_search_offset(pagination)
        matches = await search.find_ids_by_text(db, normalizer, filters, q, offset + limit + 1)
        page = pagination.build_page(matches[offset:], lambda _: str(offset + limit), str)
    items = [
        ListedRecipient.model_construct(id=id, marketing=marketing, **profile)
        for id, profile, marketing in await db.fetch(_SELECT_LISTED, tenant, page.items)
        # The index ignores accents, but they distinguish mailboxes.
        if not email or profile.get("email", "").casefold() == email.casefold()
    ]
    return Page(items=items, next=page.next)


@router.delete("/recipients/{id}", status_code=204)
async def erase_recipient(caller: WriteProfilesCaller, id: RecipientId, preconditions: Preconditions) -> None:
    """Erase a recipient and their pending messages in every service. Suppressions remain as hashes."""
    async with caller.runtime.transaction(wait_for_publish=True) as tx:
        preconditions.check(await _lock_if_conditional(tx, (caller.tenant, id), preconditions), None)
        await start_erasure(tx, caller, id, ids.get_current_timestamp())
