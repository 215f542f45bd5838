"""One scenario's view of recipients: the server's data, with the changes that the replayed events make."""

import heapq
import sqlite3
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from itertools import batched, groupby
from typing import NamedTuple

from tocsin.models.base import WORKSPACE_RECIPIENT_PREFIX, Json
from tocsin.models.channels import CHANNEL_SPECS
from tocsin_cli.simulation.definitions import TENANT, DefinitionSet, UnresolvedText
from tocsin_cli.simulation.server_data import ALL_RECIPIENTS, ServerData, StoredRecipient
from tocsin_cli.simulation.storage import DiskMap
from tocsin_events.control import ProfileChange
from tocsin_events.profiles import ProfileLookup
from tocsin_events.runs import WorkflowRun
from tocsin_ingestion.audiences.changes import MembershipChange
from tocsin_policy.evaluation.context import EvaluationContext, TenantContext
from tocsin_policy.evaluation.loader import ContextData, WorkspaceData
from tocsin_policy.recipients.profiles import ProfileUpdate, apply_update, get_run_overrides
from tocsin_policy.restrictions import mutes, suppression_matches
from tocsin_policy.segments.scan import ROWS_PER_QUERY, build_filter_context
from tocsin_runtime.definitions.expressions import evaluate_condition_for_each
from tocsin_runtime.validation.addresses import AddressNormalizer

_UNKNOWN_RECIPIENT = StoredRecipient()


class _ChangedProfile(NamedTuple):
    profile: Json | None
    field_timestamps: Json
    was_erased: bool = False


def merge_sorted_ids(iterables: Iterable[Iterable[str]]) -> Iterator[str]:
    """Yield the union of `iterables`, each of which is sorted."""
    return (id for id, _ in groupby(heapq.merge(*iterables)))


class RecipientStore:
    def __init__(self, database: sqlite3.Connection, server: ServerData, definitions: DefinitionSet) -> None:
        self._server, self._definitions = server, definitions
        self._profiles: DiskMap[tuple[str], _ChangedProfile] = DiskMap(database)
        self._memberships: DiskMap[tuple[str, str], bool] = DiskMap(database)
        self._channels = {
            step.channel
            for compiled in definitions.workflows.values()
            for step in compiled.channel_steps.values()
        }
        self.addresses = AddressNormalizer(definitions.settings.phone_region, server.tenant.is_development)
        self.tenant = TenantContext(
            revision=0,
            settings=definitions.settings,
            preferences=definitions.preferences.get("", server.tenant.preferences),
            categories=definitions.models["category"],
            pauses=server.pauses,
            has_suppressions=server.tenant.has_suppressions,
            stops=DiskMap(database),
        )

    def prefetch(
        self, recipients: Sequence[tuple[str, Json | None]], workspaces: Iterable[str | None] = ()
    ) -> None:
        """Fetch in bulk what the rules will read. `recipients` has ids, with their inline profile fields."""
        server = self._server
        server.recipients.prefetch((id,) for id, _ in recipients)
        stored = [server.recipients.get((id,)).data for id, _ in recipients]
        profiles = [
            *filter(None, (*(data.profile for data in stored), *(inline for _, inline in recipients)))
        ]
        workspaces = {*workspaces, *(profile.get("workspace") for profile in profiles)}
        server.workspaces.prefetch((id,) for id in workspaces if id)
        if not self.tenant.has_suppressions:
            return
        devices = (device for data in stored for device in data.devices or ())
        keys = [(channel, address) for channel, address, _ in devices if channel in self._channels]
        for channel in self._channels:
            if field := CHANNEL_SPECS[channel].address:
                keys += [(channel, address) for profile in profiles if (address := profile.get(field.name))]
        server.suppressions.prefetch(keys)

    def get_recipient(self, id: str) -> StoredRecipient:
        if id.startswith(WORKSPACE_RECIPIENT_PREFIX):
            return _UNKNOWN_RECIPIENT
        stored = self._server.recipients.get((id,))
        if not (changed := self._profiles.get((id,))):
            return stored
        stored = _UNKNOWN_RECIPIENT if changed.was_erased else stored
        return stored._replace(data=stored.data._replace(profile=changed.profile))

    def _get_workspace(self, id: str) -> WorkspaceData:
        body = self._server.workspaces.get((id,)).body
        if (fields := self._definitions.workspaces.get(id)) is not None:
            kept = {name: body[name] for name in body if isinstance(fields.get(name), UnresolvedText)}
            fields, _ = self.addresses.normalize_profile(fields | kept)
            body = {name: value for name, value in fields.items() if value is not None}
        parent = body.get("parent")
        return WorkspaceData(
            body, self._get_preferences(id), self._get_preferences(parent) if parent else None
        )

    def _get_preferences(self, workspace: str) -> Json | None:
        return self._definitions.preferences.get(
            workspace, self._server.workspaces.get((workspace,)).preferences
        )

    def build_context_data(self, run: WorkflowRun | ProfileLookup, stored: StoredRecipient) -> ContextData:
        data = ContextData()
        data.tenants[TENANT], data.recipients[TENANT, run.recipient] = self.tenant, stored.data
        profiles = get_run_overrides(run), stored.data.profile or {}
        for id in filter(None, {run.workspace, *(profile.get("workspace") for profile in profiles)}):
            data.workspaces[TENANT, id] = self._get_workspace(id)
        return data

    def populate_contexts(self, run: WorkflowRun, contexts: Sequence[EvaluationContext]) -> None:
        """Do for the messages of `run` what policy's `load_contexts` does, except for cap usage."""
        stored = self.get_recipient(run.recipient)
        data = self.build_context_data(run, stored)
        for context in contexts:
            data.populate_context(context)
            if stored.mutes and mutes.can_be_muted(context):
                mutes.assign_mutes(context, stored.mutes)
            if self.tenant.has_suppressions:
                keys = suppression_matches.list_address_keys(context)
                entries = {key: self._server.suppressions.get(key[1:]) for key in keys}
                suppression_matches.assign_matches(context, entries)

    def apply_profile_change(self, change: ProfileChange) -> bool:
        """Return whether `change` creates the recipient. Raise ValueError if the profile gets too large."""
        key, profile = (change.recipient,), self.get_recipient(change.recipient).data.profile
        if change.action == "erase":
            self._profiles[key] = _ChangedProfile(None, {}, was_erased=True)
            return False
        if change.action == "upsert" or profile is None:
            _, timestamps, was_erased = self._profiles.get(key, _ChangedProfile(None, {}))
            update = ProfileUpdate(
                TENANT, change.recipient, change.action, change.fields, change.changed_at, change.id
            )
            self._profiles[key] = _ChangedProfile(
                *apply_update(profile or {}, timestamps, update), was_erased
            )
        return profile is None

    def apply_membership_change(self, change: MembershipChange) -> None:
        for id in change.recipients:
            self._memberships[change.audience, id] = change.added_at is not None

    def iter_audience(self, audience: str) -> Iterator[str]:
        changed_ids = (id for (_, id), _ in self._memberships.iter_items(audience))
        candidates = merge_sorted_ids([self._server.iter_members(audience), changed_ids])
        return (id for id in candidates if self._memberships.get((audience, id), True))

    def iter_segment(self, expression: str, now: datetime) -> Iterator[str]:
        candidates = merge_sorted_ids(
            [self._server.iter_members(ALL_RECIPIENTS), (id for (id,) in self._profiles)]
        )
        for page in batched(candidates, ROWS_PER_QUERY, strict=False):
            self._server.recipients.prefetch((id,) for id in page)
            profiles = [
                profile | {"id": id}
                for id in page
                if (profile := self.get_recipient(id).data.profile) is not None
            ]
            results = evaluate_condition_for_each(
                expression, "recipient", profiles, build_filter_context(now)
            )
            yield from (
                profile["id"] for profile, result in zip(profiles, results, strict=True) if result is True
            )
