"""The event handlers, routes and cleanups of the policy service."""

from tocsin_events.control import (
    AddressReport,
    DefinitionChanged,
    Erasure,
    FailureActionRequest,
    PauseChange,
    PolicyChanged,
    ProfileChange,
    StopRequest,
)
from tocsin_events.copy_lookups import CopyLookup, CopyLookupResult
from tocsin_events.digests import DigestPage, DigestPageRequest
from tocsin_events.messages import Hold, PolicyRecheckRequest, PolicyRecheckResponse, RenderRequest
from tocsin_events.opt_outs import PreferencesSaved, SuppressionSaved
from tocsin_events.outcomes import MessageRead, Outcome, StepProgress
from tocsin_events.profiles import ProfileLookup, ProfileLookupResult
from tocsin_events.runs import PolicyRequest
from tocsin_events.segments import SegmentPage, SegmentPageRequest
from tocsin_events.workspaces import WorkspaceProgress
from tocsin_policy.category_replication import CategoryBackfillTask
from tocsin_policy.handlers.address_reports import handle_address_reports
from tocsin_policy.handlers.copy_lookups import handle_copy_lookups
from tocsin_policy.handlers.decisions import handle_policy_requests
from tocsin_policy.handlers.digests import handle_digest_pages
from tocsin_policy.handlers.failure_actions import handle_failure_actions
from tocsin_policy.handlers.profile_lookups import handle_profile_lookups
from tocsin_policy.handlers.rechecks import handle_recheck_requests
from tocsin_policy.invalidation import handle_definition_changes
from tocsin_policy.preference_page import routes as preference_page_routes
from tocsin_policy.preferences.replay import handle_saved_preferences
from tocsin_policy.recipients.awaited import delete_expired_awaited_recipients
from tocsin_policy.recipients.sync import delete_recipient_rows, handle_profile_changes
from tocsin_policy.restrictions.caps import delete_expired_cap_usages
from tocsin_policy.restrictions.pauses import delete_resumed_pauses, handle_pause_changes
from tocsin_policy.restrictions.stops import delete_expired_stops, handle_message_reads, handle_stop_requests
from tocsin_policy.restrictions.suppressions import delete_expired_suppressions, handle_saved_suppressions
from tocsin_policy.routes import (
    categories,
    devices,
    explain,
    mutes,
    pauses,
    preferences,
    recipients,
    suppressions,
    unsubscribe,
    workspaces,
)
from tocsin_policy.segments import routes as segment_routes
from tocsin_policy.segments.pages import handle_segment_requests
from tocsin_policy.tables import PolicyTable
from tocsin_policy.workspaces.messages import delete_expired_workspace_messages
from tocsin_policy.workspaces.progress import handle_workspace_progress
from tocsin_runtime.service import EventHandler, Service

_ROUTE_MODULES = (
    recipients,
    devices,
    preferences,
    preference_page_routes,
    mutes,
    workspaces,
    categories,
    explain,
    suppressions,
    pauses,
    unsubscribe,
    segment_routes,
)

service = Service(
    name="policy",
    tables=PolicyTable,
    routers=[module.router for module in _ROUTE_MODULES],
    handlers=[
        EventHandler(PolicyRequest, handle_policy_requests),
        EventHandler(ProfileLookup, handle_profile_lookups, consumer="waits"),
        EventHandler(DigestPage, handle_digest_pages),
        EventHandler(PolicyRecheckRequest, handle_recheck_requests, consumer="renewals"),
        EventHandler(CopyLookup, handle_copy_lookups, consumer="renewals"),
        EventHandler(DefinitionChanged, handle_definition_changes),
        EventHandler(StopRequest, handle_stop_requests),
        EventHandler(FailureActionRequest, handle_failure_actions),
        EventHandler(PauseChange, handle_pause_changes),
        EventHandler(AddressReport, handle_address_reports),
        EventHandler(MessageRead, handle_message_reads, consumer="people"),
        EventHandler(WorkspaceProgress, handle_workspace_progress, consumer="people"),
        EventHandler(SegmentPageRequest, handle_segment_requests, consumer="segments"),
        EventHandler(ProfileChange, handle_profile_changes, consumer="people"),
        EventHandler(PreferencesSaved, handle_saved_preferences, consumer="people"),
        EventHandler(SuppressionSaved, handle_saved_suppressions, consumer="people"),
    ],
    publishes=[
        PolicyRequest,
        WorkspaceProgress,
        SegmentPage,
        ProfileLookupResult,
        RenderRequest,
        Hold,
        PolicyRecheckResponse,
        CopyLookupResult,
        PolicyChanged,
        DigestPage,
        DigestPageRequest,
        DefinitionChanged,
        Erasure,
        PreferencesSaved,
        SuppressionSaved,
        Outcome,
        StepProgress,
    ],
    definition_kinds=["workflow", "workspace", "status_webhook", "segment", "category", "campaign"],
    background_tasks=[CategoryBackfillTask],
    reads_shared_data=True,
    erase_recipient=delete_recipient_rows,
    cleanups=[
        delete_expired_workspace_messages,
        delete_expired_stops,
        delete_expired_cap_usages,
        delete_expired_suppressions,
        delete_resumed_pauses,
        delete_expired_awaited_recipients,
    ],
)
