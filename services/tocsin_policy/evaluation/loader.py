"""Batch loading of the data that the rules read."""

from collections.abc import Collection, Sequence
from datetime import datetime
from typing import Any, NamedTuple, Self

from tocsin.models.base import WORKSPACE_RECIPIENT_PREFIX, Json
from tocsin.models.channels import DEVICE_CHANNELS, WORKSPACE_CHANNELS
from tocsin.models.policy import Category
from tocsin.models.settings import TenantSettings
from tocsin_events import ids
from tocsin_events.profiles import ProfileLookup, ProfileLookupResult
from tocsin_policy.evaluation.addressing import resolve_addresses
from tocsin_policy.evaluation.context import ActivePause, EvaluationContext, RecipientContext, TenantContext
from tocsin_policy.evaluation.rules import get_step_timestamp
from tocsin_policy.preferences.resolution import PreferenceLayer, resolve_time_zone
from tocsin_policy.preferences.store import PreferenceScope
from tocsin_policy.recipients.profiles import TenantKey, apply_overrides, get_run_overrides
from tocsin_policy.restrictions import caps, mutes
from tocsin_policy.restrictions.suppression_matches import load_matches
from tocsin_runtime.database.queries import Queries, transpose_rows
from tocsin_runtime.database.transaction import Transaction
from tocsin_runtime.definitions.cache import build_latest_body_sql
from tocsin_runtime.shared_data.store import load_shared_data

_DEFAULT_SETTINGS = TenantSettings()

# The revision is read no later than the other data, so a hold's `policy_revision` never includes a change
# that its evaluation missed. For the same reason, the tenant's settings are read by this query and not from
# the definition cache.
_SELECT_CONTEXT_DATA = f"""
SELECT 'tenant' AS kind, id AS tenant, '' AS recipient, jsonb_build_array(
    (SELECT revision FROM revisions WHERE tenant = id),
    ({build_latest_body_sql("id", "'settings'", "''")}) - 'page_texts',
    (SELECT document FROM preferences WHERE (tenant, recipient, workspace) = (id, '', '')),
    (SELECT jsonb_object_agg(name, body - 'locales') FROM categories WHERE tenant = id AND name = ANY($2)),
    (SELECT jsonb_agg(jsonb_build_array(name, body, CASE WHEN state = 'discarded' THEN version END))
     FROM (SELECT * FROM pauses WHERE tenant = id AND state = 'paused'
           UNION ALL
           SELECT * FROM pauses WHERE tenant = id AND state = 'discarded' AND version > $9) AS applicable),
    (SELECT true FROM suppressions WHERE tenant = requested.id LIMIT 1))
FROM unnest($1::text[]) AS requested (id)
UNION ALL
SELECT 'recipient', tenant_id, recipient_id, jsonb_build_array(
    (SELECT profile FROM recipients WHERE (tenant, recipient) = (tenant_id, recipient_id)),
    (SELECT jsonb_object_agg(workspace, document) FROM preferences
     WHERE (tenant, recipient) = (tenant_id, recipient_id)),
    CASE WHEN $5 THEN (SELECT jsonb_agg(jsonb_build_array(channel, address, provider) ORDER BY created_id)
                       FROM devices WHERE (tenant, recipient) = (tenant_id, recipient_id)) END)
FROM unnest($3::text[], $4::text[]) AS requested (tenant_id, recipient_id)
UNION ALL
SELECT 'stop', tenant_id, recipient, jsonb_build_array(id, reason)
FROM unnest($6::text[], $7::text[], $8::text[]) AS requested (tenant_id, id, recipient_id), LATERAL (
    SELECT recipient, reason FROM stops WHERE (trigger_id, recipient, tenant) = (id, recipient_id, tenant_id)
    UNION ALL
    SELECT recipient, reason FROM stops WHERE (trigger_id, recipient, tenant) = (id, '', tenant_id)
    OFFSET 0) AS stop
"""
_SELECT_WORKSPACES = """
SELECT tenant_id, workspace_id, body,
    (SELECT document FROM preferences WHERE (tenant, recipient, workspace) = (tenant_id, '', workspace_id)),
    (SELECT document FROM preferences WHERE (tenant, recipient, workspace) = (tenant_id, '', parent))
FROM unnest($1::text[], $2::text[]) AS requested (tenant_id, workspace_id)
LEFT JOIN LATERAL (
    SELECT body, parent FROM workspaces WHERE (tenant, id) = (tenant_id, workspace_id) OFFSET 0
) AS stored ON true
"""


class RecipientData(NamedTuple):
    profile: Json | None = None
    """None if the recipient does not exist."""
    documents: Json | None = None
    """Preference documents by workspace id. The general document has an empty key."""
    devices: list[list[str]] | None = None


class WorkspaceData(NamedTuple):
    body: Json
    preferences: Json | None
    parent_preferences: Json | None


_NO_RECIPIENT = RecipientData()


def _build_tenant_context(values: Sequence[Any]) -> TenantContext:
    revision, settings, preferences, categories, pauses, has_suppressions = values
    return TenantContext(
        revision=revision or 0,
        settings=TenantSettings.from_stored(settings) if settings else _DEFAULT_SETTINGS,
        preferences=preferences,
        categories={name: Category.from_stored(body) for name, body in (categories or {}).items()},
        pauses=[
            ActivePause(name.partition("//")[0], scope, discarded_at)
            for name, scope, discarded_at in pauses or ()
        ],
        has_suppressions=bool(has_suppressions),
    )


class ContextData:
    """The tenants, recipients and workspaces of one batch, loaded in at most two queries."""

    def __init__(self) -> None:
        self.tenants: dict[str, TenantContext] = {}
        self.recipients: dict[TenantKey, RecipientData] = {}
        self.workspaces: dict[TenantKey, WorkspaceData] = {}

    @classmethod
    async def load(
        cls,
        db: Queries,
        recipients: Collection[TenantKey],
        workspaces: Collection[TenantKey],
        *,
        categories: Collection[str] = (),
        triggers: Collection[tuple[str, str, str]] = (),
        include_devices: bool = False,
        discarded_after: int | None = None,
    ) -> Self:
        """Load `recipients` with their tenants and default workspaces, and `workspaces`.

        A key in `recipients` with an empty recipient id loads only the tenant. `triggers` holds the (tenant,
        trigger id, recipient) keys whose stops are loaded. A discarded pause is loaded only if it was
        discarded after the timestamp `discarded_after`. If `discarded_after` is None, no discarded pause is
        loaded.
        """
        data, workspace_keys = cls(), set(workspaces)
        recipient_keys = [(tenant, recipient) for tenant, recipient in recipients if recipient]
        rows = await db.fetch(
            _SELECT_CONTEXT_DATA,
            {tenant for tenant, _ in recipients},
            categories,
            *(transpose_rows(recipient_keys) or [[], []]),
            include_devices,
            *(transpose_rows([*triggers]) or [[], [], []]),
            discarded_after,
        )
        stops = []
        for kind, tenant, recipient, values in rows:
            if kind == "recipient":
                stored = data.recipients[tenant, recipient] = RecipientData._make(values)
                if stored.profile and "workspace" in stored.profile:
                    workspace_keys.add((tenant, stored.profile["workspace"]))
            elif kind == "tenant":
                data.tenants[tenant] = _build_tenant_context(values)
            else:
                stops.append((tenant, recipient, *values))
        for tenant, recipient, trigger_id, reason in stops:
            data.tenants[tenant].stops[trigger_id, recipient] = reason
        if workspace_keys:
            rows = await db.fetch(_SELECT_WORKSPACES, *transpose_rows([*workspace_keys]))
            for tenant, workspace, body, preferences, parent_preferences in rows:
                data.workspaces[tenant, workspace] = WorkspaceData(
                    body or {}, preferences, parent_preferences
                )
        return data

    def get_document(self, tenant: str, scope: PreferenceScope) -> Json:
        """Return the preference document stored for `scope`, without inherited values."""
        if scope.recipient:
            return (self.recipients[tenant, scope.recipient].documents or {}).get(scope.workspace) or {}
        if scope.workspace:
            return self.workspaces[tenant, scope.workspace].preferences or {}
        return self.tenants[tenant].preferences or {}

    def build_recipient_context(
        self, tenant: str, recipient: str, workspace: str | None, overrides: Json
    ) -> RecipientContext:
        """Resolve `recipient` in `workspace`, which defaults to the workspace in the profile."""
        stored_profile, documents, devices = self.recipients.get((tenant, recipient), _NO_RECIPIENT)
        profile = apply_overrides(stored_profile or {}, overrides)
        workspace = workspace or profile.get("workspace")
        layers, workspace_fields, body = [], None, dict[str, str]()
        if documents:
            if workspace in documents:
                name = f"recipient in workspace {workspace}"
                layers.append(PreferenceLayer(name, documents[workspace], is_personal=True))
            if "" in documents:
                layers.append(PreferenceLayer("recipient", documents[""], is_personal=True))
        chosen_time_zone = resolve_time_zone(layers) if layers else None
        if workspace:
            body, preferences, parent_preferences = self.workspaces[tenant, workspace]
            if recipient.startswith(WORKSPACE_RECIPIENT_PREFIX):
                profile = {name: body[name] for name in ("name", *WORKSPACE_CHANNELS) if name in body}
                stored_profile = profile = profile | {"workspace": workspace}
            workspace_fields = {"id": workspace, "name": body.get("name"), "parent": body.get("parent")}
            if preferences:
                layers.append(PreferenceLayer(f"workspace {workspace}", preferences))
            if parent_preferences:
                layers.append(PreferenceLayer(f"workspace {body['parent']}", parent_preferences))
        tenant_context = self.tenants[tenant]
        if tenant_context.preferences:
            layers.append(PreferenceLayer("tenant", tenant_context.preferences))
        time_zone = (
            chosen_time_zone
            or profile.get("time_zone")
            or body.get("time_zone")
            or tenant_context.settings.time_zone
        )
        return RecipientContext(
            is_known=stored_profile is not None,
            profile=profile | {"id": recipient, "time_zone": time_zone},
            stored_email=(stored_profile or {}).get("email"),
            workspace=workspace_fields,
            layers=layers,
            devices=devices or (),
        )

    def populate_context(self, context: EvaluationContext) -> None:
        """Set the fields of `context`, except its mutes, suppressions and cap usage."""
        envelope = context.envelope
        if context.request:
            overrides = get_run_overrides(context.request.run)
        else:
            overrides = {"time_zone": envelope.time_zone} if envelope.time_zone else {}
        context.tenant = self.tenants[envelope.tenant]
        context.recipient = self.build_recipient_context(
            envelope.tenant, envelope.recipient, envelope.workspace, overrides
        )
        # The envelope of a request has not been emitted yet, so it is safe to mutate.
        if context.request and context.recipient.workspace:
            envelope.workspace = context.recipient.workspace["id"]
        context.to = resolve_addresses(context)
        if context.tenant.allowlist:  # If no address remains, `check_allowlist` denies the message.
            context.to = context.filter_by_allowlist(context.to) or context.to
        if category := context.tenant.categories.get(envelope.category):
            context.is_required = category.required and not envelope.marketing
            context.cap = category.cap if caps.is_applicable(category.cap, context) else None

    def resolve_profile(self, lookup: ProfileLookup, now: datetime) -> ProfileLookupResult | None:
        """Return the response to `lookup`, or None while its recipient may still be created."""
        recipient = self.build_recipient_context(
            lookup.tenant, lookup.recipient, lookup.workspace, get_run_overrides(lookup)
        )
        # A run with an inline or fetched profile creates its recipient.
        is_known = recipient.is_known or lookup.inline is not None or lookup.fetched is not None
        timeout = self.tenants[lookup.tenant].settings.unknown_recipient_timeout
        if not is_known and now < lookup.first_requested_at + timeout:
            return None
        fields = lookup.to_dict("tenant", "id", "recipient", "lane")
        return ProfileLookupResult(**fields, profile=recipient.profile, workspace=recipient.workspace)


async def _load_condition_data(tx: Transaction, contexts: Sequence[EvaluationContext]) -> None:
    holders = [(context.envelope.tenant, context.request.run) for context in contexts if context.request]
    resolver = await load_shared_data(tx.runtime, tx, holders)
    for context in contexts:
        context.data_resolver = resolver


async def load_contexts(
    tx: Transaction, contexts: Sequence[EvaluationContext], *, lock_caps: bool = False
) -> None:
    """Populate `contexts` in place.

    With `lock_caps`, lock the row of each recipient to whom a frequency cap applies, until `tx` commits.
    """
    if not contexts:
        return
    await _load_condition_data(tx, [context for context in contexts if context.condition])
    envelopes = [context.envelope for context in contexts]
    data = await ContextData.load(
        tx,
        {(envelope.tenant, envelope.recipient) for envelope in envelopes},
        {(envelope.tenant, envelope.workspace) for envelope in envelopes if envelope.workspace},
        categories={envelope.category for envelope in envelopes},
        triggers={
            (envelope.tenant, trigger_id, envelope.recipient)
            for envelope in envelopes
            for trigger_id in (ids.get_trigger_id(envelope.id), *(envelope.triggers or ()))
        },
        include_devices=any(envelope.channel in DEVICE_CHANNELS for envelope in envelopes),
        discarded_after=min(map(get_step_timestamp, envelopes)),
    )
    for context in contexts:
        data.populate_context(context)
    await mutes.load_mutes(tx, [*filter(mutes.can_be_muted, contexts)])
    await load_matches(
        tx, [context for context in contexts if context.tenant.has_suppressions and context.to]
    )
    await caps.load_usage(tx, [context for context in contexts if context.cap], lock=lock_caps)
