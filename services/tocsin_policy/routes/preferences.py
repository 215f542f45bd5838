"""Routes for the preferences of a recipient, a workspace and the tenant."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any

from fastapi import Body
from pydantic import ValidationError
from sqlmodel import col, select
from sqlmodel.sql.expression import SelectOfScalar

from tocsin.models.base import Id, Json, Page
from tocsin.models.preferences import MAX_CHOICES, Chosen, Consent, Preferences, PreferencesView
from tocsin.utils.nesting import exceeds_depth
from tocsin_policy.evaluation.loader import ContextData
from tocsin_policy.preferences import store, validation, views
from tocsin_policy.preferences.schema import PreferenceSchema
from tocsin_policy.preferences.store import PreferenceEdit, PreferenceScope
from tocsin_policy.routes.recipients import require_profile
from tocsin_policy.tables import ConsentRow, PreferencesRow
from tocsin_runtime.definitions.read_only import PreferencesBody
from tocsin_runtime.definitions.replication import wait_for_replication
from tocsin_runtime.http.auth import (
    Caller,
    ManageCaller,
    ReadCaller,
    ReadProfilesOrRecipientCaller,
    WritePreferencesOrRecipientCaller,
    WriteProfilesOrRecipientCaller,
)
from tocsin_runtime.http.pagination import Pagination
from tocsin_runtime.http.preconditions import Etag, EtagWriter, Preconditions, WriteConditions
from tocsin_runtime.http.problems import (
    HttpProblemError,
    build_field_error,
    build_model_error,
    build_not_found_error,
    build_validation_error,
)
from tocsin_runtime.http.routing import create_service_router
from tocsin_runtime.validation.merge_patch import apply_merge_patch

router = create_service_router("policy", "Preferences")

Patch = Annotated[Json, Body(description="A merge patch (RFC 7396) of Preferences: `null` removes a value.")]

_MAX_PATCH_DEPTH = 8


def _normalize_document(document: Json) -> Json:
    try:
        return store.prune_document(Preferences.model_validate(document).model_dump(mode="json"))
    except ValidationError as error:
        raise build_model_error(error) from None


@dataclass(frozen=True)
class _AuthorizedDocument:
    """The preference document of `scope`, which `caller` has been authorized to access."""

    caller: Caller
    scope: PreferenceScope

    async def get_view(self, etag: EtagWriter) -> PreferencesView:
        runtime, tenant, credential = self.caller.runtime, self.caller.tenant, self.caller.credential
        # Default to the token's workspace. Otherwise a workspace token could read the defaults of a different
        # workspace, the one in the recipient's profile.
        recipient, workspace = self.scope.recipient, self.scope.workspace or credential.workspace
        data = await ContextData.load(
            runtime.db, [(tenant, recipient)], [(tenant, workspace)] if workspace else []
        )
        recipient_context = data.build_recipient_context(tenant, recipient, workspace, {})
        schema = await PreferenceSchema.load(
            runtime, tenant, recipient or credential.recipient, credential.workspace
        )
        document = data.get_document(tenant, self.scope)
        etag.set(document)
        view = views.build_view(document, schema, recipient_context, data.tenants[tenant].settings)
        if credential.recipient is not None:
            view.categories = [category for category in view.categories if not category.hidden]
        return view

    async def _update_document(
        self, body: Json, transform: Callable[[Json], Json], preconditions: WriteConditions
    ) -> None:
        """Replace the stored document with the validated result of `transform(document)`.

        First wait for the workflows and categories that `body` names to be replicated to this service.
        """
        runtime, tenant, scope = self.caller.runtime, self.caller.tenant, self.scope
        credential = self.caller.credential
        is_recipient_token = credential.recipient is not None
        pruned_body = store.prune_document(body)
        schema = await wait_for_replication(
            runtime,
            partial(PreferenceSchema.load, runtime, tenant, credential.recipient, credential.workspace),
            lambda schema: not any(validation.iter_unknown_names(pruned_body, schema)),
        )
        async with runtime.transaction() as tx:
            if scope.recipient:
                await store.reject_erased_recipient(tx, self.caller, scope.recipient)
            before = (await store.lock_documents(tx, tenant, [scope]))[scope]
            after = _normalize_document(transform(before))
            preconditions.check(before, after)
            switchable_channels = (await runtime.definitions.get_settings(tx, tenant)).switchable_channels
            if errors := validation.validate_edit(scope, before, after, schema, switchable_channels):
                raise build_validation_error(errors)
            source = "recipient" if is_recipient_token else "api"
            await store.save_documents(
                tx, self.caller, [PreferenceEdit(scope, before, after, source, tx.now)]
            )

    async def put(self, body: Preferences, preconditions: WriteConditions) -> PreferencesView:
        document = body.model_dump(mode="json")
        await self._update_document(document, lambda _: document, preconditions)
        return await self.get_view(preconditions.etag)

    async def patch(self, body: Json, preconditions: WriteConditions) -> PreferencesView:
        for name, value in body.items():
            if name not in Preferences.model_fields:
                raise build_field_error(name, "unknown field; check its spelling, or remove it")
            if isinstance(value, dict) and len(value) > MAX_CHOICES:
                raise build_field_error(name, f"the limit is {MAX_CHOICES:,} entries")
        if exceeds_depth(body, _MAX_PATCH_DEPTH):
            raise build_field_error("body", f"body is nested more than {_MAX_PATCH_DEPTH} levels deep")
        await self._update_document(body, lambda before: apply_merge_patch(before, body), preconditions)
        return await self.get_view(preconditions.etag)

    async def delete(self, preconditions: WriteConditions) -> None:
        await self._update_document({}, lambda _: {}, preconditions)


async def require_workspace_access(caller: Caller, workspace: str) -> None:
    """Raise a 404 error if `caller` is a recipient token that has no access to `workspace`."""
    credential = caller.credential
    if credential.recipient is None or credential.workspace == workspace:
        return
    profile: dict[str, Any] = {}
    if not credential.workspace:
        profile = await require_profile(caller.runtime.db, caller.tenant, credential.recipient)
    if profile.get("workspace") != workspace:
        raise build_not_found_error("workspace", workspace)


async def _authorize_recipient_document(
    caller: Caller, id: str, workspace: str | None
) -> _AuthorizedDocument:
    caller.authorize_recipient(id)
    if workspace:
        await require_workspace_access(caller, workspace)
    return _AuthorizedDocument(caller, PreferenceScope(id, workspace or ""))


async def _authorize_workspace_document(
    caller: Caller, id: str, *, is_write: bool = True
) -> _AuthorizedDocument:
    await require_workspace_access(caller, id)
    if is_write and caller.credential.recipient is not None and not caller.credential.manage_workspace:
        raise HttpProblemError(403, "changing a workspace's defaults requires a token with manage_workspace")
    return _AuthorizedDocument(caller, PreferenceScope("", id))


@router.get("/recipients/{id}/preferences")
async def get_recipient_preferences(
    caller: ReadProfilesOrRecipientCaller, id: Id, etag: Etag, workspace: Id | None = None
) -> PreferencesView:
    """Return the recipient's general preferences, or with `workspace` those for that workspace."""
    return await (await _authorize_recipient_document(caller, id, workspace)).get_view(etag)


@router.put("/recipients/{id}/preferences")
async def put_recipient_preferences(
    caller: WritePreferencesOrRecipientCaller,
    id: Id,
    body: PreferencesBody,
    preconditions: Preconditions,
    workspace: Id | None = None,
) -> PreferencesView:
    return await (await _authorize_recipient_document(caller, id, workspace)).put(body, preconditions)


@router.patch("/recipients/{id}/preferences")
async def patch_recipient_preferences(
    caller: WritePreferencesOrRecipientCaller,
    id: Id,
    body: Patch,
    preconditions: Preconditions,
    workspace: Id | None = None,
) -> PreferencesView:
    return await (await _authorize_recipient_document(caller, id, workspace)).patch(body, preconditions)


@router.delete("/recipients/{id}/preferences", status_code=204)
async def delete_recipient_preferences(
    caller: WritePreferencesOrRecipientCaller,
    id: Id,
    preconditions: Preconditions,
    workspace: Id | None = None,
) -> None:
    await (await _authorize_recipient_document(caller, id, workspace)).delete(preconditions)


@router.get("/workspaces/{id}/preferences")
async def get_workspace_preferences(
    caller: ReadProfilesOrRecipientCaller, id: Id, etag: Etag
) -> PreferencesView:
    return await (await _authorize_workspace_document(caller, id, is_write=False)).get_view(etag)


@router.put("/workspaces/{id}/preferences")
async def put_workspace_preferences(
    caller: WriteProfilesOrRecipientCaller, id: Id, body: PreferencesBody, preconditions: Preconditions
) -> PreferencesView:
    return await (await _authorize_workspace_document(caller, id)).put(body, preconditions)


@router.patch("/workspaces/{id}/preferences")
async def patch_workspace_preferences(
    caller: WriteProfilesOrRecipientCaller, id: Id, body: Patch, preconditions: Preconditions
) -> PreferencesView:
    return await (await _authorize_workspace_document(caller, id)).patch(body, preconditions)


@router.delete("/workspaces/{id}/preferences", status_code=204)
async def delete_workspace_preferences(
    caller: WriteProfilesOrRecipientCaller, id: Id, preconditions: Preconditions
) -> None:
    await (await _authorize_workspace_document(caller, id)).delete(preconditions)


@router.get("/preferences")
async def get_tenant_preferences(caller: ReadCaller, etag: Etag) -> PreferencesView:
    return await _AuthorizedDocument(caller, PreferenceScope()).get_view(etag)


@router.put("/preferences")
async def put_tenant_preferences(
    caller: ManageCaller, body: PreferencesBody, preconditions: Preconditions
) -> PreferencesView:
    return await _AuthorizedDocument(caller, PreferenceScope()).put(body, preconditions)


@router.patch("/preferences")
async def patch_tenant_preferences(
    caller: ManageCaller, body: Patch, preconditions: Preconditions
) -> PreferencesView:
    return await _AuthorizedDocument(caller, PreferenceScope()).patch(body, preconditions)


@router.delete("/preferences", status_code=204)
async def delete_tenant_preferences(caller: ManageCaller, preconditions: Preconditions) -> None:
    await _AuthorizedDocument(caller, PreferenceScope()).delete(preconditions)


def _select_visible_rows[Row: (PreferencesRow, ConsentRow)](
    caller: Caller, table: type[Row], recipient: str
) -> SelectOfScalar[Row]:
    """Select the rows of `recipient`. For a workspace token, exclude the rows of other workspaces."""
    caller.authorize_recipient(recipient)
    query = select(table).where(table.tenant == caller.tenant, table.recipient == recipient)
    workspace = caller.credential.workspace
    return query.where(col(table.workspace).in_(["", workspace])) if workspace else query


@router.get("/recipients/{id}/choices")
async def list_choices(caller: ReadProfilesOrRecipientCaller, id: Id, pagination: Pagination) -> Page[Chosen]:
    """List the recipient's preference documents: the general one, and one for each workspace."""
    query = _select_visible_rows(caller, PreferencesRow, id)
    return await pagination.fetch_page(
        caller.runtime.db,
        query,
        PreferencesRow.created_id,
        lambda row: Chosen(workspace=row.workspace or None, data=row.document),
    )


@router.get("/recipients/{id}/consents")
async def list_consents(
    caller: ReadProfilesOrRecipientCaller, id: Id, pagination: Pagination
) -> Page[Consent]:
    """List the changes to the recipient's marketing consent, newest first."""

    def to_response(row: ConsentRow) -> Consent:
        fields = row.model_dump(include={"channel", "granted", "source", "at"})
        return Consent(**fields, workspace=row.workspace or None)

    query = _select_visible_rows(caller, ConsentRow, id)
    return await pagination.fetch_page(
        caller.runtime.db, query, ConsentRow.id, to_response, newest_first=True
    )
