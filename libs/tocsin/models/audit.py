"""The audit log."""

from typing import Any

from pydantic import Field

from tocsin.models.base import Model, Timestamp

ERASED_ACTOR = "recipient"
"""Replaces `recipient:ID` after that recipient is erased."""
CSV_COLUMNS = ("id", "at", "actor", "action", "resource", "path", "before", "after")


class AuditChange(Model):
    """A changed field. Secrets and addresses are masked, and a long text is an excerpt."""

    path: str = Field(description="Such as `channels.email.subject` or `steps.0.delay`.")
    before: Any = Field(default=None, description="Null if the field was not set.")
    after: Any = Field(default=None, description="Null if the field was removed.")


class AuditLogEntry(Model):
    id: str
    at: Timestamp
    actor: str = Field(
        description="`key:ID`, `member:EMAIL`, `recipient:ID`, `provider:KEY`, `source` or `admin`."
    )
    action: str = Field(description="`create`, `update`, `delete`, or an operation such as `rotate`.")
    resource: str = Field(description="Such as `templates/welcome` or `recipients/ana/preferences`.")
    changes: list[AuditChange]
    omitted_count: int = Field(default=0, description="The number of changed fields beyond the size limit.")

    def list_csv_rows(self) -> list[list[Any]]:
        """Return one row of CSV_COLUMNS for each changed field, and at least one row."""
        changes = [[change.path, change.before, change.after] for change in self.changes]
        if self.omitted_count:
            changes.append([f"({self.omitted_count} more)", None, None])
        common = [self.id, self.at.isoformat().replace("+00:00", "Z"), self.actor, self.action, self.resource]
        return [[*common, *change] for change in changes or [[None, None, None]]]


class AuditFilter(Model):
    resource: str | None = Field(
        default=None,
        max_length=1000,
        description="A resource and those below it, such as `templates` or `recipients/ana`.",
    )
    actor: str | None = Field(default=None, max_length=1000, description="Such as `member:ana@acme.example`.")
    since: Timestamp | None = Field(default=None, description="The earliest time.")
    until: Timestamp | None = Field(default=None, description="The latest time, exclusive.")
