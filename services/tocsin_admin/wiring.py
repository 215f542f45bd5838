"""Declares the admin service's routes and background tasks. It has no event handlers."""

from tocsin_admin.api_client import ApiClientFactory
from tocsin_admin.console import development, fallback, sessions, sign_in, submissions
from tocsin_admin.console.monitoring import engagement, failures, messages, overview, recipients
from tocsin_admin.console.sending import (
    campaigns,
    pauses,
    providers,
    segments,
    suppressions,
    templates,
    workflows,
)
from tocsin_admin.console.setup import audit as audit_pages
from tocsin_admin.console.setup import inbox_demo
from tocsin_admin.console.setup import keys as key_pages
from tocsin_admin.console.setup import members as member_pages
from tocsin_admin.console.setup import settings as settings_pages
from tocsin_admin.console.setup import sources as source_pages
from tocsin_admin.console.setup import tenants as tenant_pages
from tocsin_admin.recipient_pages import routes as recipient_pages
from tocsin_admin.routes import clock, exports, keys, members, settings, tenants
from tocsin_admin.tables import AdminTable
from tocsin_admin.web import assets
from tocsin_events.control import DefinitionChanged, Erasure
from tocsin_runtime.service import Service

_API_MODULES = [tenants, keys, members, settings, exports, clock]
_PAGE_MODULES = [
    *(assets, recipient_pages, sign_in),
    *(settings_pages, audit_pages, key_pages, member_pages, source_pages, tenant_pages, inbox_demo),
    *(overview, engagement, messages, failures, recipients, development),
    *(workflows, pauses, templates, campaigns, segments, providers, suppressions),
]

service = Service(
    name="admin",
    tables=AdminTable,
    routers=[module.router for module in [*_API_MODULES, *_PAGE_MODULES, fallback]],
    publishes=[DefinitionChanged, Erasure],
    background_tasks=[ApiClientFactory],
    cleanups=[sessions.delete_expired_sessions, submissions.delete_expired_submissions],
)
