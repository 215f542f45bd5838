"""Routes for a tenant's settings, which are replicated to every service."""

from typing import Annotated

from fastapi import Body
from pydantic import SecretStr, ValidationError
from sqlmodel import select

from tocsin.models.base import Json, format_suggestion
from tocsin.models.settings import TenantSettings
from tocsin_admin.tables import SettingsRow
from tocsin_events import ids
from tocsin_events.control import DefinitionChanged
from tocsin_runtime.audit.recording import record_change
from tocsin_runtime.database.queries import Queries
from tocsin_runtime.definitions.cache import publish_definition
from tocsin_runtime.http.auth import Caller, ManageCaller, ReadCaller
from tocsin_runtime.http.preconditions import Etag, Preconditions, WriteConditions
from tocsin_runtime.http.problems import build_field_error, build_model_error, build_validation_error
from tocsin_runtime.http.routing import create_service_router
from tocsin_runtime.validation.addresses import validate_phone_region
from tocsin_runtime.validation.merge_patch import apply_merge_patch

router = create_service_router("admin", "Settings")


async def _load_settings_row(db: Queries, tenant: str) -> SettingsRow:
    row = await db.fetch_first(select(SettingsRow).where(SettingsRow.tenant == tenant))
    return row or SettingsRow(tenant=tenant, version=0, overrides={})


def _hide_allowlist(settings: TenantSettings) -> Json:
    """Mark the allowlist's entries as secrets, except whole domains. An entry can be a push token."""
    fields = settings.model_dump(mode="json")
    if entries := settings.delivery_allowlist:
        fields["delivery_allowlist"] = [
            entry if entry.startswith("*@") else SecretStr(entry) for entry in entries
        ]
    return fields


async def _save_settings(
    caller: Caller, patch: Json, preconditions: WriteConditions, *, replace_all: bool
) -> TenantSettings:
    async with caller.runtime.transaction(wait_for_publish=True) as tx:
        await tx.acquire_locks(f"settings/{caller.tenant}")
        row = await _load_settings_row(tx, caller.tenant)
        # Another version of Tocsin may have stored fields or values that this version's model rejects.
        before = TenantSettings.from_stored(row.overrides)
        retained = {} if replace_all else before.model_dump(mode="json", exclude_unset=True)
        unknown = {
            name: value for name, value in row.overrides.items() if name not in TenantSettings.model_fields
        }
        try:
            settings = TenantSettings.model_validate(apply_merge_patch(retained, patch))
        except ValidationError as error:
            raise build_model_error(error) from None
        if errors := validate_phone_region(settings.phone_region, before.phone_region):
            raise build_validation_error(errors)
        preconditions.check(before, settings)
        row.overrides = unknown | settings.model_dump(mode="json", exclude_unset=True)
        row.version = max(row.version + 1, ids.get_current_timestamp())
        await tx.upsert(row)
        await publish_definition(
            tx,
            DefinitionChanged(
                tenant=row.tenant, kind="settings", name="", version=row.version, body=row.overrides
            ),
        )
        record_change(tx, caller, "settings", _hide_allowlist(before), _hide_allowlist(settings))
    return settings


@router.get("/settings")
async def get_settings(caller: ReadCaller, etag: Etag) -> TenantSettings:
    row = await _load_settings_row(caller.runtime.db, caller.tenant)
    etag.set(settings := TenantSettings.from_stored(row.overrides))
    return settings


@router.put("/settings")
async def put_settings(
    caller: ManageCaller, body: TenantSettings, preconditions: Preconditions
) -> TenantSettings:
    """Replace all settings. An omitted setting gets its default."""
    fields = body.model_dump(mode="json", exclude_unset=True)
    return await _save_settings(caller, fields, preconditions, replace_all=True)


@router.patch("/settings")
async def patch_settings(
    caller: ManageCaller, body: Annotated[Json, Body()], preconditions: Preconditions
) -> TenantSettings:
    """Apply a merge patch (RFC 7396). `null` restores a setting's default."""
    for name in body.keys() - TenantSettings.model_fields:
        raise build_field_error(name, f"unknown field{format_suggestion(name, TenantSettings.model_fields)}")
    return await _save_settings(caller, body, preconditions, replace_all=False)
