"""The audit log."""

from datetime import datetime

from tocsin.client.calls import PagedQuery, build_path
from tocsin.client.transports import CallGroup, Transport, paged
from tocsin.models.audit import AuditLogEntry


class AuditResource[Mode: Transport](CallGroup[Mode]):
    @paged
    def list(
        self,
        *,
        resource: str | None = None,
        actor: str | None = None,
        since: datetime | str | None = None,
        until: datetime | str | None = None,
        admin: bool = False,
    ) -> PagedQuery[AuditLogEntry]:
        """List the tenant's changes, newest first. With `admin`, list the deletions of tenants instead."""
        filters = {"resource": resource, "actor": actor, "since": since, "until": until}
        return PagedQuery(build_path("audit"), AuditLogEntry, filters, admin=admin)
